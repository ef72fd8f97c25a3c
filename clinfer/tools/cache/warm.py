"""Fills the cache ahead of use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from clinfer.cache.digests import key_of
from clinfer.cache.listing import shapes_text
from clinfer.cache.store import Store
from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.engine.running.runner import START
from clinfer.errors import DeviceError, InputError, ModelError
from clinfer.generation.generator import Generator
from clinfer.generation.settings import Settings
from clinfer.generation.tables import longest_text
from clinfer.plan.options import FINAL_KERNELS
from clinfer.runtime.executable import ResidentPlan
from clinfer.tools.inputs.decoders import decoder_in
from clinfer.tools.inputs.dims import dim_flags, split_ranges
from clinfer.tools.inputs.shapes import Specs, made_up_feeds, resolve_shapes


@dataclass(frozen=True)
class Request:
    """Without `inputs`, the shapes come from the flags and the model."""

    model: str
    options: Mapping[str, Any]  # keywords of the session
    shape_flags: Sequence[str] = ()
    dim_flags: Sequence[str] = ()
    inputs: Sequence[tuple[str, Sequence[int], str]] | None = None
    outputs: Sequence[str] | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # of small inputs that may be control inputs


@dataclass(frozen=True)
class Warmed:
    model: str
    device: str
    mem: str
    precision: str
    inputs: dict[str, list[int]]
    programs_compiled: int
    plans: int
    ranges: dict[str, str]  # `inputs` then has the largest shapes
    notes: list[str] = field(default_factory=list)


def remembered(store: Store) -> Iterator[tuple[str, Request]]:
    """What sessions have asked of this cache, each with the name of its device."""
    for file in sorted(store.files(), key=lambda file: file.used):
        if file.kind == "requests" and (found := store.peek(file.kind, file.path.name)):
            asked = found.header
            request = Request(
                asked["model"],
                asked["options"],
                inputs=asked["inputs"],
                outputs=asked["outputs"],
                values=asked.get("values", {}),
            )
            yield asked["device"], request


def remember_model(session: Model) -> None:
    """For a session whose runs leave no request of their own: it is warmed as if it were named."""
    request = {
        "model": session.source.name,
        "device": session.engine.info.name,
        "options": asdict(session.engine.options),
        "inputs": None,
        "outputs": None,
    }
    if session.store and request["model"] and not session.store.read("requests", key_of(request)):
        session.store.write("requests", key_of(request), request)


def still_exists(request: Request) -> bool:
    return request.model in builtin.NAMES or os.path.isfile(request.model)


def _specs(session: Model, request: Request) -> Iterator[tuple[Specs, list[str]]]:
    """The largest sizes come first, so that a GPU's kernels are chosen for the top of each class of sizes."""
    graph = session.outline
    if request.inputs is not None:
        yield {name: (tuple(shape), np.dtype(dtype)) for name, shape, dtype in request.inputs}, []
        return
    required = [port for port in graph.inputs if port.name not in graph.initializers]
    single, ranges = split_ranges(request.dim_flags)
    for sizes in product(*map(reversed, ranges.values())):
        yield resolve_shapes(
            required, request.shape_flags, single + dim_flags(list(ranges), sizes), graph=graph
        )


def _is_planned(session: Model, specs: Specs, wanted: list[str]) -> bool:
    """Whether one plan that is ready serves these shapes, whatever the values."""
    shapes_only = {name: np.broadcast_to(np.ones((), dtype), shape) for name, (shape, dtype) in specs.items()}
    run = session.runner.start(shapes_only, wanted, session.engine.streams[0])
    found = run.find(START, run.feeds)
    return found is not None and not found[0].segment.depends_on_values


def _exercise(session: Model, request: Request) -> tuple[Specs, list[str]]:
    """Runs the model, since some drivers finish compiling at the first launch. Returns the first shapes."""
    wanted = session.wanted(request.outputs)
    first: tuple[Specs, list[str]] | None = None
    for specs, notes in _specs(session, request):
        first = first or (specs, notes)
        if _is_planned(session, specs, wanted):
            continue
        feeds = made_up_feeds(session.outline, specs)
        feeds |= {n: np.array(given, specs[n][1]).reshape(specs[n][0]) for n, given in request.values.items()}
        try:
            session.run(wanted, feeds)
        except (InputError, ModelError) as error:
            if _is_planned(session, specs, wanted):  # made-up values have failed the model's checks
                continue
            if request.inputs is None:
                if specs is not first[0]:
                    error.args = (f"at {shapes_text({n: list(x.shape) for n, x in feeds.items()})}: {error}",)
                raise
            first[1].append(f"made-up values took it only so far: {error}")
    assert first is not None
    for loaded in session.runner.segments:
        if isinstance(loaded.work, ResidentPlan) and loaded.work.has_deferred_megakernels:
            loaded.work.join_launches()
    if any(loaded.segment.depends_on_values for loaded in session.runner.segments):
        first[1].append("its work depends on the values of its inputs, so other values may need more kernels")
    return first


def _exercise_generation(session: Model, model: str, notes: list[str]) -> int:
    """Returns the number of its plans, which is 0 for a model that is no decoder."""
    if decoder_in(session.outline) is None:
        return 0
    try:
        settings = Settings(Path(model))
        generator = Generator(session, decoder := settings.decoder(session.outline), guesses=True)
        generator.warm(longest_text(session.outline, decoder, settings.context_length))
    except (InputError, ModelError) as error:
        notes.append(f"it is not ready for `generate`: {error}")
        return 0
    return generator.plans


def warm(request: Request, store: Store, device: str | None) -> Warmed:
    options = {**request.options, **FINAL_KERNELS}
    with Model(request.model, device, cache_dir=store.root, **options) as session:
        specs, notes = _exercise(session, request)
        generating = _exercise_generation(session, request.model, notes)
        report, fault = session.report(), session.store and session.store.fault
        plans = generating + sum(loaded.work is not None for loaded in session.runner.segments)
    if report["programs_compiled"] and not fault:
        # A driver may compile once more when it first meets the saved binaries.
        with Model(request.model, device, cache_dir=store.root, **options) as session:
            _exercise(session, request)
            _exercise_generation(session, request.model, [])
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
        plans,
        dict(flag.rpartition("=")[::2] for flag in request.dim_flags if ":" in flag.rpartition("=")[2]),
        notes,
    )
