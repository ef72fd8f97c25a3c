"""All that one run in flight has to itself: a queue, an arena, pooled buffers and staging memory.

Commands are only enqueued. The host waits when it needs a value, so streams overlap each other's transfers.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from math import prod

import numpy as np
import pyopencl as cl

from clinfer.errors import ClinferError, DeviceError, HalfOverflowError, InputError
from clinfer.plan.plan import FIRST_OVERFLOW, Plan, footprint
from clinfer.runtime import shared
from clinfer.runtime.devices import Device, driver_errors
from clinfer.runtime.drivers.after_fork import KeptInChild
from clinfer.runtime.drivers.private_calls import copy_buffer
from clinfer.runtime.in_use import InUse, release_finished
from clinfer.runtime.memory import Arena, Array, Lease, Memory, Pool, RunTensor
from clinfer.runtime.state import StateSlots
from clinfer.runtime.transfer import Transfers
from clinfer.runtime.waiting import Check, Waiter

FLAGS = ("flags", 0, 0, 0)  # their slot in the arena
_MOST_PENDING = 128  # plans; a longer queue holds memory, and is deaf to Ctrl-C
_LEAST_OF_A_CACHE, _FEWEST_OF_A_CACHE = 16 << 10, 4  # bytes of an output, and such outputs
_PACE = 4  # launches; a run that may be stopped has twice as many in the queue at most


def blame(plan: Plan, launch: int, error: object) -> DeviceError:
    layer = plan.layers[plan.launches[launch].layer]
    return DeviceError(f"the OpenCL driver failed in layer {layer.name!r} ({layer.kernel}): {error}")


def _is_complete(event: cl.Event) -> bool:
    try:
        return bool(event.command_execution_status == cl.command_execution_status.COMPLETE)
    except cl.Error:
        return False


class Stream(KeptInChild):
    def __init__(
        self,
        device: Device,
        queue: cl.CommandQueue,
        power: str = "normal",
        pinned_outputs: bool = False,
        zero_copy: bool = False,
    ) -> None:
        self.device, self.queue, self.power = device, queue, power
        self._lends = pinned_outputs and device.info.quirks.cached_pinned_memory
        self._may_linger = False  # whether an abandoned run may still be in the queue
        self.arena, self.pool = Arena(device), Pool(device, zero_copy)
        self.transfers = self._new_transfers()
        self.state: StateSlots | None = None  # of the run that has the stream now
        self.check: Check | None = None  # of that run too, if it may be stopped
        self.in_use = InUse(queue, self)
        self.bound: tuple[object, object] | None = None  # a bound plan's token and leases
        self._waiter = self._transfer_waiter = self.new_waiter()
        self._pending: list[tuple[Plan, Sequence[cl.Event]]] = []
        self._checks: list[tuple[Plan, Array]] = []
        self._unread: tuple[Plan, Memory] | None = None  # a failure flag, and whose runs may have raised it
        self._paced = 0
        self._milestone: cl.Event | None = None
        release_finished()

    @property
    def has_checks(self) -> bool:
        return bool(self._checks or self._unread)

    def _new_transfers(self) -> Transfers:
        return Transfers(self.queue, pinned=not self.device.info.unified_memory, lends=self._lends)

    def new_waiter(self) -> Waiter:
        info = self.device.info
        return Waiter(self.queue, self.power, info.is_cpu, may_poll=info.quirks.runs_on_host_threads)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> RunTensor:
        """Its content is not set."""
        return RunTensor(
            shape, dtype, lease=self.pool.take(footprint(prod(shape) * dtype.itemsize, dtype.itemsize))
        )

    def can_view(self, memory: Memory) -> bool:
        """A GPU's caches need a command for each mapping, so there a plain transfer is quicker."""
        return self.pool.is_hosted and type(memory) is Memory

    def view(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        """Only while the queue is idle, and `memory` lives. A transfer would wake a thread, at 20 µs."""
        return np.ndarray(shape, dtype, shared.host_bytes(self.device, memory))

    def holder_of(self, array: Array) -> Lease | None:
        """Of an earlier output. The run must be waited for, since its caller may then drop the array."""
        return shared.holding(self.device, array) if self.pool.is_hosted else None

    def on_device(self, tensor: RunTensor) -> Lease:
        """Uploads it, if this run has not yet."""
        if tensor.lease is None:
            lease = self.pool.take(footprint(tensor.nbytes, tensor.dtype.itemsize))
            is_idle = self.transfers.last is None and not (self.in_use.held or self._may_linger)
            if is_idle and tensor.host is not None and self.can_view(lease.memory):
                self.view(lease.memory, tensor.shape, tensor.dtype)[...] = tensor.host
            else:
                self.copy(tensor, lease.memory)
            tensor.lease = lease
        return tensor.lease

    def copy(
        self, source: RunTensor, target: Memory, offset: int = 0, skip: int = 0, nbytes: int = 0
    ) -> None:
        """All of `source`, to `offset` in `target`; or from the device, `nbytes` of it after `skip`."""
        if not (nbytes := nbytes or source.nbytes):
            return
        if source.lease is None:
            assert source.host is not None and not skip
            self.upload(source.host, target, offset)
            return
        with driver_errors("copying a tensor"):
            for origin, start, read in source.lease.memory.spans(skip, nbytes):
                for buffer, at, part in target.spans(offset + read.start, read.stop - read.start):
                    count = part.stop - part.start
                    self.transfers.last = copy_buffer(
                        self.queue, origin, buffer, count, start + part.start, at
                    )

    def upload(self, array: Array, target: Memory, offset: int = 0) -> None:
        try:
            if array.size:
                self.transfers.upload(array, target, self.finish, offset)
        except cl.Error as error:
            raise DeviceError(f"the OpenCL driver failed while sending a tensor: {error}") from None

    def fetch(self, tensors: Iterable[RunTensor], lent: Collection[RunTensor] = ()) -> None:
        """Wait for all work so far, and give each tensor its content on the host.

        Those that are `lent` give up their buffers for that.
        """
        arrays, viewed = dict[RunTensor, Array](), dict[RunTensor, Memory]()
        for x in dict.fromkeys(tensors):
            if x.host is not None or x in lent:
                continue
            if x.lease is None:
                assert not x.nbytes
                arrays[x] = np.empty(x.shape, x.dtype)
            elif self.can_view(x.lease.memory) and not self._may_linger:
                viewed[x] = x.lease.memory
            else:
                arrays[x] = self.download(x.lease.memory, x.shape, x.dtype)
        self.finish()
        for x, memory in viewed.items():
            arrays[x] = self.view(memory, x.shape, x.dtype).copy()
        for x in lent:
            assert x.lease is not None
            arrays[x], x.lease = shared.lend(self.device, x.lease, x), None
        for tensor, array in arrays.items():
            tensor.host, tensor.is_private = array, True

    def worth_lending(
        self, outputs: Sequence[RunTensor], in_use: Collection[object], is_repeated: bool
    ) -> set[RunTensor]:
        """The large ones; or on the host's threads many small ones, which are a cache that will come back.

        `in_use` names the leases that outlive the run. A repeated run does better to keep its buffers.
        """
        least, lent = self.pool.least_shared, set[RunTensor]()
        if self.pool.is_hosted and not is_repeated and not self._may_linger:
            is_cache = sum([x.nbytes >= _LEAST_OF_A_CACHE for x in outputs]) >= _FEWEST_OF_A_CACHE
            least = min(least, _LEAST_OF_A_CACHE) if is_cache else least
        large = {x.lease: x for x in reversed(outputs) if x.host is None and x.nbytes >= least}
        room = shared.room_for_loans(self.device) if large else 0
        for lease, x in large.items():
            if lease and lease not in in_use and type(lease.memory) is Memory and x.nbytes <= room:
                room -= x.nbytes
                lent.add(x)
        return lent

    def download(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        """A new array, which is whole after `finish`."""
        try:
            return self.transfers.download(memory, shape, dtype, self.finish)
        except cl.Error as error:
            raise self._locate(error) from None

    def pace(self, launch: cl.Event, check: Check) -> None:
        """Keeps the queue short, since a launch cannot be taken back."""
        self._paced += 1
        if self._paced % _PACE == 0:
            earlier, self._milestone = self._milestone, launch
            if earlier is not None:
                self._transfer_waiter.watch(earlier, check)

    def expect(self, plan: Plan) -> None:
        """A bound plan is about to be enqueued after others, whose failures must not pass for its own.

        Runs of one plan share a reading of the flag, since each reading holds a GPU up.
        """
        if self._unread and (self._unread[0] is not plan or self._unread[1] is not self.arena.slots[FLAGS]):
            self._read_flag()

    def _read_flag(self) -> None:
        if unread := self._unread:
            (plan, flags), self._unread = unread, None
            code = self.download(flags, (1,), np.dtype(np.int32))
            self._checks.append((plan, code))

    def note(self, plan: Plan, events: Sequence[cl.Event], waiter: Waiter, code: Array | None = None) -> None:
        """A plan was enqueued. `events` are those of all its launches, or of the last.

        `code` is a view of its failure flag, which saves a transfer if the caller finishes at once.
        """
        self._pending.append((plan, events))
        self._waiter = waiter
        if events:
            self.transfers.last = events[-1]
        if plan.can_fail:
            if code is None:
                self._unread = plan, self.arena.slots[FLAGS]
            else:
                self._checks.append((plan, code))
        if len(self._pending) >= _MOST_PENDING:
            self.finish()

    def finish(self) -> None:
        """Wait for all work so far, and report its first failure."""
        self._read_flag()
        if self.transfers.last is None:
            return
        launched = [events[-1] for _, events in self._pending if events]
        try:
            if self.check:
                self._waiter = self._transfer_waiter  # the rest of a wait says nothing of the plan's time
                self._waiter.watch(self.transfers.last, self.check)
            self._waiter.wait([*launched, self.transfers.last], self.transfers.receive_early)
        except cl.Error as error:
            raise self._locate(error) from None
        self._may_linger = False
        self.in_use.release()
        self.transfers.deliver()
        checks = self._checks
        self._forget()
        for plan, code in checks:
            if failed := int(code[0]):
                with driver_errors("clearing a failed check"):
                    self._clear_flags()
                if failed > len(plan.checks):
                    raise HalfOverflowError(plan.narrowed[FIRST_OVERFLOW - failed :])
                raise InputError(plan.checks[failed - 1])

    def drain(self) -> None:
        """Also waits for what an abandoned run has left in the queue."""
        self.transfers.last = cl.enqueue_marker(self.queue)
        self.finish()

    def _forget(self) -> None:
        self._pending, self._checks, self._waiter = [], [], self._transfer_waiter
        self._milestone = self._unread = None

    def _clear_flags(self) -> None:
        if flags := self.arena.slots.get(FLAGS):
            cl.enqueue_fill_buffer(self.queue, flags.handle, np.zeros(1, np.int32), 0, flags.capacity)

    def _locate(self, error: cl.Error) -> DeviceError:
        """A fault shows when waiting; the first launch that did not complete is where it arose."""
        for plan, events in self._pending:
            if (index := next((i for i, e in enumerate(events) if not _is_complete(e)), None)) is None:
                continue
            if len(events) == len(plan.launches):
                return blame(plan, index, error)
            return DeviceError(
                f"the OpenCL driver failed in a repeated run, whose layers it does not track: {error}"
            )
        return DeviceError(f"the OpenCL driver failed while moving a tensor: {error}")

    def abandon(self, cause: BaseException) -> None:
        """Leave a run to finish by itself. The traceback may hold transfers, which wait when dropped."""
        if (
            self.transfers.last is not None
            or self.in_use.held
            or not isinstance(cause, ClinferError)
            or isinstance(cause, DeviceError)
        ):
            with suppress(cl.Error):  # or its failed check would be blamed on the next run
                self._clear_flags()
            self._leave_work(cause)
        self.transfers.forget()
        self._forget()
        self.bound = None  # a bound plan would write to memory that the device still reads

    def _leave_work(self, *in_use: object) -> None:
        self._may_linger = True
        release_finished()
        left, self.in_use = self.in_use, InUse(self.queue, self)
        left.hold((in_use, dict(vars(self.transfers)), dict(self.arena.slots)))
        left.abandon()

    def release(self) -> None:
        """Let go of all device memory."""
        if self.in_use.held or self.transfers.last is not None:  # a second Ctrl-C kept it from `abandon`
            self._leave_work()
        self.bound = None
        self.arena.slots.clear()
        self.pool.clear()
        self.transfers = self._new_transfers()
