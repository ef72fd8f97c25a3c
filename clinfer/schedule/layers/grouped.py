"""Plans convolutions in narrow groups on CPUs."""

from math import gcd, prod

import numpy as np

from clinfer.ir.expr import FLOAT32
from clinfer.ir.layers import Conv
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture
from clinfer.schedule.matmul_choice import product_variant

GROUPED = product_variant(
    "conv_grouped",
    serves="Conv in groups of up to 16 filters, or of 32; with AVX2, of 24",
    sample="grouped convolution",
    rank=2,
    on="cpu",
    takes_images=False,
    takes_halves=False,
    stage_in=("layers",),
)
_PANEL, _BLOCK_ROWS = 16, 50
_MOST_TAPS = 25
_WIDEST_GROUP = 32  # in filters; more repay a product's copy of the windows


def _fits(layer: Conv, context: Context) -> bool:
    group_cols = layer.weight.shape[0] // layer.groups
    vector = min(max(context.device.vector_width, 8), _PANEL)  # between whole ones, nothing is blended
    return (
        context.device.has_int64
        and layer.groups > 1
        and (group_cols <= _PANEL or (group_cols <= _WIDEST_GROUP and group_cols % vector == 0))
        and 1 < layer.window.taps <= _MOST_TAPS
        and layer.weight.is_constant
        and context.storage(layer.x.value).dtype == FLOAT32
    )


@GROUPED.plans(Conv, when=_fits)
def plan_grouped(layer: Conv, context: Context) -> None:
    x, window = layer.x, layer.window
    cols, *_, group_channels = layer.weight.shape
    rows, channels, group_cols = (
        x.shape[0] * prod(window.output),
        round_up(x.shape[3], _PANEL),
        cols // layer.groups,
    )
    layout = Layout(_PANEL, window.taps * group_channels, FLOAT32, channel_step=1)
    weights = pack(context, Filters(layer.weight, layer.scale), layout)
    zeros = context.constant(
        f"zeros {channels}", FLOAT32, channels, lambda: np.zeros(channels, FLOAT32), True
    )

    blocks, panels = ceil_div(rows, _BLOCK_ROWS), ceil_div(cols, _PANEL)
    block_cols = _PANEL * ceil_div(panels, ceil_div(4 * context.device.cores, blocks))
    in_one_vector = group_cols == group_channels and group_cols in (4, 8)
    # Ten sums in flight hide the latency of two pipes, unless blending the inputs takes longer anyway.
    is_tall = context.device.tile_vectors > 10 and (in_one_vector or group_cols % _PANEL == 0)
    item_rows = 10 if is_tall else min(context.device.tile_vectors, 5)
    builder = context.start_kernel("conv_grouped")
    context.report.kernel = f"grouped by {item_rows}x{_PANEL}"
    builder.define(
        PART=gcd(group_cols, _PANEL), ITEM_ROWS=item_rows, BLOCK_ROWS=_BLOCK_ROWS, MOST_TAPS=_MOST_TAPS
    )
    builder.define(IN_ONE_VECTOR=in_one_vector, TRIP=4 if context.device.vector_width == 8 else 1)
    builder.sizes(
        rows=rows, cols=cols, block_cols=block_cols, group_cols=group_cols, group_channels=group_channels
    )
    describe_picture(builder, x, window)
    builder.sizes(window_height=window.size[0], window_width=window.size[1])
    builder.sizes(stride_y=window.strides[0], stride_x=window.strides[1])
    builder.sizes(dilation_y=window.dilations[0], dilation_x=window.dilations[1])
    builder.pointer("X", context.storage(x.value))
    builder.pointer("WEIGHT", weights)
    builder.pointer("ZEROS", zeros)
    write_epilogue(context, builder, layer, cols, _PANEL)
    builder.grid(blocks * ceil_div(cols, block_cols), 1)
