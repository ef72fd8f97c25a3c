"""The candidates that a device can field, and how their results pick the winners."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from clinfer.plan.capabilities import INSTRUCTIONS
from clinfer.plan.device_info import DeviceInfo, failure_entry

_MARGIN = 1.05  # by which a candidate must beat the one before it, so that noise decides nothing
_TRUE_CLOCK = (0.5, 2.0)


@dataclass(frozen=True)
class Candidate:
    calibration: str  # portable, fp32, fp16, halves, weights, bytes or reduction
    name: str
    mem: str = "buffer"

    @property
    def precision(self) -> str:
        return "fp16" if self.calibration in ("fp16", "halves") else "fp32"

    def __str__(self) -> str:
        return f"{self.calibration}/{self.name}/{self.mem}"


@dataclass(frozen=True)
class Result:
    seconds: float = inf
    fault: str = ""  # why it cannot be used
    is_wrong: bool = False
    event_scale: float = 1.0


def candidates_for(device: DeviceInfo) -> list[Candidate]:
    """In each calibration, the one that would be used without measuring comes first."""
    from clinfer.schedule.scheduler import VARIANTS

    variants = ("tiled", "register")[:: 1 if device.traits.has_fast_local_memory else -1]
    mems = ("buffer", "image")[:: -1 if device.traits.default_mem == "image" else 1]
    candidates = [
        Candidate("portable", name, mem)
        for mem in mems
        for name in variants
        if (device.has_images or mem == "buffer") and VARIANTS[f"gemm_{name}"].suits(device, mem)
    ]
    own = [Candidate(INSTRUCTIONS[name][0], name) for name in device.instructions]
    own += [Candidate("weights", "image")] if device.may_view_weights else []
    plain = [Candidate(calibration, "plain") for calibration in dict.fromkeys(x.calibration for x in own)]
    if VARIANTS["gemm_tensor"].suits(device, "buffer"):
        halves = Candidate("fp16", "tensor"), Candidate("fp16", "plain")
        return [Candidate("fp32", "tensor"), *candidates, *halves, *plain, *own]
    return [*candidates, *plain, *own]


def _fastest(results: Mapping[Candidate, Result], *calibrations: str) -> Candidate | None:
    best, least = None, inf
    for candidate, result in results.items():
        if candidate.calibration in calibrations and not result.fault and result.seconds * _MARGIN < least:
            best, least = candidate, result.seconds
    return best


def decide(results: Mapping[Candidate, Result]) -> dict[str, Any]:
    """The record to store."""
    winners: dict[str, str] = {}
    if portable := _fastest(results, "portable"):
        winners |= {"portable": portable.name, "storage": portable.mem}
    for calibration in dict.fromkeys(
        candidate.calibration for candidate in results if candidate.calibration != "portable"
    ):
        best = _fastest(results, calibration, *["portable"] * (calibration == "fp32"))
        winners[calibration] = best.name if best and best.calibration == calibration else "plain"
    avoided = [
        failure_entry(f"gemm_{candidate.name}", candidate.mem, precision)
        for candidate, result in results.items()
        if result.is_wrong and candidate.name in ("tiled", "register", "tensor")
        for precision in (("fp32", "fp16") if candidate.calibration == "portable" else [candidate.precision])
    ]
    scales = sorted(result.event_scale for result in results.values() if not result.fault) or [1.0]
    scale = scales[len(scales) // 2]
    return {
        "winners": winners,
        "avoided": avoided,
        "event_scale": 1.0 if _TRUE_CLOCK[0] < scale < _TRUE_CLOCK[1] else scale,
        "results": {str(candidate): x.fault or round(1e3 * x.seconds, 4) for candidate, x in results.items()},
    }
