"""`clinfer transcribe`."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.progress import Status
from clinfer.cli.terminal import plain, show_json
from clinfer.errors import ClinferError

if TYPE_CHECKING:
    from clinfer.files.sounds import Recording
    from clinfer.tasks.transcription import Transcript

_NAME = "{name}"

Folder = Annotated[
    Path,
    Argument(
        metavar="FOLDER",
        parser=options.folder,
        help="A Whisper export, one .onnx file in such a folder, or hf:OWNER/NAME.",
    ),
]
Sounds = Annotated[list[Path], Argument(metavar="SOUND...", help="WAV, FLAC, MP3 or Ogg, of any length.")]
Language = Annotated[str | None, Option(metavar="CODE", help="As de or German. Default: detected.")]
Translate = Annotated[bool, Option("--translate", help="Write English, whatever is spoken.")]
Output = Annotated[
    Path | None,
    Option(
        "-o", "--output", metavar="FILE", help=f"A .txt, .srt or .vtt file; {_NAME} stands for the sound's."
    ),
]
Beams = Annotated[int | None, Option(metavar="N", help="Search with N beams. Default: the folder's, else 1.")]
Ignore = Annotated[
    list[str] | None, Option(metavar="KEY", help="Do without this setting of the folder. Repeatable.")
]


def _destinations(output: Path, sounds: Sequence[Path], folder: Path) -> list[Path]:
    """One for each sound. Only a text file may be shared."""
    from clinfer.files.saving import refuse_link_loop, refuse_overwriting

    if output.suffix.lower() not in (".txt", ".srt", ".vtt"):
        raise ClinferError(f"-o: {output} must end in .txt, .srt or .vtt")
    paths = [Path(str(output).replace(_NAME, sound.stem)) for sound in sounds]
    if len(set(paths)) < len(paths) and (_NAME in str(output) or output.suffix.lower() != ".txt"):
        advice = "two sounds have one name" if _NAME in str(output) else f"put {_NAME} in it, for each one's"
        raise ClinferError(f"-o: {output} would get the text of several sounds; {advice}")
    for path in paths:
        refuse_link_loop("-o", path)
        refuse_overwriting("-o", path, [*sounds, folder])
        if path.is_dir():
            raise ClinferError(f"-o: {path} is a folder")
        if not path.parent.is_dir():
            raise ClinferError(f"-o: the folder {path.parent} does not exist")
    return paths


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


class _Listener(Status):
    """Makes a line of each window's text, and prints it after the `label` unless that is None."""

    def __init__(self, recording: "Recording", label: str | None) -> None:
        super().__init__(total=max(round(recording.seconds), 1))
        self._recording, self._label, self._segments = recording, label, 0
        self.lines: list[str] = []

    def note(self, transcript: "Transcript") -> None:
        if new := transcript.segments[self._segments :]:
            self._segments = len(transcript.segments)
            self.lines.append(plain("".join(segment.text for segment in new).strip()))
            if self._label is not None:
                print(self._label + self.lines[-1], flush=True)
        heard = f"{_clock(transcript.seconds)} of {_clock(self._recording.seconds)}"
        self(f"{self._recording.path}: {heard}", round(transcript.seconds))


def _record(recording: "Recording", transcript: "Transcript") -> dict[str, Any]:
    return {
        "text": transcript.text,
        "segments": [asdict(segment) | {"text": segment.text.strip()} for segment in transcript.segments],
        "language": transcript.language,
        "duration": round(recording.seconds, 3),
        "file": str(recording.path),
    }


@options.with_session_flags()
def transcribe(
    folder: Folder,
    sounds: Sounds,
    language: Language = None,
    translate: Translate = False,
    output: Output = None,
    beams: Beams = None,
    ignore: Ignore = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
) -> None:
    """Write down what is said in recordings, with a Whisper model.

    Example: clinfer transcribe whisper-tiny/ talk.mp3 -o talk.srt
    """
    started = time.perf_counter()
    from clinfer.atomic_file import replacing
    from clinfer.files.sounds import Recording
    from clinfer.files.subtitles import subtitles
    from clinfer.generation.search import Choices
    from clinfer.tasks.transcription import Transcriber

    choices = Choices(ignored=ignore or (), beams=beams)
    destinations = _destinations(output, sounds, folder) if output else []
    recordings = [Recording(sound) for sound in sounds]
    is_one_of_several, earlier = len(sounds) > 1, ""
    with Transcriber(folder, **keywords) as transcriber:
        for recording, path in zip_longest(recordings, destinations):
            label = f"{plain(str(recording.path))}: " if is_one_of_several else ""
            with _Listener(recording, None if json else label) as listener:
                blocks = recording.blocks(transcriber.rate)
                transcript = transcriber.transcribe(blocks, language, translate, choices, listener.note)
            if path:
                is_shared, suffix = destinations.count(path) > 1, path.suffix.lower()
                text = earlier + "".join(f"{label if is_shared else ''}{line}\n" for line in listener.lines)
                content = text if suffix == ".txt" else subtitles(transcript.segments, suffix == ".srt")
                with replacing(path.resolve()) as file:
                    file.write(content.encode())
                earlier = text if is_shared else ""
            notes = [] if transcript.segments else [f"{recording.path} holds no speech"]
            if json:
                record = _record(recording, transcript) | transcriber.model.report()
                record["timings_ms"]["total"] = round(1000 * (time.perf_counter() - started), 3)
                show_json(record | {"model": str(transcriber.path), "notes": notes}, is_one_of_several)
            tell_notes(notes)
