"""A model with the options to run it under, and inputs for it."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from clinfer.cache import drivers
from clinfer.cache.store import Store
from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.files.inputs import Feeder
from clinfer.files.preprocessing import Preprocessing
from clinfer.ir.graph import Graph
from clinfer.plan.options import SessionConfig
from clinfer.tools.inputs.decoders import decoder_in
from clinfer.tools.inputs.shapes import made_up_feeds, names_text, resolve_shapes


@dataclass(frozen=True, init=False)
class Setup(SessionConfig):
    """The arguments of a `Model`."""

    model: str | Path | bytes = field(kw_only=True)

    def __init__(self, model: str | Path | bytes, **keywords: Any) -> None:
        vars(self).update(asdict(SessionConfig.of(**keywords)), model=model)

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


def gather_feeds(
    graph: Graph,
    paths: Sequence[Path] | None = None,
    named: Sequence[str] | None = None,
    shapes: Sequence[str] | None = None,
    dims: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
) -> tuple[dict[str, Any], list[str], list[str]]:
    """Arrays from the files, and random ones for the rest; notes for the user; the random ones' names."""
    feeder = Feeder(graph.inputs, graph.initializers, preprocessing or Preprocessing())
    feeder.add_named(named or ())
    for path in paths or ():
        feeder.add(path)
    made_up = [port.name for port in feeder.waiting]
    ports = [port for port in graph.inputs if port.name in feeder.feeds or port.name in made_up]
    known = {name: array.shape for name, array in feeder.feeds.items()}
    specs, guesses = resolve_shapes(ports, shapes, dims, known, graph)
    feeds: dict[str, Any] = made_up_feeds(graph, {name: specs[name] for name in made_up}, feeder.feeds)
    for port in ports:
        if port.name in made_up and "sequence" in port.containers:
            feeds[port.name] = [feeds[port.name]]
    kind = "made-up" if decoder_in(graph) else "random"
    note = f"no file was given for {names_text(made_up)}, so they get {kind} values"
    notes = [note] if made_up and feeder.feeds else []
    return {port.name: feeds[port.name] for port in ports}, [*feeder.notes, *notes, *guesses], made_up
