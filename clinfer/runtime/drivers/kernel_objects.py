"""Makes kernel objects without pyopencl's generated Python for calling them.

pyopencl writes that code for each kernel, and keeps it in a database in the user's home. It takes longer than
all the rest of a warm start's binding, and clinfer sets arguments one by one instead. So while one of our
kernels is made, a stand-in takes the generator's place. Anyone else who meets it gets the real members.
"""

import importlib
import sys
import threading
from types import ModuleType
from typing import Any

import pyopencl as cl

from clinfer.runtime.drivers.private_calls import Program

_MODULE, _GENERATOR = "pyopencl.invoker", "generate_enqueue_and_set_args"
_lock = threading.RLock()


class _StandIn(ModuleType):
    real: ModuleType | None = None
    is_in_place = False

    def leave(self) -> None:
        if self.is_in_place:
            self.is_in_place = False
            if self.real:
                sys.modules[_MODULE] = self.real
            else:
                del sys.modules[_MODULE]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        with _lock:  # another thread waits here until the stand-in has left
            if self.is_in_place and name == _GENERATOR:
                return lambda *_, **__: (None, None)
            self.leave()
        return getattr(importlib.import_module(_MODULE), name)


def make_kernel(program: Program, name: str) -> cl.Kernel:
    with _lock:
        stand_in = _StandIn(_MODULE)
        stand_in.real, stand_in.is_in_place = sys.modules.get(_MODULE), True
        try:
            sys.modules[_MODULE] = stand_in
            return cl.Kernel(program, name)
        finally:
            stand_in.leave()
