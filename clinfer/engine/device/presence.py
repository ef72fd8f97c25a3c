"""Finds out whether a device exists without starting a driver, which would be of no use after a fork.

Another process looks, unless the cache remembers that the same wish was met before.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from clinfer.cache import drivers
from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.errors import ClinferError
from clinfer.runtime import devices
from clinfer.runtime.helpers import HelperEndedError, HelperProcess
from clinfer.runtime.process import can_start_python

_CHOOSING_VARIABLES = ("OCL_ICD_", "POCL_DEVICES", "RUSTICL_ENABLE", "CUDA_VISIBLE_DEVICES")


def fitting_device(wanted: str, mem: str) -> devices.Device:
    device = devices.choose_device(wanted)
    if mem == "image" and not device.info.has_images:
        raise ClinferError(f"{device.info.name} has no images: use --mem buffer")
    return device


def _key(wanted: str, mem: str) -> str:
    variables = {name: os.environ[name] for name in os.environ if name.startswith(_CHOOSING_VARIABLES)}
    return key_of("device exists", wanted, mem == "image", sorted(variables.items()))


def remember_device(wanted: str, mem: str, store: Store) -> None:
    if not store.read("notes", key := _key(wanted, mem)):
        store.write("notes", key, None)


@contextmanager
def checking_device(wanted: str, mem: str, store: Store | None) -> Iterator[None]:
    """Meanwhile the caller loads the model. If the check itself fails, the first run will say why."""
    helper = None
    if can_start_python() and not (store and store.read("notes", _key(wanted, mem))):
        with suppress(OSError):  # the system may allow no more processes
            helper = HelperProcess(_check, wanted, mem, store, stderr=subprocess.DEVNULL)
    with helper or nullcontext():
        yield
        with suppress(HelperEndedError, OSError):
            while helper:  # until it ends, or raises why the device is refused
                helper.receive()


def _check(wanted: str, mem: str, store: Store | None) -> Iterator[None]:
    drivers.settle(store)
    fitting_device(wanted, mem)
    if store:
        remember_device(wanted, mem, store)
    yield
