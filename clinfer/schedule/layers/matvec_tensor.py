"""Plans the 4-bit products of a decode step of several rows, on NVIDIA's tensor cores."""

from clinfer.ir.extent import divides, is_free
from clinfer.ir.matvec import FEW_TENSOR_ROWS
from clinfer.ir.packed import PackedMatMul
from clinfer.ir.tensor import ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.layers.packed import GPU_PACKED_PANEL, PackedLayout, decode_as_b
from clinfer.schedule.variants import Variant

MATVEC_TENSOR = Variant(
    "matvec_tensor",
    "A few rows",
    "Up to 32 rows of halves times 4-bit weights",
    "few rows",
    needs=("tensor_cores",),
    takes_images=False,
    takes_floats=False,
    stage_in=("decoding",),
)
_BAND, _BLOCK, _TILE_COLS = 8, 32, 32


def _fits(layer: PackedMatMul, context: Context) -> bool:
    """Only a decoder's plans are worth a guard on their rows."""
    a = layer.a
    return (
        layer.weights.has_plain_nibbles
        and context.storage(a.value).is_half
        and all(divides(8, step) for step in (a.offset, a.strides[0]))
        and (context.has_state or not is_free(a.shape[0]))
        and a.shape[0] <= FEW_TENSOR_ROWS
    )


@MATVEC_TENSOR.plans(PackedMatMul, when=_fits)
def _plan(layer: PackedMatMul, context: Context) -> None:
    weights, rows, cores = layer.weights, layer.a.shape[0], context.device.cores
    layout, builder = PackedLayout(weights, GPU_PACKED_PANEL), context.start_kernel(MATVEC_TENSOR.name)
    tiles, bands = ceil_div(weights.cols, _TILE_COLS), 1 if rows <= _BAND else 2 if rows <= 2 * _BAND else 4
    # Every group reads all its rows, so a narrow product is quicker with those in halves.
    down = 2 if bands > 1 and 2 * tiles <= cores else 1
    group_size = 128 if tiles > 8 * cores else 256
    if context.staging and context.staging.is_decoding and tiles <= 2 * cores:
        group_size = context.staging.group_size
    at_once = min(2 if bands > 1 else 4, ceil_div(weights.depth // _BLOCK, group_size // 32))
    builder.use_header("tensor_cores")
    decode_as_b(context, builder, layout, 4)
    builder.pointer("A", context.storage(layer.a.value))
    builder.define(DEPTH=weights.depth, PACKED_DEPTH=layout.depth, PANEL=layout.panel)
    builder.define(DOWN=down, BANDS=bands // down, AT_ONCE=at_once)
    builder.sizes(rows=rows, cols=weights.cols, a_offset=layer.a.offset, a_row_stride=layer.a.strides[0])
    write_epilogue(context, builder, layer, weights.cols, 4)
    builder.grid(tiles * down, group_size)
