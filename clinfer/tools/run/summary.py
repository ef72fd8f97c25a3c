"""Describes a run's outputs, as data for `--json` and as lines for people."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.engine.feeds import shape_text
from clinfer.errors import InputError
from clinfer.files.arrays import Array
from clinfer.files.labels import Labels
from clinfer.ir.graph import Port

USUAL_TOP = 5
_MOST_VALUES = 10  # an output this small is shown whole
_MOST_ROWS = 8


def _number(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _numeric(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # bfloat16 and the like


def _statistics(array: Array) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if array.size <= _MOST_VALUES:
        facts["values"] = [_number(value) for value in array.flat]
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        array = array[finite]
        facts["not_finite"] = finite.size - array.size
    if array.size and array.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            mean = array.mean(dtype=np.float64)
        facts |= {"min": _number(array.min()), "max": _number(array.max()), "mean": _number(mean)}
    return facts


def _scores(array: Array) -> Array | None:
    """Rows of class scores. The classes lie along the last axis that is longer than one."""
    classes = next((size for size in reversed(array.shape[array.ndim > 1 :]) if size != 1), 1)
    return array.reshape(-1, classes) if array.size and array.ndim and array.dtype.kind in "iuf" else None


def _top(scores: Array, count: int, names: list[str] | None) -> list[list[dict[str, Any]]]:
    order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    return [
        [{"index": i, "score": _number(row[i])} | ({"label": names[i]} if names else {}) for i in best]
        for row, best in zip(scores, order.tolist())
    ]


def describe(
    arrays: Mapping[str, Array], top: int = 0, labels: Labels | None = None, ports: Sequence[Port] = ()
) -> list[dict[str, Any]]:
    """With labels, only the outputs that have as many classes are ranked. Without, a port may name them."""
    described, widths = [], []
    keys = {port.name: list(map(str, port.keys)) for port in ports if port.keys}
    for name, array in arrays.items():
        values = _numeric(array)
        entry = {"name": name, "shape": list(array.shape), "dtype": array.dtype.name, **_statistics(values)}
        if top and (name in keys or not keys) and (scores := _scores(values)) is not None:
            widths.append(scores.shape[1])
            names = labels.names(scores.shape[1]) if labels else keys.get(name)
            if names or not labels:
                entry["top"] = _top(scores, top, names)
        described.append(entry)
    if labels and not any("top" in entry for entry in described):
        counts = " or ".join(map(str, widths)) or "no"
        raise InputError(f"{labels.path} has {len(labels.lines)} labels, and the model has {counts} classes")
    return described


def _text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _class_text(entry: Mapping[str, Any]) -> str:
    name = f" ({entry['label']})" if entry.get("label") else ""
    return f"class {entry['index']}{name}: {_text(entry['score'])}"


def ranking_text(described: list[dict[str, Any]]) -> str:
    """Every ranked row, on one line."""
    return "; ".join(", ".join(map(_class_text, row)) for entry in described for row in entry.get("top", ()))


def lines(described: list[dict[str, Any]]) -> Iterator[str]:
    for entry in described:
        facts = [f"{key} {_text(entry[key])}" for key in ("min", "max", "mean") if key in entry]
        if "not_finite" in entry:
            facts.append(f"{entry['not_finite']} NaN or infinite")
        if "values" in entry and "top" not in entry:
            facts = [" ".join(map(_text, entry["values"])) or "empty"]
        yield f"{entry['name']}  {shape_text(entry['shape'])}  {entry['dtype']}  {', '.join(facts)}".rstrip()
        rows = entry.get("top", [])
        for number, row in enumerate(rows[:_MOST_ROWS]):
            if len(rows) > 1:
                yield f"  row {number}: {', '.join(map(_class_text, row))}"
            else:
                yield from (f"  {_class_text(ranked)}" for ranked in row)
        if len(rows) > _MOST_ROWS:
            yield f"  and {len(rows) - _MOST_ROWS} more rows, which --json gives"
