"""Renders a folder's chat template as transformers does. It is a stranger's program, so it gets a sandbox."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from clinfer.errors import ModelError
from clinfer.generation.sandbox import Sandbox

_LONGEST_DATE_LAYOUT = 1000


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(layout: str) -> str:
    if len(layout) > _LONGEST_DATE_LAYOUT:
        raise TemplateError("the layout of a date is too large")
    return datetime.now().strftime(layout)


class ChatTemplate:
    def __init__(self, source: str, path: Path, named_tokens: Mapping[str, Any]) -> None:
        self.source, self._path = source, path
        self._sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        known = {
            **named_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
            "tools": None,
            "documents": None,
        }
        with self._explaining("is damaged"):
            self._template = self._sandbox.load(source, known)

    @contextmanager
    def _explaining(self, fault: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template can raise anything that Python can
            reason = str(error) or type(error).__name__
            raise ModelError(f"the chat template in {self._path} {fault}: {reason}; --raw skips it") from None

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The conversation, up to where the assistant's next reply starts."""
        values = {"add_generation_prompt": True, **variables, "messages": messages}
        with self._explaining("failed"):
            return self._sandbox.render(self._template, **values)
