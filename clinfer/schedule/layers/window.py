"""Plans pooling and depthwise convolution, which slide a window over each channel alone."""

from clinfer.ir.expr import FLOAT16, FLOAT32
from clinfer.ir.layers import Conv, Pool, Window
from clinfer.ir.tensor import Tensor, ceil_div, round_up
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.layers.packing import Filters, Layout, pack
from clinfer.schedule.storage import Storage
from clinfer.schedule.variants import Variant

SLIDE_WINDOW = Variant(
    "slide_window",
    "Windows",
    "Pooling and depthwise Conv",
    "windows",
    stage_in=("layers",),
    shares_memory=False,
)
_LOADS_IN_FLIGHT = 20  # vectors; a GPU has no registers for more


def describe_picture(builder: KernelBuilder, x: Tensor, window: Window) -> None:
    """Where the pixels lie, for a kernel that reads its windows in place."""
    builder.sizes(
        height=x.shape[1], width=x.shape[2], out_height=window.output[0], out_width=window.output[1]
    )
    builder.sizes(x_offset=x.offset, image_stride=x.strides[0], y_stride=x.strides[1], x_stride=x.strides[2])
    builder.sizes(pad_top=window.pads[0], pad_left=window.pads[1])


def _read_pixels(builder: KernelBuilder, storage: Storage, lanes: int, is_max: bool) -> None:
    builder.reader("X", storage, lanes)
    macros, has_ptx = builder.macros, builder.device.capabilities.ptx >= 80
    if storage.dtype.kind != "f":
        macros["LOAD_X(at)"] = f"convert_float{lanes}({macros['LOAD_X(at)']})"
    elif has_ptx and builder.has_pointer(storage):
        function = "halves_or" if storage.is_half else "floats_or"
        neutral = "0" if not is_max else "0xfc00fc00u" if storage.is_half else "-INFINITY"
        macros["LOAD_X_IF(at, exists)"] = (
            f"{function}({builder.access(storage).name} + (at), exists, {neutral})"
        )
    if is_max:
        macros["LARGER(a, b)"] = "max_or_nan4(a, b)" if has_ptx else "((a) > (b) || (a) != (a) ? (a) : (b))"


@SLIDE_WINDOW.plans(Pool)
def plan_window(layer: Pool | Conv, context: Context) -> None:
    x, window, device = layer.x, layer.window, context.device
    images, *_, channels = x.shape
    lanes = context.lanes(channels)
    weights = None
    pitch = round_up(channels, lanes)
    if isinstance(layer, Conv):
        filters = Filters(layer.weight, layer.scale)
        half = context.wants_half(layer) and filters.fits_half() and not device.is_cpu
        weights = pack(context, filters, Layout(pitch, window.taps, FLOAT16 if half else FLOAT32, 1))

    lines, pixel_items = images * window.output[0], ceil_div(channels, lanes)
    is_small = window.taps <= 49 and (window.size[1] - 1) * window.dilations[1] < 8 and window.strides[1] <= 2
    if device.is_cpu and weights is None:
        is_small = False  # unrolled pooling takes most of a second to compile, and saves microseconds
    is_large_grid = (
        device.is_cpu or context.typical(lines * window.output[1] * pixel_items) > 2048 * device.cores
    )
    pixels = 4 if is_small and is_large_grid and context.typical(window.output[1]) >= 4 else 1
    if device.is_cpu and device.vector_width < 8 and lanes == 16:
        pixels = min(pixels, device.tile_vectors // 2)
    if is_small and not device.is_cpu and window.size[1] >= 5:  # wide windows overlap more
        pixels = 2 if pixels == 1 else 7 if window.strides[1] == 1 else pixels
    is_tight = device.traits.registers <= 128
    pixels = min(pixels, 2) if is_tight else pixels
    reach = (pixels - 1) * window.strides[1] + (window.size[1] - 1) * window.dilations[1] + 1
    lines_at_once = min(window.size[0], max(_LOADS_IN_FLIGHT // (reach + window.size[1]), 1))

    builder = context.start_kernel("slide_window")
    context.report.kernel = "pool" if weights is None else "depthwise"
    is_max = isinstance(layer, Pool) and layer.op == "max"
    builder.define(IS_MAX=is_max, WEIGHTED=weights is not None)
    builder.define(WINDOW_HEIGHT=window.size[0], WINDOW_WIDTH=window.size[1], SMALL_WINDOW=is_small)
    builder.define(
        STRIDE_Y=window.strides[0], STRIDE_X=window.strides[1], PIXELS=pixels, VECTOR=f"float{lanes}"
    )
    builder.define(DILATION_Y=window.dilations[0], DILATION_X=window.dilations[1])
    if not device.is_cpu:
        builder.define(LINES_AT_ONCE=1 if is_tight else lines_at_once if window.taps > 9 else window.size[0])
    span = context.span(lines, 4096 // (window.output[1] * channels))
    describe_picture(builder, x, window)
    builder.sizes(lines=lines, span=span)
    builder.sizes(pixel_items=pixel_items, weight_pitch=pitch)
    _read_pixels(builder, context.storage(x.value), lanes, is_max)
    if device.is_cpu and is_small and window.taps <= 9:  # larger windows are bound by their arithmetic
        builder.prefetcher("X", context.storage(x.value))
    if weights is not None:
        builder.reader("WEIGHT", weights, lanes)
        builder.pointer("WEIGHT", weights)
    write_epilogue(context, builder, layer, channels, lanes)
    group_size = context.group_size(128)
    items = lines if device.is_cpu else lines * ceil_div(window.output[1], pixels) * pixel_items
    builder.grid(ceil_div(items, span * group_size), group_size)
