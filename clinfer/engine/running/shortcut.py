"""Repeats a run that was a single plan, without matching its signature or binding its memory again.

At batch 1 on a GPU, those would take a quarter of a small model's time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.ir.tensor import Array
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.executable import Executable, LinkedPlan
from clinfer.runtime.host_view import host_view
from clinfer.runtime.memory import Lease, Memory
from clinfer.runtime.stream import FLAGS, Stream


@dataclass(frozen=True)
class _Bound:
    token: object  # the stream has it for as long as nothing else has used its memory
    executable: Executable
    inputs: list[tuple[str, Memory]]
    outputs: list[Memory]
    views: tuple[list[Array], list[Array]] | None  # of both, if the host can reach them
    code: Array | None  # and then of the failure flag


class Shortcut:
    def __init__(
        self,
        linked: LinkedPlan,
        variables: tuple[int, ...],
        names: Sequence[str],
        results: Mapping[int, tuple[int, ...]],
        controls: Mapping[str, bytes],
    ) -> None:
        """`names` are those of the plan's inputs, and `results` the wanted outputs' places and shapes."""
        self._linked, self._variables, self._names, self._results = linked, variables, names, results
        self._layouts = [(shape, linked.dtypes[index]) for index, shape in results.items()]
        self._controls = controls.items()
        self._bound: dict[int, _Bound] = {}

    def serves(self, given: Mapping[str, Array]) -> bool:
        """Whether the inputs that chose the plan have the same values."""
        return not self._controls or all(given[name].tobytes() == value for name, value in self._controls)

    def _bind(self, stream: Stream, given: Mapping[str, Array]) -> _Bound:
        executable, plan = self._linked.executable_on(stream), self._linked.plan
        nbytes = executable.resize(self._variables).nbytes
        places = [port.place.allocation for port in (*plan.inputs, *plan.outputs) if port.place]
        leases: dict[int, Lease] = {place: stream.pool.take(nbytes[place]) for place in places}
        executable.bind({place: lease.memory for place, lease in leases.items()})
        inputs = [(n, leases[x.place.allocation].memory) for n, x in zip(self._names, plan.inputs) if x.place]
        outputs = [leases[x.allocation].memory for index in self._results if (x := plan.outputs[index].place)]
        views = code = None
        if stream.zero_copy:
            with driver_errors("mapping memory"):
                stream.drain()  # mapping would wait too, deaf to Ctrl-C
                views = (
                    [host_view(stream.queue, memory, given[name]) for name, memory in inputs],
                    [
                        host_view(stream.queue, x, np.empty(*layout))
                        for x, layout in zip(outputs, self._layouts)
                    ],
                )
                if plan.can_fail:
                    code = host_view(stream.queue, stream.arena.slots[FLAGS], np.empty(1, np.int32))
        bound = self._bound[id(stream)] = _Bound(token := object(), executable, inputs, outputs, views, code)
        stream.bound = token, list(leases.values())
        return bound

    def run(self, stream: Stream, given: Mapping[str, Array]) -> list[Array]:
        bound = self._bound.get(id(stream))
        if bound is None or stream.bound is None or stream.bound[0] is not bound.token:
            bound = self._bind(stream, given)
        executable = bound.executable
        if bound.views:
            for (name, _), view in zip(bound.inputs, bound.views[0]):
                view[...] = given[name]
            stream.note(executable.plan, executable.start(), executable.waiter, bound.code)
            stream.finish()
            return [view.copy() for view in bound.views[1]]
        for name, memory in bound.inputs:
            stream.upload(given[name], memory)
        stream.note(executable.plan, executable.start(), executable.waiter)
        arrays = [stream.download(x, *layout) for x, layout in zip(bound.outputs, self._layouts, strict=True)]
        stream.finish()
        return arrays
