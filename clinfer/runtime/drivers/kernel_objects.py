"""Makes kernel objects without pyopencl's generated Python for calling them.

pyopencl writes that code for each kernel, and keeps it in a database in the user's home. It takes
longer than all the rest of a warm start's binding, and clinfer sets arguments one by one instead.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import pyopencl as cl
from pyopencl._cl import _Program

_making = threading.local()


@cache
def _defer_invokers() -> None:
    if "pyopencl.invoker" not in sys.modules:
        vars(cl)["_PYOPENCL_NO_CACHE"] = True  # or importing it opens the database
    invoker = vars(importlib.import_module("pyopencl.invoker"))
    generate = invoker["generate_enqueue_and_set_args"]

    def when_called(*arguments: Any, **keywords: Any) -> Any:
        if not getattr(_making, "ours", False):
            return generate(*arguments, **keywords)

        def deferred(index: int) -> Callable[..., Any]:
            return lambda *given, **named: generate(*arguments, **keywords)[index](*given, **named)

        return deferred(0), deferred(1)

    invoker["generate_enqueue_and_set_args"] = when_called


def make_kernel(program: _Program, name: str) -> cl.Kernel:
    _defer_invokers()
    _making.ours = True
    try:
        return cl.Kernel(program, name)
    finally:
        _making.ours = False


def scalar_setter(kernel: cl.Kernel, index: int, content: memoryview) -> Callable[[], None]:
    """`Kernel.set_arg` would first try every other kind of argument, each by a C++ exception."""
    return partial(cast(Any, kernel)._set_arg_buf, index, content)
