"""Runs a generator function in another process, and hands over what it yields.

Not through multiprocessing, whose children import the main program again and outlive a killed parent.
A helper imports this module too, so it needs no more than the standard library.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

from clinfer.errors import DeviceError

_IDLE = 19  # as a nice value
_inbox: SimpleQueue[bytes] = SimpleQueue()  # in a helper


class HelperEndedError(DeviceError):
    """There is no answer, and never will be. The text completes a sentence about the process."""


def python_command(entry: str = "serve") -> list[str]:
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import {entry}; {entry}()"
    # The package's own folder too, for an installation that only `site` knows how to find.
    return [sys.executable, "-c", program, *map(os.path.abspath, sys.path), __file__.rsplit(os.sep, 3)[0]]


class HelperProcess(subprocess.Popen[bytes]):
    """It ends with its `with` block, or with this process, and does not hear Ctrl-C."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(
        self, work: Callable[..., Iterator[Any]], *arguments: Any, is_bare: bool = False, **settings: Any
    ) -> None:
        """If `is_bare`, it starts at once, for `work` that imports no library. `settings` are Popen's."""
        python, *command = python_command()
        super().__init__(
            [python, "-I", "-S", *command] if is_bare else [python, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            **settings,
        )
        self.send((work, arguments))

    def send(self, request: object) -> None:
        with suppress(OSError):  # it has died, which `receive` will say
            pickle.dump(pickle.dumps(request), self.stdin)
            self.stdin.flush()

    def receive(self, patience: float | None = None) -> Any:
        """What `work` yields next; or what it raises, raised here. After `patience` seconds it is killed."""
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self.kill()

        timer = threading.Timer(patience or 0, give_up)
        timer.daemon = True
        try:
            if patience:
                timer.start()
            try:
                answer = pickle.load(self.stdout)
            except (EOFError, pickle.UnpicklingError):
                answer = self._ending()
            if isinstance(answer, Exception):
                self.wait()  # while it removes its driver's files
        finally:
            timer.cancel()
        if is_late.is_set():
            raise HelperEndedError(f"gave no answer in {patience:g} s")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _ending(self) -> HelperEndedError:
        status = self.wait()
        return HelperEndedError(
            f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        )

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()
        self.stdout.close()
        with suppress(OSError):  # a request may be left unsent
            self.stdin.close()


def requests() -> Iterator[Any]:
    """In a helper: all that is sent to it."""
    while True:
        yield pickle.loads(_inbox.get())


def _listen() -> None:
    """The pipe closes however the parent ends. This process then ends too, whatever it is doing."""
    try:
        with open(0, "rb", closefd=False) as pipe:
            while True:
                _inbox.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _answers() -> Iterator[Any]:
    try:
        work, arguments = next(requests())
        yield from work(*arguments)
    except Exception as error:
        yield error


def serve() -> None:
    threading.Thread(target=_listen, daemon=True).start()
    with suppress(BrokenPipeError), open(os.dup(1), "wb") as pipe, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)  # a driver or a library that prints would garble the answers
        for answer in _answers():
            pipe.write(pickle.dumps(answer))
            pipe.flush()


def start_detached(work: Callable[..., Iterator[Any]], *arguments: Any, life: int) -> subprocess.Popen[bytes]:
    """It takes only idle time, may outlive this process, and ends after `life` seconds at the latest.

    It holds no terminal, no pipe and no working folder of this one's, and nothing that it says is heard.
    """
    flags = ("CREATE_NO_WINDOW", "CREATE_NEW_PROCESS_GROUP", "IDLE_PRIORITY_CLASS")
    process = subprocess.Popen(
        python_command("serve_detached"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=os.path.abspath(os.sep),
        start_new_session=True,
        creationflags=sum(getattr(subprocess, flag, 0) for flag in flags),
    )
    assert process.stdin
    with suppress(OSError), process.stdin:  # it has died, which its status will say
        pickle.dump((life, pickle.dumps((work, arguments))), process.stdin)
    return process


def _take_idle_time() -> None:
    """Linux may share the processor among sessions first, and lets ten a second change their shares."""
    with suppress(OSError):
        os.nice(_IDLE)
        for _ in range(10):
            with suppress(BlockingIOError), open("/proc/self/autogroup", "wb", buffering=0) as group:
                group.write(b"%d" % _IDLE)
                return
            time.sleep(0.1)


def serve_detached() -> None:
    with open(0, "rb", closefd=False) as pipe, open(os.devnull, "rb") as nowhere:
        life, request = pickle.load(pipe)
        os.dup2(nowhere.fileno(), 0)
    if sys.platform == "win32":
        timer = threading.Timer(life, os._exit, [1])
        timer.daemon = True
        timer.start()
    else:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(life)
        _take_idle_time()
    work, arguments = pickle.loads(request)
    for _ in work(*arguments):
        pass
