"""The shapes that ONNX Runtime reports for outputs: what is declared, and what onnx infers beyond that."""

from dataclasses import replace
from math import prod
from pathlib import Path

from clinfer.cache.digests import key_of
from clinfer.engine.model import Model
from clinfer.ir.graph import Port

_Shapes = dict[str, list[int | str | None]]
_LARGEST_READ = 1024  # elements; a larger constant sets no shape
# onnx does not know these operators. Their first output has the shape of their first input.
_KEEPING_SHAPE = (
    "BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QuickGelu RotaryEmbedding SimplifiedLayerNormalization "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization"
)


def _is_fixed(port: Port) -> bool:
    return port.shape is not None and all(isinstance(size, int) for size in port.shape)


def _infer(source: Path | bytes, inputs: tuple[Port, ...]) -> _Shapes:
    import onnx

    from clinfer.loader.file import read_model_apart

    model, _ = read_model_apart(source)
    graph = model.graph
    sizes = {(port.name, axis): size for port in inputs for axis, size in enumerate(port.shape or ())}
    for tensor in graph.initializer:
        if prod(tensor.dims) > _LARGEST_READ:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    for node in graph.node:
        if node.op_type in _KEEPING_SHAPE.split():
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output[:1]))
    names: dict[str, str | None] = {}  # the model's own; onnx makes up others
    for port in (*graph.input, *graph.value_info, *graph.output):
        for axis, dim in enumerate(port.type.tensor_type.shape.dim):
            names[dim.dim_param] = dim.dim_param or None
            if isinstance(size := sizes.get((port.name, axis)), int):
                dim.dim_value = size  # which the session's options may have set
            elif dim.dim_value < 0:
                dim.Clear()
    try:  # ONNX Runtime follows the values of shapes only where they are constant
        model = onnx.shape_inference.infer_shapes(model, data_prop=all(map(_is_fixed, inputs)))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # onnx is stricter than both runtimes, and the declarations then stand
    return {
        port.name: [
            dim.dim_value if dim.HasField("dim_value") else names.get(dim.dim_param)
            for dim in port.type.tensor_type.shape.dim
        ]
        for port in model.graph.output
        if port.type.tensor_type.HasField("shape")
    }


def inferred_outputs(model: Model, source: Path | bytes) -> tuple[Port, ...]:
    """Kept in the cache, since a warm start does not import onnx."""
    if all(_is_fixed(port) or port.containers for port in model.outputs):
        return model.outputs
    store = model.store if model.source.key else None
    key = key_of("output shapes", model.source.key, [port.shape for port in model.inputs])
    if found := store and store.read("notes", key):
        shapes = found.header
    else:
        shapes = _infer(source, model.inputs)
        if store:
            store.write("notes", key, shapes)
    return tuple(
        replace(port, shape=tuple(shapes[port.name])) if port.name in shapes else port
        for port in model.outputs
    )
