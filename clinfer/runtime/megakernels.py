"""Turns a plan's megakernels into ordinary launches, once it is known where the weights lie."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from clinfer.plan.formulas import Register
from clinfer.plan.plan import Allocation, Launch, Megakernel, Plan
from clinfer.runtime.arguments import with_weight_bases
from clinfer.runtime.devices import Device
from clinfer.runtime.memory import Array
from clinfer.runtime.weights import WeightBlock

_OWN_BASES = 3  # of the counters, the flags and the stamps


def _table(plan: Plan, megakernel: Megakernel, blocks: Mapping[str, WeightBlock]) -> tuple[Array, list[int]]:
    """With an allocation for each buffer that the stages use."""
    buffers: dict[object, tuple[int, int]] = {}

    def place_of(index: int) -> int:
        key = plan.allocations[index].key
        return buffers.setdefault(blocks[key] if key else index, (len(buffers), index))[0]

    numbers = {number: place for place, number in enumerate(megakernel.launch.scalars[_OWN_BASES + 1 :], 1)}
    table = np.zeros((len(megakernel.bodies), megakernel.stride, 2), np.uint32)
    for row, body, waits, launch in zip(
        table, megakernel.bodies, megakernel.waits, plan.launches[megakernel.first :]
    ):
        words = [
            body,
            *launch.global_size,
            waits,
            *map(place_of, launch.memories),
            *with_weight_bases(plan, launch, blocks),
        ]
        row[: len(words)] = [(0, numbers[w]) if isinstance(w, Register) else (w % 2**32, 0) for w in words]
    return table.reshape(-1), [index for _, index in buffers.values()]


def linked(
    plan: Plan, device: Device, blocks: Mapping[str, WeightBlock]
) -> tuple[Plan, dict[str, WeightBlock]]:
    """The plan to enqueue, with its megakernels in place of their stages; and its weights and tables.

    A megakernel whose weights are scattered over more blocks than its kernel takes stays plain launches.
    """
    launches, allocations, known = list[Launch](plan.launches), list(plan.allocations), dict(blocks)
    joined_megakernels: list[Megakernel] = []
    for megakernel in reversed(plan.megakernels):
        table, memories = _table(plan, megakernel, blocks)
        if (spare := megakernel.memories - len(memories)) < 0:
            continue
        key, own = f"table {megakernel.first}", megakernel.launch
        known[key] = WeightBlock(device, key, {key: 0}, table)
        allocations.append(Allocation("block", table.nbytes, key))
        passed = [len(allocations) - 1]
        for index in memories:  # a whole block, unlike a weight in it, gets no base
            if weight := allocations[index].key:
                allocations.append(Allocation("block", 0, weight))
            passed.append(len(allocations) - 1 if weight else index)
        scalars = (*own.scalars[:_OWN_BASES], 0, *own.scalars[_OWN_BASES:])
        joined = replace(own, memories=(*own.memories, *passed, *passed[:1] * spare), scalars=scalars)
        launches[megakernel.first : megakernel.first + len(megakernel.bodies)] = [joined]
        joined_megakernels.insert(0, megakernel)
    return replace(
        plan, launches=tuple(launches), allocations=tuple(allocations), megakernels=tuple(joined_megakernels)
    ), known
