"""The rivals that a device can field, and how their results pick the winners."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from clinfer.plan.device_info import DeviceInfo, avoided_entry
from clinfer.plan.families import INSTRUCTIONS

_MARGIN = 1.05  # by which a rival must beat the one before it, so that noise decides nothing
_TRUE_CLOCK = (0.5, 2.0)


@dataclass(frozen=True)
class Rival:
    contest: str  # portable, fp32, fp16, bytes or reduction
    name: str
    mem: str = "buffer"

    @property
    def precision(self) -> str:
        return "fp16" if self.contest == "fp16" else "fp32"

    def __str__(self) -> str:
        return f"{self.contest}/{self.name}/{self.mem}"


@dataclass(frozen=True)
class Result:
    seconds: float = inf
    fault: str = ""  # why it cannot be used
    is_wrong: bool = False
    event_scale: float = 1.0


def rivals_for(device: DeviceInfo) -> list[Rival]:
    """In each contest, the one that would be used without measuring comes first."""
    variants = ("tiled", "register")[:: 1 if device.traits.has_fast_local_memory else -1]
    mems = ("buffer", "image")[:: -1 if device.traits.default_mem == "image" else 1]
    rivals = [
        Rival("portable", x, mem) for mem in mems for x in variants if device.has_images or mem == "buffer"
    ]
    if device.may_have_tensor_cores:
        return [Rival("fp32", "tensor"), *rivals, Rival("fp16", "tensor"), Rival("fp16", "plain")]
    own = [Rival(INSTRUCTIONS[name][0], name) for name in device.instructions]
    return [*rivals, *(Rival(contest, "plain") for contest in dict.fromkeys(x.contest for x in own)), *own]


def _fastest(results: Mapping[Rival, Result], *contests: str) -> Rival | None:
    best, least = None, inf
    for rival, result in results.items():
        if rival.contest in contests and not result.fault and result.seconds * _MARGIN < least:
            best, least = rival, result.seconds
    return best


def decide(results: Mapping[Rival, Result]) -> dict[str, Any]:
    """The record to store."""
    winners: dict[str, str] = {}
    if portable := _fastest(results, "portable"):
        winners |= {"portable": portable.name, "storage": portable.mem}
    for contest in dict.fromkeys(rival.contest for rival in results if rival.contest != "portable"):
        best = _fastest(results, contest, *["portable"] * (contest == "fp32"))
        winners[contest] = best.name if best and best.contest == contest else "plain"
    avoided = [
        avoided_entry(f"gemm_{rival.name}", rival.mem, precision)
        for rival, result in results.items()
        if result.is_wrong and rival.name in ("tiled", "register", "tensor")
        for precision in (("fp32", "fp16") if rival.contest == "portable" else [rival.precision])
    ]
    scales = sorted(result.event_scale for result in results.values() if not result.fault) or [1.0]
    scale = scales[len(scales) // 2]
    return {
        "winners": winners,
        "avoided": avoided,
        "event_scale": 1.0 if _TRUE_CLOCK[0] < scale < _TRUE_CLOCK[1] else scale,
        "results": {str(rival): x.fault or round(1e3 * x.seconds, 4) for rival, x in results.items()},
    }
