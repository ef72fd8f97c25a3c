"""Resize's tables for an axis of free size, computed on the device from exact fractions."""

from dataclasses import dataclass

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.tensor import DType, Tensor


@dataclass(frozen=True)
class Places:
    """Output pixel `i` lies at (slope × i + shift) / denominator in the input, which is above -1."""

    length: int
    output: int
    slope: int
    shift: int
    denominator: int

    def split(self, index: Expr) -> tuple[Expr, Expr]:
        """The pixel at or before the place, and the remainder."""
        denominator = ex.argument(self.denominator)
        numerator = index * ex.argument(self.slope) + ex.argument(self.shift + self.denominator)
        return numerator / denominator - 1, numerator % denominator

    def clipped(self, pixel: Expr) -> Expr:
        return ex.minimum(ex.maximum(pixel, 0), ex.argument(self.length - 1))

    def nearest(self, index: Expr, rounding: str) -> Expr:
        pixel, rest = self.split(index)
        is_next = {
            "round_prefer_floor": rest * 2 > ex.argument(self.denominator),
            "round_prefer_ceil": rest * 2 >= ex.argument(self.denominator),
            "ceil": rest > 0,
        }.get(rounding)
        return self.clipped(pixel if is_next is None else pixel + ex.cast(is_next, ex.INT32))

    def filter(
        self, g: Builder, mode: str, sharpness: float, exclude_outside: bool, dtype: DType
    ) -> tuple[Tensor, Tensor]:
        """Indices and weights, both [output, taps]."""
        reach = 1 if mode == "linear" else 2

        def weight(index: Expr, tap: Expr) -> Expr:
            pixel, rest = self.split(index)
            step, a = tap - (reach - 1), sharpness
            d = abs(ex.cast(step, dtype) - ex.cast(rest, dtype) / ex.argument(self.denominator, dtype))
            far = ex.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
            result = 1 - d if reach == 1 else ex.where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, far)
            is_inside = ex.equal(self.clipped(pixel + step), pixel + step)
            return ex.where(is_inside, result, 0) if exclude_outside else result

        def share(i: Indices) -> Expr:
            total = sum(
                (weight(i[0], ex.literal(tap, ex.INT32)) for tap in range(2 * reach)), ex.literal(0, dtype)
            )
            return weight(*i) / ex.where(ex.equal(total, 0), 1, total)

        shape = (self.output, 2 * reach)
        indices = g.generate(shape, lambda i: self.clipped(self.split(i[0])[0] + i[1] - (reach - 1)))
        return indices, g.generate(shape, share)


def free_places(length: int, output: int, ratio: tuple[int, int], transform: str) -> Places | None:
    """`ratio` is the scale as (outputs, inputs). None where only the host's tables will do."""
    outputs, inputs = ratio
    if transform == "align_corners":
        line = (length - 1, 0, max(output - 1, 1))
    elif transform == "asymmetric" or (transform == "pytorch_half_pixel" and output == 1):
        line = (inputs, 0, outputs)
    elif transform in ("half_pixel", "pytorch_half_pixel"):
        line = (2 * inputs, inputs - outputs, 2 * outputs)
    elif transform == "tf_half_pixel_for_nn":
        line = (2 * inputs, inputs, 2 * outputs)
    else:
        return None
    return Places(length, output, *line) if line[0] * output + 2 * line[2] < 2**31 else None
