"""`clinfer serve`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.terminal import tell
from clinfer.errors import ClinferError

_KEY = "CLINFER_API_KEY"
_NEEDED = (
    *("httptools", "jinja2", "msgspec", "prometheus_client"),
    *("python_multipart", "starlette", "tokenizers", "uvicorn"),
)

Models = Annotated[
    list[str],
    Argument(
        metavar="[NAME=]MODEL...", help="Folders, ONNX files or hf:OWNER/NAME, each perhaps with a name."
    ),
]
Host = Annotated[str, Option(metavar="ADDRESS", help="Any but the loopback address needs a key.")]
Port = Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")]
KeyFile = Annotated[Path | None, Option(metavar="FILE", help=f"The key that clients must send. Also {_KEY}.")]
AllowHost = Annotated[
    list[str] | None, Option(metavar="NAME", help="A further name of this server; * is any text. Repeatable.")
]
AllowOrigin = Annotated[
    list[str] | None, Option(metavar="URL", help="Let the pages of this site call the server. Repeatable.")
]
Streams = Annotated[int, Option(metavar="N", min=1, max=1024, help="Replies that a model writes at once.")]
CacheTokens = Annotated[
    int | None, Option(metavar="N", min=1, help="Tokens in a language model's KV cache, for all its streams.")
]
Ignore = Annotated[
    list[str] | None, Option(metavar="KEY", help="Do without this setting of the folders. Repeatable.")
]


def _key(file: Path | None) -> str | None:
    from clinfer.files.model_folder import read_text

    if file is None and not os.environ.get(_KEY):
        return None
    if (text := read_text(file) if file else os.environ[_KEY]) is None:
        raise ClinferError(f"the key file {file} does not exist")
    if not ((key := text.strip()) and key.isascii() and key.isprintable()):
        raise ClinferError(f"{file or _KEY} must hold a key: one line of ASCII that is not empty")
    return key


@options.with_session_flags(generates=True)
def serve(
    models: Models,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key_file: KeyFile = None,
    allow_host: AllowHost = None,
    allow_origin: AllowOrigin = None,
    streams: Streams = 32,
    cache_tokens: CacheTokens = None,
    ignore: Ignore = None,
    *,
    keywords: options.Keywords,
) -> None:
    """Serve models over HTTP, with OpenAI's API and the Open Inference Protocol.

    Example: clinfer serve chat=smollm2/ hf:Xenova/all-MiniLM-L6-v2 detector.onnx
    """
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise ClinferError(f"serving needs {', '.join(missing)}: pip install 'clinfer[serve]'")
    from clinfer.server import limits, listening
    from clinfer.server.access import Access
    from clinfer.server.app import make_app
    from clinfer.server.models import Models, Setup, named

    for limit in limits.ALL:
        limit.check(0, "")  # which refuses a bad value
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    access, given = Access(host, _key(api_key_file), allow_host or (), origins), named(models)
    setup = Setup(keywords | {"background": False}, streams, cache_tokens, ignore or ())
    with listening.listen(access, port) as listener, Models(setup) as opened:
        for name, model in given.items():
            served = opened.open(name, model)
            tell(f"{name}: {served.kinds}")
            tell_notes([f"{name}: {note}" for note in served.notes])
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        listening.run(make_app(opened, access), listener, lambda: tell(f"listening on {url}"))
