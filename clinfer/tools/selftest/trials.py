"""Runs one kernel variant and compares it with NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from clinfer.engine.device.executor import Engine
from clinfer.errors import DeviceError, InputError, UnsupportedError
from clinfer.ir.reference import evaluate_network
from clinfer.plan.device_info import DeviceInfo, failure_entry
from clinfer.plan.options import Options
from clinfer.runtime.devices import Device
from clinfer.runtime.executable import WorkGroupError
from clinfer.tools.selftest.samples import SAMPLES, Sample

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}  # relative L2 error


@dataclass(frozen=True)
class Trial:
    variant: str
    mem: str
    precision: str

    def as_record(self) -> dict[str, str]:
        return {"form": self.variant, "mem": self.mem, "precision": self.precision}

    @property
    def entry(self) -> str:
        return failure_entry(self.variant, self.mem, self.precision)


@dataclass(frozen=True)
class Verdict:
    trial: Trial
    state: Literal["ok", "failed", "unused"]
    detail: str


def trials_for(device: DeviceInfo) -> list[Trial]:
    """Every variant that a plan for this device may use, as first choice or to replace one that fails."""
    return [
        Trial(variant, mem, precision)
        for variant in SAMPLES
        for mem in ("buffer", "image")[: 1 + device.has_images]
        for precision in _TOLERANCES
        if (device.is_cpu or not variant.endswith(("_panel", "_row", "_serial")))
        and (device.is_cpu or not variant.startswith("conv_"))
        and (precision == "fp32" or variant not in ("conv_winograd", "conv_grouped", "conv_separable"))
        and (mem == "buffer" or variant not in ("conv_grouped", "conv_stem", "conv_separable", "chain"))
        and (not device.is_cpu or variant != "attention_vector")
        and (device.is_cpu or device.capabilities.tensor_cores or variant != "chain")
        and (
            (device.capabilities.tensor_cores and mem == "buffer")
            or not variant.endswith(("_tensor", "_split"))
        )
    ]


def run_trial(device: Device, trial: Trial, failed: Sequence[str] = ()) -> Verdict:
    """`failed` are the entries of earlier trials, whose faults must not be blamed on this variant."""
    model = Sample()
    SAMPLES[trial.variant](model)
    network = model.network()
    expected = evaluate_network(network, model.feeds)

    family = trial.variant.partition("_")[0]
    rivals = [
        f
        for f in SAMPLES
        if family in ("gemm", "matvec", "attention", "recurrent")
        and f.startswith(family)
        and f != trial.variant
    ]
    if trial.variant in ("merge_runs", "scatter", "last_index"):
        rivals = [f for f in SAMPLES if f.endswith("_serial")]
    try:
        conv = {"im2col": "im2col", "conv": "auto"}.get(family, "direct")
        engine = Engine(device, Options(trial.mem, trial.precision, conv=conv))
        engine.info = replace(device.info, failed_kernels=(*failed, *rivals))
        executable = engine.replay(engine.compile(network))
        if not any(name.startswith(f"{trial.variant}_") for name in executable.plan.kernels):
            return Verdict(trial, "unused", "the plan has no such kernel")
        results = executable.run(model.feeds)
    except UnsupportedError as error:
        # Without the kernels that surround it, a variant cannot be shown to work.
        is_blocked = failure_entry("map", trial.mem, trial.precision) in failed
        if is_blocked:
            return Verdict(trial, "failed", str(error))
        # The scheduler would say that the rivals failed, and they are only hidden.
        return Verdict(trial, "unused", "no plan for this device can use it" if rivals else str(error))
    except WorkGroupError as error:
        return Verdict(trial, "unused", f"too large for this driver: {error}")
    except (DeviceError, InputError) as error:
        return Verdict(trial, "failed", str(error))
    with np.errstate(all="ignore"):
        errors = [np.linalg.norm(results[n] - want) / np.linalg.norm(want) for n, want in expected.items()]
    worst = float(np.max(errors))
    is_exact = all(want.dtype.kind != "f" for want in expected.values())
    is_right = worst <= (0 if is_exact else _TOLERANCES[trial.precision])
    return Verdict(trial, "ok" if is_right else "failed", f"error {worst:.1e}")
