"""A plan at one size that stays bound to its memory, so that each further run only launches it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from clinfer.runtime.devices import driver_errors
from clinfer.runtime.executable import Binding, Executable, LinkedPlan
from clinfer.runtime.in_use import InUse, release_finished
from clinfer.runtime.memory import Array
from clinfer.runtime.state import StateSlots
from clinfer.runtime.stream import FLAGS, Stream

if TYPE_CHECKING:
    from clinfer.runtime.recording import Race

_COMMAND_BUFFERS = "cl_khr_command_buffer"
_REPEATS_BEFORE_RECORDING = 4  # so that shapes that come in pairs record nothing


class BoundPlan:
    """It holds for as long as its stream has its `token`: until another binding, or an interruption."""

    def __init__(
        self,
        executable: Executable,
        binding: Binding,
        names: Sequence[str],
        results: Mapping[int, tuple[int, ...]],
    ) -> None:
        """`names` are for the plan's inputs, and `results` has the wanted outputs' places and shapes."""
        self.executable, self.stream, self.token = executable, executable.stream, object()
        leases, outputs, _ = binding
        read = (name for name, port in zip(names, executable.plan.inputs) if port.place)
        self._inputs = [(name, lease.memory) for name, lease in zip(read, leases)]
        wanted = ((outputs[index], shape) for index, shape in results.items())
        self._outputs = [(x.lease.memory if x.lease else None, shape, x.dtype) for x, shape in wanted]
        self._views: tuple[list[tuple[str, Array]], list[Array], Array | None] | None = None
        self._repeats = 0
        self._race: Race | None = None
        self.stream.bound = self.token, (leases, outputs)

    def map_memory(self, feeds: Mapping[str, Array]) -> None:
        """If kernels run on the host's threads, `repeat` then reaches ports and the flag where they lie."""
        stream, view, can_fail = self.stream, self.stream.view, self.executable.plan.can_fail
        memories = [*(memory for _, memory in self._inputs), *(memory for memory, _, _ in self._outputs)]
        if all(map(stream.can_view, filter(None, memories))) and any(memories):
            with driver_errors("waiting for the device"):
                stream.drain()
            self._views = (
                [(name, view(memory, feeds[name].shape, feeds[name].dtype)) for name, memory in self._inputs],
                [view(x, shape, dtype) if x else np.empty(shape, dtype) for x, shape, dtype in self._outputs],
                view(stream.arena.slots[FLAGS], (1,), np.dtype(np.int32)) if can_fail else None,
            )

    def repeat(self, feeds: Mapping[str, Array]) -> list[Array]:
        """One whole run. The caller owns the arrays."""
        self._repeats += 1
        if self._repeats == _REPEATS_BEFORE_RECORDING and len(self.executable.plan.launches) > 1:
            self._enter_race()
        if (race := self._race) is None:
            return self._run(feeds, self.executable.start)
        return race.turn(partial(self._run, feeds))

    def _enter_race(self) -> None:
        if _COMMAND_BUFFERS in self.stream.device.handle.extensions:
            from clinfer.runtime.recording import Race

            self._race = Race(self.executable, [memory for memory, _, _ in self._outputs if memory])

    def _run(self, feeds: Mapping[str, Array], start: Callable[[], Sequence[cl.Event]]) -> list[Array]:
        if self._views is None:
            self._upload(feeds)
            return self._download(start())
        inputs, outputs, code = self._views
        for name, view in inputs:
            view[...] = feeds[name]
        self.stream.note(self.executable.plan, start(), self.executable.waiter, code)
        self.stream.finish()
        return [view.copy() for view in outputs]

    def _upload(self, feeds: Mapping[str, Array]) -> None:
        for name, memory in self._inputs:
            self.stream.upload(feeds[name], memory)

    def _download(self, launched: Sequence[cl.Event]) -> list[Array]:
        stream = self.stream
        stream.note(self.executable.plan, launched, self.executable.waiter)
        arrays = [
            stream.download(memory, shape, dtype) if memory else np.empty(shape, dtype)
            for memory, shape, dtype in self._outputs
        ]
        stream.finish()
        return arrays


class Replay(BoundPlan):
    """With a stream of its own, in stages that a tool can time or look between."""

    def __init__(self, linked: LinkedPlan, stream: Stream, variables: tuple[int, ...] = ()) -> None:
        self.linked, self.queue = linked, stream.queue
        self.plan, executable = linked.plan.at(variables), linked.executable(stream)
        release_finished()  # what earlier replays held
        InUse(stream.queue, self).hold(executable.needs)  # a tool may enqueue its steps by itself
        stream.state = stream.state or StateSlots(stream.device)
        shapes = dict(enumerate(port.shape for port in self.plan.outputs))
        _, _, memories = binding = executable.bind(variables)
        super().__init__(executable, binding, [port.name for port in self.plan.inputs], shapes)
        self.memories = [
            (linked.constants[allocation.key].memory if allocation.key else memories[index]).handle
            for index, allocation in enumerate(self.plan.allocations)
        ]
        self.steps, self.enqueue, self.start = executable.steps, executable.enqueue, executable.start

    def upload(self, feeds: Mapping[str, Array]) -> list[cl.Event]:
        self._upload(feeds)
        return list(self.stream.transfers.uploads)

    def download(
        self, launched: Sequence[cl.Event], transfers: list[cl.Event] | None = None
    ) -> dict[str, Array]:
        """Wait for the run, and return arrays that the caller owns. Their events are added to `transfers`."""
        events = self.stream.transfers.downloads
        try:
            arrays = self._download(launched)
        except BaseException as interruption:
            self.stream.abandon(interruption)
            raise
        if transfers is not None:
            transfers += events
        return {port.name: array for port, array in zip(self.plan.outputs, arrays)}

    def wait(self, launched: Sequence[cl.Event] = ()) -> None:
        self.stream.note(self.plan, launched, self.executable.waiter)
        self.stream.finish()

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self._upload(feeds)
        return self.download(self.start())
