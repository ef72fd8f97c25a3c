"""Runs one kernel variant and compares it with NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from clinfer.engine.device.executor import Engine
from clinfer.errors import DeviceError, InputError, UnsupportedError
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import Array
from clinfer.plan.device_info import DeviceInfo, failure_entry
from clinfer.plan.options import Options
from clinfer.plan.plan import GENERIC
from clinfer.runtime.devices import Device
from clinfer.runtime.executable import WorkGroupError
from clinfer.schedule.codegen.kernel_builder import kernel_file
from clinfer.schedule.generic.kernels import ARGUMENT_BYTES
from clinfer.schedule.generic.layers import schedule_generic
from clinfer.schedule.layers.packed import ROUND_PANELS
from clinfer.schedule.matmul_choice import HALF_SUMS, IM2COL, ROUND_ROWS
from clinfer.schedule.scheduler import VARIANTS
from clinfer.tools.selftest.samples import SAMPLES, Sample, sample_for

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}  # relative L2 error
_GENERIC_KERNELS = f"{GENERIC}kernels"
_GENERIC_SAMPLES = ("map", "rows", "columns", "windows", "products", "integers", "one row", "attention")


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
    return [Trial(_GENERIC_KERNELS, "buffer", "fp32")] + [
        Trial(variant.name, mem, precision)
        for sample in SAMPLES
        for variant in VARIANTS.values()
        for mem in (("buffer", "image") if device.has_images else ("buffer",))
        for precision, is_taken in (("fp32", variant.takes_floats), ("fp16", variant.takes_halves))
        if is_taken and variant.sample == sample and variant.suits(device, mem)
    ]


def _rounds(trial: Trial) -> bool:
    return trial.variant in (ROUND_ROWS.name, ROUND_PANELS.name)


def _judge(trial: Trial, results: Mapping[str, Array], expected: Mapping[str, Array]) -> Verdict:
    with np.errstate(all="ignore"):
        errors = [np.linalg.norm(results[n] - want) / np.linalg.norm(want) for n, want in expected.items()]
    worst = float(np.max(errors))
    is_exact = all(want.dtype.kind != "f" for want in expected.values())
    limit = _TOLERANCES["fp16" if _rounds(trial) else trial.precision]
    is_right = worst <= (0 if is_exact else limit)
    return Verdict(trial, "ok" if is_right else "failed", f"error {worst:.1e}")


def _try_generic(device: Device, trial: Trial) -> Verdict:
    """They stand or fall together. A device on which they fail waits for its final kernels."""
    engine = Engine(device, Options())
    if device.info.max_parameters < ARGUMENT_BYTES:
        return Verdict(trial, "unused", "they have too many arguments for this driver")
    for name in _GENERIC_SAMPLES:
        SAMPLES[name](model := Sample())
        network = model.network()
        try:
            scheduled = schedule_generic(engine.optimised(network), engine.info, engine.options)
            engine.weights.clear()  # those of the last sample, which have the same names
            results = engine.replay(engine.load(scheduled.plan, scheduled.contents)).run(model.feeds)
        except (WorkGroupError, UnsupportedError) as error:
            return Verdict(trial, "unused", str(error))
        except (DeviceError, InputError) as error:
            return Verdict(trial, "failed", str(error))
        if (verdict := _judge(trial, results, evaluate_network(network, model.feeds))).state != "ok":
            break
    return verdict


def run_trial(device: Device, trial: Trial, failed: Sequence[str] = ()) -> Verdict:
    """`failed` are the entries of earlier trials, whose faults must not be blamed on this variant."""
    if trial.variant == _GENERIC_KERNELS:
        return _try_generic(device, trial)
    model, rivals = sample_for(trial.variant), VARIANTS[trial.variant].rivals
    network = model.network()
    expected = evaluate_network(network, model.feeds)
    try:
        conv, rounds = "im2col" if trial.variant == IM2COL.name else "auto", _rounds(trial)
        disable = ("matrix",) if trial.variant in (HALF_SUMS.name, ROUND_ROWS.name) else ()
        options = Options(trial.mem, trial.precision, conv=conv, round_activations=rounds, disable=disable)
        engine = Engine(device, options)
        engine.info = replace(device.info, failed_kernels=(*failed, *rivals))
        executable = engine.replay(engine.compile(network))
        if not any(kernel_file(trial.variant) in source for source in executable.plan.kernels.values()):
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
    return _judge(trial, results, expected)
