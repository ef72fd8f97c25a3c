"""Runs the trials in a helper process, since a faulty driver may crash, hang or stay broken after a fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from clinfer.errors import DeviceError
from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.devices import Device, choose_device
from clinfer.runtime.helpers import HelperEndedError, HelperProcess
from clinfer.tools.selftest.trials import Trial, Verdict, run_trial

_SECONDS_FOR_A_TRIAL = 180.0  # far above the second or so of a compile, even on a small board

TrialRunner = Callable[[Device, Trial, Sequence[str]], Verdict]


def _verdicts(
    index: int, info: DeviceInfo, trials: Sequence[Trial], failed: Sequence[str], run: TrialRunner
) -> Iterator[Verdict | None]:
    """None first, once the device is open."""
    try:
        device = replace(choose_device(index), info=info)
        yield None
        for trial in trials:
            yield (verdict := run(device, trial, failed))
            if verdict.state == "failed":
                return
    except Exception as error:  # no fault of a kernel's, so nothing is to be recorded
        raise DeviceError(f"the self-test could not run: {type(error).__name__}: {error}") from None


def run_trials(
    device: Device,
    trials: Sequence[Trial],
    run: TrialRunner = run_trial,
    patience: float = _SECONDS_FOR_A_TRIAL,
) -> Iterator[Verdict]:
    """A verdict for each trial, in order. After a failure, a new process takes the rest."""
    left, failed = list(trials), list[str]()
    while left:
        with HelperProcess(_verdicts, device.index, device.info, left, failed, run) as helper:
            try:
                helper.receive(_SECONDS_FOR_A_TRIAL)
            except HelperEndedError as end:
                raise DeviceError(f"the self-test could not open {device.info.name}: it {end}") from None
            while left:
                trial = left.pop(0)
                try:
                    verdict: Verdict = helper.receive(patience)
                except HelperEndedError as end:
                    verdict = Verdict(trial, "failed", f"the driver crashed or hung: its process {end}")
                yield verdict
                if verdict.state == "failed":
                    failed.append(trial.entry)
                    break
