"""What the ONNX specification says of a node: its attributes, its inputs and its function body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import onnx
from onnx import AttributeProto, defs

from clinfer.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7
LATEST_OPSET = 29  # the last that the operators were written against
# As in ONNX Runtime, a domain that the model does not import is at its latest version. Most have only one.
IMPLIED_OPSETS = {"": LATEST_OPSET, "ai.onnx.ml": defs.onnx_ml_opset_version(), "com.microsoft": 1}
_EXPERIMENTAL = ("Affine", "Crop", "ImageScaler")  # they have one version, and no schema


@dataclass(frozen=True)
class Schema:
    definition: defs.OpSchema
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]
    required_inputs: tuple[int, ...]


@lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    try:
        found = defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None
    attributes = found.attributes
    single = defs.OpSchema.FormalParameterOption.Single
    return Schema(
        found,
        {name: int(attribute.type) for name, attribute in attributes.items()},  # type: ignore[call-overload, unused-ignore]
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        tuple(index for index, formal in enumerate(found.inputs) if formal.option == single),
    )


def effective_opset(domain: str, op: str, opset: int) -> int:
    """An older opset serves only for an operator that is unchanged in the oldest supported one."""
    if domain or OLDEST_OPSET <= opset <= LATEST_OPSET or op in _EXPERIMENTAL:
        return opset
    oldest = find_schema("", op, OLDEST_OPSET)
    if oldest is not None and oldest.definition.since_version <= opset < OLDEST_OPSET:
        return OLDEST_OPSET
    raise UnsupportedError(
        f"the model uses opset {opset}, and clinfer runs opsets {OLDEST_OPSET} to {LATEST_OPSET}: "
        "export it for one of those, or convert it with onnx.version_converter"
    )


def _type_name(code: int) -> str:
    return str(AttributeProto.AttributeType.Name(code)).lower()  # type: ignore[arg-type, unused-ignore]


def check_node(
    schema: Schema, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, AttributeProto]
) -> None:
    definition = schema.definition
    for name, attribute in attributes.items():
        if (wanted := schema.attribute_types.get(name, attribute.type)) != attribute.type:
            raise ModelError(
                f"attribute {name!r} has type {_type_name(attribute.type)}, and must be {_type_name(wanted)}"
            )
    if missing := schema.required_attributes - attributes.keys():
        raise ModelError(f"it lacks the attribute {min(missing)!r}")
    for index in schema.required_inputs:
        if index >= len(inputs) or not inputs[index]:
            raise ModelError(f"it lacks the input {definition.inputs[index].name!r}")
    if not definition.min_input <= len(inputs) <= definition.max_input:
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    if not definition.min_output <= len(outputs) <= definition.max_output:
        raise ModelError(f"it cannot give {len(outputs)} outputs")


def function_body(
    schema: Schema, opset: int, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]
) -> onnx.FunctionProto | None:
    """The operator spelled in others, if the specification does that. `types` are those of the inputs."""
    definition = schema.definition

    def fitting(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if definition.has_function:  # type: ignore[attr-defined, unused-ignore]
        stored = definition.get_function_with_opset_version(fitting(definition.function_opset_versions))  # type: ignore[attr-defined, unused-ignore]
    elif definition.has_context_dependent_function and None not in types:  # type: ignore[attr-defined, unused-ignore]
        try:
            stored = definition.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined, unused-ignore]
                fitting(definition.context_dependent_function_opset_versions),  # type: ignore[attr-defined, unused-ignore]
                node.SerializeToString(),
                [known.SerializeToString() for known in types if known is not None],
            )
        except (RuntimeError, ValueError, defs.SchemaError) as error:
            raise ModelError(f"its inputs or attributes are wrong: {error}") from None
    else:
        return None
    body = onnx.FunctionProto.FromString(stored)
    defaults = (attribute.default_value for attribute in definition.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body if body.node else None
