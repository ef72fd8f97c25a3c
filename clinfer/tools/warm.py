"""Fills the cache ahead of use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clinfer.cache.store import Store
from clinfer.engine import builtin
from clinfer.engine.feeds import check_feeds
from clinfer.engine.model import Model
from clinfer.errors import DeviceError, InputError
from clinfer.runtime.executable import Executable
from clinfer.tools.shapes import Specs, index_limits, random_feeds, resolve_shapes


@dataclass(frozen=True)
class Request:
    """Without `inputs`, the shapes come from the flags and the model."""

    model: str
    options: Mapping[str, Any]  # keywords of the session
    shape_flags: Sequence[str] = ()
    dim_flags: Sequence[str] = ()
    inputs: Sequence[tuple[str, Sequence[int], str]] | None = None
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class Warmed:
    model: str
    device: str
    mem: str
    precision: str
    inputs: dict[str, list[int]]
    programs_compiled: int
    notes: list[str] = field(default_factory=list)


def remembered(store: Store) -> Iterator[tuple[str, Request]]:
    """What sessions have asked of this cache, each with the name of its device."""
    for file in sorted(store.files(), key=lambda file: file.used):
        if file.kind == "requests" and (found := store.peek(file.kind, file.path.name)):
            asked = found.header
            request = Request(
                asked["model"], asked["options"], inputs=asked["inputs"], outputs=asked["outputs"]
            )
            yield asked["device"], request


def still_exists(request: Request) -> bool:
    return request.model in builtin.NAMES or os.path.isfile(request.model)


def _specs(session: Model, request: Request) -> tuple[Specs, list[str]]:
    graph = session.outline
    if request.inputs is None:
        required = [port for port in graph.inputs if port.name not in graph.initializers]
        return resolve_shapes(required, request.shape_flags, request.dim_flags)
    return {name: (tuple(shape), np.dtype(dtype)) for name, shape, dtype in request.inputs}, []


def _exercise(session: Model, request: Request) -> tuple[Specs, list[str]]:
    graph = session.outline
    specs, notes = _specs(session, request)
    feeds = check_feeds(graph.inputs, graph.initializers, random_feeds(specs, index_limits(graph)))
    runner = session.prepare(feeds, list(request.outputs or [port.name for port in graph.outputs]))
    # Some drivers finish compiling at the first launch.
    if isinstance(runner, Executable):
        with suppress(InputError):  # made-up values may fail the model's checks
            runner.run(feeds)
    else:
        runner.run(feeds)
        notes.append("its work depends on the values of its inputs, so other values may need more kernels")
    return specs, notes


def warm(request: Request, store: Store, device: str | None) -> Warmed:
    with Model(request.model, device, cache_dir=store.root, **request.options) as session:
        specs, notes = _exercise(session, request)
        report, fault = session.report(), session.store and session.store.fault
    if report["programs_compiled"] and not fault:
        # A driver may compile once more when it first meets the saved binaries.
        with Model(request.model, device, cache_dir=store.root, **request.options) as session:
            _exercise(session, request)
            if session.report()["programs_compiled"]:
                fault = "the binaries were evicted at once, or the driver refuses its own"
    if fault:
        raise DeviceError(f"the cache in {store.root} could not keep {request.model}: {fault}")
    shapes = {name: list(shape) for name, (shape, _) in specs.items()}
    return Warmed(
        request.model,
        report["device"],
        report["mem"],
        report["precision"],
        shapes,
        report["programs_compiled"],
        notes,
    )
