"""Kernel text for a storage that lies in several buffers, since it exceeds the limit of one allocation."""

from dataclasses import dataclass, replace

import numpy as np

from clinfer.errors import UnsupportedError
from clinfer.schedule.storage import Access, Storage, stored_type, value_type


class NoPointerError(UnsupportedError):
    def __init__(self, storage: Storage) -> None:
        super().__init__("its kernel needs in one allocation a tensor that exceeds the limit")
        self.storage = storage


@dataclass(frozen=True)
class SplitAccess:
    """Each load and store picks its buffer. A vector across two goes lane by lane."""

    storage: Storage
    parts: list[Access]
    start: str  # the kernel's text for `storage.start`
    functions: list[str]  # the kernel's, to which it adds

    @property
    def name(self) -> str:
        """What a kernel asks for that addresses the storage by itself."""
        raise NoPointerError(self.storage)

    @property
    def _step(self) -> int:
        return self.parts[0].storage.extent

    def _pointer_type(self, writes: bool) -> str:
        return f"__global {'' if writes else 'const '}{stored_type(self.storage.dtype)} *"

    def _define(self, result: str, kind: str, writes: bool, lines: list[str], further: str = "") -> str:
        """A function of the parts and `at`. Returns its name."""
        name = f"{kind}_of_{len(self.parts)}x{self._step}_{self.storage.dtype.name}"
        parts = "".join(f"{self._pointer_type(writes)}part{n}, " for n in range(len(self.parts)))
        body = "".join(f"    {line}\n" for line in lines)
        if (text := f"INLINE {result} {name}({parts}int at{further}) {{\n{body}}}\n") not in self.functions:
            self.functions.append(text)
        return name

    def _arguments(self, at: str) -> str:
        return f"{', '.join(part.name for part in self.parts)}, {self.start} + ({at})"

    def _locator(self, writes: bool) -> str:
        step, last = self._step, len(self.parts) - 1
        choices = "".join(f"at < {(n + 1) * step} ? part{n} + (at - {n * step}) : " for n in range(last))
        lines = [f"return {choices}part{last} + (at - {last * step});"]
        return self._define(self._pointer_type(writes), "target" if writes else "source", writes, lines)

    def _at(self, pointer: str) -> Access:
        return replace(self.parts[0], name=pointer, has_short_offsets=False)  # which need a named buffer

    def _vector(self, writes: bool, lanes: int, whole: str) -> tuple[list[str], list[Access]]:
        """Lines that end with `whole` unless the vector lies across two parts; and then each lane's place."""
        pointer, locator, step = self._pointer_type(writes), self._locator(writes), self._step
        parts = ", ".join(f"part{n}" for n in range(len(self.parts)))
        lines = [
            f"{pointer}first = {locator}({parts}, at);",
            f"const int left = {step} - at % {step};",
            f"if (left >= {lanes} || at >= {(len(self.parts) - 1) * step}) {{ {whole} }}",
            f"{pointer}next = {locator}({parts}, at + left);",
        ]
        return lines, [self._at(f"({n} < left ? first + {n} : next + ({n} - left))") for n in range(lanes)]

    def address(self, at: str, writes: bool = False) -> str:
        """Of elements that are known to lie in one part."""
        return f"{self._locator(writes)}({self._arguments(at)})"

    def load(self, at: str, lanes: int = 1, aligned: bool = False) -> str:
        if lanes == 1 or (aligned and lanes == 4):
            return self._at(self.address(at)).load("0", lanes, aligned)
        result, sign = value_type(self.storage.dtype, lanes), "-" if self.storage.dtype == np.bool_ else ""
        lines, places = self._vector(False, lanes, f"return {self._at('first').load('0', lanes)};")
        lines.append(f"return ({result})({', '.join(sign + place.load('0') for place in places)});")
        return f"{self._define(result, f'load{lanes}', False, lines)}({self._arguments(at)})"

    def store(self, at: str, value: str, lanes: int = 1, aligned: bool = False) -> str:
        if lanes == 1 or (aligned and lanes == 4):
            return self._at(self.address(at, writes=True)).store("0", value, lanes, aligned)
        lines, places = self._vector(True, lanes, f"{self._at('first').store('0', 'value', lanes)} return;")
        lines += [place.store("0", f"value.s{lane:x}") for lane, place in enumerate(places)]
        name = self._define(
            "void", f"store{lanes}", True, lines, f", {value_type(self.storage.dtype, lanes)} value"
        )
        return f"{name}({self._arguments(at)}, {value});"
