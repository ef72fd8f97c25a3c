"""Window functions, the mel filter bank and Fourier transforms.

Complex tensors have a last axis of two parts; real ones may have one part.
"""

import math
from collections.abc import Sequence

import numpy as np

from clinfer.errors import ModelError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices, check_size
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import Array, DType, Tensor, constant
from clinfer.ops.onnx.elementwise import convert
from clinfer.ops.onnx.movement import padded
from clinfer.ops.operands import (
    FLOATS,
    element_type,
    integer,
    real,
    require_kind,
    require_same_type,
    valid_shape,
)
from clinfer.ops.registry import normal_axis, operator

DIRECT_LENGTH = 512  # longer transforms are built from shorter ones, to bound their matrices


def _cosine_window(g: Builder, size: Tensor, weights: Sequence[float], periodic: int, code: int) -> Tensor:
    (length,) = valid_shape([integer(g, size)])
    check_size([length], ex.FLOAT64)
    angles = 2 * np.pi * np.arange(length) / max(length if periodic else length - 1, 1)
    window = sum(weight * np.cos(harmonic * angles) for harmonic, weight in enumerate(weights))
    return constant(np.asarray(window).astype(element_type(code)))


@operator("HannWindow")
def hann_window(g: Builder, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(g, size, (0.5, -0.5), periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(g: Builder, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(g, size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("HammingWindow")
def hamming_window_17(g: Builder, size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(g, size, (25 / 46, -21 / 46), periodic, output_datatype)


@operator("HammingWindow", 29)
def hamming_window(
    g: Builder,
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _cosine_window(g, size, (alpha, -beta), periodic, output_datatype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    g: Builder,
    bands: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    low_hertz: Tensor,
    high_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    length, rate, low = integer(g, dft_length), integer(g, sample_rate), real(g, low_hertz)
    high = real(g, high_hertz)
    bins, count = valid_shape([length // 2 + 1, integer(g, bands)])
    check_size([max(bins, 1), count + 2], ex.FLOAT64)
    if rate <= 0 or not 0 <= low <= high or (length + 1) * high // rate > bins:
        raise ModelError(f"{low} to {high} Hz is not within the spectrum of {rate} samples a second")
    # Evenly spaced in mels is evenly spaced in log(1 + f / 700).
    hertz = 700 * np.expm1(np.linspace(math.log1p(low / 700), math.log1p(high / 700), count + 2, False))
    corners = (length + 1) * hertz // rate
    left, peak, right, row = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
    rising, falling = (row - left) / np.maximum(peak - left, 1), (right - row) / np.maximum(right - peak, 1)
    weights = np.where(row == peak, 1, np.maximum(np.where(row < peak, rising, falling), 0))
    return constant(weights.astype(element_type(output_datatype)))


def _roots(numerators: Array, denominator: int, sign: int) -> Array:
    """exp(±2πi · numerators / denominator), exact on the axes."""
    turns = numerators % denominator
    roots = np.exp(sign * 2j * np.pi * turns / denominator)
    return np.asarray(np.where(4 * turns % denominator == 0, roots.round(), roots))


def _parts(numbers: Array, dtype: DType) -> Array:
    return np.asarray(np.stack([numbers.real, numbers.imag], -1), dtype)


def _times(g: Builder, x: Tensor, factors: Array) -> Tensor:
    """The complex product with constants."""
    last = x.rank - 1
    by_real, by_imaginary = (constant(_parts(f, x.dtype)) for f in (factors, factors * 1j))
    if x.shape[last] == 1:
        return g.map(lambda a, c: a * c, x, by_real)
    real_part, imaginary_part = x.slice(last, 0, 1), x.slice(last, 1, 1)
    return g.map(lambda a, c, b, d: a * c + b * d, real_part, by_real, imaginary_part, by_imaginary)


def _transform(g: Builder, x: Tensor, bins: int, sign: int) -> Tensor:
    """The first `bins` of the unscaled transform of x [..., length, parts]."""
    *outer, length, parts = x.shape
    axis = len(outer)
    if length <= DIRECT_LENGTH:
        roots = _roots(np.outer(np.arange(length), np.arange(bins)), length, sign)
        basis = _parts(np.stack([roots, roots * 1j][:parts], 1), x.dtype).reshape(length * parts, -1)
        rows = g.reshape(x, (math.prod(outer), length * parts))
        return g.matmul(rows, constant(basis)).viewed((*outer, bins, 2))
    first = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if first == 1:
        return _chirp_transform(g, x, sign).slice(axis, 0, bins)
    # Cooley and Tukey: transform the columns of a grid, turn each element, then transform the rows.
    second = length // first
    columns = _transform(g, x.viewed((*outer, first, second, parts)).move_axis(axis, axis + 1), first, sign)
    turned = _times(g, columns, _roots(np.outer(np.arange(second), np.arange(first)), length, sign))
    grid = _transform(g, turned.move_axis(axis, axis + 1), second, sign)
    return g.reshape(grid.move_axis(axis, axis + 1), (*outer, length, 2)).slice(axis, 0, bins)


def _chirp_transform(g: Builder, x: Tensor, sign: int) -> Tensor:
    """Bluestein's form for a prime length: a convolution, done by transforms of a power of two."""
    axis, length = x.rank - 2, x.shape[-2]
    size = 1 << (2 * length - 1).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(g, padded(g, _times(g, x, chirp), {axis: (0, size - length)}), size, -1)
    return _times(g, _transform(g, _times(g, spectrum, np.fft.fft(response) / size), length, 1), chirp)


def _require_signal(x: Tensor, only_parts: int | None) -> None:
    require_kind(FLOATS, x)
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ModelError(f"a signal's last axis must hold one or two parts, unlike in shape {list(x.shape)}")
    if only_parts not in (None, x.shape[-1]):
        raise ModelError(f"this one-sided transform needs {'real' if only_parts == 1 else 'complex'} input")


def _mirrored(g: Builder, x: Tensor, length: int) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""

    def element(i: Indices) -> Expr:
        *outer, frequency, part = i
        mirror = ex.argument(length) - frequency
        stored = ex.minimum(frequency, mirror)
        v = ex.where(stored < ex.argument(x.shape[-2]), ex.at(x, *outer, stored, part), 0)
        return ex.where((mirror < frequency) & (part > 0), -v, v)

    return g.generate(valid_shape((*x.shape[:-2], length, 2)), element)


def _with_exact_zeros(g: Builder, spectrum: Tensor, length: int) -> Tensor:
    """A real signal's lowest and highest frequency have no imaginary part, however the steps round."""
    is_zero = np.zeros(spectrum.shape[-2:], bool)
    is_zero[:, 1] = 2 * np.arange(len(is_zero)) % length == 0
    return g.map(lambda v, zero: ex.where(zero, 0, v), spectrum, constant(is_zero))


@operator("DFT", 17)
def dft_17(
    g: Builder,
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    to_real = bool(onesided and inverse)
    _require_signal(x, (2 if inverse else 1) if onesided else None)
    axis, last = normal_axis(axis, x.rank), x.rank - 2
    given = x.shape[axis]
    length = (2 * (given - 1) if to_real else given) if dft_length is None else integer(g, dft_length)
    if axis > last or length < 1:
        raise ModelError(f"cannot take a transform of length {length} on axis {axis} of {list(x.shape)}")
    rows = convert(g, x, ex.compute_type(x.dtype)).move_axis(axis, last)
    rows = _mirrored(g, rows, length) if to_real else padded(g, rows, {last: (0, length - given)})
    result = _transform(
        g, rows, length // 2 + 1 if onesided and not inverse else length, 1 if inverse else -1
    )
    if inverse:
        result = g.map(
            lambda v: v / ex.argument(length, v.dtype), result.slice(last + 1, 0, 1 if to_real else 2)
        )
    elif x.shape[-1] == 1 and length > DIRECT_LENGTH:
        result = _with_exact_zeros(g, result, length)
    result = convert(g, result, x.dtype)
    if x.shape[-1] == 1 and not inverse and int(length).bit_count() > 1:
        g.uneven_spectra.add(result.value)
    return result.move_axis(last, axis)


@operator("DFT", 20)
def dft(
    g: Builder,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = -2 if axis is None else integer(g, axis)
    return dft_17(g, x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    g: Builder,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if x.rank == 2:  # a real signal without its last axis, as PyTorch exports it
        x = x.viewed((*x.shape, 1))
    _require_signal(x, 1 if onesided else None)
    step, samples = integer(g, frame_step), x.shape[1]
    length = integer(g, frame_length) if frame_length else window.size if window else samples
    if x.rank != 3 or step < 1 or not 1 <= length <= samples:
        raise ModelError(
            f"frames of {length} in steps of {step} do not fit a signal of shape {list(x.shape)}"
        )
    window = constant(1, x.dtype).expand([length]) if window is None else window
    require_same_type(x, window)
    if window.shape != (length,):
        raise ModelError(f"a window of shape {list(window.shape)} does not fit frames of {length}")
    shape = valid_shape((x.shape[0], (samples - length) // step + 1, length, x.shape[2]))
    hop = ex.argument(min(step, samples))
    frames = g.generate(shape, lambda i: ex.at(x, i[0], i[1] * hop + i[2], i[3]) * ex.at(window, i[2]))
    return dft_17(g, frames, axis=2, onesided=onesided)
