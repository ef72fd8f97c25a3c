"""A plan bound to device memory. A run only uploads, enqueues a flat list and downloads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from math import prod

import numpy as np
import pyopencl as cl

from clinfer.errors import DeviceError, InputError
from clinfer.plan.plan import Allocation, Binding, Launch, Place, Plan
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.eventless import EventlessLaunches, status_name
from clinfer.runtime.drivers.kernel_objects import set_scalars
from clinfer.runtime.programs import Programs
from clinfer.runtime.transfer import Array, Transfer
from clinfer.runtime.waiting import Waiter, abandon


class WorkGroupError(DeviceError):
    """A compiled kernel allows smaller work-groups than the device does. Plan again within `limit`."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit


class WeightBlock:
    """A block of weights on the device."""

    def __init__(self, device: Device, block: Array) -> None:
        # A CPU reads the block where it lies, which for a mapped file means no copy at all.
        source = cl.mem_flags.USE_HOST_PTR if device.info.is_cpu else cl.mem_flags.COPY_HOST_PTR
        with driver_errors("uploading weights"):
            self.buffer = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | source, hostbuf=block)


def _allocate(context: cl.Context, allocation: Allocation) -> cl.Buffer | cl.Image:
    access = cl.mem_flags.READ_WRITE
    if allocation.role == "image":
        channel = cl.channel_type.HALF_FLOAT if allocation.half else cl.channel_type.FLOAT
        texel = cl.ImageFormat(cl.channel_order.RGBA, channel)
        return cl.create_image(context, access, texel, (allocation.width, allocation.height))
    if allocation.role == "flags":
        return cl.Buffer(context, access | cl.mem_flags.COPY_HOST_PTR, hostbuf=bytes(allocation.nbytes))
    return cl.Buffer(context, access, allocation.nbytes)


class Executable:
    """`weights` gives the block for a key, so that plans can share them."""

    def __init__(
        self,
        plan: Plan,
        programs: Programs,
        queue: cl.CommandQueue,
        weights: Callable[[str], WeightBlock],
        power: str = "normal",
    ) -> None:
        self.plan, self.queue = plan, queue
        device = programs.device
        self._waiter = Waiter(queue, power, device.info.is_cpu)
        self._flush_every = device.info.launches_per_flush
        self._wants_eventless = (
            device.info.has_costly_events and len(plan.launches) > 1 and EventlessLaunches.available()
        )
        self._eventless: EventlessLaunches | None = None
        programs.prepare(plan.kernels)
        self._weights = {a.key: weights(a.key) for a in plan.allocations if a.role == "weights"}
        with driver_errors("allocating memory"):
            self.memories = [
                self._weights[a.key].buffer if a.role == "weights" else _allocate(device.context, a)
                for a in plan.allocations
            ]
            pinned = not device.info.unified_memory
            self._inputs = [Transfer(queue, binding, self.memories, pinned) for binding in plan.inputs]
            self._outputs = [Transfer(queue, binding, self.memories, pinned) for binding in plan.outputs]
            self._failure = None
            if plan.checks:
                flags = Place([a.role for a in plan.allocations].index("flags"), 0, "int32")
                self._failure = Transfer(queue, Binding("", (1,), "int32", flags), self.memories, pinned)
        self.steps = [
            (self._bind(programs, launch), launch.global_size, launch.local_size) for launch in plan.launches
        ]

    def _bind(self, programs: Programs, launch: Launch) -> cl.Kernel:
        name = self.plan.layers[launch.layer].name
        with driver_errors(f"preparing layer {name!r}"):
            kernel = programs.kernel(launch.kernel)
            limit = kernel.get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, programs.device.handle
            )
            if prod(launch.local_size) > limit:
                raise WorkGroupError(f"layer {name!r} needs work-groups above the limit of {limit}", limit)
            for index, memory in enumerate(launch.memories):
                kernel.set_arg(index, self.memories[memory])
            set_scalars(kernel, len(launch.memories), launch.scalars)
        return kernel

    def upload(self, feeds: Mapping[str, Array]) -> list[cl.Event]:
        with driver_errors("uploading the inputs"):
            return [event for port in self._inputs for event in port.upload(feeds[port.binding.name])]

    def enqueue(self) -> list[cl.Event]:
        """One event for each launch of the plan."""
        events: list[cl.Event] = []
        queue, launch, flush_every = self.queue, cl.enqueue_nd_range_kernel, self._flush_every
        try:
            for kernel, global_size, local_size in self.steps:
                events.append(launch(queue, kernel, global_size, local_size))
                if flush_every and len(events) % flush_every == 0:
                    queue.flush()
        except cl.Error as error:
            self._abandon(error)
            raise self._blame(min(len(events), len(self.steps) - 1), error) from None
        except BaseException as interruption:
            self._abandon(interruption)
            raise
        return events

    def _blame(self, launch: int, error: cl.Error | str) -> DeviceError:
        layer = self.plan.layers[self.plan.launches[launch].layer]
        return DeviceError(f"the OpenCL driver failed in layer {layer.name!r} ({layer.kernel}): {error}")

    def download(
        self, launched: Sequence[cl.Event], transfers: list[cl.Event] | None = None
    ) -> dict[str, Array]:
        """Wait for the run, and return arrays that the caller owns. Their events are added to `transfers`."""
        ports = [*self._outputs, *filter(None, [self._failure])]
        try:
            started = [port.download() for port in ports]
            if pending := [*launched[-1:], *(event for _, events in started for event in events)]:
                self.wait(pending)
        except cl.Error as error:
            raise self._locate(launched, error) from None
        if transfers is not None:
            transfers += [event for _, events in started for event in events]
        arrays = [port.deliver(array) for port, (array, _) in zip(ports, started)]
        if self._failure and (failed := int(arrays[-1][0])):
            with driver_errors("clearing a failed check"):
                cl.wait_for_events(self._failure.upload(np.zeros(1, np.int32)))
            raise InputError(self.plan.checks[failed - 1])
        return {port.binding.name: array for port, array in zip(self._outputs, arrays)}

    def wait(self, events: Sequence[cl.Event]) -> None:
        try:
            self._waiter.wait(events)
        except BaseException as interruption:
            self._abandon(interruption)
            raise

    def _abandon(self, cause: BaseException) -> None:
        """Leave a run to finish by itself. The traceback holds its transfers, which wait when dropped."""
        if self._failure and self._failure.memory:
            with suppress(cl.Error):  # or its failed check would be blamed on the next run
                cl.enqueue_fill_buffer(self.queue, self._failure.memory, np.zeros(1, np.int32), 0, 4)
        abandon(self.queue, (cause, dict(vars(self))))

    def release(self) -> None:
        """Let go of all device memory. It cannot run again."""
        self.memories, self.steps, self._inputs, self._outputs = [], [], [], []
        self._weights, self._failure, self._eventless = {}, None, None

    def _locate(self, launched: Sequence[cl.Event], error: cl.Error) -> DeviceError:
        """A fault shows when waiting; the first launch that did not complete is where it arose."""
        if 0 < len(launched) < len(self.steps):
            return DeviceError(
                f"the OpenCL driver failed in a repeated run, whose layers it does not track: {error}"
            )
        for index, event in enumerate(launched):
            try:
                if event.command_execution_status != cl.command_execution_status.COMPLETE:
                    return self._blame(index, error)
            except cl.Error:
                return self._blame(index, error)
        return DeviceError(f"the OpenCL driver failed while downloading the outputs: {error}")

    def run_in_stages(
        self, feeds: Mapping[str, Array], phase: Callable[[str], AbstractContextManager[None]]
    ) -> dict[str, Array]:
        """A run that waits after each stage, so that `phase` can time them apart."""
        launched: list[cl.Event] = []
        try:
            with phase("upload"):
                if uploads := self.upload(feeds):
                    cl.wait_for_events(uploads)
            if launched := self.enqueue():
                self.wait(launched[-1:])
        except cl.Error as error:
            raise self._locate(launched, error) from None
        with phase("download"), self._waiter.unrecorded():
            return self.download(launched)

    def start(self) -> list[cl.Event]:
        """Enqueue a run as cheaply as possible. Returns its events, the last launch's at least.

        The first run has them all, so that a kernel that faults is named.
        """
        if self._eventless is None:
            events = self.enqueue()
            if self._wants_eventless:
                self._eventless = EventlessLaunches(self.queue, self.steps[:-1])
            return events
        try:
            if failure := self._eventless.enqueue():
                raise self._blame(failure[0], status_name(failure[1]))
            try:
                return [cl.enqueue_nd_range_kernel(self.queue, *self.steps[-1])]
            except cl.Error as error:
                raise self._blame(len(self.steps) - 1, error) from None
        except BaseException as interruption:
            self._abandon(interruption)
            raise

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        _uploading = self.upload(feeds)
        return self.download(self.start())
