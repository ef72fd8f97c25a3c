"""Writes Hopper's `wgmma`, which names every register of its sums.

Those are declared in PTX. The compiler would move variables of its own while they are in flight.
"""

_BAND = 64  # rows of one instruction
# For each type of A: the depth and types of the instruction, and its last operands.
_FORMS = {
    "f16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "s8": ("k32.s32.s8.s8", ""),
    "u8": ("k32.s32.u8.s8", ""),
    "tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0"),
}


def _function(head: str, statements: list[str]) -> str:
    return f"INLINE void {head} {{\n" + "".join(f"    {line}\n" for line in statements) + "}\n"


def _multiplier(name: str, bands: list[list[str]], type_of_a: str, in_registers: bool) -> str:
    """It multiplies one band by 32 bytes of depth. Unless it `adds`, the product replaces the sums."""
    form, ending = _FORMS[type_of_a]
    a, operands = (
        ("{%2, %3, %4, %5}", '"r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)') if in_registers else ("%2", '"l"(a)')
    )
    statements = [
        f'if (band == {index}) asm volatile(SM_90A("{{ .reg .pred adds; setp.ne.b32 adds, %0, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}{form} {{{', '.join(sums)}}}, "
        f'{a}, %1, adds{ending}; }}") :: "r"(adds), "l"(b), {operands} : "memory");'
        for index, sums in enumerate(bands)
    ]
    return _function(
        f"{name}(int band, {'uint4' if in_registers else 'ulong'} a, ulong b, int adds)", statements
    )


def warpgroup_functions(rows: int, cols: int, type_of_a: str) -> str:
    """`clear_sums`, `take_sums`, and `multiply_tiles`; or for f32, `multiply_highs` and `multiply_lows`."""
    bands = [[f"sum{band * cols // 2 + at}" for at in range(cols // 2)] for band in range(rows // _BAND)]
    names = [name for band in bands for name in band]
    zeros = " ".join(f"mov.b32 {name}, 0;" for name in names)
    takes = [f'asm volatile(SM_90A("mov.b32 %0, {x};") : "=r"(bits[{at}]));' for at, x in enumerate(names)]
    text = _function("clear_sums(void)", [f'asm volatile(SM_90A(".reg .b32 sum<{len(names)}>; {zeros}"));'])
    text += _function("take_sums(uint *bits)", takes)
    if type_of_a != "f32":
        return text + _multiplier("multiply_tiles", bands, type_of_a, in_registers=False)
    text += _multiplier("multiply_highs", bands, "tf32", in_registers=True)
    return text + _multiplier("multiply_lows", bands, "bf16", in_registers=True)
