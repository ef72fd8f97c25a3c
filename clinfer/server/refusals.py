"""Turns whatever ends a request into a status and a message, in the form of the request's protocol."""

import json
import logging
import re
import traceback
from typing import Any

from starlette.responses import Response

from clinfer.errors import ClinferError, DeviceError

log = logging.getLogger("clinfer.serve")
_LONGEST_MESSAGE = 1000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message[:_LONGEST_MESSAGE], param, code

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        content = {"error": self.message} if path.startswith("/v2") else self.for_openai
        return Response(json.dumps(content), self.status, _HEADERS.get(self.status), "application/json")


def explained(error: BaseException) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, DeviceError | MemoryError | OSError):
        log.error("a request failed: %s", reason := str(error) or "out of host memory")
        return RefusalError(503, reason)
    if isinstance(error, ClinferError):
        message = re.sub(r"; --raw .*", "", str(error))  # which a client cannot give
        return RefusalError(400, message, code="context_length_exceeded" if "no room" in message else None)
    # Its message may quote a prompt.
    places = "".join(traceback.format_tb(error.__traceback__))
    log.error("a fault in clinfer (%s) ended a request:\n%s", type(error).__name__, places.rstrip())
    return RefusalError(500, f"a fault in clinfer ({type(error).__name__}); the server's log shows where")
