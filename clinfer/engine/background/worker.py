"""A process that works through a backlog, and leaves what it makes in the cache.

It takes its seat before it imports a library, so that others soon see that they need start no more.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from clinfer.cache import drivers
from clinfer.cache.backlog import Backlog
from clinfer.cache.store import Store
from clinfer.errors import DeviceError

if TYPE_CHECKING:
    from clinfer.runtime.devices import Device

# The first characters of tasks.
CALIBRATION, KERNEL, MEGAKERNEL = "0", "1", "2"
_FEWEST_KERNELS, _MOST_KERNELS = 2, 8  # in one program, which is lost if the process is stopped


class _LastingStore(Store):
    """A cache that is deleted meanwhile stays so."""

    def make_folder(self, folder: Path) -> None:
        os.stat(self.folder)
        super().make_folder(folder)


def _claim(backlog: Backlog, locks: ExitStack, workers: int) -> list[str]:
    """Ordinary kernels share a program, and any other task goes alone."""
    tasks, claimed = backlog.tasks(), list[str]()
    share = -(-sum(task[0] == KERNEL for task in tasks) // workers)
    for task in tasks:
        if claimed and (task[0] != KERNEL or claimed[0][0] != KERNEL):
            break
        if (lock := backlog.lock(task)) is not None:
            locks.callback(os.close, lock)
            claimed.append(task)
        if len(claimed) == min(max(share, _FEWEST_KERNELS), _MOST_KERNELS):
            break
    return claimed


def _compile(backlog: Backlog, device: "Device", tasks: list[str]) -> None:
    from clinfer.runtime.programs import BuildError, Programs

    kernels = dict(filter(None, map(backlog.content, tasks)))
    try:
        Programs(device, backlog.store, shares_work=False).prepare(kernels)
    except BuildError:
        if len(tasks) == 1:
            raise
        for task in tasks:  # to find the one at fault
            _do(backlog, device, [task])
        return
    if not device.info.is_cpu:  # a driver may compile again when it first meets a saved binary
        Programs(device, backlog.store).are_cached(kernels)
        drivers.seal()


def _do(backlog: Backlog, device: "Device", tasks: list[str]) -> None:
    fault = ""
    try:
        if tasks == [CALIBRATION]:
            from clinfer.engine.profile.calibration.record import calibrate

            if CALIBRATION in backlog:
                calibrate(device, backlog.store)
        else:
            _compile(backlog, device, tasks)
    except DeviceError as error:
        fault = str(error)
    for task in tasks:
        backlog.finish(task, fault)


def _opened(store: Store, driver: str, index: int) -> "Device":
    from clinfer.runtime.devices import choose_device
    from clinfer.runtime.programs import driver_key

    drivers.settle(store)
    if driver_key(device := choose_device(index)) != driver:
        raise DeviceError(f"device {index} is another one in this process")
    return device


def work(root: Path, driver: str, index: int, seat: str, workers: int) -> Iterator[None]:
    store = _LastingStore(root)
    backlog, has_worked = Backlog(store, driver), True
    # Once more after leaving its seat: whoever added a task just then has started nobody.
    while has_worked and (held := backlog.take_seat(seat)) is not None:
        seen = set[str]()
        while True:
            seen.update(backlog.tasks())
            with ExitStack() as locks:
                if not (tasks := _claim(backlog, locks, workers)):
                    break
                _do(backlog, _opened(store, driver, index), tasks)
        os.close(held)
        has_worked = not seen.issuperset(backlog.tasks())
    yield
