"""The ways in which GroupQueryAttention keeps its keys and values, and what attention reads of each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clinfer.errors import NotInPlaceError
from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder, Indices
from clinfer.ir.expr import Expr
from clinfer.ir.extent import greatest, least, same
from clinfer.ir.state import append, is_state, rows_of, write_rows
from clinfer.ir.tensor import DType, Tensor
from clinfer.ops import float8
from clinfer.ops.onnx.quantize import quantized
from clinfer.ops.operands import require, require_choice, require_rank, require_shape, scalar, widened


@dataclass(frozen=True)
class Lengths:
    """Where each sequence of the batch stands. The device reads them, so they do not steer the plan."""

    last: Tensor  # [batch]: the position of its last token
    valid: Tensor | None  # [batch]: how many of the new tokens are no padding
    longest: int

    @staticmethod
    def _of(tensor: Tensor, batch: Expr) -> Expr:
        return ex.cast(scalar(tensor) if tensor.size == 1 else ex.at(tensor, batch), ex.INT32)

    def total(self, batch: Expr) -> Expr:
        return self._of(self.last, batch) + 1

    def start(self, batch: Expr, tokens: int) -> Expr:
        """The position of the first of the new tokens."""
        total = self.total(batch)
        return total - (self._of(self.valid, batch) if self.valid else ex.minimum(total, ex.argument(tokens)))

    def checked_start(self, batch: Expr, tokens: int, held: int) -> Expr:
        total, start = self.total(batch), self.start(batch, tokens)
        is_within = (total > 0) & (total <= ex.argument(self.longest))
        checks = {"seqlens_k is negative, or beyond total_sequence_length": is_within}
        if self.valid:
            earliest = ex.maximum(total - ex.argument(tokens), 0)
            checks["query_seqlens is out of range"] = ~is_within | ((start >= earliest) & (start <= total))
        checks["seqlens_k counts tokens that the past lacks"] = ~is_within | (start <= ex.argument(held))
        for message, holds in checks.items():
            start = ex.checked(start, holds, message)
        return start

    def are_all(self, g: Builder, total: int) -> bool:
        """Whether planning can tell so. A text of one token has a fixed length."""
        last = self.last.array().ravel().tolist() if self.last.is_constant else g.formulas(self.last)
        if last is None or self.valid is not None:
            return False
        return self.longest == total and all(end == total - 1 for end in last)


@dataclass(frozen=True)
class Codec:
    """How a cache stores [batch, heads, tokens, size]: as it is, or in steps of a scale."""

    dtype: DType
    scale: Tensor | None = None  # [heads, 1, size]

    @property
    def has_nibbles(self) -> bool:
        return self.dtype == np.uint8

    @property
    def zero(self) -> Expr:
        return ex.literal(0x88, self.dtype) if self.has_nibbles else float8.zero_of(self.dtype)

    def encoded(self, g: Builder, x: Tensor) -> Tensor:
        def steps(v: Expr, scale: Expr) -> Expr:
            return widened(v) * (1 / scale)

        def nibble(v: Expr, scale: Expr) -> Expr:
            return ex.minimum(ex.cast(quantized(steps(v, scale), ex.literal(8, np.uint8)), ex.INT32), 15)

        def byte(v: Expr, scale: Expr) -> Expr:
            if float8.is_float8(self.dtype):
                return float8.from_float(steps(v, scale), self.dtype)
            return quantized(steps(v, scale), self.zero)

        if self.scale is None:
            return x
        if not self.has_nibbles:
            return g.map(byte, x, self.scale)
        codes = g.map(nibble, x, self.scale)
        pairs = (codes.slice(3, first, x.shape[3] // 2, 2) for first in range(2))
        return g.map(lambda low, high: ex.cast(low | high << 4, np.uint8), *pairs)

    def steps(self, g: Builder, stored: Tensor) -> Tensor:
        """As floats, which the scale has yet to multiply."""
        if self.scale is None:
            return stored
        if not self.has_nibbles:
            return g.map(
                float8.to_float if float8.is_float8(self.dtype) else lambda v: ex.cast(v, ex.FLOAT32), stored
            )

        def element(i: Indices) -> Expr:
            byte = ex.cast(ex.at(stored, *i[:3], i[3] >> 1), ex.INT32)
            return ex.cast((byte >> (i[3] & 1) * 4 & 15) - 8, ex.FLOAT32)

        return g.generate((*stored.shape[:3], 2 * stored.shape[3]), element)


def codec_of(
    g: Builder, new: Tensor, past: Tensor | None, kind: str, scale: Tensor | None, bits: int
) -> Codec:
    require_choice("a quant_type", kind, "NONE", "PER_TENSOR", "PER_CHANNEL")
    require((kind == "NONE") == (scale is None), "a quantised cache needs both a quant_type and a scale")
    batch, heads, _, size = new.shape
    codec = Codec(new.dtype)
    if scale is not None:
        require_choice("kv_cache_bit_width", bits, 4, 8)
        dtype = past.dtype if past else np.dtype(np.int8 if bits == 8 else np.uint8)
        require(
            dtype.name in (("int8", "float8_e4m3fn") if bits == 8 else ("uint8",)),
            f"{dtype} holds no {bits}-bit cache",
        )
        require(bits == 8 or size % 2 == 0, "a 4-bit cache needs heads of an even size")
        shape = (1, 1, 1) if kind == "PER_TENSOR" else (heads, 1, size)
        require(
            scale.dtype == ex.FLOAT32 and scale.size == shape[0] * shape[2],
            f"a {kind} scale is {shape[0] * shape[2]} float32",
        )
        codec = Codec(dtype, g.reshape(scale, shape).expand((heads, 1, size)))
    if past is not None:
        require(past.dtype == codec.dtype, f"the past is {past.dtype}, and the new tokens {new.dtype}")
        require_rank(past, "the past", 4, 4)
        require_shape(past, "the past", (batch, heads, past.shape[2], size // (1 + codec.has_nibbles)))
    return codec


@dataclass(frozen=True)
class Kept:
    """The `rows` that attention reads follow each other in the text, unless they are a ring."""

    present: Tensor
    rows: Tensor
    first: Callable[[Expr], Expr] | None = None  # of a sequence: the first row's position, if it is not 0
    has_sink_row: bool = False  # of zeros, before the tokens' own
    ring: tuple[int, int] | None = None  # the newest token's row, and the number after which they repeat


def _whole(g: Builder, past: Tensor | None, new: Tensor, lengths: Lengths, zero: Expr) -> Kept:
    """As long as `past` if that has room, as a shared buffer has. What is not filled holds zeros."""
    batch, heads, tokens, size = new.shape
    held = 0 if past is None else past.shape[2]

    def element(i: Indices) -> Expr:
        token = i[2] - lengths.checked_start(i[0], tokens, held)
        fresh = (
            ex.where(token < ex.argument(tokens), ex.at(new, i[0], i[1], token, i[3]), zero)
            if tokens
            else zero
        )
        return ex.where(token < 0, ex.at(past, *i) if past and held else zero, fresh)

    present = g.generate((batch, heads, greatest(held, lengths.longest), size), element)
    return Kept(present, present.slice(2, 0, lengths.longest))


def _sliding(g: Builder, past: Tensor, new: Tensor, lengths: Lengths, zero: Expr, window: int) -> Kept:
    """As ONNX Runtime lays it out: when the buffer is full, all but the window goes at once."""
    batch, heads, tokens, size = new.shape
    capacity = past.shape[2]
    require(capacity >= window, f"sliding_window_cache needs a past of {window} rows or more, not {capacity}")

    def dropped(total: Expr) -> Expr:
        step = ex.argument(capacity - window + 1)
        return (ex.maximum(total - ex.argument(capacity), 0) + step - 1) / step * step

    def first(sequence: Expr) -> Expr:
        return dropped(lengths.start(sequence, tokens))

    def joined(i: Indices) -> Expr:
        token = i[2] + first(i[0]) - lengths.checked_start(i[0], tokens, lengths.longest)
        fresh = (
            ex.where(token < ex.argument(tokens), ex.at(new, i[0], i[1], token, i[3]), zero)
            if tokens
            else zero
        )
        return ex.where(token < 0, ex.at(past, *i), fresh)

    rows = g.generate((batch, heads, capacity + tokens, size), joined)

    def left(i: Indices) -> Expr:
        position = i[2] + dropped(total := lengths.total(i[0]))
        return ex.where(position < total, ex.at(rows, i[0], i[1], position - first(i[0]), i[3]), zero)

    return Kept(g.generate(past.shape, left), rows, first)


def _private(g: Builder, past: Tensor, new: Tensor, zero: Expr, capacity: int, has_sink: bool) -> Kept:
    """A slot that no other node reads. With a `capacity`, its rows are used in turn."""
    batch, heads, tokens, size = new.shape
    lead, length = int(has_sink), past.shape[2]
    total = length + tokens
    if has_sink and not (same(tokens, 1) and length > 0):
        write_rows(g, past, 0, g.generate((batch, heads, 1, size), lambda _: zero), 2)
    present, filled = rows_of(past, total, 2), least(total, capacity) if capacity else total
    g.states[past.value.state.slot] = present, 2  # type: ignore[union-attr]
    if not capacity:
        write_rows(g, past, lead + length, new, 2)
        return Kept(present, rows_of(past, lead + total, 2), None, has_sink)
    newest = (total - 1) % capacity
    if same(tokens, 1):
        write_rows(g, past, lead + newest, new, 2)
        return Kept(present, rows_of(past, lead + filled, 2), None, has_sink, (newest, capacity))
    # Several tokens would overwrite rows that the first of them still sees, so they read a copy in order.
    held = least(length, capacity)
    ring, first = rows_of(past, lead + greatest(held, 1), 2), ex.argument(length - held)

    def in_order(i: Indices) -> Expr:
        place = i[2] - lead
        older = ex.at(ring, i[0], i[1], (first + place) % capacity + lead, i[3])
        element = ex.where(
            place < ex.argument(held), older, ex.at(new, i[0], i[1], place - ex.argument(held), i[3])
        )
        return ex.where(place < 0, zero, element) if has_sink else element

    rows = g.generate((batch, heads, lead + held + tokens, size), in_order)

    def in_turn(i: Indices) -> Expr:
        age = (ex.argument(newest + capacity) - i[0]) % capacity
        return ex.at(rows, i[1], i[2], ex.argument(rows.shape[2] - 1) - age, i[3])

    write_rows(g, past, lead, g.generate((filled, batch, heads, size), in_turn).move_axis(0, 2), 2)
    return Kept(present, rows, lambda _: first, has_sink)


def keep(
    g: Builder, past: Tensor | None, new: Tensor, lengths: Lengths, zero: Expr, sliding: int, has_sink: bool
) -> Kept:
    """`sliding` is the window, if the past holds little more."""
    if past is not None and past.value.state and is_state(g, past, 2):
        if past.value.state.slot in g.paged_states:
            joined = append(g, past, new, 2)
            return Kept(
                joined, joined, lambda sequence: lengths.total(sequence) - ex.argument(joined.shape[2])
            )
        if not lengths.are_all(g, past.shape[2] + new.shape[2]):
            raise NotInPlaceError("its lengths are not those of the cache and the new tokens")
        if (capacity := g.private_slots.get(past.value.state.slot)) is not None:
            return _private(g, past, new, zero, capacity, has_sink)
        present = append(g, past, new, 2)
        return Kept(present, present)
    if not sliding:
        return _whole(g, past, new, lengths, zero)
    require(past is not None, "sliding_window_cache needs a past")
    assert past is not None
    return _sliding(g, past, new, lengths, zero, sliding)
