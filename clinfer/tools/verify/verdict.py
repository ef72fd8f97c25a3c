"""Compares a model's outputs with a file, another implementation or another setup."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from clinfer.engine.model import Model
from clinfer.errors import ClinferError, InputError
from clinfer.ir.graph import Graph, Port
from clinfer.ir.tensor import Array
from clinfer.plan.options import CONVS, MEMS, PRECISIONS
from clinfer.tools.shared.agreement import Comparison, Tolerance, compare_outputs, outputs_agree
from clinfer.tools.shared.recording import record_run
from clinfer.tools.shared.setup import Setup, uses_halves
from clinfer.tools.verify import references
from clinfer.tools.verify.departure import (
    Departure,
    first_departure,
    inner_tensors,
    quantised_names,
    surviving_names,
)
from clinfer.tools.verify.ties import Ties, check_ties

Feeds = Mapping[str, Array]
_SETTINGS = {"mem": MEMS, "precision": PRECISIONS, "conv": CONVS, "device": ("gpu", "cpu")}


@dataclass
class Verdict:
    against: str
    device: str
    mem: str
    precision: str
    outputs: list[Comparison]
    departure: Departure | None = None
    keep_fp32: list[str] = field(default_factory=list)  # the layers that overflowed fp16, and so ran in fp32
    notes: list[str] = field(default_factory=list)
    ties: Ties | None = None
    is_only_rounding: bool = False  # the outputs differ, and ties were shown to be the whole cause

    @property
    def agrees(self) -> bool:
        return self.is_only_rounding or all(comparison.agrees for comparison in self.outputs)


class _Source(Protocol):
    """Where the expected values come from."""

    title: str

    def outputs(self, names: Sequence[str]) -> dict[str, Any]: ...

    def inner(self, names: Sequence[str]) -> dict[str, Array]:
        """Those of these tensors that it can give."""


class _Implementation:
    """The first of `names` that can run the model."""

    def __init__(
        self, names: Sequence[str], setup: Setup, feeds: Feeds, notes: list[str], ports: Sequence[Port]
    ) -> None:
        self._ports = ports
        self.title, self._names, self._setup, self._feeds, self._notes = names[0], names, setup, feeds, notes

    def run(self, wanted: Sequence[str], pinned: Feeds | None = None) -> dict[str, Any]:
        failures = []
        for name in self._names:
            try:
                found = references.run_reference(name, self._setup.source, self._feeds, wanted, pinned)
            except references.ReferenceFailure as failure:
                failures.append(str(failure))
            else:
                self.title, self._names = name, [name]
                self._notes += failures
                return found
        raise references.ReferenceFailure(f"{'; '.join(failures)}. Pass --expect FILE or --against SETTINGS")

    def outputs(self, names: Sequence[str]) -> dict[str, Any]:
        return references.unzipped(self.run(names), self._ports)

    def inner(self, names: Sequence[str]) -> dict[str, Array]:
        known = references.inner_names(self._setup.source)
        try:
            return self.run([name for name in dict.fromkeys(names) if name in known])
        except references.ReferenceFailure:
            self._notes.append("no reference gave the inner tensors, so each layer was compared with NumPy")
            return {}


class _OtherSetup:
    def __init__(self, title: str, session: Model, feeds: Feeds) -> None:
        self.title, self._session, self._feeds = title, session, feeds

    def outputs(self, names: Sequence[str]) -> dict[str, Any]:
        return _run(self._session, self._feeds)

    def inner(self, names: Sequence[str]) -> dict[str, Array]:
        return inner_tensors(record_run(self._session, self._feeds).segments)


class _File:
    """It may hold inner tensors too; if not, another implementation supplies them."""

    def __init__(self, arrays: Mapping[str, Array], graph: Graph, fallback: _Implementation) -> None:
        self.title, self._fallback = "the expected file", fallback
        self._names = [port.name for port in graph.outputs]
        known = {*self._names, *(name for node in graph.nodes for name in node.outputs if name)}
        self._arrays = dict(arrays)
        if not known.intersection(arrays) and len(arrays) == len(self._names):
            nameless = [name in ("", f"output_{index}", f"arr_{index}") for index, name in enumerate(arrays)]
            if all(nameless):
                self._arrays = dict(zip(self._names, arrays.values()))
        if list(self._arrays) == [""]:
            raise InputError(f"--expect holds one nameless array, and the model's outputs are {self._names}")
        if unknown := [name for name in self._arrays if name not in known]:
            raise InputError(
                f"--expect: the model has no tensor {unknown[0]!r}; its outputs are {self._names}"
            )
        if not self.outputs(self._names):
            raise InputError(f"--expect holds none of the model's outputs, which are {self._names}")

    def outputs(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._arrays[name] for name in names if name in self._arrays}

    def inner(self, names: Sequence[str]) -> dict[str, Array]:
        if self._arrays.keys() - self._names:
            return self._arrays
        found = self._fallback.inner(names)
        self.title = self._fallback.title
        return found


def parse_against(text: str, setup: Setup) -> Setup:
    """`setup` with the settings in `text`, such as `mem=buffer,device=cpu` or just `fp32`."""
    changes: dict[str, Any] = {}
    for part in text.split(","):
        name, _, value = part.strip().rpartition("=")
        name = name or next((n for n, values in _SETTINGS.items() if value in values and value != "auto"), "")
        if name in _SETTINGS and value:
            changes[name] = value
        elif value == "no-tensor-cores":
            changes["tensor_cores"] = False
        else:
            raise ClinferError(
                f"--against takes {' or '.join(references.REFERENCES)}, or settings such as mem=buffer, "
                f"precision=fp32, conv=direct, device=cpu and no-tensor-cores; not {part!r}"
            )
    if (other := replace(setup, **changes)) == setup:
        raise ClinferError(f"--against {text} changes no setting, so the comparison could not fail")
    return other


def _run(session: Model, feeds: Feeds) -> dict[str, Any]:
    return dict(zip((output.name for output in session.outputs), session.run(None, feeds)))


def verify(
    setup: Setup,
    feeds: Feeds,
    expect: Mapping[str, Array] | None = None,
    against: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Verdict:
    """`against` names an implementation, or settings for `parse_against`."""
    if expect is not None and against is not None:
        raise ClinferError("pass either --expect or --against, not both")
    if any(bound is not None and not 0 <= bound < float("inf") for bound in (rtol, atol)):
        raise ClinferError("--rtol and --atol must be finite and not negative")
    notes: list[str] = []
    session = setup.session()
    half = uses_halves(session)
    source: _Source
    names = [against] if against in references.REFERENCES else references.default_references()
    implementation = _Implementation(names, setup, feeds, notes, session.outputs)
    if against is None or against in references.REFERENCES:
        source = implementation if expect is None else _File(expect, session.outline, implementation)
    else:
        other = parse_against(against, setup).session()
        source, half = _OtherSetup(f"clinfer with {against}", other, feeds), half or uses_halves(other)
    tolerance = Tolerance(half, rtol, atol)

    progress("running the model")
    actual, report = _run(session, feeds), session.report()
    progress(f"running {source.title}")
    expected = source.outputs(list(actual))
    outputs = compare_outputs(actual, expected, tolerance)
    verdict = Verdict(source.title, report["device"], report["mem"], setup.precision, outputs, notes=notes)
    verdict.keep_fp32 = list(session.widened.names)
    notes += [
        f"output {name!r} is not in the file, and was not checked" for name in actual if name not in expected
    ]
    notes += [
        f"output {c.name!r} has {c.nans_on_both_sides} NaNs on both sides"
        for c in outputs
        if c.nans_on_both_sides
    ]
    if verdict.agrees:
        return verdict

    if not outputs_agree(_run(session, feeds), actual, tolerance):
        notes.append("the outputs change from run to run: the model draws random numbers, or a kernel races")
    progress("stepping through the layers")
    recording = record_run(session, feeds)
    inner = source.inner(surviving_names(recording.segments))
    verdict.departure = first_departure(recording.segments, inner, source.title, tolerance)
    if quantised_names(recording.segments):
        progress("checking each layer on clinfer's own inputs")
        try:
            known = references.inner_names(setup.source)
            verdict.ties = check_ties(
                recording.segments, actual, known, implementation.run, replace(tolerance, atol=None)
            )
            # A file may be of other inputs, so it must agree with a run of the reference.
            is_sound = expect is None or outputs_agree(
                implementation.outputs(list(expected)), expected, tolerance
            )
        except references.ReferenceFailure as failure:
            notes.append(f"rounding ties could not be told from a fault: {failure}")
        else:
            is_explained = verdict.ties.fault is None and (
                verdict.ties.rounded_otherwise > 0 or bool(verdict.departure and verdict.departure.tie)
            )
            verdict.is_only_rounding = is_explained and is_sound and rtol is None and atol is None
    if verdict.is_only_rounding:
        return verdict
    if verdict.departure is None:
        if not outputs_agree(recording.outputs, actual, tolerance):
            notes.append("a run that was planned afresh gave other outputs")
        elif source.title != verdict.against and inner:
            notes.append(
                f"every layer agrees with {source.title}: the file may be of other inputs or weights"
            )
        else:
            notes.append("no single layer departs beyond the tolerance")
    return verdict
