"""Opens the served models, tells what each is good for, and finds the one that a request names."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from starlette.requests import Request

from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.errors import ClinferError, InputError, ModelError
from clinfer.files.hub import PREFIX, local_path
from clinfer.files.model_folder import beside, read_json
from clinfer.files.model_parts import find_parts
from clinfer.generation.decoder import find_decoder
from clinfer.generation.encoder_decoder import EncoderDecoder
from clinfer.generation.opening import LanguageModel, find_language_model
from clinfer.generation.search import Choices
from clinfer.generation.settings import Settings
from clinfer.server.gate import visit_of
from clinfer.server.refusals import RefusalError
from clinfer.server.worker import Device, Home, Worker
from clinfer.server.workers import EmbeddingWorker, LanguageWorker, RerankWorker, SpeechWorker, TensorWorker
from clinfer.tasks.conversation import Conversation
from clinfer.tasks.embedder import Embedder
from clinfer.tasks.reranker import Reranker, score_output
from clinfer.tasks.transcription import Transcriber
from clinfer.tools.inputs.decoders import decoder_in
from clinfer.tools.inputs.shapes import made_up_feeds, resolve_shapes

Kind = TypeVar("Kind", bound=Worker[Any, Any])
_NAMED = re.compile(r"(\w[\w.:/-]*)=(.+)", re.DOTALL)


@dataclass(frozen=True)
class Setup:
    keywords: dict[str, Any]  # of a session
    streams: int
    cache_tokens: int | None
    ignored: Sequence[str]  # keys of the folders


@dataclass
class Served:
    name: str
    workers: list[Worker[Any, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def kinds(self) -> str:
        return " and ".join(worker.kind for worker in self.workers)


def named(arguments: Sequence[str]) -> dict[str, str]:
    """Models by their names. One without NAME= has that of its file, folder or repository."""
    models: dict[str, str] = {}
    for given in arguments:
        if not os.path.lexists(given) and (found := _NAMED.fullmatch(given)):
            name, given = found[1], found[2]
        elif given.startswith(PREFIX):
            name = [*given.split("/"), ""][1].partition("@")[0]
        else:
            name = Path(os.path.abspath(given)).name.removesuffix(".onnx")
        if name in models:
            raise ClinferError(f"two models are called {name!r}: give one of them as NAME={given}")
        models[name] = given
    return models


def _hears_sound(model: Path) -> bool:
    kind = read_json(beside(model, "config.json")).get("model_type", "")
    return "whisper" in str(kind) or beside(model, "preprocessor_config.json").exists()


class Models:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._resources, self.device = setup, ExitStack(), Device()
        self.served: dict[str, Served] = {}
        self._aliases: dict[str, Served] = {}

    def open(self, name: str, given: str) -> Served:
        """With its kernels ready."""
        served, keywords = Served(name), self._setup.keywords
        is_builtin = given in builtin.NAMES and not os.path.isfile(given)
        path = Path(os.path.abspath(given if is_builtin else find_language_model(local_path(given))))
        if is_builtin or not (parts := find_parts(path)):
            session = self._resources.enter_context(Model(given if is_builtin else path, **keywords))
            home = Home(name, path, session, self.device)
            if not is_builtin:
                self._add_text(served, home)
            if not served.workers:
                self._warm_tensors(served, session)
            self._add(served, TensorWorker(home))
        elif _hears_sound(path):
            transcriber = self._resources.enter_context(Transcriber(path, **keywords))
            transcriber.warm(Choices(ignored=self._setup.ignored))
            home = Home(name, path, transcriber.model.later, self.device)
            self._add(served, SpeechWorker(home, transcriber, self._setup.ignored))
        else:
            pair = self._resources.enter_context(EncoderDecoder(parts, **keywords))
            self._add_language(served, Home(name, path, pair.later, self.device), pair)
        self.served[name] = served
        if given.startswith(PREFIX):
            self._aliases |= {given: served, given.removeprefix(PREFIX): served}
        return served

    def _add(self, served: Served, worker: Worker[Any, Any]) -> None:
        served.workers.append(worker)
        self._resources.callback(worker.close)

    def _add_language(self, served: Served, home: Home, model: LanguageModel) -> None:
        setup, settings = self._setup, Settings(home.path)
        conversation = Conversation(
            model, home.path, settings, None, raw=True, seats=setup.streams, cache_tokens=setup.cache_tokens
        )
        conversation.warm(Choices(ignored=setup.ignored))
        if objection := conversation.generator.objection:
            served.notes.append(f"its replies take turns, and share no step, since {objection}")
        self._add(served, LanguageWorker(home, conversation, settings, setup.ignored, setup.streams))

    def _add_text(self, served: Served, home: Home) -> None:
        session, graph = home.session, home.session.outline
        if not os.path.lexists(beside(home.path, "tokenizer.json")):
            if any(port.name == "input_ids" for port in session.inputs):
                served.notes.append("it takes no text, since it has no tokenizer.json")
            return
        if decoder_in(graph):
            self._add_language(served, home, session)
            return
        try:
            if any("logits" in port.name and len(port.shape or ()) == 3 for port in session.outputs):
                find_decoder(graph)  # which says why it is none
            encoder = (Reranker if score_output(graph) else Embedder)(session, home.path)
        except ModelError as error:
            served.notes.append(f"it takes no text: {error}")
            return
        encoder.warm()
        if isinstance(encoder, Embedder):
            served.notes += encoder.notes
            self._add(served, EmbeddingWorker(home, encoder))
        else:
            self._add(served, RerankWorker(home, encoder))

    def _warm_tensors(self, served: Served, session: Model) -> None:
        graph, required = session.outline, [x for x in session.inputs if x.name not in session.optional]
        try:
            session.run(None, made_up_feeds(graph, resolve_shapes(required, graph=graph)[0]))
        except (InputError, ModelError) as error:
            served.notes.append(f"made-up inputs did not run, so its first request may be slow: {error}")

    def lookup(self, name: str) -> Served:
        if not (served := self.served.get(name) or self._aliases.get(name)):
            message = f"there is no model {name!r:.80}; this server has {', '.join(self.served)}"
            raise RefusalError(404, message, "model", "model_not_found")
        return served

    def worker(self, name: str | None, kind: type[Kind]) -> Kind:
        """With no name, that of the only model which has one."""
        candidates = self.served.values() if name is None else [self.lookup(name)]
        found = [worker for served in candidates for worker in served.workers if isinstance(worker, kind)]
        if len(found) == 1:
            return found[0]
        offers = "; ".join(f"{served.name} serves {served.kinds}" for served in self.served.values())
        raise RefusalError(400, f"name a model that serves {kind.kind}: {offers}", "model")

    def readings(self) -> Iterator[tuple[str, dict[str, int]]]:
        for served in self.served.values():
            total = Counter[str]()
            for worker in served.workers:
                total.update(worker.readings())
            yield served.name, total

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After Ctrl-C nothing is waited for, and a lost device may fail again."""
        if kind is not KeyboardInterrupt:
            with suppress(*([Exception] if self.device.is_lost else [])):
                self._resources.close()


def models_of(request: Request) -> Models:
    models: Models = request.app.state.models
    return models


def admitted(request: Request, name: str | None, kind: type[Kind], places: int = 1) -> Kind:
    """The model's worker, with places in its queue for as long as the request lasts."""
    worker, visit = models_of(request).worker(name, kind), visit_of(request)
    visit.model = worker.home.name
    worker.admit(visit.resources, places)
    return worker
