"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from clinfer.errors import InputError
from clinfer.files.sounds import Recording
from clinfer.files.subtitles import subtitles
from clinfer.generation.search import Choices
from clinfer.server import limits
from clinfer.server.bodies import checked, event_response, json_response
from clinfer.server.gate import visit_of
from clinfer.server.models import admitted
from clinfer.server.openai.parameters import Transcription
from clinfer.server.refusals import RefusalError
from clinfer.server.worker import Answers
from clinfer.server.workers import Speech, SpeechWorker
from clinfer.tasks.transcription import Transcript

_MOST_FIELDS = 32


def _recording(upload: IO[bytes], path: Path) -> Recording:
    with path.open("wb") as file:
        shutil.copyfileobj(upload, file)
    recording = Recording(path, shown=Path("file"))
    limits.enforce(limits.SOUND, recording.seconds, "the sound", 413)
    return recording


async def _form(request: Request) -> FormData:
    try:
        return await request.form(max_files=1, max_fields=_MOST_FIELDS)
    except (ValueError, LookupError) as error:
        raise InputError(f"the body is no valid form: {error}") from None


async def _events(answers: Answers[str | Transcript]) -> AsyncIterator[list[dict[str, Any]]]:
    async for results in answers:
        yield [
            {"type": "transcript.text.delta", "delta": result}
            if isinstance(result, str)
            else {"type": "transcript.text.done", "text": result.text}
            for _, result in results
        ]


def _response(asked: Transcription, speech: Speech, transcript: Transcript) -> Response:
    if asked.response_format in ("srt", "vtt"):
        return PlainTextResponse(subtitles(transcript.segments, asked.response_format == "srt"))
    if asked.response_format == "text":
        return PlainTextResponse(f"{transcript.text}\n")
    seconds = round(speech.recording.seconds, 3)
    content: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": seconds}}
    if asked.response_format == "verbose_json":
        content |= {
            "task": "translate" if speech.translates else "transcribe",
            "language": transcript.language or "",
            "duration": seconds,
            "segments": [{"id": at, **asdict(segment)} for at, segment in enumerate(transcript.segments)],
        }
    return json_response(content)


async def _hear(request: Request, translates: bool) -> Response:
    form, resources = await _form(request), visit_of(request).resources
    for upload in (value for _, value in form.multi_items() if isinstance(value, UploadFile)):
        resources.callback(upload.file.close)
    if not isinstance(sound := form.get("file"), UploadFile):
        raise RefusalError(400, "the body must be a form in which `file` is an uploaded sound", "file")
    fields = [(name, value) for name, value in form.multi_items() if value not in ("", sound)]
    for name, value in fields:  # since a name may come twice
        checked({name: value}, Transcription, is_strict=False)
    asked = checked(dict(fields), Transcription, is_strict=False)
    if asked.stream and asked.response_format not in ("json", "text"):
        raise RefusalError(400, f"{asked.response_format} cannot be streamed", "stream")
    worker = admitted(request, asked.model, SpeechWorker)
    folder = resources.enter_context(TemporaryDirectory(prefix="clinfer-", ignore_cleanup_errors=True))
    recording = await asyncio.to_thread(_recording, sound.file, Path(folder, "sound"))
    choices = Choices(temperature=asked.temperature or None, ignored=worker.ignored)
    speech = Speech(recording, asked.language, translates, choices)
    answers = worker.submit([speech], resources, asked.stream)
    if asked.stream:
        return await event_response(_events(answers))
    *_, transcript = await answers.all()
    assert isinstance(transcript, Transcript)
    return _response(asked, speech, transcript)


async def transcriptions(request: Request) -> Response:
    return await _hear(request, translates=False)


async def translations(request: Request) -> Response:
    return await _hear(request, translates=True)


ROUTES = [Route(f"/v1/audio/{x.__name__}", x, methods=["POST"]) for x in (transcriptions, translations)]
