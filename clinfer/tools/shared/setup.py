"""A model with the options to run it under."""

import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from clinfer.cache import drivers
from clinfer.cache.store import Store
from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.ir.graph import Graph
from clinfer.plan.options import FINAL_KERNELS, SessionConfig


@dataclass(frozen=True, init=False)
class Setup(SessionConfig):
    """The arguments of a `Model`."""

    model: str | Path | bytes = field(kw_only=True)

    def __init__(self, model: str | Path | bytes, **keywords: Any) -> None:
        vars(self).update(asdict(SessionConfig.of(**keywords | FINAL_KERNELS)), model=model)

    def session(self) -> Model:
        keywords = asdict(self)
        return Model(keywords.pop("model"), **keywords)

    @property
    def title(self) -> str:
        return "model" if isinstance(self.model, bytes) else os.fspath(self.model)

    @cached_property
    def source(self) -> Path | bytes:
        if isinstance(self.model, str) and self.model in builtin.NAMES and not Path(self.model).is_file():
            return builtin.build(self.model)
        return self.model if isinstance(self.model, bytes) else Path(self.model)

    def outline(self) -> Graph:
        """The graph, from the cache if it is there. The values of its arrays may not be read."""
        return self.session().outline

    def start_drivers(self) -> None:
        """Call it before listing devices: a driver reads where its cache lies only once."""
        drivers.settle(Store(self.cache_dir) if self.use_cache else None)


def uses_halves(session: Model) -> bool:
    """Whether results carry fp16's rounding, by request or by the model's own types."""
    graph = session.outline
    types = [port.dtype for port in graph.inputs] + [array.dtype for array in graph.initializers.values()]
    narrow = any(dtype is not None and "float16" in dtype.name for dtype in types)
    return narrow or session.engine.options.precision == "fp16"
