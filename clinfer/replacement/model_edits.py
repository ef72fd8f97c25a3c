"""The session options that change the model itself."""

import os
from pathlib import Path

import onnx

from clinfer.api.options import SessionOptions
from clinfer.atomic_file import replacing
from clinfer.loader.file import read_model


def sizes_by_denotation(source: Path | bytes, options: SessionOptions) -> dict[tuple[str, int], int]:
    """For each input and axis."""
    sizes = options.__clinfer__.sizes_by_denotation
    return {
        (port.name, axis): sizes[dim.denotation.upper()]
        for port in read_model(source).graph.input
        for axis, dim in enumerate(port.type.tensor_type.shape.dim)
        if dim.denotation.upper() in sizes
    }


def self_contained(source: Path | bytes, options: SessionOptions, folder: str) -> bytes:
    """With the options' initializers, and the weights that lie in other files."""
    model = read_model(source)
    for tensor in model.graph.initializer:
        if (value := options.__clinfer__.initializers.get(tensor.name)) is not None:
            tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy(), tensor.name))
    onnx.load_external_data_for_model(
        model, folder or (os.fspath(source.parent) if isinstance(source, Path) else ".")
    )
    return bytes(model.SerializeToString())


def save_as_optimised(source: Path | bytes, options: SessionOptions) -> None:
    """Programs load that file next time. clinfer's optimised form is in its cache, so this is the model."""
    content = self_contained(source, options, "")
    with replacing(Path(options.optimized_model_filepath)) as file:
        file.write(content)
