"""Einsum, as views, sums and a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor
from clinfer.ops.operands import common_type, require
from clinfer.ops.registry import operator

Label = str | int  # a letter, or an axis of the ellipsis counted back from its end
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


@dataclass(frozen=True)
class _Operand:
    """A tensor whose axes have distinct labels."""

    tensor: Tensor
    labels: list[Label]

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])


def _labels(term: str, hidden: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-hidden if ellipsis else 0, 0), *after]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(all(map(_TERM.fullmatch, [*terms, right])), f"{equation!r} is not an equation")
    require(len(terms) == len(ranks), f"{equation!r} has {len(terms)} terms for {len(ranks)} inputs")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = [_labels(term, count) for term, count in zip(terms, hidden)]
    for term, labels, rank in zip(terms, inputs, ranks):
        require(len(labels) == rank, f"the term {term!r} does not fit an input of rank {rank}")
    counts = Counter(left.replace("...", "").replace(",", ""))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    output = _labels(right, max(hidden))
    known = all(isinstance(label, int) or label in counts for label in output)
    require(known and len(set(output)) == len(output), f"{equation!r} repeats or invents an output label")
    return inputs, output


def _diagonal(x: Tensor, labels: Sequence[Label], sizes: dict[Label, int]) -> _Operand:
    """Merge the axes that share a label, and drop those that only broadcast."""
    strides: dict[Label, int] = {}
    for label, size, stride in zip(labels, x.shape, x.strides):
        require(size == x.shape[labels.index(label)], f"the axes labelled {label!r} differ in size")
        if size == sizes[label]:
            strides[label] = strides.get(label, 0) + stride
    shape = tuple(sizes[label] for label in strides)
    return _Operand(Tensor(x.value, shape, tuple(strides.values()), x.offset), list(strides))


def _sum_unless(g: Builder, x: _Operand, needed: Collection[Label]) -> _Operand:
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    if not axes:
        return x
    return _Operand(g.reduce("sum", x.tensor, axes, keepdims=False), [k for k in x.labels if k in needed])


def _contract(g: Builder, a: _Operand, b: _Operand, needed: set[Label], sizes: dict[Label, int]) -> _Operand:
    a, b = _sum_unless(g, a, {*needed, *b.labels}), _sum_unless(g, b, {*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    cols = [label for label in b.labels if label not in a.labels]

    def matrices(x: _Operand, first: list[Label], second: list[Label]) -> Tensor:
        groups = [*([label] for label in batch), first, second]
        return g.reshape(
            x.arranged(batch + first + second), [prod(sizes[k] for k in group) for group in groups]
        )

    left, right = matrices(a, rows, inner), matrices(b, inner, cols)
    y = g.matmul(left, right) if inner else g.map(lambda u, v: u * v, left, right)
    labels = batch + rows + cols
    return _Operand(g.reshape(y, [sizes[label] for label in labels]), labels)


@operator("Einsum", since=12)
def einsum(g: Builder, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    require(common_type(first, *others).kind in "fiu", f"it needs numbers, not {first.dtype}")
    tensors = (first, *others)
    inputs, output = _parse(equation, [x.rank for x in tensors])
    sizes: dict[Label, int] = {}
    for x, labels in zip(tensors, inputs):
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            name = label if isinstance(label, str) else "..."
            require(size in (1, known) or known == 1, f"the label {name!r} has sizes {known} and {size}")
            sizes[label] = known if size == 1 else size
    result, *waiting = (_diagonal(x, labels, sizes) for x, labels in zip(tensors, inputs))
    while waiting:
        operand = waiting.pop(0)
        needed = {*output, *(label for later in waiting for label in later.labels)}
        result = _contract(g, result, operand, needed, sizes)
    return _sum_unless(g, result, output).arranged(output)
