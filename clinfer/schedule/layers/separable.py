"""Plans a depthwise convolution with its pointwise neighbours, as one kernel for CPUs."""

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import greatest, is_free, least
from clinfer.ir.layers import Conv
from clinfer.ir.separable import MOST_CHANNELS, SeparableConv
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.layers.window import describe_picture
from clinfer.schedule.matmul_choice import product_variant

SEPARABLE = product_variant(
    "conv_separable",
    serves="Depthwise Conv of 9 to 256 channels on a large picture, with the 1×1 Convs around it",
    sample="separable convolution",
    rank=0,
    on="cpu",
    takes_images=False,
    takes_halves=False,
    stage_in=("layers",),
)
_RING_VECTORS = 3072  # 192 KiB, which stay in a core's second cache
_GOOD_BAND = 28  # lines; against so many, those that two bands both expand count little


def _pack(context: Context, builder: KernelBuilder, name: str, part: Conv, vectors: int) -> None:
    filters = Filters(part.weight, part.scale)
    builder.pointer(name, pack(context, filters, Layout(16 * vectors, filters.depth(1), FLOAT32, 1)))


def _pack_pointwise(context: Context, builder: KernelBuilder, name: str, part: Conv) -> None:
    """A wider panel loads less for each product, but may have more spare columns."""
    vectors = ceil_div(part.weight.shape[0], 16)
    widths = (3, 2, 1) if context.device.vector_width >= 16 else (1,)
    panel = min(widths, key=lambda width: round_up(vectors, width) * (4 + 1 / width))
    builder.define(**{f"{name}_VECTORS": panel})
    _pack(context, builder, name, part, panel)


def _write_element(context: Context, builder: KernelBuilder, name: str, part: Conv) -> None:
    cols = part.weight.shape[0]
    space = Space({"row": part.output.size // cols, "col": cols}, "col", 16)
    write_expression(context, builder, name, part.expr, space, FLOAT32)


def _share_lines(context: Context, builder: KernelBuilder, depthwise: Conv, pixels: int) -> None:
    """Cuts the output into blocks whose columns fit in the ring, and those into bands."""
    window, vectors, cores = depthwise.window, ceil_div(depthwise.groups, 16), context.device.cores
    spare_columns = window.size[1] + pixels  # the window's reach, and room for a tile to run past it
    most_columns = _RING_VECTORS // (window.size[0] * vectors) - spare_columns - 1
    most_pixels = most_columns // (window.strides[1] * pixels) * pixels
    blocks = ceil_div(window.output[1], most_pixels)
    block_pixels = round_up(ceil_div(window.output[1], blocks), pixels)
    ring_pitch = (block_pixels * window.strides[1] + spare_columns) // 2 * 2 + 1  # odd, to use all cache sets
    lines = depthwise.x.shape[0] * blocks * window.output[0]
    span = ceil_div(lines, cores * least(greatest(lines // (cores * _GOOD_BAND), 1), 8))
    builder.sizes(lines=lines, span=span, blocks=blocks, block_pixels=block_pixels)
    builder.sizes(ring_pitch=ring_pitch, ring_line=ring_pitch * vectors)
    builder.grid(ceil_div(lines, span), 1)


@plan_layer.register
def plan_separable(layer: SeparableConv, context: Context) -> None:
    if not context.allows(SEPARABLE):
        for part in layer.parts:
            plan_layer(part, context)
        return
    x, depthwise, output = layer.parts[0].x, layer.depthwise, layer.output
    window, cols, width = depthwise.window, layer.projection.weight.shape[0], depthwise.window.output[1]
    if context.device.vector_width >= 16:
        pixels = window_pixels = 8 if is_free(width) else min((8, 7), key=lambda n: round_up(width, n))
    else:
        window_pixels = context.device.tile_vectors // 2
        pixels = 2 * window_pixels

    builder = context.start_kernel("conv_separable")
    context.report.kernel = f"separable by {pixels}"
    builder.define(EXPANDS=layer.expansion is not None, PIXELS=pixels, WINDOW_PIXELS=window_pixels)
    builder.define(WINDOW_HEIGHT=window.size[0], WINDOW_WIDTH=window.size[1], STRIDE_X=window.strides[1])
    builder.define(RING_VECTORS=_RING_VECTORS, MOST_CHANNELS=MOST_CHANNELS)
    builder.sizes(x_channels=x.shape[3], channels=depthwise.groups, cols=cols, stride_y=window.strides[0])
    builder.sizes(output_pitch=output.pitch if output.has_gaps else cols)
    describe_picture(builder, x, window)
    builder.pointer("X", context.storage(x.value))
    builder.prefetcher("X", context.storage(x.value))
    if layer.expansion:
        _pack_pointwise(context, builder, "EXPANSION", layer.expansion)
        _write_element(context, builder, "expanded", layer.expansion)
    _pack(context, builder, "DEPTHWISE", depthwise, 1)
    _write_element(context, builder, "filtered", depthwise)
    _pack_pointwise(context, builder, "PROJECTION", layer.projection)
    write_epilogue(context, builder, layer.projection, cols, 16)
    builder.prefetcher("OUTPUT", context.storage(output), writes=True)
    _share_lines(context, builder, depthwise, pixels)
