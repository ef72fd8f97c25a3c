"""JSON in, and JSON or a stream of events out."""

import codecs
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.responses import Response, StreamingResponse

from clinfer.server import limits
from clinfer.server.refusals import RefusalError

Asked = TypeVar("Asked")
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def _depth(text: bytes) -> int:
    steps = np.frombuffer(_STRING.sub(b"", text).translate(_STEPS, _NO_BRACKETS), np.int8)
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def parsed(text: bytes, subject: str, decode: Callable[[bytes], Any] = msgspec.json.decode) -> dict[str, Any]:
    limits.enforce(limits.JSON, len(text), subject, 413)
    if text.count(b"[") + text.count(b"{") > limits.NESTING.value:
        limits.enforce(limits.NESTING, _depth(text), f"the nesting of {subject}")
    try:
        value = decode(text.removeprefix(codecs.BOM_UTF8))
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise RefusalError(400, f"{subject} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise RefusalError(400, f"{subject} must be a JSON object")
    return value


def checked(fields: dict[str, Any], kind: type[Asked], *, is_strict: bool = True) -> Asked:
    """A null field counts as absent. Unless `is_strict`, a text may stand for a number or a flag."""
    try:
        return msgspec.convert({k: v for k, v in fields.items() if v is not None}, kind, strict=is_strict)
    except (ValueError, msgspec.ValidationError) as error:
        reason, _, place = str(error).partition(" - at `$.")
        field = re.search(r"(unknown|required) field `(.*)`", reason, re.DOTALL)
        param = ".".join(filter(None, [place.rstrip("`"), field and field[2][:80]])) or None
        if field and field[1] == "unknown":
            message = f"the parameter {param} is not supported"
            raise RefusalError(400, message, param, "unsupported_parameter") from None
        raise RefusalError(400, f"{param}: {reason}" if param else reason, param) from None


def json_response(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def _events(contents: Iterable[Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(content) for content in contents)


async def event_response(groups: AsyncIterator[list[Any]]) -> Response:
    """It waits for the first group of events, so that an early failure gets its status."""
    first = await anext(groups)

    async def events() -> AsyncIterator[bytes]:
        yield _events(first)
        try:
            async for group in groups:
                yield _events(group)
        except RefusalError as refusal:
            yield _events([refusal.for_openai])
        else:
            yield b"data: [DONE]\n\n"

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # so that a proxy holds nothing back
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")
