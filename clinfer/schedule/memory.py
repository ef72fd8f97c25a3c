"""Places activations in a few allocations by their lifetimes, and gives all else a slot of its own."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from clinfer.errors import DeviceError
from clinfer.ir.extent import greatest, is_free, today
from clinfer.ir.tensor import Array, ceil_div
from clinfer.plan import plan
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.plan import Allocation, Place
from clinfer.plan.room import megabytes, no_room
from clinfer.schedule.storage import Storage

Lifetimes = Mapping[Storage, tuple[int, int]]  # the first and last launch that use it


def footprint(storage: Storage) -> int:
    return plan.footprint(storage.nbytes, storage.dtype.itemsize)


def too_large(nbytes: int, device: DeviceInfo) -> DeviceError:
    return DeviceError(
        f"a kernel needs {megabytes(today(nbytes))} in one allocation, and {device.name} allows "
        f"{megabytes(device.max_allocation)}; try a smaller batch or input, or another --device"
    )


def _sliced(content: Callable[[], Array], start: int, count: int) -> Array:
    return content()[start : start + count]


def parts_of(storage: Storage, device: DeviceInfo, run: int = 1) -> list[Storage]:
    """Buffers that take its place, if it exceeds one allocation. A constant is cut between runs."""
    if storage.parts or storage.role in ("image", "flags"):
        return storage.parts
    itemsize = storage.dtype.itemsize
    step = plan.part_bytes(device.max_allocation) // itemsize
    if storage.role != "state" and today(storage.extent) <= step:
        return []  # placing it guards that
    end = storage.start + storage.extent
    if storage.role == "state":  # every plan must agree on where its slots end
        count = plan.count_parts(end, step)
    elif storage.content is None:  # as the runtime counts those of inputs and outputs
        count = plan.count_parts(footprint(storage) - plan.ALIGNMENT, step * itemsize)
    else:
        count = ceil_div(end, step := step // run * run or step)
    for index in range(count if count > 1 else 0):
        extent = step if index < count - 1 else end - index * step
        part = Storage(storage.role, storage.dtype, extent, key=storage.key, whole=None if index else storage)
        if storage.content is not None:
            part.key = repr((storage.key, step, index))
            part.content = partial(_sliced, storage.content, index * step, extent)
        elif index and storage.role in ("input", "output"):
            part.role = "part"
        elif index and storage.role == "state":
            part.key = f"{storage.key}#{index}"
        storage.parts.append(part)
    return storage.parts


def _taking_turns(
    storages: Sequence[Storage], lifetimes: Lifetimes, kind: Callable[[Storage], Hashable] = lambda _: None
) -> list[list[Storage]]:
    """Groups of one kind whose members are never alive together. The largest choose first."""
    groups: list[list[Storage]] = []
    busy: list[int] = []  # a bit for each launch
    for storage in sorted(storages, key=lambda storage: today(storage.nbytes), reverse=True):
        born, dies = lifetimes[storage]
        alive = (2 << dies) - (1 << born)
        free = (i for i in reversed(range(len(groups))) if not busy[i] & alive)
        if (index := next((i for i in free if kind(groups[i][0]) == kind(storage)), None)) is None:
            groups.append([storage])
            busy.append(alive)
        else:
            groups[index].append(storage)
            busy[index] |= alive
    return groups


@dataclass
class MemoryMap:
    device: DeviceInfo
    allocations: list[Allocation] = field(default_factory=list)
    places: dict[Storage, Place] = field(default_factory=dict)
    contents: dict[str, Callable[[], Array]] = field(default_factory=dict)  # makes each weight, by key

    def _add(self, allocation: Allocation, pieces: Sequence[tuple[int, Storage]]) -> None:
        if allocation.nbytes > self.device.max_allocation:
            raise too_large(allocation.nbytes, self.device)
        for offset, storage in pieces:
            self.places[storage] = Place(len(self.allocations), offset, storage.dtype.name)
        self.allocations.append(allocation)

    @property
    def _limit(self) -> int:
        return min(self.device.max_allocation, plan.LARGEST_SHARED)

    def place_alone(self, storage: Storage) -> None:
        allocation = Allocation(storage.role, footprint(storage), itemsize=storage.dtype.itemsize)
        if storage.content is not None:
            key = hashlib.sha256(storage.key.encode()).hexdigest()[:32]
            allocation = replace(allocation, role="weights", key=key, shared=storage.role == "weights")
            self.contents[key] = storage.content
        self._add(allocation, [(0, storage)])

    def join_parts(self, whole: Storage) -> None:
        first, *rest = (self.places[part] for part in whole.parts)
        self.places[whole] = replace(first, rest=tuple(rest))
        if whole.role in ("input", "output"):
            self.allocations[first.allocation] = replace(
                self.allocations[first.allocation], nbytes=footprint(whole)
            )
            for place in rest:
                self.allocations[place.allocation] = Allocation("part", 0)

    def place_state(self, storages: Sequence[Storage]) -> None:
        slots: dict[str, list[Storage]] = {}
        for storage in storages:
            slots.setdefault(storage.key, []).append(storage)
        for slot, parts in slots.items():
            itemsize = parts[0].dtype.itemsize
            end = reduce(greatest, (part.start + part.extent for part in parts))
            allocation = Allocation(
                "state", plan.footprint(end * itemsize, itemsize), itemsize=itemsize, slot=slot
            )
            self._add(allocation, [(part.start * itemsize, part) for part in parts])

    def place_in_order(self, role: str, groups: Sequence[Sequence[Storage]]) -> None:
        """Each group after the one before. Its offset is a sum of maxima, which holds at every size."""
        pieces: list[tuple[int, Storage]] = []
        end = 0
        for group in groups:
            room = reduce(greatest, dict.fromkeys(map(footprint, group)))
            if pieces and end + room > self._limit:
                self._add(Allocation(role, end), pieces)
                pieces, end = [], 0
            pieces += [(end, storage) for storage in group]
            end += room
        if pieces:
            self._add(Allocation(role, end), pieces)

    def place_by_lifetime(self, storages: Sequence[Storage], lifetimes: Lifetimes) -> None:
        """Largest first, each into the tightest gap among those that are alive at the same time."""
        sizes = {storage: int(footprint(storage)) for storage in storages}
        pending = sorted(storages, key=sizes.__getitem__, reverse=True)
        while pending:
            first, last, start, end = np.zeros((4, len(pending)), np.int64)
            pieces: list[tuple[int, Storage]] = []
            postponed = []
            for storage in pending:
                (born, dies), count = lifetimes[storage], len(pieces)
                rivals = np.flatnonzero((first[:count] <= dies) & (last[:count] >= born))
                gaps, top = [], 0
                for low, high in sorted(zip(start[rivals].tolist(), end[rivals].tolist())):
                    if low - top >= sizes[storage]:
                        gaps.append((low - top, top))
                    top = max(top, high)
                offset = min(gaps)[1] if gaps else top
                if pieces and offset + sizes[storage] > self._limit:
                    postponed.append(storage)
                    continue
                first[count], last[count], start[count] = born, dies, offset
                end[count] = offset + sizes[storage]
                pieces.append((offset, storage))
            self._add(Allocation("activations", int(end.max())), pieces)
            pending = postponed

    def place_images(self, storages: Sequence[Storage], lifetimes: Lifetimes) -> None:
        for group in _taking_turns(storages, lifetimes, lambda storage: (storage.shift, storage.dtype)):
            width, itemsize = 1 << group[0].shift, group[0].dtype.itemsize
            height = ceil_div(reduce(greatest, dict.fromkeys(s.extent for s in group)), 4 * width)
            allocation = Allocation("image", 4 * width * height * itemsize, "", width, height, itemsize)
            self._add(allocation, [(0, storage) for storage in group])


def place(device: DeviceInfo, lifetimes: Lifetimes) -> MemoryMap:
    def with_role(*roles: str) -> list[Storage]:
        return [storage for storage in lifetimes if storage.role in roles]

    memory, activations = MemoryMap(device), with_role("activations")
    for storage in with_role("weights", "constants", "input", "output", "part"):
        memory.place_alone(storage)
    memory.place_state(with_role("state"))
    memory.place_in_order("flags", [[storage] for storage in with_role("flags")])
    # Apart from those of free size, so that their addresses never change.
    memory.place_by_lifetime([s for s in activations if not is_free(s.extent)], lifetimes)
    memory.place_in_order(
        "activations", _taking_turns([s for s in activations if is_free(s.extent)], lifetimes)
    )
    memory.place_images(with_role("image"), lifetimes)
    for storage in lifetimes:
        if storage.whole:
            memory.join_parts(storage.whole)
    needed = sum(allocation.nbytes for allocation in memory.allocations)
    if needed > device.global_memory:
        weights = sum(allocation.nbytes for allocation in memory.allocations if allocation.key)
        raise no_room(today(needed), weights, device)
    return memory


def live_bytes(lifetimes: Lifetimes) -> int:
    """The most bytes of activations alive at once."""
    changes = np.zeros(max((last for _, last in lifetimes.values()), default=0) + 3, np.int64)
    for storage, (first, last) in lifetimes.items():
        if storage.role in ("activations", "image"):
            changes[first + 1] += today(storage.nbytes)
            changes[last + 2] -= today(storage.nbytes)
    return int(changes.cumsum().max())
