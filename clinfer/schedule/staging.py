"""Whether a plan gets megakernels, and what their stages must then be like."""

from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.ir.extent import same, today
from clinfer.ir.layers import Attention, Layer, MatMul, Network, Reduce
from clinfer.ir.matvec import FEW_ROWS, FEW_TENSOR_ROWS, MatVec
from clinfer.ir.packed import PackedMatMul
from clinfer.plan.device_info import DeviceInfo
from clinfer.schedule.variants import VARIANTS, Variant

MEGAKERNEL = Variant(
    "chain",
    "Megakernel",
    "Stretches of short layers, and a decode step",
    "decode step",
    needs=("megakernel",),
    takes_images=False,
    shares_memory=False,
)
DECODING_GROUP = 512  # one on each compute unit, with 128 registers a work-item
DECODING_RESERVE = 4096  # bytes of local memory, for the megakernel itself
_LAYER_GROUP = 128  # up to two on each compute unit, with all the registers that a work-item can have
_LAYER_RESERVE = 1024
# For each compute unit. A larger layer hides the cost of its launch, and runs better with tiles of its own.
_MOST_ROW_WEIGHTS, _MOST_FLOPS, _MOST_BYTES = 400_000, 30_000_000, 75_000
_MOST_CPU_FLOPS = 100_000_000  # of the mean layer; above it, a megakernel saves too little to be compiled


@dataclass(frozen=True)
class Staging:
    is_decoding: bool  # a step of a language model, which is sure to be repeated
    templates: tuple[str, ...]  # of the kernels that can be stages
    fewest_stages: int
    units: int
    groups: int
    group_size: int
    local_bytes: int  # that a stage may use
    itemsize: int = 4  # of most activations

    def is_short(self, layer: Layer) -> bool:
        if self.is_decoding or self.group_size == 1:
            return True
        flops, elements = today(layer.flops), [today(x.size) for x in layer.tensors() if not x.is_constant]
        if isinstance(layer, MatVec):
            return flops <= 2 * _MOST_ROW_WEIGHTS * self.units
        elements.append(flops if isinstance(layer, Reduce) else today(layer.output.size))
        return flops <= _MOST_FLOPS * self.units and max(elements) * self.itemsize <= _MOST_BYTES * self.units


def _is_decode_step(layers: Sequence[Layer], device: DeviceInfo, precision: str) -> bool:
    """Whether its products have one row, or so few that their kernel for those can be a stage."""
    if sum(isinstance(x, MatVec) for x in layers) > 1:
        return True
    products = [x for x in layers if isinstance(x, MatMul | PackedMatMul) and x.a.rank == 2]
    if device.is_cpu:
        return any(x.a.shape[0] <= FEW_ROWS for x in products)
    packed = (x for x in products if isinstance(x, PackedMatMul) and x.weights.has_plain_nibbles)
    return (
        precision == "fp16"
        and device.capabilities.tensor_cores
        and all(same(x.q.shape[2], 1) for x in layers if isinstance(x, Attention))
        and any(x.a.shape[0] <= FEW_TENSOR_ROWS for x in packed)
    )


def staging_for(network: Network, device: DeviceInfo, mem: str, precision: str) -> Staging | None:
    layers, units = network.layers, device.cores
    if not MEGAKERNEL.is_usable(device, mem):
        return None
    is_decoding = any(x.output.state for x in layers) and _is_decode_step(layers, device, precision)
    stretches = ["decoding", *["layers"] * device.is_cpu] if is_decoding else ["layers"]
    stages = (x for x in VARIANTS.values() if set(stretches) & set(x.stage_in) and x.suits(device, mem))
    templates = tuple(x.name for x in stages if x.is_plain or not device.is_cpu)
    if device.is_cpu:
        if not is_decoding and sum(today(x.flops) for x in layers) > _MOST_CPU_FLOPS * units * len(layers):
            return None
        return Staging(is_decoding, templates, 3 if is_decoding else 6, units, units, 1, device.local_memory)
    if device.max_work_group < DECODING_GROUP:
        return None
    if is_decoding:
        local_bytes = device.capabilities.large_local_memory - DECODING_RESERVE
        return Staging(True, templates, 3, units, units, DECODING_GROUP, local_bytes)
    large = device.capabilities.large_local_memory
    groups = units * min(device.capabilities.core_local_memory // large, 2)
    local_bytes, itemsize = large - _LAYER_RESERVE, 2 if precision == "fp16" else 4
    staging = Staging(False, templates, 6, units, groups, _LAYER_GROUP, local_bytes, itemsize)
    return staging if sum(map(staging.is_short, layers)) >= staging.fewest_stages else None
