"""For each kind of work, which of the waiting requests go into the next step."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from clinfer.errors import ClinferError, DeviceError
from clinfer.files.sounds import Recording
from clinfer.generation.search import Choices, Search
from clinfer.generation.settings import Settings
from clinfer.ir.tensor import Array
from clinfer.server.refusals import RefusalError
from clinfer.server.worker import Home, Job, Worker
from clinfer.tasks.conversation import Conversation
from clinfer.tasks.draft import Draft, Piece
from clinfer.tasks.embedder import Embedder
from clinfer.tasks.reranker import Reranker
from clinfer.tasks.text_encoder import Row, TextEncoder
from clinfer.tasks.transcription import Transcriber, Transcript
from clinfer.tools.jobs.batching import Arrays, Sample
from clinfer.tools.jobs.requests import RequestBatcher

Encoder = TypeVar("Encoder", bound=TextEncoder)
_ROWS_IN_VIEW = 1024  # among which a batch is chosen


class LanguageWorker(Worker[Draft, Piece]):
    kind = "completions"

    def __init__(
        self, home: Home, conversation: Conversation, settings: Settings, ignored: Sequence[str], seats: int
    ) -> None:
        self.conversation, self.ignored, self._settings, self._seats = conversation, ignored, settings, seats
        # Templates, tokenizers and grammars may take long, and must hold up no running reply.
        self._preparer = ThreadPoolExecutor(1, "clinfer-prompts")
        self._generator, self._started = conversation.generator, set[Draft]()
        self._usage, self._unseated = self._generator.usage, 0  # copies, which any thread may read
        self.bytes_of = lru_cache(1 << 16)(conversation.tokenizer.bytes_of)
        self.on_first_token: Callable[[float], None] = lambda _: None
        super().__init__(home)

    async def prepared(self, choices: Choices, make: Callable[[Search], list[Draft]]) -> list[Draft]:
        try:
            return await asyncio.wrap_future(
                self._preparer.submit(lambda: make(Search(self._settings, choices)))
            )
        except ClinferError as error:
            raise self.home.explained(error) from None

    def step(self, jobs: list[Job[Draft, Piece]]) -> None:
        seated, self._unseated = jobs[: self._seats], max(len(jobs) - self._seats, 0)
        for job in seated:
            if job.work not in self._started:
                with self.failing(job):
                    self._started.add(job.work)
                    job.work.prepare()
                    self._generator.submit(job.work.continuation)
        with self.failing(*seated):
            self._generator.step()
        for job in seated:
            if not job.is_over:
                with self.failing(job):
                    self._pass_on(job)
        self._usage = self._generator.usage

    def _pass_on(self, job: Job[Draft, Piece]) -> None:
        is_first, piece = not job.work.tokens, job.work.take()
        if piece.drawn or piece.stop_reason:
            self.give(job, piece, is_last=piece.stop_reason is not None)
            if is_first:
                self.on_first_token(time.perf_counter() - job.arrived)
        if piece.stop_reason:
            self.drop(job.work)

    def drop(self, work: Draft) -> None:
        self._started.discard(work)
        self._generator.cancel(work.continuation)
        self._usage = self._generator.usage

    def readings(self) -> dict[str, int]:
        usage = self._usage
        return super().readings() | {
            "streams_running": usage.running,
            "streams_waiting": usage.waiting + (self._unseated if self.requests else 0),
            "cache_tokens_held": usage.tokens_held,
            "cache_tokens_capacity": usage.capacity,
            "prompt_tokens_read_total": usage.tokens_read,
            "prompt_tokens_reused_total": usage.tokens_reused,
            "tokens_generated_total": usage.tokens_drawn,
            "preemptions_total": usage.preemptions,
        }

    def close(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        super().close()


@dataclass(eq=False)
class Texts:
    make_rows: Callable[[], list[Row]]
    may_cut: bool
    rows: list[Row] = field(default_factory=list)
    waiting: dict[int, Row] = field(default_factory=dict)  # by their numbers
    results: dict[int, Array] = field(default_factory=dict)
    turn: int = 0  # the last step that served it

    @property
    def tokens(self) -> int:
        return sum(len(row.tokens) for row in self.rows)


_Place = tuple[Job[Texts, Array], int]  # of a row


class _EncoderWorker(Worker[Texts, Array], Generic[Encoder]):
    """Each step is one batch: a row of the request that has waited longest, with others of its length."""

    def __init__(self, home: Home, encoder: Encoder) -> None:
        self.encoder, self._counts = encoder, Counter(rows_total=0, batches_total=0)
        super().__init__(home)

    def _open(self, texts: Texts) -> None:
        texts.rows, texts.turn = texts.make_rows(), self._counts["batches_total"]
        texts.waiting = dict(enumerate(texts.rows))
        if not texts.may_cut and (cut := [at for at, row in texts.waiting.items() if row.was_cut]):
            message = (
                f"input {cut[0]} has over {self.encoder.longest:,} tokens, the most that the model reads"
            )
            raise RefusalError(400, f'{message}; "truncate": true cuts it', code="context_length_exceeded")

    def step(self, jobs: list[Job[Texts, Array]]) -> None:
        for job in jobs:
            if not job.work.rows:
                with self.failing(job):
                    self._open(job.work)
        ready = sorted((job for job in jobs if not job.is_over), key=lambda job: job.work.turn)
        if places := list(islice(((job, at) for job in ready for at in job.work.waiting), _ROWS_IN_VIEW)):
            batch = self.encoder.first_batch([job.work.rows[at] for job, at in places])
            self._run_batch([places[at] for at in batch])

    def _run_batch(self, places: list[_Place]) -> None:
        jobs = dict.fromkeys(job for job, _ in places)
        with self.failing(*jobs):
            try:
                results = self.encoder.run([job.work.rows[at] for job, at in places])
            except ClinferError as error:
                if len(jobs) == 1 or isinstance(error, DeviceError):
                    raise
                for job in jobs:  # lone runs tell whose fault it is
                    self._run_batch([place for place in places if place[0] is job])
                return
            self._counts.update(rows_total=len(places), batches_total=1)
            for (job, at), result in zip(places, results):
                texts = job.work
                texts.results[at], texts.turn = result, self._counts["batches_total"]
                del texts.waiting[at]
                if not texts.waiting:
                    self.give(job, np.stack([texts.results[n] for n in range(len(texts.rows))]))

    def readings(self) -> dict[str, int]:
        return super().readings() | self._counts


class EmbeddingWorker(_EncoderWorker[Embedder]):
    kind = "embeddings"


class RerankWorker(_EncoderWorker[Reranker]):
    kind = "reranking"


@dataclass(frozen=True)
class Speech:
    recording: Recording
    language: str | None
    translates: bool
    choices: Choices


class SpeechWorker(Worker[Speech, str | Transcript]):
    """It gives each window's text, and then the whole."""

    kind = "transcriptions"

    def __init__(self, home: Home, transcriber: Transcriber, ignored: Sequence[str]) -> None:
        self._transcriber, self.ignored = transcriber, ignored
        super().__init__(home)

    def step(self, jobs: list[Job[Speech, str | Transcript]]) -> None:
        job, speech, told = jobs[0], jobs[0].work, 0

        def check() -> None:
            if job.answers.is_abandoned:
                raise RefusalError(499, "the client has left")

        def tell(transcript: Transcript) -> None:
            nonlocal told
            check()
            if len(text := transcript.text) > told:
                self.give(job, text[told:], is_last=False)
                self.flush()
                told = len(text)

        with self.failing(job):
            blocks = speech.recording.blocks(self._transcriber.rate)
            asked = speech.language, speech.translates, speech.choices
            self.give(job, self._transcriber.transcribe(blocks, *asked, tell, check))


class TensorWorker(Worker[Sample, Arrays]):
    kind = "tensors"

    def __init__(self, home: Home) -> None:
        self.batcher = RequestBatcher(home.session)
        super().__init__(home)

    def step(self, jobs: list[Job[Sample, Arrays]]) -> None:
        alike, count = [job for job in jobs if job.work.shapes == jobs[0].work.shapes], 0
        with self.failing(jobs[0]):
            count = self.batcher.group_size(jobs[0].work, len(alike))
        with self.failing(*(group := alike[:count])):
            for job, result in zip(group, self.batcher.run([job.work for job in group]) if group else ()):
                self.give(job, self.home.explained(result) if isinstance(result, ClinferError) else result)

    def readings(self) -> dict[str, int]:
        return super().readings() | {"rows_total": self.batcher.requests, "batches_total": self.batcher.runs}
