"""Plans Attention layers with any number of queries, on NVIDIA's tensor cores."""

from clinfer.ir.extent import divides
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.warpgroups import attention_functions
from clinfer.schedule.layers.attention_operands import start_attention
from clinfer.schedule.layers.tensor_tiles import stage_tiles
from clinfer.schedule.matmul_choice import CORE_REGISTERS, OTHER_REGISTERS
from clinfer.schedule.variants import Variant

TENSOR = Variant(
    "attention_tensor",
    "Attention",
    "Any number",
    "attention",
    rank=4,
    needs=("tensor_cores",),
    takes_images=False,
    stage_in=("layers",),
)
_QUERIES = 64  # of four warps
_MANY_KEYS = 2048  # beyond which two warpgroups gain by sharing them


def _padded_bytes(size: int, half: bool) -> int:
    """Of two buffers of keys and values, without warpgroups."""
    return 256 * (2 * round_up(size, 16) + 16) if half else 128 * (4 * round_up(size, 8) + 16)


def fits_tensor_cores(layer: Attention, context: Context) -> bool:
    operands, size = (layer.q, layer.k, layer.v), layer.q.shape[3]
    half = context.storage(layer.q.value).is_half
    if (
        size != layer.v.shape[3]
        or size > (160 if half else 128)  # which fill the registers
        or _padded_bytes(size, half) > context.device.capabilities.large_local_memory
        or context.device.max_work_group < 128
    ):
        return False
    types = {context.storage(tensor.value).dtype for tensor in operands}
    steps = [step for tensor in operands for step in (size, tensor.offset, *tensor.strides[:3])]
    return len(types) == 1 and all(divides(16, step * dtype.itemsize) for step in steps for dtype in types)


def _stage_for_warpgroups(layer: Attention, context: Context, builder: KernelBuilder) -> tuple[int, int]:
    """A group's queries and a block's keys. Crowded groups hide each other's waits; others look ahead."""
    device, size, keys = context.device, layer.q.shape[3], context.typical(layer.k.shape[2])
    batch, heads, length, _ = layer.q.shape
    is_crowded = context.typical(batch * heads * ceil_div(length, _QUERIES)) > 2 * device.cores
    block = 128 if size <= 64 and keys > 512 and not is_crowded else 64
    stages = 3 if size <= 64 and block == 64 and not is_crowded else 2
    width = round_up(size, 16)
    queries = _QUERIES * (2 if is_crowded and keys > _MANY_KEYS and size <= 64 else 1)
    nbytes = (2 * stages * block + queries) * 2 * round_up(size, 64)
    by_registers = CORE_REGISTERS // (2 * queries * (width // 2 + 3 * block // 4 + OTHER_REGISTERS))
    resident = min(by_registers, device.capabilities.core_local_memory // (nbytes + 1024))
    stage_tiles(builder, stages, nbytes, resident, warpgroups=True)
    builder.functions.append(attention_functions(block, width))
    return queries, block


@TENSOR.plans(Attention, when=fits_tensor_cores)
def _plan(layer: Attention, context: Context) -> None:
    (batch, heads, queries, size), half = layer.q.shape, context.storage(layer.q.value).is_half
    builder = start_attention(layer, context, TENSOR.name, 4, 4, "key", in_runs=True)
    together, block = _QUERIES, 64 if half else 32
    if half and context.device.capabilities.warpgroups:
        together, block = _stage_for_warpgroups(layer, context, builder)
    else:
        stage_tiles(builder, 2, _padded_bytes(size, half), 1, warpgroups=False)
    builder.define(HALF=half, BLOCK=block)
    for name, tensor in (("Q", layer.q), ("K", layer.k), ("V", layer.v)):
        builder.pointer(name, context.storage(tensor.value))
    builder.grid(batch * heads * ceil_div(queries, together), 2 * together)
