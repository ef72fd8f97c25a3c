"""What every request passes: access, the limits on its body, the watch for its client, and errors."""

import asyncio
import time
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clinfer.server import limits
from clinfer.server.access import Access
from clinfer.server.metrics import Metrics
from clinfer.server.refusals import RefusalError, explained

HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")  # which need no key
_LEFT = 499  # the status under which servers count a client that has gone


@dataclass
class Visit:
    """One request's stay."""

    body: bytes = b""
    model: str = ""
    status: int = 0  # once the response has begun
    resources: ExitStack = field(default_factory=ExitStack)  # which are freed however it ends


def visit_of(request: Request) -> Visit:
    visit: Visit = request.scope["visit"]
    return visit


def _inflated(body: bytes, encoding: str, most: int) -> bytes:
    """No more than `most` bytes and one."""
    if encoding not in ("gzip", "deflate"):
        raise RefusalError(415, "the Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes either header
    try:
        whole = inflater.decompress(body, most + 1)
    except zlib.error as error:
        raise RefusalError(400, f"the body is not in {encoding}: {error}") from None
    if len(whole) <= most and (inflater.unused_data or not inflater.eof):
        raise RefusalError(400, f"the body is not one whole stream in {encoding}")
    return whole


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._held = 0  # bytes of the bodies of all requests

    def _release(self, count: int) -> None:
        self._held -= count

    async def _read(self, path: str, headers: Headers, receive: Receive, visit: Visit) -> bytes:
        limit = limits.BODY if path.startswith(("/v2/", "/v1/audio/")) else limits.JSON
        limits.enforce(limit, int(headers.get("content-length", 0)), "the body", 413)
        parts, size, has_more = [], 0, True

        def hold(count: int) -> None:
            limits.enforce(limits.HELD, self._held + count, "what all requests hold together", 429)
            self._held += count

        visit.resources.callback(lambda: self._release(size))
        patience, clock = limits.WAIT.value, asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(patience) as deadline:
                while has_more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise RefusalError(_LEFT, "the client has left")
                    parts.append(message.get("body", b""))
                    limits.enforce(limit, size + len(parts[-1]), "the body", 413)
                    hold(len(parts[-1]))
                    size += len(parts[-1])
                    if has_more := message.get("more_body", False):
                        deadline.reschedule(patience + min(clock(), started + size / limits.SLOWEST_UPLOAD))
        except TimeoutError:
            raise RefusalError(
                408, f"the body came too slowly; {limits.WAIT.variable} sets the wait"
            ) from None
        body = b"".join(parts)
        if (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            body = await asyncio.to_thread(_inflated, body, encoding, limit.value)
            limits.enforce(limit, len(body), "the unpacked body", 413)
            hold(len(body))
            size += len(body)
        return body

    async def _answer(self, scope: Scope, receive: Receive, send: Send, visit: Visit) -> None:
        """It ends as soon as the client leaves."""
        unread = [{"type": "http.request", "body": visit.body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def watch() -> None:
            await receive()
            presence.reschedule(0)

        try:
            async with asyncio.timeout(None) as presence:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, replay, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise RefusalError(_LEFT, "the client has left") from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit, headers, started = Visit(), Headers(scope=scope), time.perf_counter()
        scope["visit"], path = visit, scope["path"]

        async def noting(message: Message) -> None:
            visit.status = message.get("status", visit.status)
            await send(message)

        try:
            with visit.resources:
                self._access.check_origin(headers)
                if path not in HEALTH_PATHS:
                    self._access.check_key(headers)
                visit.body = await self._read(path, headers, receive, visit)
                await self._answer(scope, receive, noting, visit)
        except Exception as error:
            refusal = explained(error)
            error.__traceback__ = None  # whose frames would hold the body until the next collection
            if not visit.status:
                await refusal.response(path)(scope, receive, noting)
        visit.body = b""
        route = getattr(scope.get("endpoint"), "__name__", "none")
        self._metrics.count_request(route, visit.model, visit.status, time.perf_counter() - started)
