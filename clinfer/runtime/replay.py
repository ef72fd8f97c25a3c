"""One plan at one size, with memory of its own, in steps that a tool can time or look between."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from clinfer.runtime.executable import LinkedPlan
from clinfer.runtime.in_use import InUse, release_finished
from clinfer.runtime.memory import Array, RunTensor
from clinfer.runtime.state import StateSlots
from clinfer.runtime.stream import Stream


class Replay:
    def __init__(self, linked: LinkedPlan, stream: Stream, variables: tuple[int, ...] = ()) -> None:
        self.linked, self.stream, self.queue = linked, stream, stream.queue
        self.plan, self.executable = linked.plan.at(variables), linked.executable(stream)
        release_finished()  # what earlier replays held
        InUse(stream.queue, self).hold(self.executable.needs)  # a tool may enqueue its steps by itself
        allocations = list(enumerate(self.plan.allocations))
        self._leases = {
            i: stream.pool.take(a.nbytes) for i, a in allocations if a.role in ("input", "output")
        }
        bound = {index: lease.memory for index, lease in self._leases.items()}
        stream.state = stream.state or StateSlots(stream.device)
        self.executable.resize(variables)
        self.executable.bind(bound)
        self.memories = [
            (linked.constants[a.key].memory if a.key else bound[i]).handle for i, a in allocations
        ]
        self.steps, self.enqueue, self.start = (
            self.executable.steps,
            self.executable.enqueue,
            self.executable.start,
        )

    def upload(self, feeds: Mapping[str, Array]) -> list[cl.Event]:
        for port in self.plan.inputs:
            if port.place:
                array = feeds[port.name]
                self.stream.copy(
                    RunTensor(array.shape, array.dtype, array), self._leases[port.place.allocation].memory
                )
        return list(self.stream.transfers.uploads)

    def wait(self, launched: Sequence[cl.Event] = ()) -> None:
        self.stream.note(self.plan, launched, self.executable.waiter)
        self.stream.finish()

    def download(
        self, launched: Sequence[cl.Event], transfers: list[cl.Event] | None = None
    ) -> dict[str, Array]:
        """Wait for the run, and return arrays that the caller owns. Their events are added to `transfers`."""
        outputs = {
            port.name: RunTensor(
                port.shape,
                np.dtype(port.dtype),
                None,
                self._leases[port.place.allocation] if port.place else None,
            )
            for port in self.plan.outputs
        }
        events = self.stream.transfers.downloads
        try:
            self.stream.note(self.plan, launched, self.executable.waiter)
            self.stream.fetch(outputs.values())
        except BaseException as interruption:
            self.stream.abandon(interruption)
            raise
        if transfers is not None:
            transfers += events
        return {name: x.host for name, x in outputs.items() if x.host is not None}

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self.upload(feeds)
        return self.download(self.start())
