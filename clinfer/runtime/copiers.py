"""Threads that share a large copy on the host, which one core cannot do as fast as the bus carries it.

They take their work from bare queues, since a pool's futures make a copy of 20 MB a quarter slower.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import cycle
from queue import SimpleQueue

from clinfer.runtime.memory import Array

_THREADS = 4
_PART_BYTES = 2 << 20  # large enough to hide a thread's wake-up, small enough to overlap with the bus
_PAGE = 4096

_Job = tuple[Array, Array, slice, SimpleQueue[slice]]


def _copy(target: Array, source: Array, part: slice, done: SimpleQueue[slice]) -> None:
    target[part] = source[part]
    done.put(part)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        _copy(*jobs.get())


@cache
def _copiers() -> list[SimpleQueue[_Job]]:
    queues = list[SimpleQueue[_Job]]()
    with suppress(RuntimeError):  # no thread starts during exit
        for jobs in [SimpleQueue[_Job]() for _ in range(_THREADS)]:
            threading.Thread(target=_serve, args=[jobs], name="clinfer-copy", daemon=True).start()
            queues.append(jobs)
    return queues


def _share(target: Array, source: Array, parts: list[slice], each: Callable[[slice], None]) -> None:
    done = SimpleQueue[slice]()
    for jobs, part in zip(cycle(_copiers()), parts):
        jobs.put((target, source, part, done))
    for _ in parts:
        each(done.get())


def copy_in_parts(target: Array, source: Array, each: Callable[[slice], None] = lambda _: None) -> None:
    """Both are bytes. `each` is called on this thread as soon as a part is whole."""
    if not (threads := len(_copiers())):
        target[:] = source
        each(slice(0, len(source)))
        return
    count = threads * max(len(source) // (threads * _PART_BYTES), 1)
    size = -(-len(source) // (count * _PAGE)) * _PAGE
    try:
        _share(target, source, [slice(at, at + size) for at in range(0, len(source), size)], each)
    except BaseException:  # wait for them, or they would write during the next run
        _share(target, source, [slice(0)] * threads, lambda _: None)
        raise
