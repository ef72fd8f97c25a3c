"""Threads that share a large copy on the host, which one core cannot do as fast as the bus carries it.

They take their work from bare queues, since a pool's futures make a copy of 20 MB a quarter slower.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue

from clinfer.runtime.memory import Array
from clinfer.runtime.process import usable_cores

# Waking a thread takes 30 µs, one after the other, so more threads or smaller parts are slower.
_MOST_THREADS = 7
_LEAST_PART, _LARGEST_PART = 1 << 20, 4 << 20
_PAGE = 4096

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
def _copiers() -> list[SimpleQueue[_Job]]:
    queues = list[SimpleQueue[_Job]]()
    with suppress(RuntimeError):  # no thread starts during exit
        for jobs in [SimpleQueue[_Job]() for _ in range(min(usable_cores(), _MOST_THREADS) - 1)]:
            threading.Thread(target=_serve, args=[jobs], name="clinfer-copy", daemon=True).start()
            queues.append(jobs)
    return queues


def _share(own: _Task, *others: _Task) -> None:
    done = SimpleQueue[Exception | None]()
    for jobs, task in zip(_copiers(), others):
        jobs.put((task, done))
    own()
    for _ in others:
        if error := done.get():
            raise error


def copy_in_parts(target: Array, source: Array, each: Callable[[slice], None] = lambda _: None) -> None:
    """Both are bytes. The thread that has copied a part calls `each` with it."""
    threads = min(max(len(source) // _LEAST_PART, 1), len(_copiers()) + 1)
    count = threads * -(-len(source) // (threads * _LARGEST_PART))
    size = -(-len(source) // (count * _PAGE)) * _PAGE

    def copy(first: int) -> None:
        for at in range(first * size, len(source), threads * size):
            target[at : at + size] = source[at : at + size]
            each(slice(at, at + size))

    try:
        _share(*(partial(copy, thread) for thread in range(threads)))
    except BaseException:  # wait for them, or they would write during the next run
        _share(*[lambda: None] * threads)
        raise
