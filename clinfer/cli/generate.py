"""`clinfer generate`."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.lifetime import INTERRUPTED
from clinfer.cli.terminal import show_json, show_text, tell
from clinfer.errors import ClinferError, InputError

if TYPE_CHECKING:
    from clinfer.tasks.conversation import Reply

_sampling = partial(Option, rich_help_panel="Sampling; the defaults are the folder's")

Folder = Annotated[
    Path,
    Argument(
        metavar="FOLDER",
        parser=options.folder,
        help="A language model with its tokenizer, one .onnx file in such a folder, or hf:OWNER/NAME.",
    ),
]
Prompt = Annotated[
    str | None, Argument(metavar="[PROMPT]", help="Default: a conversation, a turn for each line of input.")
]
MaxTokens = Annotated[
    int | None, Option(metavar="N", help="The most new tokens in a reply. Default: as many as fit.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]
Raw = Annotated[bool, Option("--raw", help="Use no chat template: continue the prompt as it is.")]
Temperature = Annotated[float | None, _sampling(metavar="X", help="0 is greedy.")]
TopK = Annotated[int | None, _sampling(metavar="K", help="Draw from the K likeliest; 0 is off.")]
TopP = Annotated[
    float | None, _sampling(metavar="P", help="Draw from the likeliest that add up to P; 1 is off.")
]
MinP = Annotated[
    float | None,
    _sampling(metavar="P", help="Draw from those P times as likely as the best, or more; 0 is off."),
]
RepetitionPenalty = Annotated[
    float | None, _sampling(metavar="X", help="Above 1, tokens of the text so far get rarer.")
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this text. Repeatable.")]
Ignore = Annotated[
    list[str] | None, _sampling(metavar="KEY", help="Do without this setting of the folder. Repeatable.")
]
JsonSchema = Annotated[Path | None, Option(metavar="FILE", help="Reply with JSON that follows this schema.")]
Beams = Annotated[
    int | None, _sampling(metavar="N", help="For an encoder-decoder model: search with N beams.")
]
Seed = Annotated[int | None, _sampling(metavar="N", help="Default: another one each time.")]


def _lines() -> Iterator[str]:
    """Those of standard input that are not blank."""
    while sys.stdin is not None:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise InputError(f"standard input is not {error.encoding} text") from None
        if not line:
            break
        if (line := line.lstrip("\ufeff").rstrip("\r\n")).strip():
            yield line
    if sys.stdin is not None and sys.stdin.isatty():
        tell("")


def _converse(answer: Callable[[str], "Reply"]) -> None:
    is_live, has_answered = sys.stdin is not None and sys.stdin.isatty(), False
    if is_live:
        tell("Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    for line in _lines():
        try:
            if answer(line).stop_reason == "interrupted" and not is_live:
                raise Exit(INTERRUPTED)
        except InputError as error:
            if not is_live:
                raise
            tell(f"error: {error}")  # the conversation so far is kept, and a shorter turn may fit
        has_answered = True
    if not has_answered and not is_live:
        raise InputError("the prompt is empty: give PROMPT, or lines on standard input")


@options.with_session_flags(generates=True)
def generate(
    folder: Folder,
    prompt: Prompt = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    json_schema: JsonSchema = None,
    system: System = None,
    raw: Raw = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    beams: Beams = None,
    ignore: Ignore = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
) -> None:
    """Stream text from a language model; with no prompt, hold a conversation.

    Example: clinfer generate smollm2/ "Why is the sky blue?" --max-tokens 100
    """
    started = time.perf_counter()
    if missing := [name for name in ("tokenizers", "jinja2") if not find_spec(name)]:
        raise ClinferError(f"generating needs {' and '.join(missing)}: pip install 'clinfer[generate]'")
    from clinfer.engine.model import Model
    from clinfer.generation.json_schema import read_schema
    from clinfer.generation.opening import find_language_model, open_language_model
    from clinfer.generation.search import Choices, Search
    from clinfer.generation.settings import Settings
    from clinfer.tasks.conversation import Conversation
    from clinfer.tools.cache.warm import remember_model

    choices = Choices(
        temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty,
        seed,
        max_tokens,
        stop or (),
        ignore or (),
        beams,
    )
    schema = read_schema(json_schema) if json_schema else None
    model = find_language_model(folder)
    settings = Settings(model)
    search = Search(settings, choices)
    in_use = {
        key: getattr(search.sampling, key) for key in ("temperature", "top_k", "top_p", "min_p", "seed")
    }
    in_use["repetition_penalty"] = search.sampling.filters.repetition_penalty
    in_use["beams"] = search.sampling.beams.count
    if seed is not None:  # a last bit may change a draw
        keywords["background"] = False
    with open_language_model(model, **keywords) as session:
        conversation = Conversation(session, model, settings, system, raw)

        def answer(text: str) -> "Reply":
            reply = conversation.reply(text, search, (lambda _: None) if json else show_text, schema)
            if isinstance(session, Model):
                remember_model(session)
            if json:
                report = session.report()
                report["timings_ms"]["total"] = round(1000 * (time.perf_counter() - started), 3)
                about = {"model": str(model), "sampling": in_use}
                show_json({**asdict(reply), **report, **about}, is_one_line=prompt is None)
            else:
                show_text("\n")
            tell_notes(reply.notes)
            return reply

        if prompt is None:
            _converse(answer)
        elif answer(prompt).stop_reason == "interrupted":
            raise Exit(INTERRUPTED)
