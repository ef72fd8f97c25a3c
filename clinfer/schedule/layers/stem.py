"""Plans convolutions of up to four channels on CPUs, such as a network's first."""

from clinfer.ir.expr import FLOAT32
from clinfer.ir.layers import Conv
from clinfer.ir.tensor import TEXEL, ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture
from clinfer.schedule.matmul_choice import product_variant

STEM = product_variant(
    "conv_stem",
    serves="Conv of up to four channels",
    sample="first convolution",
    rank=3,
    on="cpu",
    takes_images=False,
    stage_in=("layers",),
)
_BLOCK_PIXELS, _LEAST_PIXELS = 48, 16  # of an output line
_MOST_TAPS, _LONGEST_STRIDE = 49, 4  # so that the strip and a panel of weights stay in the first cache


def _fits(layer: Conv, context: Context) -> bool:
    window = layer.window
    return (
        layer.weight.is_constant
        and layer.groups == 1
        and layer.weight.shape[3] <= TEXEL
        and 1 < window.taps <= _MOST_TAPS
        and window.strides[1] <= _LONGEST_STRIDE
        and window.dilations[1] == 1
        and context.typical(window.output[1]) >= _LEAST_PIXELS
    )


@STEM.plans(Conv, when=_fits)
def plan_stem(layer: Conv, context: Context) -> None:
    x, window, output = layer.x, layer.window, layer.output
    cols, *_, channels = layer.weight.shape
    is_wide = context.device.vector_width >= 16
    narrow_rows = context.device.tile_vectors // 2 * 2  # so that a block is whole tiles
    item_rows, panel = (8, 32 if (cols - 1) % 32 >= 16 else 16) if is_wide else (narrow_rows, 16)
    layout = Layout(panel, window.taps * channels, FLOAT32, channel_step=1)
    weights = pack(context, Filters(layer.weight, layer.scale), layout)
    lines = x.shape[0] * window.output[0]
    items = lines * ceil_div(window.output[1], _BLOCK_PIXELS)
    span = context.span(items, 1)

    builder = context.start_kernel("conv_stem")
    context.report.kernel = f"stem by {item_rows}x{panel}"
    builder.define(PANEL=panel, ITEM_ROWS=item_rows, BLOCK_PIXELS=_BLOCK_PIXELS, CHANNELS=channels)
    builder.define(WINDOW_HEIGHT=window.size[0], WINDOW_WIDTH=window.size[1], STRIDE_X=window.strides[1])
    builder.sizes(lines=lines, span=span, cols=cols, output_pitch=output.pitch if output.has_gaps else cols)
    builder.sizes(stride_y=window.strides[0], dilation_y=window.dilations[0])
    describe_picture(builder, x, window)
    builder.reader("TEXEL", context.storage(x.value))
    builder.reader("FOUR_TEXELS", context.storage(x.value), 16)
    builder.pointer("WEIGHT", weights)
    write_epilogue(context, builder, layer, cols, 16)
    builder.prefetcher("OUTPUT", context.storage(output), writes=True)
    builder.grid(ceil_div(items, span), 1)
