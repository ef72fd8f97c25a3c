"""What the command line adds around any command that starts a driver."""

import gc
import os
import signal
import sys
from typing import NoReturn

import typer

from clinfer.cli.terminal import is_mid_text, tell

INTERRUPTED = 130  # what a shell reports for SIGINT
_LONG_COMPILE = 10  # kernels; fewer take a few seconds at most


def hasten_start(app: typer.Typer) -> None:
    gc.set_threshold(50_000)  # imports make many objects, and almost no garbage
    # Typer analyses every command's signature, which only help and mistakes need.
    named = [
        c for c in app.registered_commands if c.callback and [c.name or c.callback.__name__] == sys.argv[1:2]
    ]
    if named:
        app.registered_commands, app.registered_groups = named, []


def show_compile_progress() -> None:
    import logging

    class Lines(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            is_news = record.levelno > logging.INFO or getattr(record, "kernels", 0) >= _LONG_COMPILE
            if is_news and not is_mid_text():
                tell(record.getMessage())

    logger = logging.getLogger("clinfer.compile")
    logger.addHandler(Lines())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def leave(status: int | str | None) -> NoReturn:
    """After Ctrl-C the device or a thread may still be busy, and an orderly exit would have to wait."""
    if status == INTERRUPTED:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.stderr.flush()
        in_use = sys.modules.get("clinfer.runtime.in_use")
        if drivers := sys.modules.get("clinfer.cache.drivers"):
            if in_use and in_use.abandon_all():
                drivers.exit_and_remove_scratch(INTERRUPTED)
            drivers.remove_scratch()
        os._exit(INTERRUPTED)
    gc.freeze()  # or the interpreter searches every object for cycles on its way out
    sys.exit(status)
