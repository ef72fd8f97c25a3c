"""Inputs whose sizes change from run to run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.ir.tensor import Array
from clinfer.tools.inputs.dims import dim_flags

_SPREAD = 24  # sizes that are run before timing starts


@dataclass(frozen=True)
class ChangingSizes:
    ranges: Mapping[str, range]
    fixed: list[str]  # the other `--dim` flags
    gather: Callable[[list[str]], tuple[Mapping[str, Array], object, object]]  # inputs for such flags

    def _flags(self, places: Sequence[int]) -> list[str]:
        return self.fixed + dim_flags(
            list(self.ranges), [r[at] for r, at in zip(self.ranges.values(), places)]
        )

    def _at(self, places: Sequence[int]) -> Mapping[str, Array]:
        return self.gather(self._flags(places))[0]

    def middle(self) -> list[str]:
        return self._flags([len(sizes) // 2 for sizes in self.ranges.values()])

    def drawn(self, rng: np.random.Generator) -> Mapping[str, Array]:
        return self._at([int(rng.integers(len(sizes))) for sizes in self.ranges.values()])

    def spread(self) -> Iterator[Mapping[str, Array]]:
        """From the largest to the smallest, closer together among the small, so that most plans get made."""
        ladders = [
            np.geomspace(len(sizes), 1, _SPREAD).round().astype(int) - 1 for sizes in self.ranges.values()
        ]
        yield from map(self._at, dict.fromkeys(zip(*(ladder.tolist() for ladder in ladders))))
