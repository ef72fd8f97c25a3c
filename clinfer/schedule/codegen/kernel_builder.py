"""Assembles one launch: a source from `cl/`, its constants, its arguments and generated accessors."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cache, lru_cache

from clinfer.errors import UnsupportedError
from clinfer.ir.extent import is_free, plain
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.plan import vector_widths
from clinfer.resources import resource_folder
from clinfer.schedule.storage import Access, Storage, stored_type


@cache
def kernel_file(name: str) -> str:
    return (resource_folder("cl") / f"{name}.cl").read_text(encoding="utf-8")


def shared_header(name: str) -> str:
    """A file that a program needs once, however many of its kernels ask for it."""
    guard = f"{name.upper()}_CL"
    return f"#ifndef {guard}\n#define {guard}\n{kernel_file(name)}#endif\n"


@lru_cache(maxsize=1024)
def _isolate(template: str, headers: tuple[str, ...], on_cpu: bool, text: str) -> tuple[str, str]:
    """Name a kernel after its text, and rename or undefine all it declares, so that kernels concatenate."""
    shared = f"#define DEVICE_IS_CPU {int(on_cpu)}\n" + "".join(map(shared_header, headers))
    digest = hashlib.sha256((shared + text).encode()).hexdigest()[:16]
    declared = [template, *re.findall(r"^INLINE [\w *]+?(\w+)\(", text, re.M)]
    declared += re.findall(r"^typedef .*?(\w+);\s*(?://.*)?$", text, re.M)
    renames = "".join(f"#define {name} {name}_{digest}\n" for name in dict.fromkeys(declared))
    macros = dict.fromkeys(declared + re.findall(r"^\s*#define (\w+)", text, re.M))
    return f"{template}_{digest}", shared + renames + text + "".join(f"#undef {name}\n" for name in macros)


@dataclass
class KernelBuilder:
    """The source's kernel is named like its file, and takes `PARAMETERS`; helpers pass `ARGUMENTS` on."""

    template: str
    device: DeviceInfo
    includes: list[str] = field(default_factory=list)  # compiled anew for this kernel, before its source
    headers: list[str] = field(default_factory=lambda: ["common"])
    functions: list[str] = field(default_factory=list)
    macros: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, int] = field(default_factory=dict)
    accesses: dict[tuple[Storage, bool], Access] = field(default_factory=dict)  # by (storage, is written)
    groups: int = 0
    group_size: int = 1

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

    def access(self, storage: Storage, writes: bool = False) -> Access:
        if storage.is_image:
            self.use_header("image")
        fresh = Access(f"m{len(self.accesses)}", storage, self.device.is_cpu)
        return self.accesses.setdefault((storage, writes), fresh)

    def reader(self, name: str, storage: Storage, lanes: int = 4, aligned: bool = True) -> None:
        """Define `LOAD_<name>(at)`."""
        self.macros[f"LOAD_{name}(at)"] = self.access(storage).load("at", lanes, aligned)

    def writer(self, name: str, storage: Storage, lanes: int = 4) -> None:
        """Define `STORE_<name>(at, value)`, for aligned addresses."""
        statement = self.access(storage, writes=True).store("at", "(value)", lanes, aligned=True)
        self.macros[f"STORE_{name}(at, value)"] = statement.rstrip(";")

    def pointer(self, name: str, storage: Storage, writes: bool = False) -> None:
        """Define `<name>_POINTER`, for a buffer."""
        assert not storage.is_image
        self.macros[f"{name}_POINTER"] = self.access(storage, writes).name

    def use_header(self, name: str) -> None:
        if name not in self.headers:
            self.headers.append(name)

    def grid(self, groups: int, group_size: int) -> None:
        self.groups, self.group_size = groups, group_size
        self.define(GROUP_SIZE=group_size)

    def source(self) -> tuple[str, str]:
        """The kernel's name and text. Its arguments are the memories, each buffer's base, then the words."""
        parameters, bases, macros = [], [], dict(self.macros)
        for (storage, writes), access in self.accesses.items():
            if storage.is_image:
                parameters.append(f"__{'write' if writes else 'read'}_only image2d_t {access.name}")
            else:
                constness = "" if writes else "const "
                parameters.append(
                    f"__global {constness}{stored_type(storage.dtype)} *restrict {access.name}_memory"
                )
                bases.append(f"uint {access.name}_base")
                macros[access.name] = f"({access.name}_memory + {access.name}_base)"
        scalars = bases + [f"int {name}" for name in self.scalars]
        widths = vector_widths(len(scalars))
        nbytes = 8 * len(parameters) + 4 * sum(widths)
        if nbytes > self.device.max_parameters:
            raise UnsupportedError(
                f"it needs {nbytes} bytes of arguments; the limit is {self.device.max_parameters}"
            )
        packed = parameters + [f"int{width} scalars{index}" for index, width in enumerate(widths)]
        unpacking = "".join(f" const {s} = scalars{i // 16}.s{i % 16:x};" for i, s in enumerate(scalars))
        parameters += scalars
        macros["PARAMETERS"] = ", ".join(parameters)
        macros["ARGUMENTS"] = ", ".join(parameter.split()[-1] for parameter in parameters)
        text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        early = [name for name in self.includes if name == "vector_math"]  # generated functions call it
        late = [name for name in self.includes if name not in early] + [self.template]
        text += "".join([*map(kernel_file, early), *self.functions, *map(kernel_file, late)])
        head = f"void {self.template}(PARAMETERS) {{"
        assert head in text
        text = text.replace(head, f"void {self.template}({', '.join(packed)}) {{{unpacking}")
        return _isolate(self.template, tuple(self.headers), self.device.is_cpu, text)
