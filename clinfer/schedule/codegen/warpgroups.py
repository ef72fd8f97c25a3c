"""Writes Hopper's `wgmma`, which names every register of its sums.

Those are PTX's own, and `runtime/drivers/hopper.py` declares them. The compiler would move variables of its
own while they are in flight.
"""

from collections.abc import Sequence

_BAND = 64  # rows of one instruction
_PANEL = 64  # halves in a row of a tile
# For each type of A: the depth and types of the instruction, and its last operands.
_FORMS = {
    "f16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "s8": ("k32.s32.s8.s8", ""),
    "u8": ("k32.s32.u8.s8", ""),
    "tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0"),
    "weights": ("k16.f32.f16.f16", ", 1, 1, 1"),  # B has a row for each level
}


def _function(head: str, statements: list[str]) -> str:
    return f"INLINE void {head} {{\n" + "".join(f"    {line}\n" for line in statements) + "}\n"


def _registers(use: str, count: int, first: int = 0) -> list[str]:
    """If two stages grouped the same registers differently, ptxas would serialise all their products."""
    return [f"held_{use}_{first + at}" for at in range(count)]


def _multiplier(name: str, parts: Sequence[Sequence[str]], type_of_a: str, in_registers: bool) -> str:
    """It adds 32 bytes of depth to one part of the sums. Unless it `adds`, the product replaces them."""
    form, ending = _FORMS[type_of_a]
    a, operands = (
        ("{%2, %3, %4, %5}", '"r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)') if in_registers else ("%2", '"l"(a)')
    )
    statements = [
        f'if (part == {index}) asm volatile(SM_90A("{{ .reg .pred adds; setp.ne.b32 adds, %0, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}{form} {{{', '.join(sums)}}}, "
        f'{a}, %1, adds{ending}; }}") :: "r"(adds), "l"(b), {operands} : "memory");'
        for index, sums in enumerate(parts)
    ]
    return _function(
        f"{name}(int part, {'uint4' if in_registers else 'ulong'} a, ulong b, int adds)", statements
    )


def _taker(name: str, registers: Sequence[str], vector: str) -> str:
    takes = [
        f'asm volatile(SM_90A("mov.b32 %0, {x};") : "=r"(bits[{at}]));' for at, x in enumerate(registers)
    ]
    quad = "(uint4)(bits[4 * at], bits[4 * at + 1], bits[4 * at + 2], bits[4 * at + 3])"
    joins = f"UNROLL for (int at = 0; at < {len(registers) // 4}; at++) sums[at] = as_{vector}({quad});"
    return _function(f"{name}({vector} *sums)", [f"uint bits[{len(registers)}];", *takes, joins])


def _clear_and_take(sums: Sequence[str], vector: str) -> str:
    zeros = " ".join(f"mov.b32 {name}, 0;" for name in sums)
    return _function("clear_sums(void)", [f'asm volatile(SM_90A("{zeros}"));']) + _taker(
        "take_sums", sums, vector
    )


def product_functions(rows: int, cols: int, type_of_a: str) -> str:
    """`clear_sums`, `take_sums`, and `multiply_tiles`; or for f32, `multiply_highs` and `multiply_lows`."""
    bands = [_registers(f"sums{cols}", cols // 2, band * cols // 2) for band in range(rows // _BAND)]
    text = _clear_and_take([x for band in bands for x in band], "float4" if type_of_a[0] == "f" else "int4")
    if type_of_a != "f32":
        return text + _multiplier("multiply_tiles", bands, type_of_a, in_registers=False)
    text += _multiplier("multiply_highs", bands, "tf32", in_registers=True)
    return text + _multiplier("multiply_lows", bands, "bf16", in_registers=True)


def attention_functions(keys: int, width: int) -> str:
    """`multiply_keys` and `take_scores`; `multiply_values`, for a panel; and those of the sums."""
    scores, sums = _registers(f"scores{keys}", keys // 2), _registers(f"values{width}", width // 2)
    scaling = " ".join(f"mul.f32 {x}, {x}, %{at // 2 % 2};" for at, x in enumerate(sums))
    panels = [sums[at : at + _PANEL // 2] for at in range(0, len(sums), _PANEL // 2)]
    return (
        _multiplier("multiply_keys", [scores], "f16", in_registers=False)
        + _taker("take_scores", scores, "float4")
        + _multiplier("multiply_values", panels, "weights", in_registers=True)
        + _function("scale_sums(float2 by)", [f'asm volatile(SM_90A("{scaling}") :: "f"(by.x), "f"(by.y));'])
        + _clear_and_take(sums, "float4")
    )
