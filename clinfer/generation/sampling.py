"""How a reply's tokens are chosen."""

from dataclasses import dataclass, field

import numpy as np

from clinfer.errors import InputError
from clinfer.generation.beams import Beams
from clinfer.generation.decode_step import SEED, SETTINGS
from clinfer.generation.filters import Filters
from clinfer.ir.tensor import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    filters: Filters = field(default_factory=Filters)
    # Only encoder-decoder models take these two.
    beams: Beams = field(default_factory=Beams)
    source_ngram_size: int = 0  # so many of the source's tokens may not follow each other in the reply

    def feeds(self) -> dict[str, Array]:
        """A row of each."""
        if not (
            0 <= self.temperature < 1e30 and self.top_k >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        ):
            raise InputError(
                "the temperature and top-k cannot be negative, and top-p and min-p lie from 0 to 1"
            )
        settings = [self.temperature, min(self.top_k, 2**31), self.top_p, self.min_p]
        return {
            SETTINGS: np.array([settings], np.float32),
            SEED: np.array([[self.seed % 2**64]], "<u8").view("<i4"),
        }
