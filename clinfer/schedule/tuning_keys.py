"""The keys of tuning records, besides `Problem.key`."""

import hashlib

from clinfer.ir.layers import Conv, Layer, MatMul, Network
from clinfer.plan.options import Options
from clinfer.schedule.layers.matmul_choice import Problem

GROUP_SIZES = (64, 256, 32, 128)


def is_matmul(layer: Layer) -> bool:
    return isinstance(layer, MatMul) or (isinstance(layer, Conv) and not layer.is_depthwise)


def matmul_key(problem: Problem, conv: str) -> str:
    """A forced convolution method has tiles of its own."""
    return f"{problem.key}/{conv}" if problem.is_conv and conv != "auto" else problem.key


def _outline(layer: Layer) -> str:
    return f"{layer.kind}/{layer.output.rows}x{layer.output.cols}/{layer.flops}/{len(layer.sources())}"


def group_key(layer: Layer, options: Options, mem: str) -> str:
    """Of the work-group size of a layer that is no matmul."""
    return f"group/{options.precision}/{mem}/{_outline(layer)}"


def storage_key(network: Network, options: Options) -> str:
    """Of the storage behind `auto`. It follows the layers and their sizes, so other weights share it."""
    digest = hashlib.sha256("\n".join(map(_outline, network.layers)).encode()).hexdigest()[:16]
    return (
        f"storage/{options.precision}/{options.conv}/{'any' if options.tensor_cores else 'portable'}/{digest}"
    )
