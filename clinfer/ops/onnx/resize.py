"""Resizing. For each axis, a table says which pixels each output takes, and their weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from math import ceil, floor, prod
from operator import truediv

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.extent import divides, is_free, same, settled
from clinfer.ir.size_arithmetic import EXACT_FLOATS
from clinfer.ir.tensor import Array, DType, Tensor, constant
from clinfer.ops.onnx.resize_tables import Places, free_places
from clinfer.ops.onnx.sampling import blend, blending_type, saturate
from clinfer.ops.operands import require, require_choice
from clinfer.ops.registry import normal_axes, operator

_MOST_UNROLLED_TAPS = 16
_FINEST_SCALE = 256  # a float with a larger denominator is a rounded one
_TIE = 1e-6  # so near half-way is a tie that the scale's rounding moved
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """`scale` is a fraction when it comes from sizes, so that ties between pixels are exact.

    While those sizes are free it is None, which stands for `output / length`.
    """

    length: int
    output: int
    scale: Fraction | np.float32 | None
    start: float = 0.0
    end: float = 1.0

    @property
    def is_unchanged(self) -> bool:
        is_whole = (self.start, self.end) == (0.0, 1.0)
        return is_whole and (self.scale is None or self.scale == 1) and same(self.output, self.length)

    @property
    def ratio(self) -> tuple[int, int]:
        """The scale as (outputs, inputs)."""
        if self.scale is None:
            repeats = self.output // self.length if divides(self.length, self.output) else 0
            return (repeats, 1) if repeats and not is_free(repeats) else (self.output, self.length)
        return (self.scale if isinstance(self.scale, Fraction) else float(self.scale)).as_integer_ratio()

    def free(self, transform: str, antialias: bool) -> Places | None:
        outputs, inputs = self.ratio
        if not is_free(self.length, self.output) or (antialias and outputs < inputs):
            return None
        if self.scale is not None and inputs > _FINEST_SCALE:
            return None
        return free_places(self.length, self.output, self.ratio, transform)

    def pinned(self) -> "_Axis":
        length, output = int(self.length), int(self.output)
        scale = Fraction(output, max(length, 1)) if self.scale is None else self.scale
        return replace(self, length=length, output=output, scale=scale)

    def _unscaled(self, places: Array) -> Array:
        assert self.scale is not None
        if isinstance(self.scale, Fraction):
            return np.asarray(places * self.scale.denominator / self.scale.numerator)
        # Rounding the quotient as the scale was rounded makes 3 / 0.6 come out as 5.
        quotient = places / float(self.scale)
        rounded = quotient.astype(np.float32)
        return np.where(rounded * 2 % 1 == 0, rounded, quotient)

    def places(self, transform: str) -> Array:
        """Where each output pixel lies in the input."""
        check_size([self.output], ex.FLOAT64)
        index = np.arange(self.output, dtype=np.float64)
        last = self.length - 1
        match transform:
            case "asymmetric":
                return self._unscaled(index)
            case "tf_half_pixel_for_nn":
                return self._unscaled(index + 0.5)
            case "align_corners":
                return index * last / max(self.output - 1, 1)
            case "tf_crop_and_resize" if self.output > 1:
                return self.start * last + index * (self.end - self.start) * last / (self.output - 1)
            case "tf_crop_and_resize":
                return np.full(1, (self.start + self.end) * last / 2)
            case "pytorch_half_pixel" if self.output == 1:
                return index
            case "half_pixel_symmetric":
                return self._unscaled(index + 0.5 - self.output / 2) + (self.length - 1) / 2
        return self._unscaled(index + 0.5) - 0.5


@dataclass(frozen=True)
class _Filter:
    mode: str
    sharpness: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def table(self, axis: _Axis, places: Array) -> tuple[Array, Array]:
        """Indices and weights, both [output, taps]."""
        squeeze = min(truediv(*axis.ratio), 1.0) if self.antialias else 1.0
        reach = ceil((1 if self.mode == "linear" else 2) / squeeze)
        check_size([len(places), 2 * reach], ex.FLOAT64)
        indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
        d, a = np.abs(indices - places[:, None]) * squeeze, self.sharpness
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            far = np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
            weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
        if self.exclude_outside:
            weights[(indices < 0) | (indices >= axis.length)] = 0
        totals = weights.sum(axis=1, keepdims=True)
        return np.clip(indices, 0, axis.length - 1), weights / np.where(totals == 0, 1, totals)


def _lookup(table: Array, index: Expr) -> Expr:
    """`table[index]`, by arithmetic where the table only repeats each pixel."""
    repeats = int(np.count_nonzero(table == 0))
    if repeats and np.array_equal(table, np.arange(table.size) // repeats):
        return index / repeats if repeats <= _MOST_UNROLLED_TAPS else index / ex.argument(repeats)
    return ex.at(constant(table, ex.INT32), index)


def _replaced(i: Indices, axes: Sequence[int], indices: Indices) -> Indices:
    new = dict(zip(axes, indices))
    return [new.get(axis, index) for axis, index in enumerate(i)]


def _filter_axis(g: Builder, x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    def term(i: Indices, tap: Indices) -> Expr:
        pixel = ex.at(x, *_replaced(i, [axis], [ex.at(indices, i[axis], *tap)]))
        return ex.cast(pixel, weights.dtype) * ex.at(weights, i[axis], *tap)

    shape = (*x.shape[:axis], indices.shape[0], *x.shape[axis + 1 :])
    return g.fold("sum", shape, indices.shape[1:], term, like=x)


def _narrow(v: Expr, dtype: DType) -> Expr:
    return saturate(v if dtype.kind == "f" else ex.call("rint", v), dtype)


def _interpolate(
    g: Builder, x: Tensor, shape: Sequence[int], stored: dict[int, tuple[Tensor, Tensor]]
) -> Tensor:
    dtype, wide = x.dtype, blending_type(x.dtype)
    if prod(indices.shape[1] for indices, _ in stored.values()) > _MOST_UNROLLED_TAPS:
        for axis, table in stored.items():
            x = _filter_axis(g, x, axis, *table)
        return x if x.dtype == dtype else g.map(lambda v: _narrow(v, dtype), x)

    def element(i: Indices) -> Expr:
        taps = [
            [(ex.at(indices, i[axis], tap), ex.at(weights, i[axis], tap)) for tap in range(indices.shape[1])]
            for axis, (indices, weights) in stored.items()
        ]
        return _narrow(blend(lambda p: ex.cast(ex.at(x, *_replaced(i, list(stored), p)), wide), taps), dtype)

    return g.generate(shape, element, like=x)


def _filter_tables(
    g: Builder, axis: _Axis, transform: str, kernel: _Filter, dtype: DType
) -> tuple[Tensor, Tensor]:
    if places := axis.free(transform, kernel.antialias):
        return places.filter(g, kernel.mode, kernel.sharpness, kernel.exclude_outside, dtype)
    indices, weights = kernel.table(axis := axis.pinned(), axis.places(transform))
    return constant(indices, ex.INT32), constant(weights, dtype)


def _nearest(g: Builder, axis: _Axis, transform: str, rounding: str | None) -> Callable[[Expr], Expr]:
    """From an output pixel to the input's."""
    outputs, inputs = axis.ratio
    rule = rounding or ("ceil" if outputs < inputs else "floor")

    def table(axis: _Axis) -> Array:
        return np.asarray(np.clip(_ROUNDINGS[rule](axis.places(transform)), 0, axis.length - 1))

    if (places := axis.free(transform, False)) is None:
        return partial(_lookup, table(axis.pinned()))
    if (
        same(inputs, 1)
        and not is_free(outputs)
        and outputs <= _MOST_UNROLLED_TAPS
        and transform != "align_corners"
    ):
        # The pattern repeats with every pixel, so a short axis shows it.
        short = table(_Axis(3, 3 * outputs, Fraction(outputs)))
        if np.array_equal(short, np.arange(short.size) // outputs):
            return lambda index: index / outputs
    return partial(ex.at, g.generate([axis.output], lambda i: places.nearest(i[0], rule)))


def _resample(
    g: Builder, x: Tensor, axes: dict[int, _Axis], transform: str, kernel: _Filter, rounding: str | None
) -> Tensor:
    """Without a `rounding`, nearest pixels follow the rule from before opset 11."""
    require_choice("mode", kernel.mode, "nearest", "linear", "cubic")
    shape = [axes[axis].output if axis in axes else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return constant(np.empty(shape, x.dtype))
    check_size(shape, x.dtype)
    require(x.size > 0, f"an empty input cannot be resized to {shape}")
    moved = {n: a for n, a in axes.items() if not a.is_unchanged}
    if not moved:
        return x
    if kernel.mode != "nearest":
        require(x.dtype.kind in "fiu", f"{x.dtype} values cannot be interpolated")
        wide = blending_type(x.dtype)
        tables = {n: _filter_tables(g, axis, transform, kernel, wide) for n, axis in moved.items()}
        return _interpolate(g, x, shape, tables)
    sources = {n: _nearest(g, axis, transform, rounding) for n, axis in moved.items()}
    y = g.generate(
        shape, lambda i: ex.at(x, *(sources[n](j) if n in sources else j for n, j in enumerate(i))), like=x
    )
    index = ex.position((2,), 0)
    doubled = [n for n in sources if sources[n](index) is index / 2 and same(shape[n], 2 * x.shape[n])]
    if x.rank == 4 and sorted(doubled) == sorted(sources) == [2, 3] and x.value.data is None:
        g.doubled[y] = x
    return y


def _scaled(length: int, scale: np.float32) -> int:
    outputs, inputs = float(scale).as_integer_ratio()
    if scale == 1 or (is_free(length) and length * outputs < EXACT_FLOATS):
        return length * outputs // inputs
    return floor(np.float32(int(length)) * scale)


def _from_scales(lengths: Sequence[int], scales: Array) -> list[_Axis]:
    require(scales.shape == (len(lengths),), f"there are {scales.size} scales for {len(lengths)} axes")
    require(bool(np.all((scales > 0) & np.isfinite(scales))), f"scales {scales.tolist()} must be positive")
    return [
        _Axis(length, _scaled(length, scale), scale)
        for length, scale in zip(lengths, scales.astype(np.float32))
    ]


def _from_sizes(g: Builder, lengths: Sequence[int], given: Tensor, policy: str) -> list[_Axis]:
    require_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    require(given.shape == (len(lengths),), f"there are {given.size} sizes for {len(lengths)} axes")
    require(given.dtype.kind == "i", f"sizes must be counts, not {given.dtype}")
    sizes = g.sizes(given)
    require(all(size >= 0 for size in sizes), f"sizes {sizes} must be counts")
    if policy == "stretch" and is_free(*sizes, *lengths):
        return [_Axis(length, settled(size), None) for length, size in zip(lengths, sizes)]
    lengths = [int(length) for length in lengths]
    scales = [Fraction(int(size), max(length, 1)) for size, length in zip(sizes, lengths)]
    if policy == "stretch":
        return [_Axis(length, int(size), scale) for length, size, scale in zip(lengths, sizes, scales)]
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [_Axis(length, floor(length * scale + Fraction(1, 2)), scale) for length in lengths]


def _extrapolate(g: Builder, y: Tensor, axes: dict[int, _Axis], fill: float) -> Tensor:
    for number, axis in axes.items() if y.size else ():
        axis = axis.pinned()
        places = axis.places("tf_crop_and_resize")
        slack = axis.length * np.finfo(np.float32).eps / 2  # the region's corners are rounded
        outside = (places < -slack) | (places > axis.length - 1 + slack)
        if outside.any():
            filler = saturate(ex.literal(fill, blending_type(y.dtype)), y.dtype)
            flags = constant(outside.reshape(-1, *[1] * (y.rank - 1 - number)))
            y = g.map(lambda v, out, filler=filler: ex.where(out, filler, v), y, flags)
    return y


@operator("Resize", since=11)
def resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMS)
    require_choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    numbers = normal_axes(axes or range(x.rank), x.rank)
    lengths = [x.shape[number] for number in numbers]
    given = [tensor for tensor in (scales, sizes) if tensor is not None and tensor.size]
    require(len(given) == 1, "it needs either scales or sizes, and not both")
    if given[0] is scales:
        resized = _from_scales(lengths, g.value(given[0]))
    else:
        resized = _from_sizes(g, lengths, given[0], keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and roi is not None and roi.size:
        corners = g.value(roi)
        require(corners.shape == (2 * len(numbers),), f"roi needs {2 * len(numbers)} entries, not {roi.size}")
        require(bool(np.isfinite(corners).all()), "roi must be finite")
        resized = [replace(a, start=s, end=e) for a, s, e in zip(resized, *corners.reshape(2, -1).tolist())]
    kernel = _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    by_number = dict(zip(numbers, resized))
    y = _resample(g, x, by_number, coordinate_transformation_mode, kernel, nearest_mode)
    return _extrapolate(g, y, by_number, extrapolation_value) if crops else y


def _resize_by_scales(g: Builder, x: Tensor, scales: Array, mode: str) -> Tensor:
    require_choice("mode", mode, "nearest", "linear")
    return _resample(g, x, dict(enumerate(_from_scales(x.shape, scales))), "asymmetric", _Filter(mode), None)


@operator("Resize", since=10)
@operator("Upsample", since=9)
def resize_10(g: Builder, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return _resize_by_scales(g, x, g.value(scales), mode)


@operator("Upsample", since=7)
def upsample_7(g: Builder, x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return _resize_by_scales(g, x, np.asarray(scales, np.float32), mode)
