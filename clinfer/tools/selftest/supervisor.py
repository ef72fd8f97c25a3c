"""Runs the trials in a child process, since a faulty driver may crash, hang or stay broken after a fault."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from clinfer.errors import DeviceError
from clinfer.runtime.devices import Device, choose_device
from clinfer.tools.selftest.trials import Trial, Verdict, run_trial

_SECONDS_FOR_A_TRIAL = 180.0  # far above the second or so of a compile, even on a small board

TrialRunner = Callable[[Device, Trial, Sequence[str]], Verdict]


def _serve(
    pipe: Connection, index: int, trials: Sequence[Trial], failed: Sequence[str], run: TrialRunner
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    try:
        device = choose_device(index)
        pipe.send(None)
        for trial in trials:
            pipe.send(verdict := run(device, trial, failed))
            if verdict.state == "failed":
                return
    except BrokenPipeError:
        sys.exit(1)
    except Exception as error:  # no fault of a kernel's, so nothing is to be recorded
        pipe.send(DeviceError(f"the self-test could not run: {type(error).__name__}: {error}"))


def _receive(pipe: Connection, child: BaseProcess, patience: float) -> object:
    """The child's next message, or in words why there is none."""
    try:
        message = pipe.recv() if pipe.poll(patience) else f"no answer in {patience:g} s"
    except EOFError:
        child.join()
        return f"the driver crashed (status {child.exitcode})"
    if isinstance(message, DeviceError):
        raise message
    return message


def run_trials(
    device: Device,
    trials: Sequence[Trial],
    run: TrialRunner = run_trial,
    patience: float = _SECONDS_FOR_A_TRIAL,
) -> Iterator[Verdict]:
    """A verdict for each trial, in order. After a failure, a new process takes the rest."""
    context, left, failed = multiprocessing.get_context("spawn"), list(trials), list[str]()
    while left:
        pipe, far_end = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(far_end, device.index, left, failed, run), daemon=True)
        child.start()
        far_end.close()
        try:
            if (opened := _receive(pipe, child, _SECONDS_FOR_A_TRIAL)) is not None:
                raise DeviceError(f"the self-test could not open {device.info.name}: {opened}")
            while left:
                trial, answer = left.pop(0), _receive(pipe, child, patience)
                verdict = answer if isinstance(answer, Verdict) else Verdict(trial, "failed", str(answer))
                yield verdict
                if verdict.state == "failed":
                    failed.append(trial.entry)
                    break
        finally:
            child.kill()
            child.join()
            pipe.close()
