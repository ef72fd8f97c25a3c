"""Where a value is kept, and the kernel text that reads and writes it there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from clinfer.dtypes import FLOAT8_NAMES
from clinfer.ir.expr import FLOAT16
from clinfer.ir.tensor import Array, DType

_C_TYPES = {
    **{"bool": "uchar", "float16": "half", "float32": "float", "float64": "double"},
    **{"int8": "char", "int16": "short", "int32": "int", "int64": "long"},
    **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong"},
    "bfloat16": "ushort",  # only loaded, stored and bit-cast
    **dict.fromkeys(FLOAT8_NAMES.values(), "uchar"),  # likewise
}


@dataclass(eq=False)
class Storage:
    """`role` is that of an `Allocation`, or constants: weights that depend on the input shapes."""

    role: str
    dtype: DType  # as stored
    extent: int  # elements
    shift: int = 0  # an image's rows hold 1 << shift texels
    key: str = ""  # identifies the content of weights and constants, or names a state's slot
    content: Callable[[], Array] | None = None
    start: int = 0  # elements into a state's slot
    parts: list["Storage"] = field(default_factory=list)  # see `memory.parts_of`
    whole: "Storage | None" = None  # of a first part

    @property
    def is_image(self) -> bool:
        return self.role == "image"

    @property
    def is_half(self) -> bool:
        return self.dtype == FLOAT16

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize


@cache
def is_supported_type(dtype: DType) -> bool:
    return dtype.name in _C_TYPES


@cache
def stored_type(dtype: DType) -> str:
    return _C_TYPES[dtype.name]


@cache
def value_type(dtype: DType, lanes: int = 1) -> str:
    """The C type in which values are computed. A bool is 0 or 1, and a vector of them 0 or -1."""
    name = {"bool": "int", "float16": "float"}.get(dtype.name) or _C_TYPES[dtype.name]
    return name if lanes == 1 else f"{name}{lanes}"


@dataclass(frozen=True)
class Access:
    """A storage as one kernel knows it. `aligned` promises an address that is a multiple of four."""

    name: str
    storage: Storage
    on_cpu: bool
    has_short_offsets: bool = False

    def address(self, at: str) -> str:
        if not self.has_short_offsets:
            return f"{self.name} + ({at})"
        size = self.storage.dtype.itemsize
        offset = f"({self.name}_base + (uint)({at})) * {size}u"
        return (
            f"(__global {stored_type(self.storage.dtype)} *)((__global char *){self.name}_memory + {offset})"
        )

    @property
    def _has_loose_vectors(self) -> bool:
        """See `cl/include/common.cl`."""
        return self.on_cpu and self.storage.dtype.itemsize <= 4

    def load(self, at: str, lanes: int = 1, aligned: bool = False) -> str:
        name, storage = self.name, self.storage
        if storage.is_image:
            function = (
                "image_element" if lanes == 1 else f"image_{'texels' if aligned else 'elements'}{lanes}"
            )
            return f"{function}({name}, {storage.shift}, {at})"
        if lanes == 1:
            return f"vload_half(0, {self.address(at)})" if storage.is_half else f"{name}[{at}]"
        pointer = self.address(at)
        if aligned and not self.on_cpu and storage.dtype != np.bool_:
            quads = [f"{pointer} + {lane}" if lane else pointer for lane in range(0, lanes, 4)]
            form = (
                "load_halves4({})"
                if storage.is_half
                else f"*(__global const {value_type(storage.dtype, 4)} *)({{}})"
            )
            return f"(({value_type(storage.dtype, lanes)})({', '.join(form.format(quad) for quad in quads)}))"
        if self.on_cpu and storage.is_half:
            return f"load_loose_halves{lanes}({pointer})"
        if self._has_loose_vectors:
            loaded = f"LOAD_VECTOR({stored_type(storage.dtype)}, {lanes}, __global, {pointer})"
        else:
            loaded = f"vload{'_half' if storage.is_half else ''}{lanes}(0, {pointer})"
        return f"(convert_int{lanes}({loaded}) != 0)" if storage.dtype == np.bool_ else loaded

    def store(self, at: str, value: str, lanes: int = 1, aligned: bool = False) -> str:
        """A statement. `aligned` here promises a multiple of `lanes`. Images take only whole texels."""
        name, storage = self.name, self.storage
        if storage.is_image:
            assert lanes == 4 and aligned
            texel = f"nearest_halves({value})" if storage.is_half else value
            return f"write_imagef({name}, texel_of({storage.shift}, {at}), {texel});"
        pointer = self.address(at)
        if lanes == 1:
            return f"vstore_half({value}, 0, {pointer});" if storage.is_half else f"{name}[{at}] = {value};"
        if storage.is_half:
            if self.on_cpu:
                return f"store_loose_halves{lanes}({value}, {pointer});"
            if aligned:
                return f"store_halves{lanes}({value}, {pointer});"
            return f"vstore_half{lanes}({value}, 0, {pointer});"
        if aligned and not self.on_cpu:
            return f"*(__global {value_type(storage.dtype, lanes)} *)({pointer}) = {value};"
        if self._has_loose_vectors:
            return f"STORE_VECTOR({stored_type(storage.dtype)}, {lanes}, __global, {pointer}, {value});"
        return f"vstore{lanes}({value}, 0, {pointer});"
