"""Deals out an engine's streams, one to each run in flight."""

import threading
from collections.abc import Callable, Iterator
from weakref import WeakSet

import pyopencl as cl

from clinfer.errors import ClinferError
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.in_use import before_exit
from clinfer.runtime.stream import Stream
from clinfer.runtime.waiting import Check, open_queue

_BETWEEN_CHECKS = 0.05  # seconds
_of_all_engines: "WeakSet[Streams]" = WeakSet()
_is_exiting = False


def _end_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise SystemExit  # which ends it in silence


def _end_all_runs() -> None:
    """Python is about to kill its daemon threads, which aborts the process if one is inside pyopencl."""
    global _is_exiting
    _is_exiting = True
    for streams in list(_of_all_engines):
        streams.end_runs()


before_exit.append(_end_all_runs)


class Streams:
    """Ctrl-C may strike anywhere, and lose a stream. So a thread never waits for one of its own."""

    def __init__(self, first: Stream, most: int, new_stream: Callable[[cl.CommandQueue], Stream]) -> None:
        self._all, self._most, self._new_stream = [first], most, new_stream
        self._users: dict[Stream, tuple[int, object]] = {}  # each one's thread and ticket
        self._lock = threading.RLock()  # entered directly: Ctrl-C in a condition's own method would leak it
        self._changed = threading.Condition(self._lock)
        self._is_closed = False
        _of_all_engines.add(self)

    def __iter__(self) -> Iterator[Stream]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: int) -> Stream:
        return self._all[index]

    def _used_by_others(self) -> int:
        own = threading.get_ident()
        return sum(thread != own for thread, _ in self._users.values())

    def take(self, ticket: object, check: Check | None) -> Stream:
        """Waits while all are in use."""
        with self._lock:
            while self._users and not self._is_closed and self._used_by_others() >= self._most:
                if not self._changed.wait(check and _BETWEEN_CHECKS) and check:
                    check()
            if _is_exiting:
                _end_thread()
            if self._is_closed:
                raise ClinferError("the session is closed")
            for stream in self._all:
                if stream not in self._users:
                    break
            else:
                with driver_errors(f"opening {stream.device.info.name}"):
                    stream = self._new_stream(open_queue(stream.device, stream.power, False))
                self._all.append(stream)
            self._users[stream] = threading.get_ident(), ticket
            stream.check = check
            return stream

    def give_back(self, stream: Stream) -> None:
        stream.state = stream.check = None
        stream.pool.trim()
        with self._lock:
            self._changed.notify_all()
            del self._users[stream]

    def abandon(self, ticket: object, cause: BaseException) -> None:
        """Give back the ticket's stream, if it has one, with whatever is still in its queue."""
        for stream, (_, holder) in self._users.copy().items():
            if holder is ticket:
                stream.abandon(cause)
                self.give_back(stream)

    def _wait_for_others(self) -> None:
        while self._used_by_others():
            self._changed.wait()

    def end_runs(self) -> None:
        with self._lock:
            for stream in self._users:
                stream.check = _end_thread
            self._wait_for_others()

    def close(self) -> None:
        """Refuse further runs, and wait for those in progress."""
        with self._lock:
            self._is_closed = True
            self._changed.notify_all()
            self._wait_for_others()
