"""Compiles kernels, many to a program, and none twice: not in this process, nor after it."""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast
from weakref import WeakSet

import pyopencl as cl

from clinfer.cache import drivers
from clinfer.cache.digests import key_of
from clinfer.cache.store import Store
from clinfer.errors import ClinferError, DeviceError
from clinfer.runtime.devices import Device
from clinfer.runtime.drivers import hopper
from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.drivers.compilers import Compilers, useful_processes
from clinfer.runtime.drivers.direct import generate_code
from clinfer.runtime.drivers.embedded_pocl import best_target, processor_flags
from clinfer.runtime.drivers.kernel_objects import make_kernel
from clinfer.runtime.drivers.precautions import children_deaf_to_ctrl_c, require_memory
from clinfer.runtime.drivers.private_calls import Program, RefusedError, build_program

_MOST_KERNELS = 16  # in one program, so that progress shows and Ctrl-C is heard
_SHARED_KERNELS = 2  # in one program, when several processes compile
_FEWEST_TO_SHARE = 6  # kernels; fewer are done before another process has started
_COMPILER_MIB, _EMBEDDED_COMPILER_MIB = 128, 400  # the embedded PoCL's first program takes 345
_COMPILER_VARIABLES = (
    "POCL_EXTRA_BUILD_FLAGS",
    "POCL_WORK_GROUP_METHOD",
    "POCL_LLVM_CPU_NAME",
    "POCL_PREGION_VALUE_REMAT",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
    "OCLGRIND_BUILD_OPTIONS",
)

progress = logging.getLogger("clinfer.compile")
_in_use: "WeakSet[Programs]" = WeakSet()  # of the open sessions that have run


class BuildError(DeviceError):
    """The driver's compiler refused a program."""


class NotCachedError(ClinferError):
    """Compiling is needed, and was forbidden."""


def is_megakernel(name: str) -> bool:
    return name.startswith("chain_")


def driver_key(device: Device) -> str:
    """Stands for all that a binary depends on, besides its source."""
    info = device.info
    return key_of(
        [info.name, info.vendor, info.version, info.driver, info.platform, info.platform_version],
        # The embedded PoCL gives one name to all the processors that it does not know.
        best_target(processor_flags()) if info.quirks.is_embedded else info.vector_width,
        device.info.quirks.build_options.decode(),
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
    )


def compile_source(device: Device, source: str) -> Program:
    if device.info.quirks.is_embedded and shutil.which("ld") is None:
        raise DeviceError("the embedded PoCL needs the system linker `ld`: install binutils")
    require_memory(_EMBEDDED_COMPILER_MIB if device.info.quirks.is_embedded else _COMPILER_MIB, "compiling")
    try:
        program = build_program(device.context, device.info.quirks.build_options, source)
        if hopper.MARK not in source:
            return program
        (ptx,) = cast(list[bytes], program.get_info(cl.program_info.BINARIES))
        if hopper.MARK.encode() not in ptx:
            raise RefusedError("its binary is not PTX with comments")
        return build_program(device.context, device.info.quirks.build_options, hopper.uncovered(ptx))
    except (RefusedError, cl.Error) as error:
        raise BuildError(f"{device.info.name} could not compile a kernel: {str(error)[:2000]}") from None


def _has_kernels(program: Program, names: Iterable[str]) -> bool:
    """A driver may accept a binary, and then find no kernel in it."""
    try:
        for name in names:
            make_kernel(program, name)
    except cl.Error:
        return False
    return True


def split_programs(kernels: Mapping[str, str], most: int) -> list[list[str]]:
    """The kernels of each program, `most` at most. Long sources are dealt evenly; megakernels go alone."""
    by_length = sorted(kernels, key=lambda name: (len(kernels[name]), name))
    names = [name for name in by_length if not is_megakernel(name)]
    count = -(-len(names) // most)
    return [[name] for name in reversed(by_length) if is_megakernel(name)] + [
        names[start::count] for start in range(count)
    ]


class Programs(KeptInChild):
    """The compiled kernels of one device, by name."""

    def __init__(
        self, device: Device, store: Store | None = None, may_compile: bool = True, shares_work: bool = True
    ) -> None:
        self.device, self._store, self._may_compile = device, store, may_compile
        self._shares_work = shares_work
        self.compiled = 0  # programs built from source
        self.saves = True  # off while tuning, whose candidates would fill the cache
        self._holding: dict[str, Program] = {}
        self._loaded: dict[str, Program] = {}  # by their keys in the cache
        self._driver = driver_key(device) if store else None
        self._compilers: Compilers | None = None

    @contextmanager
    def sharing_work(self) -> Iterator[None]:
        """Meanwhile other processes compile too, on a device where that helps."""
        if (
            self._compilers
            or not self._shares_work
            or not (count := useful_processes(info := self.device.info))
        ):
            yield
            return
        self._compilers = Compilers(self.device.handle, info, info.quirks.build_options, count)
        try:
            yield
        finally:
            self._compilers.close()
            self._compilers = None

    def prepare(
        self, kernels: Mapping[str, str], compiling: AbstractContextManager[None] | None = None
    ) -> None:
        """`compiling` is entered only if something must be built from source."""
        if not (missing := self.missing(kernels)):
            return
        if self._store:
            self._load(self._store, missing)
        if missing := self.missing(missing):
            with compiling or nullcontext():
                self._compile(missing)
        drivers.seal()

    def load_cached(self, kernels: Mapping[str, str], store: Store | None = None) -> dict[str, str]:
        """From its own cache, or else from another. Returns those that are still missing."""
        for each in filter(None, dict.fromkeys([self._store, store])):
            self._load(each, self.missing(kernels))
        return self.missing(kernels)

    def are_cached(self, kernels: Mapping[str, str]) -> bool:
        return not self.load_cached(kernels)

    def adopt(self, other: "Programs") -> None:
        """Use its kernels too. What it has compiled counts here, and only once."""
        self._holding.update(other._holding)
        self.compiled, other.compiled = self.compiled + other.compiled, 0

    def note_use(self) -> None:
        _in_use.add(self)

    def kernel(self, name: str) -> cl.Kernel:
        """A new kernel object, so that its arguments need setting only once."""
        return make_kernel(self._holding[name], name)

    @property
    def is_one_of_several(self) -> bool:
        """Whether this is on a CPU, in a program that uses other models too."""
        return self.device.info.is_cpu and len(_in_use) > 1

    def release(self) -> None:
        _in_use.discard(self)
        self._holding.clear()
        self._loaded.clear()

    def missing(self, kernels: Mapping[str, str]) -> dict[str, str]:
        return {name: source for name, source in kernels.items() if name not in self._holding}

    def _kernel_key(self, name: str, source: str) -> str:
        self._driver = self._driver or driver_key(self.device)
        return key_of(self._driver, name, source)

    def _load(self, store: Store, kernels: Mapping[str, str]) -> None:
        """Each kernel's entry names a program that holds it, whichever model that was built for."""
        names_by_program: dict[str, list[str]] = {}
        for name, source in kernels.items():
            if found := store.read("kernels", self._kernel_key(name, source)):
                names_by_program.setdefault(found.header, []).append(name)
        for key, names in names_by_program.items():
            if program := self._load_program(store, key, names):
                self._loaded[key] = program
                self._holding.update(dict.fromkeys(names, program))

    def _load_program(self, store: Store, key: str, names: Collection[str]) -> Program | None:
        if program := self._loaded.get(key):
            return program if _has_kernels(program, names) else None
        found = store.read("programs", key)
        return self._from_binary(bytes(found.payload), names) if found else None

    def _from_binary(self, binary: bytes, names: Collection[str]) -> Program | None:
        try:
            program = build_program(self.device.context, self.device.info.quirks.build_options, binary)
        except RefusedError:
            return None
        return program if _has_kernels(program, names) else None

    def _compile(self, kernels: Mapping[str, str]) -> None:
        if not self._may_compile:
            raise NotCachedError(
                f"the cache lacks {len(kernels)} of the model's kernels, and --require-cache forbids "
                "compiling: run `clinfer cache warm` with the same options and shapes"
            )
        progress.info("compiling %d kernels", len(kernels), extra={"kernels": len(kernels)})
        is_much = len(kernels) >= _FEWEST_TO_SHARE or sum(map(is_megakernel, kernels)) > 1
        with self.sharing_work() if is_much else nullcontext():
            for names, program in self._build_all(kernels):
                self.compiled += 1
                self._holding.update(dict.fromkeys(names, program))
                if self._store and self.saves:
                    self._save(self._store, {name: kernels[name] for name in names}, program)
                done = len(kernels) - len(self.missing(kernels))
                progress.info(
                    "compiled %d of %d kernels", done, len(kernels), extra={"kernels": len(kernels)}
                )

    def _build_all(self, kernels: Mapping[str, str]) -> Iterator[tuple[list[str], Program]]:
        most = _SHARED_KERNELS if self._compilers else _MOST_KERNELS
        if self._compilers and self.device.info.is_cpu:  # where each program costs as much as two kernels
            most = min(-(-len(kernels) // (self._compilers.count + 1)), _MOST_KERNELS)
        groups = split_programs(kernels, most)
        sources = ["\n".join(kernels[name] for name in names) for names in groups]
        answers = self._compilers.share(sources) if self._compilers else enumerate([None] * len(sources))
        for index, binary in answers:
            if binary and hopper.MARK in sources[index]:
                binary = hopper.uncovered(binary)
            program = self._from_binary(binary, groups[index]) if binary else None
            yield groups[index], program or self._build(sources[index])

    def _build(self, source: str) -> Program:
        with children_deaf_to_ctrl_c():
            program = compile_source(self.device, source)
            if self.device.info.quirks.compiles_at_launch:
                generate_code(program)
        return program

    def _save(self, store: Store, kernels: Mapping[str, str], program: Program) -> None:
        try:
            for name in kernels:  # some drivers finish compiling only now
                make_kernel(program, name)
            (binary,) = cast(list[bytes], program.get_info(cl.program_info.BINARIES))
        except cl.Error as error:
            store.complain(f"the driver gave no binary: {error}")
            return
        keys = [self._kernel_key(name, source) for name, source in kernels.items()]
        key = key_of(keys)
        store.write("programs", key, {"device": self.device.info.name, "kernels": list(kernels)}, [binary])
        for kernel_key in keys:
            store.write("kernels", kernel_key, key)
