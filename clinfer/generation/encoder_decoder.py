"""An encoder and its decoder, open together. The encoder runs once for each source.

The first decoder only gives cross-attention's keys and values, which then stay on the device. Every token,
the first too, goes through the later one, whose own cache grows in place as a plain decoder's does.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from clinfer.engine.model import Model
from clinfer.engine.running.runner import START, Runner
from clinfer.engine.running.values import on_host
from clinfer.errors import ClinferError, ModelError
from clinfer.files.model_parts import Parts
from clinfer.generation.decode_step import added_node
from clinfer.generation.decoder import Decoder, find_decoder
from clinfer.generation.narrowing import narrowed
from clinfer.ir.graph import Graph, Node, Port, all_nodes
from clinfer.runtime.memory import RunTensor

_STATES, _MASK, _BRANCH = "encoder_hidden_states", "encoder_attention_mask", "use_cache_branch"
_CROSS = ".encoder."  # in the names of cross-attention's keys and values
_ONCE = "source:"  # before the name of an input that is fed with one row, however many texts read it

Source = dict[str, RunTensor]  # what the decode step takes from the encoder


def _branch(graph: Graph, has_past: bool) -> Graph:
    """One half of a merged decoder; any other stays as it is."""
    if not (flag := next((port for port in graph.inputs if port.name == _BRANCH), None)):
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op != "If" or node.inputs != (_BRANCH,):
            nodes.append(node)
            continue
        taken: Graph = node.attributes["then_branch" if has_past else "else_branch"]
        nodes += taken.nodes
        pairs = zip(taken.outputs, node.outputs)
        nodes += [Node("Identity", node.name, (port.name,), (name,), node.opset) for port, name in pairs]
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(port for port in graph.inputs if port is not flag),
        initializers=graph.initializers | {_BRANCH: np.full((1,) * len(flag.shape or ()), has_past)},
    )


def _is_from_source(port: Port) -> bool:
    return port.name in (_STATES, _MASK) or _CROSS in port.name


def _present(past: str) -> str:
    return past.replace("past_key_values", "present", 1)


def _computed(model: Model, runner: Runner, feeds: Mapping[str, Any], wanted: Sequence[str]) -> Source:
    """The results stay on the device."""

    def attempt() -> Source:
        with model.timings.phase("run"), model.stream() as stream:
            run = runner.start(feeds, wanted, stream)
            run.follow(START, scope := dict(run.feeds))
            stream.finish()
        return {name: value for name in wanted if isinstance(value := scope[name], RunTensor)}

    return model.widened.curing(runner, attempt)


class EncoderDecoder:
    """Serves one caller at a time."""

    def __init__(self, parts: Parts, kept_in_encoder: Sequence[str] = (), **keywords: Any) -> None:
        """The `keywords` are a session's. `kept_in_encoder` adds to its `keep_fp32`."""
        self._models: dict[Path, Model] = {}
        with ExitStack() as stack:
            self.later = self._open(parts.later, keywords, stack)
            self.timings, kept = self.later.timings, self.later.config.keep_fp32
            self._first = self._open(parts.first, keywords, stack)
            more = kept_in_encoder if self.later.config.precision == "fp16" else ()
            self.encoder = self._open(parts.encoder, keywords | {"keep_fp32": (*kept, *more)}, stack)
            self._check_kept(set(kept))
            self._find_ports(parts)
            self.close = stack.pop_all().close

    def _open(self, path: Path, keywords: dict[str, Any], stack: ExitStack) -> Model:
        if path not in self._models:
            model = stack.enter_context(Model(path, may_lack_kept=True, **keywords))
            for earlier in list(self._models.values())[:1]:  # one clock serves all
                for phase, seconds in model.timings.seconds.items():
                    earlier.timings.seconds[phase] += seconds
                model.timings.seconds = earlier.timings.seconds
            self._models[path] = model
        return self._models[path]

    def _check_kept(self, unknown: set[str]) -> None:
        for model in self._models.values() if unknown else ():
            unknown -= {word for node in all_nodes(model.outline) for word in (node.name, node.op)}
        if unknown:
            raise ClinferError(f"keep_fp32: the model has no node or operator {min(unknown)!r}")

    def _find_ports(self, parts: Parts) -> None:
        whole = _branch(self.later.outline, True)
        self._given = [port for port in whole.inputs if _is_from_source(port)]
        self._crossed = [_present(port.name) for port in self._given if _CROSS in port.name]
        takes = {port.name for port in self._first.inputs}
        lacking = ({_STATES} - takes) | (set(self._crossed) - {port.name for port in self._first.outputs})
        if lacking:
            raise ModelError(f"{parts.first} is no decoder for {parts.encoder}: it has no {min(lacking)!r}")
        self.decoder: Decoder = find_decoder(self.outline)
        if self.decoder.caches:  # such an export is traced with one token, and may lack the causal mask
            self.decoder = replace(self.decoder, tokens=replace(self.decoder.tokens, shape=(1, 1)))
        self.source_ports = tuple(replace(port, name=_ONCE + port.name) for port in self._given)
        self._one_token = {
            port.name: np.zeros((1,) * len(port.shape or (1, 1)), port.dtype)
            for port in self._first.inputs
            if not (_is_from_source(port) or port.name == _BRANCH or port.name.startswith("past"))
        }
        graph = cache(lambda: _branch(self._first.graph, False))
        self._crossing = self._first.runner_of(graph, self._first.inputs)

    @property
    def outline(self) -> Graph:
        return self._plain(self.later.outline, 1)

    def step_graph(self, graph: Graph, rows: int = 1) -> Graph:
        config = self.later.config  # under fp16 products read halves anyway
        with_products = bool(self.decoder.caches) and config.precision == "fp32"
        return narrowed(self._plain(graph, rows), with_products)

    def _plain(self, graph: Graph, rows: int) -> Graph:
        """The later decoder as a plain one, which reads `source_ports` besides its own inputs."""
        graph = _branch(graph, True)
        spread = (added_node("Rows", [_ONCE + port.name], [port.name], count=rows) for port in self._given)
        return replace(
            graph,
            nodes=(*spread, *graph.nodes),
            inputs=tuple(port for port in graph.inputs if not _is_from_source(port)),
            outputs=tuple(port for port in graph.outputs if _CROSS not in port.name),
        )

    def encoder_after(
        self, nodes: Sequence[Node], inputs: Sequence[Port]
    ) -> Callable[[Mapping[str, Any]], Source]:
        """A function of the `inputs`, from which the `nodes` make the encoder's own."""
        model = self.encoder
        graph = cache(lambda: replace(model.graph, nodes=(*nodes, *model.graph.nodes), inputs=tuple(inputs)))
        return partial(self._encode, model.runner_of(graph, inputs))

    def _encode(self, runner: Runner, feeds: Mapping[str, Any]) -> Source:
        (states,) = _computed(self.encoder, runner, feeds, [self.encoder.outputs[0].name]).values()
        known: dict[str, Any] = {_STATES: states}
        for port in self._first.inputs:
            if port.name == _MASK:
                known[_MASK] = on_host(np.ones(states.shape[:2], port.dtype))
        if self._crossed:
            # The keys do not depend on the token, but exports take the batch's size from it.
            known |= _computed(self._first, self._crossing, self._one_token | known, self._crossed)
        return {_ONCE + port.name: known[_present(port.name)] for port in self._given}

    def report(self) -> dict[str, Any]:
        reports = [model.report() for model in self._models.values()]
        kinds = {report["kernels"] for report in reports}
        return reports[0] | {
            "kernels": kinds.pop() if len(kinds) == 1 else "mixed",
            "programs_compiled": sum(report["programs_compiled"] for report in reports),
            "host_nodes": [name for report in reports for name in report["host_nodes"]],
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
