"""Rewrites the table at the end of docs/operators.md:  python -m generators.operator_table"""

from collections import defaultdict
from pathlib import Path

from onnx import defs

from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.loader import LATEST_OPSET, OLDEST_OPSET
from clinfer.ops.registry import OPERATORS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
MARK = "<!-- The rest is written by `make operator-table`. -->\n"
PLACES = {
    "device": "Device, or folded away",
    "sequence": "Arranges tensors, computes nothing",
    "loop": "Body on the device, one run a trip",
    "host": "Host",
    "random": "Host",
    "function": "Device, as its function body",
    None: "**Not supported**",
}
# They take sequences, yet their work is the device's; or the other way round.
ROLES = {"ConcatFromSequence": "device", "Identity": "device", "SequenceConstruct": "sequence"}


def table():
    schemas = defaultdict(list)
    for schema in defs.get_all_schemas_with_history():
        if schema.since_version <= LATEST_OPSET:
            schemas[schema.domain, schema.name].append(schema)
    rows = defaultdict(list)
    for domain, op in sorted(schemas.keys() | {key for key in OPERATORS if key[0] != ENGINE_DOMAIN}):
        known, versions, name = schemas[domain, op], OPERATORS.get((domain, op)), op
        if versions:
            role, since = ROLES.get(op, versions[-1].role), min(version.since for version in versions)
            if not domain and since > max(OLDEST_OPSET, min((s.since_version for s in known), default=since)):
                name += f" (from opset {since})"
        else:
            role = (
                "function" if any(s.has_function or s.has_context_dependent_function for s in known) else None
            )
        rows[domain, list(PLACES.values()).index(PLACES[role])].append(name)
    lines = ["| Domain | Where | Operators |", "| --- | --- | --- |"]
    for (domain, place), names in sorted(rows.items()):
        lines.append(f"| {domain or 'ai.onnx'} | {list(PLACES.values())[place]} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
