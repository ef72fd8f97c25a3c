"""The few kinds of layer that every operator lowers to.

A layer fills one value. Its `expr` gives each element, in row-major order, usually from the layer's
own result (`accumulator`): that is where activations, biases and residuals are fused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Literal, Self

from clinfer.ir.expr import Expr, source, walk
from clinfer.ir.extent import is_free
from clinfer.ir.tensor import Tensor, Value
from clinfer.members import member_names

ReduceOp = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Origin:
    """An ONNX node that a layer computes all or part of."""

    name: str
    op: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    output: Value
    expr: Expr
    origins: tuple[Origin, ...] = ()
    takes_epilogue: ClassVar[bool] = True  # whether its kernel stores through `epilogue`

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def name(self) -> str:
        return self.origins[0].name if self.origins else self.kind

    @property
    def flops(self) -> int:
        return self.output.size

    def _members(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in member_names(type(self))}

    def tensors(self) -> list[Tensor]:
        """The inputs that the kernel indexes itself, as opposed to those in expressions."""
        return [member for member in self._members().values() if isinstance(member, Tensor)]

    def exprs(self) -> list[Expr]:
        found = []
        for member in self._members().values():
            if isinstance(member, Expr):
                found.append(member)
            elif isinstance(member, tuple):
                found += [item for item in member if isinstance(item, Expr)]
        return found

    def sources(self) -> list[Value]:
        """Every value that the layer reads, once each."""
        return list(self._sources)

    @cached_property
    def _sources(self) -> list[Value]:
        values = [tensor.value for tensor in self.tensors()] + [source(node) for node in walk(self.exprs())]
        return [value for value in dict.fromkeys(values) if value is not None]

    @property
    def has_extents(self) -> bool:
        nodes = walk(self.exprs())
        tensors = self.tensors() + [node.payload for node in nodes if node.op == "load"]
        sizes = [node.payload for node in nodes if node.op == "size"]
        for member in self._members().values():
            sizes += [*member.pads, *member.output] if isinstance(member, Window) else [member]
        return is_free(self.output.rows, self.output.cols, *sizes) or any(x.has_extents for x in tensors)

    def transform(
        self, on_expr: Callable[[Expr], Expr], on_tensor: Callable[[Tensor], Tensor] = lambda tensor: tensor
    ) -> Self:
        def changed(member: Any) -> Any:
            if isinstance(member, tuple):
                return tuple(map(changed, member))
            if isinstance(member, Expr):
                return on_expr(member)
            return on_tensor(member) if isinstance(member, Tensor) else member

        return replace(self, **{name: changed(member) for name, member in self._members().items()})


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Layer):
    """Only an expression: elementwise arithmetic, copies, gathers, padding, resampling."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Layer):
    """Combines `steps` values of `term` for each output element; `term` ranges over (element, step)."""

    op: ReduceOp
    term: Expr
    steps: int

    @property
    def flops(self) -> int:
        return self.output.size * self.steps


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(Layer):
    """Reduces each run of `length` elements in stages; later terms and `expr` see each `statistic`."""

    ops: tuple[ReduceOp, ...]
    terms: tuple[Expr, ...]
    length: int

    @property
    def flops(self) -> int:
        return self.output.size * (len(self.ops) + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Layer):
    """[*batch, rows, depth] × [*batch, depth, cols], with the same batch axes on both sides."""

    a: Tensor
    b: Tensor
    scale: Tensor | None = None  # constant [cols], multiplied into a constant `b` when it is packed

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.a.shape[-1]


@dataclass(frozen=True)
class Window:
    """How a 2-D window slides. Each pair is (vertical, horizontal); `pads` come before the first pixel."""

    size: tuple[int, int]
    strides: tuple[int, int]
    dilations: tuple[int, int]
    pads: tuple[int, int]
    output: tuple[int, int]

    @property
    def taps(self) -> int:
        return prod(self.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Layer):
    """x [batch, height, width, channels] * weight [filters, height, width, channels / groups].

    `x` lies in whole texels. Groups are either single channels or whole texels on both sides.
    """

    x: Tensor
    weight: Tensor
    window: Window
    groups: int
    scale: Tensor | None = None  # constant [filters], as in MatMul

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.x.shape[3] == self.weight.shape[0]

    @property
    def flops(self) -> int:
        return 2 * self.output.size * prod(self.weight.shape[1:])


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Layer):
    """Combines the pixels of x [batch, height, width, channels] under a window; padding takes no part."""

    op: Literal["sum", "max"]
    x: Tensor
    window: Window

    @property
    def flops(self) -> int:
        return self.output.size * self.window.taps


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Layer):
    """softmax(score(q · k)) · v over [batch, heads, tokens, size], stored as [batch, tokens, heads, size].

    `score` ranges over (batch, head, query, key), and its accumulator is q · k. Neighbouring heads may share
    a head of `k` or `v`. A `span` over (batch, head, query) gives the first key and one past the last whose
    score may be above minus infinity, so that kernels skip the rest. A query that sees none gets zeros.
    With `rows`, a key and its value lie at the place on the token axis that this table gives.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    score: Expr
    span: tuple[Expr, ...] = ()
    zero_undefined: bool = False  # a softmax row that would be NaN counts as zeros
    rows: Tensor | None = None  # int32 [batch, keys]

    @property
    def flops(self) -> int:
        return 2 * prod(self.q.shape[:3]) * self.k.shape[2] * (self.q.shape[3] + self.v.shape[3])


@dataclass(frozen=True)
class Network:
    """A lowered graph. Each input and output is the whole of its own dense value."""

    layers: tuple[Layer, ...]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    named: dict[str, Tensor] = field(default_factory=dict)  # ONNX tensors that layers compute, for reports
    is_last: bool = False  # it is known that no later plan reads its outputs
