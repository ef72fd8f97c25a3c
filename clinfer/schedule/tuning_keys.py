"""The keys of tuning records, besides `Problem.key`."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from clinfer.ir.extent import is_free
from clinfer.ir.layers import Conv, Layer, MatMul, Network
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.separable import SeparableConv
from clinfer.plan.options import Options
from clinfer.schedule.matmul_choice import Problem

Fields = tuple[str | int, ...]  # a key in pieces, with its sizes apart
GROUP_SIZES = (64, 256, 32, 128)


def is_matmul(layer: Layer) -> bool:
    return isinstance(layer, MatMul | PackedMatMul) or (isinstance(layer, Conv) and not layer.is_depthwise)


def matmul_fields(problem: Problem, conv: str) -> Fields:
    """A forced convolution method has tiles of its own."""
    return (*problem.fields, f"/{conv}") if problem.is_conv and conv != "auto" else problem.fields


def _outline(layer: Layer) -> Fields:
    rows, cols = layer.output.rows, layer.output.cols
    return f"{layer.kind}/", rows, "x", cols, "/", layer.flops, f"/{len(layer.sources())}"


def group_fields(layer: Layer, options: Options, mem: str) -> Fields:
    """Of the work-group size of a layer that is no matmul."""
    return f"group/{options.precision}/{mem}/", *_outline(layer)


def key_text(fields: Fields) -> str:
    return "".join(map(str, fields))


def find_record(tuning: Mapping[str, Mapping[str, Any]], fields: Fields) -> Mapping[str, Any] | None:
    """Keys hold exact sizes. Comparing them with free ones leaves each tuned size a plan of its own."""
    if not (free := [field for field in fields if not isinstance(field, str) and is_free(field)]):
        return tuning.get(key_text(fields))
    pattern = "".join(r"(\d+)" if any(f is size for size in free) else re.escape(str(f)) for f in fields)
    for key, record in tuning.items():
        if (found := re.fullmatch(pattern, key)) and free == [*map(int, found.groups())]:
            return record
    return None


def storage_key(network: Network, options: Options) -> str:
    """Of the storage behind `auto`. It follows the layers and their sizes, so other weights share it."""
    # Stored keys count the parts of a separable convolution.
    layers = [part for x in network.layers for part in (x.parts if isinstance(x, SeparableConv) else [x])]
    outline = "\n".join(key_text(_outline(layer)) for layer in layers)
    kernels = "portable" if "matrix" in options.disabled else "any"
    digest = hashlib.sha256(outline.encode()).hexdigest()[:16]
    return f"storage/{options.precision}/{options.conv}/{kernels}/{digest}"
