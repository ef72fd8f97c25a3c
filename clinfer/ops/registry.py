"""Finds the function that lowers a node.

A function's positional parameters, after the builder, are the node's inputs, and its keyword-only
parameters are the attributes. An attribute that it does not name is refused, so none is ever ignored.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from clinfer.errors import ModelError
from clinfer.ir.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])
# device: layers on tensors. sequence: may take sequences and optionals. The rest run between plans:
# host computes in NumPy, as does random, which is never folded; loop runs a subgraph many times.
Role = Literal["device", "sequence", "host", "random", "loop"]


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Any]
    since: int
    role: Role = "device"
    further: tuple[str, ...] = ()  # attributes that the function takes by `**`

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def attributes(self) -> frozenset[str]:
        named = (name for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY)
        return frozenset([*named, *self.further])

    @lru_cache(4096)  # noqa: B019  # operators last as long as the process
    def objection(self, inputs: int, attributes: tuple[str, ...]) -> str | None:
        """Why a node with so many inputs, and these attributes, cannot call it."""
        try:
            self.signature.bind(*[None] * (1 + inputs), **dict.fromkeys(attributes))
        except TypeError as error:
            return str(error)
        return None


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    op: str, since: int = 1, domain: str = "", role: Role = "device", further: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Register the meaning that `op` has from opset `since` until its next registration."""

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault((domain, op), [])
        assert all(version.since != since for version in versions), f"{op}-{since} is registered twice"
        versions.append(Operator(function, since, role, tuple(further)))
        versions.sort(key=lambda version: version.since)
        return function

    return register


def find_version(domain: str, op: str, opset: int) -> Operator | None:
    for version in reversed(OPERATORS.get((domain, op), ())):
        if version.since <= opset:
            return version
    return None


def find(node: Node) -> Operator | None:
    return find_version(node.domain, node.op, node.opset)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    result = [normal_axis(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ModelError(f"axes {list(axes)} name one axis twice")
    return result
