"""Judges a graph's weights at once, since a plan uploads its own before the next one is made."""

from collections.abc import Collection, Sequence

from clinfer.ir.graph import Graph, Node
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.room import no_room

# For each operator, the input that the device holds whole, and the one that keeps it from being folded.
_WEIGHT_AND_DATA = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulInteger", "MatMulNBits"), (1, 0)),
    "Gather": (0, 1),
}
_COUNTED = ("float32", "float16", "int8", "uint8")


def require_room(
    graph: Graph, nodes: Sequence[Node], fed: Collection[str], precision: str, device: DeviceInfo
) -> None:
    """It counts only what every run of these `nodes` is sure to need."""
    varying, needed = set(fed), dict[str, int]()
    for node in nodes:
        if node.op in ("Shape", "Size") or varying.isdisjoint(node.reads):
            continue
        varying.update(node.outputs)
        if node.op in _WEIGHT_AND_DATA and len(node.inputs) > 1:
            name, data = (node.inputs[index] for index in _WEIGHT_AND_DATA[node.op])
            array = None if name in varying else graph.initializers.get(name)
            if array is not None and data in varying and array.dtype.name in _COUNTED:
                needed[name] = array.size * (
                    min(array.itemsize, 2) if precision == "fp16" else array.itemsize
                )
    if (total := sum(needed.values())) > device.global_memory:
        raise no_room(total, total, device)
