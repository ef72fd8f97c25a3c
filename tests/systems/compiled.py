"""What a GPU's compiler says of a kernel."""

import re
from dataclasses import dataclass, field

_SPECIAL = re.compile(r"\b(dpas|dp4a|v_wmma|v_mfma|v_dot4|ds_bpermute)")


@dataclass(frozen=True)
class Compiled:
    spills: bool  # or keeps a variable in scratch memory
    waves: int  # for each SIMD; 0 but for AMD's own compiler
    instructions: list[str]  # the special ones in its assembly
    summary: str
    cycles: dict[str, float] = field(default_factory=dict)  # Mali's, by unit, with each loop counted once

    @property
    def overhead(self) -> float:
        """Cycles of arithmetic on anything else, for each on the unit that multiplies."""
        return (self.cycles["cvt"] + self.cycles["sfu"]) / self.cycles["fma"]

    def __str__(self) -> str:
        cycles = ", ".join(f"{count:.1f} {unit}" for unit, count in self.cycles.items())
        cycles += f"; {self.overhead:.2f} for each fma" if self.cycles.get("fma") else ""
        return f"{'SPILLS, ' * self.spills}{self.summary}{cycles and '; cycles: '}{cycles}"


def special_instructions(assembly: str) -> list[str]:
    return sorted(set(_SPECIAL.findall(assembly)))
