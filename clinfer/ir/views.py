"""Looks through a copy, or a move, at the value beneath."""

from clinfer.ir.extent import divides
from clinfer.ir.tensor import Tensor, dense_strides


def compose(view: Tensor, elements: Tensor) -> Tensor | None:
    """`view` as it would be if its dense value were `elements`, in row-major order; None if no view is."""
    if view.value.has_gaps:
        return None
    sizes = [size for size, _ in elements.dims]
    levels = list(zip(sizes, dense_strides(sizes), (stride for _, stride in elements.dims)))
    reach = [view.offset // unit % size for size, unit, _ in levels]  # the highest index used on each level
    offset = sum(index * stride for index, (_, _, stride) in zip(reach, levels))
    strides = []
    for count, step in zip(view.shape, view.strides):
        if count == 1 or step == 0:
            strides.append(0)
            continue
        level = next((i for i, (_, unit, _) in enumerate(levels) if unit <= step), None)
        if level is None or not divides(levels[level][1], step):
            return None
        reach[level] += (count - 1) * (step // levels[level][1])
        strides.append(step // levels[level][1] * levels[level][2])
    if any(index >= size for index, size in zip(reach, sizes)):
        return None
    return Tensor(elements.value, view.shape, tuple(strides), elements.offset + offset)
