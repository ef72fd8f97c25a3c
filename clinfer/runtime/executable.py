"""A plan's kernel objects. They own no memory, and a run sets only the arguments that have changed."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import compress
from math import prod
from typing import cast

import numpy as np
import pyopencl as cl

from clinfer.dtypes import dtype_named
from clinfer.errors import DeviceError
from clinfer.plan.plan import Launch, Plan
from clinfer.runtime.arguments import Arguments, Sized
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.drivers.eventless import EventlessLaunches, status_name
from clinfer.runtime.drivers.private_calls import scalar_setter
from clinfer.runtime.megakernels import linked
from clinfer.runtime.memory import Lease, Memory, RunTensor, SplitMemory
from clinfer.runtime.programs import BuildError, NotCachedError, Programs
from clinfer.runtime.stream import Stream, blame
from clinfer.runtime.weights import WeightBlock

_MOST_RUNS_APART = 256
_REPEATS_IN_A_PIPELINE = 32

# The inputs' buffers, the outputs, and by allocation all memory but the weights'.
Binding = tuple[list[Lease], list[RunTensor], dict[int, Memory]]


def enqueue_launch(
    queue: cl.CommandQueue, kernel: cl.Kernel, grid: tuple[int, ...], group: tuple[int, ...]
) -> cl.Event:
    """At some sizes a launch has no groups, which OpenCL 1.2 takes for an error."""
    return cl.enqueue_nd_range_kernel(queue, kernel, grid, group) if grid[0] else cl.enqueue_marker(queue)


class WorkGroupError(DeviceError):
    """A compiled kernel allows smaller work-groups than the device does. Plan again within `limit`."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


class ResidentPlan:
    """A plan whose programs and weights are on the device. They stay while it does."""

    def __init__(self, plan: Plan, programs: Programs, blocks: Mapping[str, WeightBlock]) -> None:
        self.plan, self.blocks, self._programs = plan, blocks, programs
        self.has_deferred_megakernels = plan.defers_megakernels and bool(plan.megakernels)
        self.is_joining = False  # in the background
        programs.note_use()
        self._runs, self._repeats, self._last_variables = 0, 0, tuple[int, ...]()
        if plan.megakernels and not plan.defers_megakernels:
            self.first = self._with_megakernels()
        else:
            self.first = LinkedPlan(replace(plan, megakernels=()), programs, blocks)
        self.linked = self.first  # what is enqueued

    def _with_megakernels(self, compiling: AbstractContextManager[None] | None = None) -> "LinkedPlan":
        plan, constants = linked(self.plan, self._programs.device, self.blocks)
        self._programs.prepare({x.kernel: plan.kernels[x.kernel] for x in plan.launches}, compiling)
        return LinkedPlan(plan, self._programs, constants)

    def earns_megakernels(self, variables: tuple[int, ...]) -> bool:
        """Counts a run. Megakernels are worth compiling if it repeats the last, or follows very many."""
        is_repeated = self._runs > 0 and variables == self._last_variables
        self._runs, self._last_variables = self._runs + 1, variables
        if (
            is_repeated and self._programs.is_one_of_several
        ):  # a pipeline, which one model's megakernels help little
            self._repeats += 1
            is_repeated = self._repeats > _REPEATS_IN_A_PIPELINE
        if self._runs == 2 and not is_repeated:
            return self._programs.are_cached(self.plan.megakernel_sources)
        return is_repeated or self._runs > _MOST_RUNS_APART

    def join_launches(self, compiling: AbstractContextManager[None] | None = None) -> None:
        """From now on, use the megakernels that were deferred. They give the same bits."""
        if self.has_deferred_megakernels:
            try:
                self.linked = self._with_megakernels(compiling)
            except NotCachedError:
                pass  # the separate launches were cached, and they are all that a run needs
            except BuildError as error:
                warnings.warn(f"launching layers one by one, since {error}", stacklevel=1)
            self.has_deferred_megakernels = False

    def submit(
        self, stream: Stream, variables: tuple[int, ...], inputs: Sequence[RunTensor]
    ) -> list[RunTensor]:
        """Enqueue a run. Its outputs can feed further plans at once; `stream.fetch` waits for them."""
        executable = self.linked.executable_on(stream)
        _, outputs, _ = executable.bind(variables, inputs)
        stream.expect(executable.plan)
        stream.note(executable.plan, executable.start(), executable.waiter)
        return outputs

    def release(self) -> None:
        """Let go of all device memory. It cannot run again."""
        self.blocks = {}
        self.first.release()
        self.linked.release()


class LinkedPlan(KeptInChild):
    """One way to launch a plan, with all the constants that it reads."""

    def __init__(self, plan: Plan, programs: Programs, constants: Mapping[str, WeightBlock]) -> None:
        self.plan, self.constants, self._programs = plan, constants, programs
        self._arguments = Arguments(plan, constants)
        self._spare = [self._kernels()]  # made now, since a kernel may refuse its work-groups
        self._executables: dict[int, Executable] = {}

    def _kernel(self, launch: Launch) -> cl.Kernel:
        name, handle = self.plan.layers[launch.layer].name, self._programs.device.handle
        with driver_errors(f"preparing layer {name!r}"):
            kernel = self._programs.kernel(launch.kernel)
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, handle)
            if prod(launch.local_size) > limit and not self._programs.device.info.quirks.understates_limits:
                raise WorkGroupError(f"layer {name!r} needs work-groups above the limit of {limit}", limit)
            for index, memory in enumerate(launch.memories):
                if key := self.plan.allocations[memory].key:
                    block, texels = self.constants[key], dict(launch.texels).get(index)
                    kernel.set_arg(index, (block.as_image(texels) if texels else block.memory).handle)
        return kernel

    def _kernels(self) -> list[cl.Kernel]:
        return [self._kernel(launch) for launch in self.plan.launches]

    def executable(self, stream: Stream) -> "Executable":
        """A new one. Each stream needs its own, since kernel objects hold their arguments."""
        try:
            kernels = self._spare.pop()
        except IndexError:
            kernels = self._kernels()
        return Executable(self.plan, self._arguments, kernels, self.constants, stream)

    def executable_on(self, stream: Stream) -> "Executable":
        """The one that its runs on this stream share."""
        if (executable := self._executables.get(id(stream))) is None:
            executable = self._executables[id(stream)] = self.executable(stream)
        return executable

    def release(self) -> None:
        self.constants, self._spare, self._executables = {}, [], {}


class Executable(KeptInChild):
    """Every run of a plan goes through one: `bind`, and then `start` or `enqueue`, as often as wanted."""

    def __init__(
        self,
        plan: Plan,
        arguments: Arguments,
        kernels: list[cl.Kernel],
        constants: Mapping[str, WeightBlock],
        stream: Stream,
    ) -> None:
        self.plan, self.stream, self.waiter = plan, stream, stream.new_waiter()
        self._arguments, self._kernels = arguments, kernels
        self._inputs = [x.place.allocation if x.place else None for x in plan.inputs]
        self._outputs = [
            (x.place.allocation if x.place else None, dtype_named(x.dtype)) for x in plan.outputs
        ]
        self.needs = kernels, constants  # for as long as its launches are queued
        info = stream.device.info
        self._flush_every = info.quirks.launches_per_flush
        self._wants_eventless = (
            info.quirks.costly_events and len(kernels) > 1 and EventlessLaunches.available()
        )
        self._eventless: EventlessLaunches | None = None
        self._sized: Sized | None = None
        self._scalars = np.zeros(arguments.vectors[-1][3] if arguments.vectors else 0, np.uint32)
        self._setters = [
            scalar_setter(kernels[launch], argument, self._scalars[start:end].data)
            for launch, argument, start, end in arguments.vectors
        ]
        self._users: dict[int, list[tuple[cl.Kernel, int]]] = {}
        for kernel, launch in zip(kernels, plan.launches):
            for argument, allocation in enumerate(launch.memories):
                self._users.setdefault(allocation, []).append((kernel, argument))
        self._serials: dict[int, int] = {}
        places = (port.place for port in (*plan.inputs, *plan.outputs) if port.place)
        self._parts = [(x.allocation, at.allocation, n) for at in places for n, x in enumerate(at.rest, 1)]
        self._slots: dict[int, object] = {}  # where each scratch allocation lies in an arena
        self._states = {index: slot.slot for index, slot in enumerate(plan.allocations) if slot.slot}
        counts: Counter[object] = Counter()
        for index, slot in enumerate(plan.allocations):
            if slot.role in ("activations", "image", "flags"):
                kind = (slot.role, slot.width, slot.itemsize if slot.width else 0)
                self._slots[index] = (*kind, counts[kind])
                counts[kind] += 1

    @property
    def steps(self) -> list[tuple[cl.Kernel, tuple[int, ...], tuple[int, ...]]]:
        assert self._sized is not None
        return [
            (k, (grid,), x.local_size)
            for k, grid, x in zip(self._kernels, self._sized.grids, self.plan.launches)
        ]

    def _resize(self, variables: tuple[int, ...]) -> Sized:
        sized, last, self.stream.bound = self._arguments.sized(variables), self._sized, None
        if sized is not last:
            self._sized, setters = None, self._setters  # after an interruption, all are set again
            if last is not None and setters:
                changed = np.logical_or.reduceat(sized.scalars != last.scalars, self._arguments.starts)
                setters = list(compress(setters, changed.tolist()))
            self._scalars[:] = sized.scalars
            with driver_errors("setting the kernels' arguments"):
                for setter in setters:
                    setter()
            if self._eventless:
                self._eventless.grids[:] = sized.grids[:-1]
            self._sized = sized
        return sized

    def bind(self, variables: tuple[int, ...], inputs: Sequence[RunTensor] | None = None) -> Binding:
        """Without `inputs`, their buffers are new, and the caller fills them."""
        stream, sized, serials = self.stream, self._resize(variables), self._serials
        nbytes, leases, outputs, memories = sized.nbytes, [], [], {}
        for place, index in enumerate(self._inputs):
            if index is not None:
                leases.append(stream.on_device(inputs[place]) if inputs else stream.pool.take(nbytes[index]))
                memories[index] = leases[-1].memory
        for (index, dtype), shape in zip(self._outputs, sized.shapes):
            outputs.append(output := RunTensor(shape, dtype))
            if index is not None:
                output.lease = stream.pool.take(nbytes[index])
                memories[index] = output.lease.memory
        for index, whole, number in self._parts:
            memories[index] = cast(SplitMemory, memories[whole]).parts[number]
        for index, slot in self._slots.items():
            memories[index] = stream.arena.take(slot, self.plan.allocations[index], nbytes[index])
        for index, name in self._states.items():
            assert stream.state is not None
            memories[index] = stream.state.take(name, nbytes[index], stream.queue)
        try:
            for index, memory in memories.items():
                if serials.get(index) != memory.serial:
                    serials[index] = -1
                    for kernel, argument in self._users.get(index, ()):
                        kernel.set_arg(argument, memory.handle)
                    serials[index] = memory.serial
        except cl.Error as error:
            raise DeviceError(f"the OpenCL driver failed while binding memory: {error}") from None
        return leases, outputs, memories

    def enqueue(self) -> list[cl.Event]:
        """One event for each launch of the plan."""
        events: list[cl.Event] = []
        queue, flush_every = self.stream.queue, self._flush_every
        check = self.stream.check
        self.stream.in_use.hold(self.needs)
        try:
            for kernel, global_size, local_size in self.steps:
                events.append(enqueue_launch(queue, kernel, global_size, local_size))
                if flush_every and len(events) % flush_every == 0:
                    queue.flush()
                if check:
                    self.stream.pace(events[-1], check)
        except cl.Error as error:
            raise blame(self.plan, min(len(events), len(self._kernels) - 1), error) from None
        return events

    def start(self) -> list[cl.Event]:
        """Enqueue a run as cheaply as possible. Returns its events, the last launch's at least.

        The first run has them all, so that a kernel that faults is named.
        """
        if self.stream.check:
            return self.enqueue()
        if self._eventless is None:
            events = self.enqueue()
            if self._wants_eventless:
                self._eventless = EventlessLaunches(self.stream.queue, self.steps[:-1])
            return events
        assert self._sized is not None
        self.stream.in_use.hold(self.needs)
        if failure := self._eventless.enqueue():
            raise blame(self.plan, failure[0], status_name(failure[1]))
        grid, group = (self._sized.grids[-1],), self.plan.launches[-1].local_size
        try:
            return [enqueue_launch(self.stream.queue, self._kernels[-1], grid, group)]
        except cl.Error as error:
            raise blame(self.plan, len(self._kernels) - 1, error) from None
