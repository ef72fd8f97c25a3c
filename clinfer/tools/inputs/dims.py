"""The lists and ranges that `--dim` takes in `cache warm` and `bench`."""

from collections.abc import Sequence
from itertools import product

from clinfer.errors import InputError


def alternatives(flags: Sequence[str] | None, has_lists: bool = False) -> list[list[str]]:
    """Flags that repeat a name, or list several values, are alternatives: every combination of them."""
    by_name: dict[str, dict[str, None]] = {}
    for flag in flags or ():
        name, sign, text = flag.rpartition("=")
        values = text.split(",") if has_lists else [text]
        by_name.setdefault(name, {}).update(dict.fromkeys(name + sign + value.strip() for value in values))
    return [list(chosen) for chosen in product(*by_name.values())]


def split_ranges(flags: Sequence[str]) -> tuple[list[str], dict[str, range]]:
    """The flags that give one size, and by name the sizes of those like `n=1:512` or `n=32:960:32`."""
    single, ranges = [], {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        if ":" not in text:
            single.append(flag)
            continue
        parts = text.split(":")
        if not name or len(parts) > 3 or not all(part.isdecimal() and len(part) < 19 for part in parts):
            raise InputError(f"--dim: {flag!r} is no range such as n=1:512, or n=32:960:32 with a step")
        first, last, step = [*map(int, parts), 1][:3]
        if first > last or not step:
            raise InputError(f"--dim: the range {flag!r} holds no size")
        ranges[name] = range(first, last + 1, step)
    return single, ranges


def dim_flags(names: Sequence[str], sizes: Sequence[int]) -> list[str]:
    return [f"{name}={size}" for name, size in zip(names, sizes)]
