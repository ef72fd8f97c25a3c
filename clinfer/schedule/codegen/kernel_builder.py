"""Assembles one launch: a source from `cl/`, its constants, its arguments and generated accessors."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cache, lru_cache

from clinfer.errors import UnsupportedError
from clinfer.ir.extent import exceeds, is_free, plain
from clinfer.plan.capabilities import MATRIX_UNITS
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.plan import STAGE_HEAD, vector_widths
from clinfer.resources import resource_folder
from clinfer.schedule.codegen.split_access import SplitAccess
from clinfer.schedule.memory import parts_of
from clinfer.schedule.storage import Access, Storage, stored_type
from clinfer.schedule.variants import VARIANTS

AS_TEXELS = None  # in place of whether a buffer is written: it is read through an image
_MOST_CACHED_BYTES = 2 << 20  # of a tensor that a CPU still finds in its cache, beside others


@cache
def kernel_file(name: str) -> str:
    (path,) = resource_folder("cl").glob(f"*/{name}.cl")
    return path.read_text(encoding="utf-8")


def shared_header(name: str) -> str:
    """A file that a program needs once, however many of its kernels ask for it."""
    guard = f"{name.upper()}_CL"
    return f"#ifndef {guard}\n#define {guard}\n{kernel_file(name)}#endif\n"


@lru_cache(maxsize=1024)
def _isolate(
    template: str, headers: tuple[str, ...], on_cpu: bool, text: str, uses_half: bool = False
) -> tuple[str, str]:
    """Name a kernel after its text, and rename or undefine all it declares, so that kernels concatenate."""
    shared = f"#define DEVICE_IS_CPU {int(on_cpu)}\n#define USES_HALF {int(uses_half and not on_cpu)}\n"
    shared += "".join(map(shared_header, headers))
    digest = hashlib.sha256((shared + text).encode()).hexdigest()[:16]
    declared = [template, *re.findall(r"^(?:INLINE|OUTLINED) [\w *]+?(\w+)\(", text, re.M)]
    declared += re.findall(r"^typedef .*?(\w+);\s*(?://.*)?$", text, re.M)
    renames = "".join(f"#define {name} {name}_{digest}\n" for name in dict.fromkeys(declared))
    macros = dict.fromkeys(declared + re.findall(r"^\s*#define (\w+)", text, re.M))
    return f"{template}_{digest}", shared + renames + text + "".join(f"#undef {name}\n" for name in macros)


@dataclass
class KernelBuilder:
    """A kernel is named like its file; see `entry.cl`. Helpers take `PARAMETERS`, and get `ARGUMENTS`."""

    template: str
    device: DeviceInfo
    includes: list[str] = field(default_factory=list)  # compiled anew for this kernel, before its source
    headers: list[str] = field(default_factory=lambda: ["common"])
    functions: list[str] = field(default_factory=list)
    macros: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, int] = field(default_factory=dict)
    accesses: dict[tuple[Storage, bool | None], Access] = field(
        default_factory=dict
    )  # by (storage, is written)
    splits: dict[tuple[Storage, bool], SplitAccess] = field(default_factory=dict)  # their parts are above
    groups: int = 0
    group_size: int = 1
    local_bytes: int = 0  # stated only where it may be too much for a megakernel
    can_be_stage: bool = False  # its layer is short enough for a megakernel
    can_be_cut: bool = True  # into launches of some groups each, since no group waits for another
    sub_group_size: int = 0  # that Intel's compiler must use
    whole_buffers: int = 0  # further memories, with no bases; any two memories may then be one

    def define(self, **constants: int | str) -> None:
        """Bake structure into the text."""
        for name, value in constants.items():
            self.macros[name] = value if isinstance(value, str) else str(int(value))

    def sizes(self, **extents: int) -> None:
        """Pass extents as int arguments, so that other shapes share the binary."""
        for name, value in extents.items():
            if not -(2**31) <= value < 2**31:
                raise UnsupportedError(f"its {name.replace('_', ' ')}, {value}, does not fit in 32 bits")
            self.scalars[name] = plain(value) if is_free(value) else int(value)

    def scalar_argument(self, value: int) -> str:
        """An unnamed int argument."""
        name = f"p{len(self.scalars)}"
        self.sizes(**{name: value})
        return name

    def has_pointer(self, storage: Storage) -> bool:
        """Whether it lies in one buffer, which a kernel may address by itself."""
        return not storage.is_image and not parts_of(storage, self.device)

    def access(self, storage: Storage, writes: bool = False) -> Access | SplitAccess:
        if not (parts := parts_of(storage, self.device)):
            return self._access_whole(storage, writes)
        if (storage, writes) not in self.splits:
            accesses = [self._access_whole(part, writes) for part in parts]
            start, self.can_be_stage = self.scalar_argument(storage.start), False
            self.splits[storage, writes] = SplitAccess(storage, accesses, start, self.functions)
        return self.splits[storage, writes]

    def _access_whole(self, storage: Storage, writes: bool | None) -> Access:
        if storage.is_image:
            self.use_header("image")
        fresh = Access(
            f"m{len(self.accesses)}", storage, self.device.is_cpu, self.device.capabilities.short_offsets
        )
        return self.accesses.setdefault((storage, writes), fresh)

    def reader(self, name: str, storage: Storage, lanes: int = 4, aligned: bool = True) -> None:
        """Define `LOAD_<name>(at)`."""
        self.macros[f"LOAD_{name}(at)"] = self.access(storage).load("at", lanes, aligned)

    def texel_reader(self, name: str, weights: Storage) -> None:
        """Define `LOAD_<name>(at)` for four aligned elements, which then come through the texture cache."""
        image, read = self._access_whole(weights, AS_TEXELS).name, "f" if weights.dtype.kind == "f" else "ui"
        self.macros[f"LOAD_{name}(at)"] = (
            f"read_image{read}({image}_memory, (int)(({image}_base + (at)) / 4))"
        )
        self.can_be_stage = False

    def writer(self, name: str, storage: Storage, lanes: int = 4) -> None:
        """Define `STORE_<name>(at, value)`, for aligned addresses."""
        statement = self.access(storage, writes=True).store("at", "(value)", lanes, aligned=True)
        self.macros[f"STORE_{name}(at, value)"] = statement.rstrip(";")

    def pointer(self, name: str, storage: Storage, writes: bool = False) -> None:
        """Define `<name>_POINTER`, for a buffer."""
        assert not storage.is_image
        self.macros[f"{name}_POINTER"] = self.access(storage, writes).name

    def runs(self, name: str, storage: Storage, run: int) -> None:
        """Define `<name>_AT(at)`: a pointer to `run` elements of a buffer, from a multiple of `run` on."""
        parts = parts_of(storage, self.device, run)
        access = self.access(storage)
        is_across = parts and parts[0].extent % run  # then asking for the one pointer fails
        self.macros[f"{name}_AT(at)"] = f"({f'{access.name} + (at)' if is_across else access.address('at')})"

    def prefetcher(self, name: str, storage: Storage, writes: bool = False, start: int | None = None) -> None:
        """For a buffer, define `PREFETCH_<name>(at)`, and `<name>_is_uncached`: whether that pays."""
        if not storage.is_image:
            at = "(at)" if start is None else f"{self.scalar_argument(start)} + (at)"
            hint = (
                f"PREFETCH({self.access(storage, writes).name} + {at})" if self.has_pointer(storage) else ""
            )
            self.macros[f"PREFETCH_{name}(at)"] = hint
            self.sizes(**{f"{name.lower()}_is_uncached": exceeds(storage.nbytes, _MOST_CACHED_BYTES)})

    def use_header(self, name: str) -> None:
        if name not in self.headers:
            self.headers.append(name)

    def use_subgroups(self, most: int) -> int:
        """Define `from_lane_xor` for up to `most` work-items, and return how many: SUB_GROUP."""
        can = self.device.capabilities
        self.define(SUB_GROUP=(width := min(can.subgroup_width, most)))
        if width > 1:
            self.includes.append("subgroups")
            self.define(**{f"SHUFFLE_{can.subgroups}": True})
            self.sub_group_size = can.subgroup_width if can.subgroups == "intel_shuffle" else 0
        return width

    def use_matrix_units(self) -> None:
        unit = self.device.capabilities.matrix
        self.includes.append("matrix_units")
        self.define(SUB_GROUP=(width := MATRIX_UNITS[unit].lanes))
        self.define(**{f"UNIT_{name}": name == unit for name in MATRIX_UNITS})
        self.sub_group_size = width if unit.startswith("dpas") else 0

    def use_dot_product(self) -> None:
        self.includes.append("dot_product")
        self.define(**{f"DOT_{self.device.capabilities.dot4}": True})

    def grid(self, groups: int, group_size: int) -> None:
        self.groups, self.group_size = groups, group_size
        self.define(GROUP_SIZE=group_size)

    def _text(self, parameters: list[str], entry: dict[str, str]) -> str:
        macros = self.macros | entry | {x.name: f"({x.name}_memory + {x.name}_base)" for x in self._buffers}
        macros["SHORT_OFFSETS"] = str(int(self.device.capabilities.short_offsets))
        macros["FEW_REGISTERS"] = str(int(self.device.traits.registers <= 96))
        macros["PARAMETERS"] = ", ".join(parameters)
        macros["ARGUMENTS"] = ", ".join(parameter.split()[-1].lstrip("*") for parameter in parameters)
        early = [
            "entry",
            *(name for name in self.includes if name == "vector_math"),
        ]  # generated code calls it
        late = [name for name in self.includes if name not in early] + [self.template]
        text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return text + "".join([*map(kernel_file, early), *self.functions, *map(kernel_file, late)])

    @property
    def _buffers(self) -> list[Access]:
        return [access for access in self.accesses.values() if not access.storage.is_image]

    def _parameters(self, qualifier: str) -> tuple[list[str], list[str]]:
        """The memories; and each buffer's base, then the words."""
        memories = []
        for (storage, writes), access in self.accesses.items():
            if storage.is_image:
                memories.append(f"__{'write' if writes else 'read'}_only image2d_t {access.name}")
            elif writes is AS_TEXELS:
                memories.append(f"__read_only image1d_buffer_t {access.name}_memory")
            else:
                element = stored_type(storage.dtype) if writes else f"const {stored_type(storage.dtype)}"
                memories.append(f"__global {element} *{qualifier} {access.name}_memory")
        memories += [f"__global char *whole{index}" for index in range(self.whole_buffers)]
        bases = [f"uint {access.name}_base" for access in self._buffers]
        return memories, bases + [f"int {name}" for name in self.scalars]

    def source(self) -> tuple[str, str]:
        """The kernel's name and text."""
        memories, scalars = self._parameters("" if self.whole_buffers else "restrict")
        widths = vector_widths(len(scalars))
        nbytes = 8 * len(memories) + 4 * sum(widths)
        if nbytes > self.device.max_parameters:
            raise UnsupportedError(
                f"it needs {nbytes} bytes of arguments; the limit is {self.device.max_parameters}"
            )
        vectors = [f"int{width} scalars{index}" for index, width in enumerate(widths)]
        is_outlined = self.device.quirks.compiles_at_launch and self.device.is_cpu and self.group_size == 1
        sub_groups = f"__attribute__((intel_reqd_sub_group_size({self.sub_group_size})))"
        entry = {
            "PACKED_PARAMETERS": ", ".join(memories + vectors),
            "UNPACKING": "; ".join(
                f"const {s} = scalars{i // 16}.s{i % 16:x}" for i, s in enumerate(scalars)
            ),
            "IS_OUTLINED": str(int(is_outlined and VARIANTS[self.template].is_plain)),
            "GROUPS_BEFORE": "groups_before" if "groups_before" in self.scalars else "0",
            "ATTRIBUTES": sub_groups if self.sub_group_size else "",
        }
        text = self._text(memories + scalars, entry)
        return _isolate(
            self.template, tuple(self.headers), self.device.is_cpu, text, self.device.capabilities.half
        )

    def stage_source(self) -> tuple[str, str]:
        """As a function that a megakernel calls for each work-group, with arguments from a table."""
        memories, scalars = self._parameters("")
        lines = [
            f"{memory} = ({memory.rpartition(' ')[0]})stage.memories[stage.words[{at}]]"
            for at, memory in enumerate(memories, STAGE_HEAD)
        ]
        lines += [
            f"const {s} = stage.words[{at}]" for at, s in enumerate(scalars, STAGE_HEAD + len(memories))
        ]
        entry = {"IS_STAGE": "1", "UNPACKING": "; ".join(lines)}
        entry["ACQUIRING_FENCE"] = str(int(self.device.capabilities.acquiring_fence))
        text = self._text(self._parameters("restrict")[0] + scalars, entry)
        if "Shared;" not in text:
            text = "typedef int Shared;\n" + text
        name, source = _isolate(
            self.template, (*self.headers, "stages"), self.device.is_cpu, text, self.device.capabilities.half
        )
        return name, f"#ifndef HAS_{name}\n#define HAS_{name}\n{source}#endif\n"
