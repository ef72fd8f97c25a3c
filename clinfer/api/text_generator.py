"""A language model for Python programs."""

import os
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from clinfer.errors import ClinferError, InputError
from clinfer.files.hub import local_path
from clinfer.generation.search import Choices, Search

if TYPE_CHECKING:
    from clinfer.tasks.conversation import Reply

Prompt = str | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """Those of `clinfer generate`. What is left out, or None, comes from the model's folder."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    beams: int | None
    stop: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    json_schema: Mapping[str, Any] | None
    system: str | None
    raw: bool


def _texts(name: str, given: Any) -> tuple[str, ...]:
    texts = (given,) if isinstance(given, str) else given or ()
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{name} must be a string or a list of them, not {given!r}")
    return tuple(texts)


def _choices(options: Mapping[str, Any]) -> Choices:
    numbers: dict[str, Any] = {}
    for name, value in options.items():
        is_whole = name in ("max_tokens", "top_k", "seed", "beams")
        if name not in Options.__annotations__:
            raise TypeError(f"there is no option {name!r}; there are {', '.join(Options.__annotations__)}")
        if value is not None and (
            is_whole or name in ("temperature", "top_p", "min_p", "repetition_penalty")
        ):
            if not isinstance(value, Integral if is_whole else Real):
                raise InputError(f"{name} must be a {'whole ' if is_whole else ''}number, not {value!r}")
            numbers[name] = (int if is_whole else float)(options[name])
    stop, ignored = (_texts(name, options.get(name)) for name in ("stop", "ignore"))
    return Choices(**numbers, stop=stop, ignored=ignored)


def _messages(prompt: Prompt, system: str | None) -> list[dict[str, Any]]:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, list | tuple) or not given:
        raise InputError("the prompt must be a string, or a list of messages that is not empty")
    messages = [] if system is None else [{"role": "system", "content": system}]
    for message in given:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"a message is a dict with a role and a content, not {message!r:.80}")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
            content = "".join(str(part["text"]) for part in content)
        if not isinstance(content, str):
            raise InputError(f"a message's content must be text, not {content!r:.80}")
        messages.append({**message, "content": content})
    return messages


class TextGenerator:
    """A language model on a device. `model` is a folder or `hf:OWNER/NAME`; the keywords are a session's.

        with clinfer.TextGenerator("smollm2/") as model:
            print(model.generate("Why is the sky blue?", max_tokens=40))

    Each call stands alone, but what its text shares with the last one's start is not read again.
    Threads take turns.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        if missing := [name for name in ("tokenizers", "jinja2") if not find_spec(name)]:
            raise ClinferError(f"generating needs {' and '.join(missing)}: pip install 'clinfer[generate]'")
        from clinfer.generation.opening import find_language_model, open_language_model
        from clinfer.generation.settings import Settings
        from clinfer.plan.options import SessionConfig
        from clinfer.tasks.conversation import Conversation

        config, path = SessionConfig.of(**keywords), find_language_model(local_path(model))
        self._settings, self._lock, self._is_closed = Settings(path), threading.RLock(), False
        with ExitStack() as stack:
            session = open_language_model(path, **vars(config))
            stack.callback(session.close)
            self._conversation = Conversation(session, path, self._settings, None, raw=True)
            self._resources = stack.pop_all()

    def _start(self, prompt: Prompt, options: Options) -> Generator[str, None, "Reply"]:
        search = Search(self._settings, _choices(options))
        messages = _messages(prompt, options.get("system"))
        with self._lock:
            self._require_open()
            return self._conversation.answer(
                messages, search, options.get("json_schema"), options.get("raw", False)
            )

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClinferError("the generator is closed")

    def _pieces(self, reply: Generator[str, None, "Reply"]) -> Iterator[str]:
        try:
            while True:
                with self._lock:  # for each piece, so that a stream that is given up blocks nobody
                    self._require_open()
                    piece = next(reply)
                if piece:
                    yield piece
        except StopIteration as end:
            whole: Reply = end.value
        finally:
            with self._lock:
                reply.close()
        if whole.stop_reason == "interrupted":
            raise KeyboardInterrupt
        for note in whole.notes:
            warnings.warn(note, stacklevel=2)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[str]:
        """The reply's text, piece by piece. `prompt` is a string, or messages with a role and a content."""
        return self._pieces(self._start(prompt, options))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str:
        """The reply's whole text."""
        with self._lock:
            return "".join(self.stream(prompt, **options))

    def close(self) -> None:
        """Free the device's memory and the model's."""
        with self._lock:
            self._is_closed = True
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
