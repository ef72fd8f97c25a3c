"""Rewrites the table at the end of docs/operators.md:  python -m generators.operator_table"""

from collections import defaultdict
from pathlib import Path

from onnx import TensorProto, defs, helper

from clinfer.ir.graph import ENGINE_DOMAIN
from clinfer.loader import LATEST_OPSET, OLDEST_OPSET, load_graph
from clinfer.ops.lowering import has_lowering, unsupported
from clinfer.ops.registry import OPERATORS, find

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
MARK = "<!-- The rest is written by `make operator-table`. -->\n"
PLACES = {
    "device": "Device, or folded away",
    "sequence": "Arranges tensors, computes nothing",
    "loop": "Body on the device, one run a trip",
    "host": "Host",
    "random": "Host",
    None: "**Not supported**",
}
# They take sequences, yet their work is the device's; or the other way round.
ROLES = {"ConcatFromSequence": "device", "Identity": "device", "SequenceConstruct": "sequence"}
SAMPLE_ATTRIBUTES = {"FLOAT": 1.0, "INT": 1, "STRING": "x0", "STRINGS": ["x0"]}


def lone_node(schema):
    """A model of this operator alone, with only what it requires."""
    inputs = [f"x{index}" for index in range(schema.min_input)]
    outputs = [f"y{index}" for index in range(schema.min_output)]
    attributes = {name: SAMPLE_ATTRIBUTES[a.type.name] for name, a in schema.attributes.items() if a.required}
    node = helper.make_node(schema.name, inputs, outputs, domain=schema.domain, **attributes)
    graph = helper.make_graph(
        [node],
        "lone",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1] * 4) for name in inputs],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = {"": LATEST_OPSET, schema.domain: schema.since_version}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()])


def role_once_loaded(schema):
    """An operator with no lowering still runs if the loader spells it in others, so ask the loader."""
    graph = load_graph(lone_node(schema).SerializeToString(), has_lowering)
    if unsupported(graph):
        return None
    return "host" if any(find(node).role in ("host", "random") for node in graph.nodes) else "device"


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
            role = role_once_loaded(max(known, key=lambda schema: schema.since_version))
        rows[domain, list(PLACES.values()).index(PLACES[role])].append(name)
    lines = ["| Domain | Where | Operators |", "| --- | --- | --- |"]
    for (domain, place), names in sorted(rows.items()):
        lines.append(f"| {domain or 'ai.onnx'} | {list(PLACES.values())[place]} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + table()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
