"""Bounds on what an input may ask for. Each is well above real use, and has an environment variable."""

import os
from dataclasses import dataclass

from clinfer.errors import ClinferError, InputError, ModelError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if not text:
            return self.default
        if not (text.isascii() and text.isdigit() and len(text) < 30 and int(text)):
            raise ClinferError(f"{self.variable} must be a positive whole number, not {text!r}")
        return int(text)

    def check(self, amount: int, subject: str, error: type[ModelError | InputError] = ModelError) -> None:
        """Call it before taking the memory or the time that `amount` stands for."""
        if amount > (most := self.value):
            raise error(
                f"{subject} needs {amount:,} {self.unit}, over the limit of {most:,}; "
                f"set {self.variable} to change it"
            )


TENSOR_BYTES = Limit("CLINFER_MAX_TENSOR_BYTES", 4 << 30, "bytes")
NODES = Limit("CLINFER_MAX_NODES", 1_000_000, "nodes")
NESTING = Limit("CLINFER_MAX_NESTING", 24, "levels of subgraphs and functions")
LOOP_TRIPS = Limit("CLINFER_MAX_LOOP_TRIPS", 200_000, "loop trips")  # of all loops in one run
PICTURE_PIXELS = Limit("CLINFER_MAX_PICTURE_PIXELS", 150_000_000, "pixels")
LINE_LENGTH = Limit("CLINFER_MAX_LINE_LENGTH", 1 << 24, "characters")  # of a table, or of texts to embed
