"""A plan's scalar arguments, grids and sizes, as tables that a few array operations fill for new shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.plan.formulas import Register, resolved
from clinfer.plan.plan import Launch, Plan, vector_widths
from clinfer.runtime.memory import Array
from clinfer.runtime.weights import WeightBlock

_MOST_KEPT_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Sized:
    """A plan's numbers for one value of each variable."""

    scalars: Array  # the vectors of all launches, end to end
    grids: list[int]
    nbytes: list[int]  # of each allocation
    shapes: list[tuple[int, ...]]  # of the outputs


def with_weight_bases(plan: Plan, launch: Launch, blocks: Mapping[str, WeightBlock]) -> list[int]:
    """The launch's scalars. Only loading decides where in its block a weight lies."""
    scalars = list(launch.scalars)
    buffers = (a for memory in launch.memories if (a := plan.allocations[memory]).role != "image")
    for place, allocation in enumerate(buffers):
        if allocation.role == "weights":
            scalars[place] = blocks[allocation.key].offsets[allocation.key] // allocation.itemsize
    return scalars


class Arguments:
    def __init__(self, plan: Plan, blocks: Mapping[str, WeightBlock]) -> None:
        self._plan = plan
        self.vectors: list[tuple[int, int, int, int]] = []  # launch, argument, start and end in `scalars`
        numbers: list[object] = []
        for index, launch in enumerate(plan.launches):
            start, scalars = len(numbers), with_weight_bases(plan, launch, blocks)
            widths = vector_widths(len(scalars))
            numbers += scalars + [0] * (sum(widths) - len(scalars))
            for argument, width in enumerate(widths, len(launch.memories)):
                self.vectors.append((index, argument, start, start + width))
                start += width
        self.starts = np.array([start for _, _, start, _ in self.vectors], np.intp)
        self._scalars = len(numbers)
        numbers += [launch.global_size[0] for launch in plan.launches]
        numbers += [allocation.nbytes for allocation in plan.allocations]
        free = {place: number.index for place, number in enumerate(numbers) if isinstance(number, Register)}
        self._template = np.array([0 if isinstance(n, Register) else n for n in numbers], np.int64)
        self._places = np.array(list(free), np.intp)
        registers, self._sources = np.unique(np.array(list(free.values()), np.intp), return_inverse=True)
        self._registers: list[int] = registers.tolist()
        self._kept: dict[tuple[int, ...], Sized] = {}

    def sized(self, variables: tuple[int, ...]) -> Sized:
        if (sized := self._kept.get(variables)) is None:
            if len(self._kept) * self._template.nbytes > _MOST_KEPT_BYTES or len(self._kept) > 1024:
                self._kept.clear()
            sized = self._kept[variables] = self._evaluate(variables)
        return sized

    def _evaluate(self, variables: Sequence[int]) -> Sized:
        registers, numbers = self._plan.formulas.evaluate(variables), self._template.copy()
        numbers[self._places] = np.array([registers[index] for index in self._registers], np.int64)[
            self._sources
        ]
        rest, launches = numbers[self._scalars :].tolist(), len(self._plan.launches)
        shapes = [resolved(output.shape, registers) for output in self._plan.outputs]
        return Sized(numbers[: self._scalars].astype(np.uint32), rest[:launches], rest[launches:], shapes)
