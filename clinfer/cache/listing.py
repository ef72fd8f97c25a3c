"""What the cache holds, and what each entry serves."""

from dataclasses import dataclass
from typing import Any

from clinfer.cache.store import File, Store

_LISTED = ("graphs", "plans", "weights", "programs")
_MOST_SHAPES = 8
_NAMELESS, _DAMAGED = "a model given as bytes", "nothing: damaged"


@dataclass(frozen=True)
class Row:
    kind: str
    bytes: int
    last_used: float  # seconds since 1970
    serves: str
    model: str | None = None  # None for what all models share


def shapes_text(inputs: dict[str, list[int]]) -> str:
    texts = [f"{name}={'x'.join(map(str, shape)) or 'scalar'}" for name, shape in inputs.items()]
    if len(texts) > _MOST_SHAPES:  # a decoder has two for each layer
        texts[_MOST_SHAPES // 2 :] = [f"and {len(texts) - _MOST_SHAPES // 2} more"]
    return " ".join(texts)


def _serves(kind: str, header: dict[str, Any]) -> str:
    if kind == "programs":
        return f"{len(header['kernels'])} kernels for any model, on {header['device']}"
    model = header["model"] or _NAMELESS
    if kind == "graphs":
        return str(model)
    options = header["options"]
    shapes = shapes_text({name: shape for name, shape, _ in header["inputs"]}) if kind == "plans" else ""
    choices = f"{options['precision']}, mem {options['mem']}, conv {options['conv']}"
    return f"{model} {shapes}".strip() + f", {choices}, on {header['device']}"


def _row(store: Store, file: File) -> Row:
    found = store.peek(file.kind, file.path.name)
    if not found:
        return Row(file.kind, file.size, file.used, _DAMAGED)
    model = None if file.kind == "programs" else found.header["model"] or _NAMELESS
    return Row(file.kind, file.size, file.used, _serves(file.kind, found.header), model)


def rows(store: Store) -> list[Row]:
    """The large entries one by one, most recently used first; then the rest, summed."""
    files = sorted(store.files(), key=lambda file: -file.used)
    listed = [_row(store, file) for file in files if file.kind in _LISTED and not file.is_draft]
    small = [file for file in files if file.kind != "drivers" and (file.kind not in _LISTED or file.is_draft)]
    for kind, group, serves in (
        ("drivers", [file for file in files if file.kind == "drivers"], "the drivers' own machine code"),
        ("indexes", small, "finding the entries above, and `cache warm`"),
    ):
        if group:
            listed.append(Row(kind, sum(file.size for file in group), group[0].used, serves))
    for path in store.tuning_files():
        status = path.stat()
        listed.append(Row("tunings", status.st_size, status.st_mtime, f"{path.stem[:-13]}; never evicted"))
    return listed


def by_model(entries: list[Row]) -> list[Row]:
    """A row for each model, then one for what they share. Tunings stay apart."""
    groups: dict[str | None, list[Row]] = {}
    for row in entries:
        if row.kind != "tunings":
            groups.setdefault(row.model, []).append(row)
    summed = []
    for model, group in sorted(groups.items(), key=lambda pair: pair[0] is None):
        plans, damaged = sum(x.kind == "plans" for x in group), sum(x.serves == _DAMAGED for x in group)
        counted = "1 plan" if plans == 1 else f"{plans} plans"
        serves = f"{model}, {counted}" if model else "kernels and indexes for any model"
        serves += f"; {damaged} damaged" if damaged else ""
        size, used = sum(x.bytes for x in group), max(x.last_used for x in group)
        summed.append(Row("model" if model else "shared", size, used, serves, model))
    return summed + [row for row in entries if row.kind == "tunings"]
