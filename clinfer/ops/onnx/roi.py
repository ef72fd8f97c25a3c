"""Pooling over regions of interest."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

from clinfer.errors import InputError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Tensor
from clinfer.ops.onnx.sampling import Taps, blend, clamp, to_index
from clinfer.ops.operands import float_type, require, require_choice, require_rank, require_shape
from clinfer.ops.registry import operator
from clinfer.ops.sliding import per_axis

_MOST_SAMPLES = 2**12  # along one side of a bin


def _step_bounds(g: Builder, counts: Tensor) -> list[int]:
    """For each of two columns, a power of two that no count exceeds. Rounding keeps the plans few."""

    def rounded(count: Expr) -> Expr:
        bound = ex.literal(1, ex.INT32)
        for power in range(_MOST_SAMPLES.bit_length()):
            bound = ex.where(count > 2**power, 2 ** (power + 1), bound)
        return bound

    bounds: list[int] = g.value(g.map(rounded, g.reduce("max", counts, [0], keepdims=False))).tolist()
    if max(bounds) > _MOST_SAMPLES:
        raise InputError(f"a region's bins are over {_MOST_SAMPLES} pixels wide")
    return bounds


def _in_batch(result: Expr, item: Expr, x: Tensor) -> Expr:
    known = (item >= 0) & (item < ex.argument(x.shape[0], item.dtype))
    return ex.checked(ex.cast(result, x.dtype), known, "a region's batch index is out of range")


@operator("RoiAlign", since=10)
def roi_align(
    g: Builder,
    x: Tensor,
    rois: Tensor,
    items: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    wide = ex.compute_type(float_type(x, rois))
    require_rank(x, "the input", 4, 4)
    require(items.rank == 1 and items.dtype.kind == "i", "batch_indices must be a list of integers")
    require_shape(rois, "rois", (items.size, 4))
    require_choice("mode", mode, "avg", "max")
    require(sampling_ratio >= 0, "sampling_ratio cannot be negative")
    convention = coordinate_transformation_mode or ("output_half_pixel" if g.opset < 16 else "half_pixel")
    require_choice("coordinate_transformation_mode", convention, "half_pixel", "output_half_pixel")
    bins = per_axis((output_height, output_width), "the output's size", 2, 1)
    shape = (items.size, x.shape[1], *bins)

    def extent(region: Expr, axis: int) -> tuple[Expr, Expr]:
        """Where a region starts, and its whole length."""
        shift = 0.5 if convention == "half_pixel" else 0
        start, end = (ex.cast(ex.at(rois, region, k - axis), wide) * spatial_scale - shift for k in (1, 3))
        return start, end - start if shift else ex.maximum(end - start, 1)

    def needed(i: Indices) -> Expr:
        down, across = (ex.call("ceil", extent(i[0], axis)[1] / bins[axis]) for axis in range(2))
        return ex.maximum(to_index(ex.where(ex.equal(i[1], 0), down, across)), 0)

    counts = None if sampling_ratio else g.generate((items.size, 2), needed)
    steps = [sampling_ratio] * 2 if counts is None else _step_bounds(g, counts)

    def samples(region: Expr, axis: int) -> Expr:
        return ex.literal(sampling_ratio, ex.INT32) if counts is None else ex.at(counts, region, axis)

    def neighbours(i: Indices, step: Expr, axis: int) -> tuple[Taps, Expr]:
        start, length = extent(i[0], axis)
        size, last = length / bins[axis], ex.argument(x.shape[2 + axis] - 1, wide)
        within = (ex.cast(step, wide) + 0.5) * size / ex.cast(samples(i[0], axis), wide)
        place = start + ex.cast(i[2 + axis], wide) * size + within
        held = clamp(place, 0, last)
        low = ex.call("floor", held)
        taps = [(to_index(low), 1 - (held - low)), (to_index(ex.minimum(low + 1, last)), held - low)]
        return taps, (place >= -1) & (place <= last + 1)

    def term(i: Indices, step: Indices) -> Expr:
        (rows, on_rows), (cols, on_cols) = (neighbours(i, step[axis], axis) for axis in range(2))

        def read(pixel: Indices) -> Expr:
            return ex.cast(ex.at(x, ex.at(items, i[0]), i[1], *pixel), wide)

        if mode == "avg":
            value = blend(read, [rows, cols])
        else:
            value = reduce(ex.maximum, (read([r, c]) * (u * v) for (r, u), (c, v) in product(rows, cols)))
        taken = (step[0] < samples(i[0], 0)) & (step[1] < samples(i[0], 1))
        return ex.where(taken, ex.where(on_rows & on_cols, value, 0), 0 if mode == "avg" else -float("inf"))

    pooled = g.fold("sum" if mode == "avg" else "max", shape, steps, term, like=x)

    def element(i: Indices) -> Expr:
        count = samples(i[0], 0) * samples(i[0], 1)
        value = ex.at(pooled, *i) / ex.cast(count, wide) if mode == "avg" else ex.at(pooled, *i)
        return _in_batch(ex.where(count > 0, value, 0), ex.at(items, i[0]), x)

    return g.generate(shape, element, like=x)


@operator("MaxRoiPool")
def max_roi_pool(
    g: Builder, x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    wide = ex.compute_type(float_type(x, rois))
    require_rank(x, "the input", 4, 4)
    require_rank(rois, "rois", 2, 2)
    require_shape(rois, "rois", (rois.shape[0], 5))
    bins = per_axis(pooled_shape, "pooled_shape", 2, 1)
    shape = (rois.shape[0], x.shape[1], *bins)

    def corner(region: Expr, column: int) -> Expr:
        place = ex.cast(ex.at(rois, region, column), wide) * spatial_scale
        return ex.call("trunc", place + ex.where(place < 0, ex.literal(-0.5, wide), 0.5))

    def bin_size(region: Expr, axis: int) -> Expr:
        return ex.maximum(corner(region, 4 - axis) - corner(region, 2 - axis) + 1, 1) / bins[axis]

    def edges(i: Indices, axis: int) -> tuple[Expr, Expr]:
        place, size = ex.cast(i[2 + axis], wide), bin_size(i[0], axis)
        first, end = (
            clamp(to_index(edge + corner(i[0], 2 - axis)), 0, ex.argument(x.shape[2 + axis]))
            for edge in (ex.call("floor", place * size), ex.call("ceil", (place + 1) * size))
        )
        return first, end

    def needed(i: Indices) -> Expr:
        down, across = (
            ex.minimum(to_index(bin_size(i[0], a)) + 2, ex.argument(x.shape[2 + a])) for a in range(2)
        )
        return ex.where(ex.equal(i[1], 0), down, across)

    def term(i: Indices, step: Indices) -> Expr:
        (top, bottom), (left, right) = edges(i, 0), edges(i, 1)
        value = ex.at(x, to_index(ex.cast(ex.at(rois, i[0], 0), wide)), i[1], top + step[0], left + step[1])
        return ex.where((top + step[0] < bottom) & (left + step[1] < right), value, -float("inf"))

    pooled = g.fold("max", shape, _step_bounds(g, g.generate((shape[0], 2), needed)), term, like=x)

    def element(i: Indices) -> Expr:
        (top, bottom), (left, right) = edges(i, 0), edges(i, 1)
        value = ex.where((top < bottom) & (left < right), ex.at(pooled, *i), 0)
        return _in_batch(value, to_index(ex.cast(ex.at(rois, i[0], 0), wide)), x)

    return g.generate(shape, element, like=x)
