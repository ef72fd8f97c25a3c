"""`dataclasses.fields`, without its cost at every call."""

from dataclasses import fields, is_dataclass

_NAMES: dict[type, tuple[str, ...]] = {}


def member_names(kind: type) -> tuple[str, ...]:
    """Empty for a type that is no dataclass."""
    if (names := _NAMES.get(kind)) is None:
        names = _NAMES[kind] = tuple(member.name for member in fields(kind)) if is_dataclass(kind) else ()
    return names
