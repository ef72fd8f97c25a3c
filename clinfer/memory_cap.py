"""Under `ulimit -v` or `-d`, has another process see to it that the command ends, and says why.

Compilers, drivers and even Python's threads answer a failed allocation with a crash or a deadlock, which the
process itself cannot report. Linux only.
"""

import os
import signal
import sys
from types import TracebackType

_FAILED = 3
_TIGHT = 128 << 20  # bytes left, below which a thread or a library may have failed to get its own
_PATIENCE = 15  # seconds
_PR_SET_PDEATHSIG = 1


def _caps() -> dict[str, int]:
    """By the names under which the system reports their use."""
    import resource

    kinds = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    return {name: cap for name, kind in kinds.items() if (cap := resource.getrlimit(kind)[0]) >= 0}


def _fail(what: str) -> int:
    os.write(2, f"error: {what}\n".encode())
    return _FAILED


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """For a failure before the command line can explain it, as in an import."""
    if os.environ.get("CLINFER_DEBUG"):
        sys.__excepthook__(kind, error, trace)
    os._exit(_fail(f"cannot start ({kind.__name__})"))


def _read(process: int, name: str) -> str:
    with open(f"/proc/{process}/{name}") as file:
        return file.read()


def _stuck_at(process: int) -> list[str] | None:
    """The processor time so far, if the process waits for a lock with little memory left."""
    try:
        status = dict(line.split(":", 1) for line in _read(process, "status").splitlines())
        left = min(cap - (int(status[name].split()[0]) << 10) for name, cap in _caps().items())
        if left < _TIGHT and "futex" in _read(process, "wchan"):
            return _read(process, "stat").rpartition(")")[2].split()[11:15]
    except (OSError, KeyError):  # it has just ended
        pass
    return None


def _watch(child: int, heard: set[signal.Signals]) -> int:
    """Returns the command's status."""
    idle_seconds, earlier, received = 0, None, set[int]()
    while not (end := os.waitpid(child, os.WNOHANG))[0]:
        if news := signal.sigtimedwait(heard, 1):
            received.add(news.si_signo)
            if news.si_signo != signal.SIGCHLD and news.si_pid:  # what a terminal sends reaches both
                os.kill(child, news.si_signo)
            continue
        now = _stuck_at(child)
        idle_seconds, earlier = idle_seconds + 1 if now and now == earlier else 0, now
        if idle_seconds == _PATIENCE:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            return _fail("the command is stuck")
    if (status := os.waitstatus_to_exitcode(end[1])) >= 0:
        if status in (127, 128 + signal.SIGINT) and signal.SIGINT not in received:
            return _fail("a library gave up")  # the system's loader ends with 127, and OpenBLAS raises SIGINT
        return status
    if -status in received:
        return 128 - status
    return _fail(f"the command crashed ({signal.strsignal(-status)})")


def supervise_if_capped() -> None:
    """Returns in the process that is to do the work. Call it before any thread starts."""
    if not _caps():
        return
    sys.excepthook = _report
    import ctypes

    heard = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the child's status is lost
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    if child := os.fork():
        if (status := _watch(child, heard)) in (1, _FAILED):  # libraries give up with 1
            os.write(
                2, f"note: ulimit caps this command's memory at {min(_caps().values()) >> 20} MiB\n".encode()
            )
        os._exit(status)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
