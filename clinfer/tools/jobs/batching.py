"""Runs files together where that gives each the result it would get alone."""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from mmap import mmap

import numpy as np

from clinfer.dtypes import is_float
from clinfer.errors import ClinferError, DeviceError, InputError
from clinfer.files.arrays import Array
from clinfer.ir.graph import Port

Arrays = dict[str, Array]
_MOST_BATCH_BYTES = 128 << 20
_MOST_SHAPES_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    stamp: bytes
    feeds: Arrays
    notes: tuple[str, ...]
    has_old_result: bool = False  # one of version 1, which stands if such files may run together

    @cached_property
    def shapes(self) -> tuple[object, ...]:
        return tuple((name, array.shape, array.dtype) for name, array in self.feeds.items())


def declares_batches(ports: Sequence[Port]) -> bool:
    is_free = [p.shape is None or (len(p.shape) > 0 and not isinstance(p.shape[0], int)) for p in ports]
    return all(is_free) and not any(port.containers for port in ports)


def tolerance_of(precision: str) -> float:
    """How far a result in a batch may lie from the lone one, as a share of its largest element."""
    return 1e-2 if precision == "fp16" else 1e-4


def _joined(arrays: Sequence[Array]) -> Array:
    """Without a copy if they lie end to end in one buffer, as a helper process leaves them."""
    first = arrays[0]
    if isinstance(first.base, mmap) and all(array.base is first.base for array in arrays):
        starts = [array.ctypes.data for array in arrays]
        if all(later - earlier == first.nbytes for earlier, later in pairwise(starts)):
            whole = np.lib.stride_tricks.as_strided(
                first.reshape(-1).view(np.uint8), (len(arrays) * first.nbytes,), (1,)
            )
            return whole.view(first.dtype).reshape(-1, *first.shape[1:])
    return np.concatenate(arrays)


def _agree(together: Mapping[str, Array], alone: Mapping[str, Array], tolerance: float) -> bool:
    if {n: a.shape for n, a in together.items()} != {n: a.shape for n, a in alone.items()}:
        return False
    for name, wanted in alone.items():
        if is_float(wanted.dtype):
            size = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            relative = max(tolerance, 4 * float(np.spacing(np.ones((), wanted.dtype))))
            if not np.allclose(together[name], wanted, 0, relative * size, equal_nan=True):
                return False
        elif not np.array_equal(together[name], wanted):
            return False
    return True


class Batcher:
    """A free first axis need not be a batch axis, so `prove` must accept each shape.

    A model may also lower differently for one file, so each shape's first batch is compared with lone runs.
    """

    def __init__(
        self,
        run: Callable[[Arrays], Arrays],
        prove: Callable[[Arrays, int], None],
        size: int,
        tolerance: float,
        subjects: str = "files",
    ) -> None:
        self._subjects = subjects
        self._run, self._prove, self.size, self._tolerance = run, prove, size, tolerance
        self._objections: dict[tuple[object, ...], str] = {}  # "" for a shape that is proved
        self._witnessed: dict[tuple[object, ...], bool] = {}  # whether by files of different content
        self._proving = threading.Lock()

    def objection(self, sample: Sample) -> str:
        """Why files like this one may not run together; empty if they may."""
        with self._proving:  # on a rerun, every reader thread asks
            if (found := self._objections.get(sample.shapes)) is None:
                try:
                    self._prove(sample.feeds, max(self.capacity(sample), 2))
                    found = ""
                except ClinferError as error:
                    found = str(error)
                if len(self._objections) >= _MOST_SHAPES_REMEMBERED:
                    self._objections, self._witnessed = {}, {}
                self._objections[sample.shapes] = found
        return found

    def capacity(self, sample: Sample) -> int:
        """How many files like this one make a batch. A file may hold several rows itself."""
        arrays = sample.feeds.values()
        if not all(array.ndim and array.size for array in arrays):
            return 1
        rows = max((len(array) for array in arrays), default=1)
        return max(1, min(self.size // rows, _MOST_BATCH_BYTES // max(1, sum(a.nbytes for a in arrays))))

    def is_settled(self, sample: Sample) -> bool:
        """Whether running files like this one can no longer change how later ones are run."""
        return self.capacity(sample) == 1 or self._witnessed.get(sample.shapes, False)

    def groups(self, waiting: dict[object, list[Sample]], sample: Sample) -> Iterator[list[Sample]]:
        """Adds `sample` to those that wait for others of their shape, and yields a group that is due."""
        shapes, capacity = sample.shapes, self.capacity(sample)
        waiting.setdefault(shapes, []).append(sample)
        if len(waiting[shapes]) >= capacity:
            yield waiting.pop(shapes)
        elif sum(map(len, waiting.values())) > 2 * capacity:
            yield waiting.pop(next(iter(waiting)))

    def run(self, group: Sequence[Sample]) -> Sequence[Arrays | ClinferError]:
        """Only two sizes are ever planned: a full batch, padded if need be, and one file."""
        capacity = self.capacity(group[0])
        is_worth_padding = 2 * len(group) > capacity and group[0].shapes in self._witnessed
        if len(group) > 1 and (len(group) == capacity or (is_worth_padding and len(group) < capacity)):
            try:
                return self._together(group, capacity)
            except InputError:
                pass  # a bad value in some file; lone runs will tell which
            except ClinferError as error:
                self.size = 1
                warnings.warn(
                    f"running {self._subjects} one at a time, since they cannot share a run: {error}",
                    stacklevel=1,
                )
        return [self._alone(sample) for sample in group]

    def _alone(self, sample: Sample) -> Arrays | ClinferError:
        try:
            return self._run(sample.feeds)
        except DeviceError:
            raise
        except ClinferError as error:
            return error

    def _together(self, group: Sequence[Sample], capacity: int) -> list[Arrays]:
        first, shapes = group[0], group[0].shapes
        if objection := self.objection(first):
            raise ClinferError(objection)
        # Copies of one file agree even if they are mixed, so they vouch only for other batches of copies.
        other = next((i for i in reversed(range(len(group))) if group[i].stamp != first.stamp), 0)
        is_witnessed = self._witnessed.get(shapes) or (shapes in self._witnessed and not other)
        witnesses = {} if is_witnessed else {i: self._alone(group[i]) for i in {0, other}}
        if any(isinstance(witness, ClinferError) for witness in witnesses.values()):
            raise InputError("a file fails alone")
        padded = [*group, *[group[-1]] * (capacity - len(group))]
        outputs = self._run({name: _joined([s.feeds[name] for s in padded]) for name in first.feeds})
        if not all(array.ndim and len(array) % capacity == 0 for array in outputs.values()):
            raise ClinferError("an output has no batch axis")
        parts = {
            name: array.reshape(capacity, len(array) // capacity, *array.shape[1:])
            for name, array in outputs.items()
        }
        results = [{name: part[index] for name, part in parts.items()} for index in range(len(group))]
        for index, witness in witnesses.items():
            if isinstance(witness, dict) and not _agree(results[index], witness, self._tolerance):
                raise ClinferError("a file's result depends on the others in its batch")
        self._witnessed[shapes] = bool(other) or self._witnessed.get(shapes, False)
        return results
