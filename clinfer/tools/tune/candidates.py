"""One layer on its own, stored as in its model, so that a kernel choice can be checked and timed."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from clinfer.dtypes import is_float
from clinfer.engine.device.executor import Engine
from clinfer.ir import expr as ex
from clinfer.ir.layers import Layer, Map, Network
from clinfer.ir.tensor import Array, Tensor, Value, allocate
from clinfer.plan.options import Options
from clinfer.plan.plan import IN_PLACE, Place, Plan
from clinfer.runtime.devices import driver_errors
from clinfer.runtime.replay import Replay
from clinfer.schedule.matmul_choice import Problem, candidates
from clinfer.schedule.scheduler import Scheduled, schedule
from clinfer.schedule.tuning_keys import GROUP_SIZES, group_fields, is_matmul, key_text, matmul_fields
from clinfer.tools.shared.agreement import Tolerance, compare
from clinfer.tools.shared.places import read_place, write_place
from clinfer.tools.shared.recording import RecordedPlan, computed_sources, step_through

Record = Mapping[str, Any]
_BURST_SECONDS = 1e-3  # long enough to hide the wait at its end
_MOST_REPEATS = 64
_HALF_RTOL = 1e-2  # one layer rounds once, whatever its tiles
_CHUNK = 1 << 17  # elements compared at once: it is several times quicker within the cache


@dataclass(eq=False)
class Task:
    """A tuning key, with the first layer that uses it and that layer's values in a real run."""

    key: str
    layer: Layer
    problem: Problem | None
    options: Options
    network: Network
    data: dict[Value, Array] = field(default_factory=dict)  # the layer's output too
    kernels: list[str] = field(default_factory=list)  # that its layers have by default
    uses: int = 0
    positions: list[int] = field(default_factory=list)  # of its layers, counted over all plans

    def records(self, engine: Engine) -> list[Record]:
        """What may be tried, the likely fastest first."""
        if self.problem is None:
            return [{"group_size": size} for size in GROUP_SIZES]
        choices = candidates(self.problem, engine.info.under(self.options.mem, self.options.precision))
        methods = [self.options.conv] if self.problem.is_conv else ["direct"]
        if methods == ["auto"]:
            # Without a window to gather, im2col is the direct product after a needless copy.
            methods = ["direct", "im2col"] if self.problem.taps else ["direct"]
        ranked = [
            ((rank + 0.5) * (1 + 2 * order), replace(choice, method=method))
            for order, method in enumerate(methods)
            for rank, choice in enumerate(choices)
        ]
        return [asdict(choice) for _, choice in sorted(ranked, key=lambda pair: pair[0])]


def _flat(value: Value) -> Tensor:
    return Tensor(value, (value.extent,), (1,))


def _isolate(layer: Layer, plain: set[Value]) -> Network:
    """`layer` between stand-ins that are planned and never launched.

    Writers give the sources that are not `plain` buffers their half or image storage, and readers
    keep all sources alive, so that the layer can run many times. They read by index, so no source moves
    into a block.
    """
    sources = computed_sources(layer)
    writers = [Map(output=v, expr=ex.argument(0, v.dtype)) for v in sources if v not in plain]
    readers = [Map(output=allocate((1,), v.dtype).value, expr=ex.at(_flat(v), 0)) for v in sources]
    inputs = {str(index): _flat(value) for index, value in enumerate(sources) if value in plain}
    outputs = {"": _flat(layer.output)} if layer.output in plain else {}
    return Network((*writers, layer, *readers), inputs, outputs)


def _values(layer: Layer) -> list[Value]:
    return [*computed_sources(layer), layer.output]


def _describe(plan: Plan, layer: int, problem: Problem | None) -> str:
    kernel = plan.layers[layer].kernel
    sizes = dict.fromkeys(str(launch.local_size[0]) for launch in plan.launches if launch.layer == layer)
    return kernel if problem else f"{kernel} in groups of {'/'.join(sizes)}"


def find_tasks(segments: list[RecordedPlan], engine: Engine) -> list[Task]:
    tasks: dict[str, Task] = {}
    first = 0
    for segment in segments:
        plan, layers = segment.executable.plan, segment.network.layers
        plain = {tensor.value for tensor in segment.network.inputs.values()} | {
            layer.output
            for layer, info in zip(layers, plan.layers)
            if info.storage == "buffer" and info.place.dtype == layer.output.dtype.name
        }
        options = replace(segment.options, mem=plan.mem)
        problems = schedule(segment.network, engine.info, options, widened=engine.widened.names).problems
        fresh = []
        for position, (layer, info) in enumerate(zip(layers, plan.layers), first):
            problem = problems.get(info.problem) if is_matmul(layer) else None
            if problem is None and (engine.info.is_cpu or is_matmul(layer) or info.kernel == IN_PLACE):
                continue  # a CPU runs each work-item as a group of its own
            key = key_text(
                matmul_fields(problem, options.conv) if problem else group_fields(layer, options, plan.mem)
            )
            if key not in tasks:
                tasks[key] = Task(key, layer, problem, options, _isolate(layer, plain))
                fresh.append(tasks[key])
            tasks[key].uses += segment.runs
            tasks[key].positions.append(position)
            tasks[key].kernels.append(_describe(plan, position - first, problem))
        first += len(layers)
        wanted = {value for task in fresh for value in _values(task.layer)}
        written = ((layers[index].output, flat) for index, flat in step_through(segment, wanted))
        data = dict(chain(segment.input_memory().items(), written))
        for task in fresh:
            task.data = {value: data[value] for value in _values(task.layer)}
    return list(tasks.values())


class Candidate:
    """A task planned with one record, or with none for the likely fastest. `bind` it before it runs."""

    def __init__(self, task: Task, record: Record | None, engine: Engine) -> None:
        self.task, self.record = task, record
        tuning = {task.key: record} if record else {}
        whole = schedule(task.network, engine.info, task.options, tuning, widened=engine.widened.names)
        plan, index = whole.plan, task.network.layers.index(task.layer)
        self.info, self.kernel = plan.layers[index], _describe(plan, index, task.problem)
        self._places: dict[Value, Place] = dict(self._find_places(whole))
        launches = tuple(launch for launch in plan.launches if launch.layer == index)
        kernels = {launch.kernel: plan.kernels[launch.kernel] for launch in launches}
        self.plan = replace(plan, launches=launches, kernels=kernels, megakernels=())
        self._contents = whole.contents
        self._executable: Replay | None = None
        self._repeats = 1

    def _find_places(self, whole: Scheduled) -> Iterator[tuple[Value, Place]]:
        network = self.task.network
        yield from ((layer.output, info.place) for layer, info in zip(network.layers, whole.plan.layers))
        for tensor, binding in zip(network.inputs.values(), whole.plan.inputs):
            if binding.place:
                yield tensor.value, binding.place

    def bind(self, engine: Engine) -> Array:
        """Run it once, and return its output."""
        self._executable = executable = engine.replay(engine.load(self.plan, self._contents))
        for value in computed_sources(self.task.layer):
            write_place(executable, self._places[value], self.task.data[value])
        extent = self.task.layer.output.extent
        # The memory may still hold a right answer from an earlier trial.
        write_place(executable, self.info.place, np.full(extent, 123, self.info.place.dtype))
        self.burst()
        return read_place(executable, self.info.place, extent)

    def release(self) -> None:
        self._executable = None

    def agrees(self, actual: Array) -> bool:
        expected = self.task.data[self.task.layer.output]
        if not is_float(actual.dtype):
            return np.array_equal(actual, expected)
        options = self.task.options
        is_narrow = options.precision == "fp16" or options.round_activations or actual.itemsize == 2
        rtol = _HALF_RTOL if is_narrow else None
        for start in range(0, actual.size, _CHUNK):
            got, wanted = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
            is_same = got.tobytes() == wanted.tobytes()  # NumPy compares halves slowly
            if not (is_same or compare("", got, wanted, Tolerance(rtol=rtol)).agrees):
                return False
        return True

    def burst(self) -> float:
        """The seconds of one run among several back to back, so that the cost of launching counts."""
        executable = self._executable
        assert executable is not None
        start = time.perf_counter()
        for _ in range(self._repeats):
            executable.enqueue()
        with driver_errors(f"running {self.kernel}"):
            executable.queue.finish()
        seconds = (time.perf_counter() - start) / self._repeats
        self._repeats = min(max(int(_BURST_SECONDS / seconds), 1), _MOST_REPEATS)
        return seconds
