"""Bounds on what clients may ask of a server."""

from clinfer.limits import Limit
from clinfer.server.refusals import RefusalError

BODY = Limit("CLINFER_SERVE_MAX_BODY", 256 << 20, "bytes")  # with tensors or a sound
JSON = Limit("CLINFER_SERVE_MAX_JSON", 32 << 20, "bytes")
HELD = Limit("CLINFER_SERVE_MAX_HELD", 1 << 30, "bytes")  # of all bodies together
NESTING = Limit("CLINFER_SERVE_MAX_NESTING", 64, "levels")
SCHEMA = Limit("CLINFER_SERVE_MAX_SCHEMA", 512 << 10, "bytes")  # of a request's schema and tools together
STRINGS = Limit("CLINFER_SERVE_MAX_STRINGS", 1 << 20, "strings")  # in one tensor
SOUND = Limit("CLINFER_SERVE_MAX_SOUND", 4 * 3600, "seconds")
QUEUE = Limit("CLINFER_SERVE_MAX_QUEUE", 512, "requests")  # for one model, running or waiting
WAIT = Limit("CLINFER_SERVE_MAX_WAIT", 30, "seconds")  # for a client to send, or to read
ALL = (BODY, JSON, HELD, NESTING, SCHEMA, STRINGS, SOUND, QUEUE, WAIT)

HEADER_BYTES = 64 << 10
SLOWEST_UPLOAD = 16 << 10  # bytes a second


def enforce(limit: Limit, amount: float, subject: str, status: int = 400) -> None:
    if amount > (most := limit.value):
        message = f"{subject} is over the limit of {most:,} {limit.unit}, which {limit.variable} sets"
        raise RefusalError(status, message)
