"""Threads that share a large copy on the host, which one core cannot do as fast as the bus carries it.

They take their work from bare queues, since a pool's futures make a copy of 20 MB a quarter slower.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from math import isqrt
from queue import SimpleQueue
from typing import TypeVar

from clinfer.runtime.process import spares_cores, usable_cores

_COPIED_IN_A_WAKE = 384 << 10  # bytes that one core copies in the time that it takes to wake another
_MOST_THREADS = 7  # they then keep up with the bus
_LARGEST_PART = 4 << 20
_PAGE = 4096

_Part = TypeVar("_Part")
_Task = Callable[[], None]
_Job = tuple[_Task, SimpleQueue[Exception | None]]


def _perform(task: _Task, done: SimpleQueue[Exception | None]) -> None:
    try:
        task()
    except Exception as error:
        done.put(error)
    else:
        done.put(None)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        _perform(*jobs.get())


@cache
def _copiers(direction: str) -> list[SimpleQueue[_Job]]:
    """Those of downloads wait for the device, which must not hold up another run's upload."""
    queues = list[SimpleQueue[_Job]]()
    with suppress(RuntimeError):  # no thread starts during exit
        for jobs in [SimpleQueue[_Job]() for _ in range(_most_threads() - 1)]:
            threading.Thread(target=_serve, args=[jobs], name=f"clinfer-{direction}", daemon=True).start()
            queues.append(jobs)
    return queues


@cache
def _most_threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


def _threads_for(nbytes: int) -> int:
    """They wake one after the other, so this many make the waking and the copying together shortest."""
    return 1 if spares_cores.get() else min(max(isqrt(nbytes // _COPIED_IN_A_WAKE), 1), _most_threads())


def _share(copiers: Sequence[SimpleQueue[_Job]], own: _Task, *others: _Task) -> None:
    done = SimpleQueue[Exception | None]()
    for jobs, task in zip(copiers, others):
        jobs.put((task, done))
    own()
    for _ in others:
        if error := done.get():
            raise error


def split(nbytes: int) -> list[slice]:
    """Parts of whole pages, as many for one thread as for another."""
    threads = _threads_for(nbytes)
    count = threads * -(-nbytes // (threads * _LARGEST_PART))
    size = -(-nbytes // (count * _PAGE)) * _PAGE
    return [slice(start, start + size) for start in range(0, nbytes, size)]


def copy_shared(
    direction: str, nbytes: int, parts: Sequence[_Part], copy: Callable[[Sequence[_Part]], None]
) -> None:
    """Each thread calls `copy` with its parts. The caller has the last, so that it need not be woken."""
    wanted = min(_threads_for(nbytes), len(parts))
    copiers = _copiers(direction)[: wanted - 1] if wanted > 1 else []
    threads = len(copiers) + 1
    shares = [parts[first::threads] for first in range(threads)]
    own = shares.pop((len(parts) - 1) % threads)
    try:
        _share(copiers, *(partial(copy, share) for share in (own, *shares)))
    except BaseException:  # wait for them, or they would write during the next run
        _share(copiers, *[lambda: None] * threads)
        raise
