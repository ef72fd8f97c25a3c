"""A segment: the stretch of a graph that one plan holds, with what it takes and leaves. It is plain data.

A run stands at a position in the graph, with some values. It takes the first segment there whose
signature those values match. Matching gives the segment's variables, and they give every other number.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clinfer.plan.formulas import Formulas, Guards, Register
from clinfer.plan.plan import Plan

Position = tuple[int, ...]  # a node's index; inside a subgraph, after its owner's index and its own number
Number = int | Register
Source = tuple[str, int | None]  # a value, and a place in it if it is a sequence
Labels = tuple[str | None, ...]  # a name for each number that is free. It only advises the next planning.


@dataclass(frozen=True)
class Operand:
    """A value as lowering saw it. Each register here is a variable, which matching reads off it."""

    source: Source
    kind: str  # tensor, constant, sequence or nothing
    dtype: np.dtype[Any] | None = None
    shape: tuple[Number, ...] = ()  # of a sequence whose elements were read, its length
    key: str = ""  # a constant's content
    elements: tuple[tuple[int, Number], ...] = ()  # of a control input, those that were read, by flat index


@dataclass(frozen=True)
class Signature:
    operands: tuple[Operand, ...]
    variables: int
    guards: Guards


@dataclass(frozen=True)
class Computed:
    output: int  # of the plan
    shape: tuple[Number, ...]
    labels: Labels


@dataclass(frozen=True)
class Passed:
    """A value goes on, a tensor perhaps under another shape."""

    source: Source
    shape: tuple[Number, ...] | None = None
    labels: Labels = ()


@dataclass(frozen=True)
class Counted:
    """A few integers that formulas give."""

    elements: tuple[Number, ...]
    dtype: np.dtype[Any]
    shape: tuple[Number, ...]
    labels: Labels
    element_labels: Labels


@dataclass(frozen=True, eq=False)
class Constant:
    """`array` broadcast to `shape`."""

    array: NDArray[Any]
    shape: tuple[int, ...]
    key: str


@dataclass(frozen=True)
class Listed:
    items: tuple["Result", ...]
    dtype: np.dtype[Any] | None


Result = Computed | Passed | Counted | Constant | Listed | None  # None is an empty optional


@dataclass(frozen=True, eq=False)
class Segment:
    signature: Signature
    plan: Plan | None  # None if the device has nothing to do
    inputs: tuple[Source, ...]  # of the plan
    results: tuple[tuple[str, Result], ...]
    formulas: Formulas  # for the results
    control_flow: Position | None  # a node that runs next, outside any plan
    dead: tuple[str, ...]  # values that nothing reads after that
    continuation: Position | None  # None at the graph's end

    @cached_property
    def depends_on_values(self) -> bool:
        """Whether values, and not shapes alone, may decide what runs."""
        ends_early = self.control_flow is not None or self.continuation is not None
        return ends_early or any(operand.elements for operand in self.signature.operands)
