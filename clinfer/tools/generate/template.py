"""Renders a folder's chat template as transformers does. It is a stranger's program, so it gets a sandbox."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from clinfer.errors import ModelError

_MOST_STEPS = 2_000_000  # a message takes a few hundred at most
_LARGEST_RESULT = 1 << 24  # characters, items or bits


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "+"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _result_size(operator, left, right) > _LARGEST_RESULT:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _result_size(operator: str, left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length()
        return 64 * (bits * right if operator == "**" else bits + right.bit_length())  # long ones are slow
    sizes = [len(x) if isinstance(x, Sequence) else x if isinstance(x, int) else 0 for x in (left, right)]
    return sizes[0] * sizes[1] if operator == "*" else sum(sizes)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    if unknown := layout.keys() - {"indent", "separators", "sort_keys"}:
        raise TemplateError(f"tojson takes no {min(unknown)!r}")
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@contextmanager
def _counting_steps() -> Iterator[None]:
    """The sandbox bounds one range, but not loops within loops."""
    steps, earlier = 0, sys.gettrace()

    def count(frame: FrameType, *_: object) -> Any:
        nonlocal steps
        if frame.f_code.co_filename != "<template>":
            return None
        if (steps := steps + 1) > _MOST_STEPS:
            raise SecurityError("it takes too many steps")
        return count

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)


class ChatTemplate:
    def __init__(self, source: str, path: Path, named_tokens: Mapping[str, Any]) -> None:
        self.source, self._path = source, path
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        known = {
            **named_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            "tools": None,
            "documents": None,
        }
        with self._explaining("is damaged"):
            self._template = sandbox.from_string(source, known)

    @contextmanager
    def _explaining(self, fault: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template can raise anything that Python can
            reason = str(error) or type(error).__name__
            raise ModelError(f"the chat template in {self._path} {fault}: {reason}; --raw skips it") from None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation, up to where the assistant's next reply starts."""
        with self._explaining("failed"), _counting_steps():
            return self._template.render(messages=messages, add_generation_prompt=True)
