"""The socket, and uvicorn on it."""

import asyncio
import gc
import re
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clinfer.errors import ClinferError
from clinfer.server import limits
from clinfer.server.access import Access, is_loopback

_BACKLOG, _MOST_PIPELINED = 2048, 64
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*(?=\r\n)", re.IGNORECASE)


def listen(access: Access, port: int) -> socket.socket:
    """Clients that connect before the models are ready wait."""
    try:
        found = socket.getaddrinfo(access.host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if access.key is None and not is_loopback(str(address[0])):
            raise ClinferError(
                f"other machines could reach {access.host}, so the server needs a key: "
                "set CLINFER_API_KEY, or give --api-key-file"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ClinferError(f"cannot listen on {access.host}, port {port}: {error}") from None
    # Connections inherit it. Without it, the second part of a response waits for the client's delayed ack.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Impatient(HttpToolsProtocol):
    """uvicorn itself lets a client send headers, or leave a response unread, for ever."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._is_in_body, self._header_bytes = False, 0

    def _expect(self, event: str) -> None:
        self._saw(event)
        self._timers[event] = self.loop.call_later(limits.WAIT.value, self.transport.abort)

    def _saw(self, event: str) -> None:
        if timer := self._timers.pop(event, None):
            timer.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect("headers")

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        if (
            not self._is_in_body
        ):  # httptools drops the body after an offer of HTTP/2, which Java's client makes
            head, gap, rest = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head + gap[:2]) + gap[2:] + rest
        super().data_received(data)
        if self._header_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The headers are too large.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) > _MOST_PIPELINED:
            raise ValueError("too many requests are sent ahead")  # which ends the connection
        self._saw("headers")
        self._is_in_body, self._header_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and "reading" not in self._timers:
            self._expect("headers")
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._await_reading(self.transport.get_write_buffer_size() + 1)
        super().pause_writing()

    def _await_reading(self, unsent_before: int) -> None:
        """A large response may take long, if the client keeps reading."""
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        else:
            self._timers["reading"] = self.loop.call_later(limits.WAIT.value, self._await_reading, unsent)

    def resume_writing(self) -> None:
        self._saw("reading")
        if self.cycle.response_complete:
            self._expect("headers")
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for event in list(self._timers):
            self._saw(event)
        super().connection_lost(exc)


def run(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, and the end of the requests that had come by then."""
    config = uvicorn.Config(
        app,
        http=_Impatient,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=limits.WAIT.value,
    )
    server = uvicorn.Server(config)
    # uvicorn passes the signal on when it has finished, which would kill the process.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # so that no collection has to search the models
    gc.set_threshold(5000)
    gc.collect()
    on_ready()
    server.run([listener])
