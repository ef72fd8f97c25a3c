"""Finds out whether a device exists without starting a driver, which would be of no use after a fork.

Another process looks, unless the cache remembers that the same wish was met before.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from clinfer.cache import drivers
from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.errors import ClinferError
from clinfer.runtime import devices
from clinfer.runtime.process import can_start_python, python_command

_CHOOSING_VARIABLES = ("OCL_ICD_", "POCL_DEVICES", "RUSTICL_ENABLE", "CUDA_VISIBLE_DEVICES")
_REFUSED = 3  # the status of a process whose output is the error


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
    command, pipe, process = python_command(__name__, "check"), subprocess.PIPE, None
    if can_start_python() and not (store and store.read("notes", _key(wanted, mem))):
        with suppress(OSError):  # the system may allow no more processes
            process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    if process is None:
        yield
        return
    with process:
        assert process.stdin is not None
        process.stdin.write(pickle.dumps((wanted, mem, store)))
        yield
        answer, _ = process.communicate()
    if process.returncode == _REFUSED and answer:
        raise pickle.loads(answer)


def check() -> None:
    wanted, mem, store = pickle.load(sys.stdin.buffer)
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # a driver may print
        drivers.settle(store)
        try:
            fitting_device(wanted, mem)
        except ClinferError as error:
            pickle.dump(error, answer)
            sys.exit(_REFUSED)
    if store:
        remember_device(wanted, mem, store)
