"""Says what a long command is doing. A terminal gets one redrawn line, and a log a line now and then."""

import sys
import time
from typing import TYPE_CHECKING, Self

from clinfer.cli.terminal import plain, tell

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_REDRAWS, _SECONDS_BETWEEN_LOG_LINES = 0.1, 5.0
_SECONDS_BEFORE_A_BAR = 1.0  # so that a short job does not wait for the import of rich


def _start_display(total: int | None) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="crop"))
    display = Progress(
        *([text, BarColumn()] if total else [text]),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        auto_refresh=False,  # its thread would disturb timed runs
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )
    display.add_task("", total=total)
    display.start()
    display.console.show_cursor()  # or a killed command would leave it hidden
    return display


class Status:
    """Within `with`, call it with what is going on."""

    def __init__(self, total: int | None = None) -> None:
        self._total, self._is_live = total, sys.stderr.isatty()
        self._display: Progress | None = None
        live_delay = _SECONDS_BEFORE_A_BAR if total else 0
        self._due = time.monotonic() + (live_delay if self._is_live else _SECONDS_BETWEEN_LOG_LINES)

    def __call__(self, message: str, done: int = 0) -> None:
        if (now := time.monotonic()) < self._due:
            return
        if self._is_live:
            self._due = now + (_SECONDS_BETWEEN_REDRAWS if self._total else 0)
            display = self._display = self._display or _start_display(self._total)
            display.update(display.task_ids[0], description=plain(message), completed=done, refresh=True)
        else:
            self._due = now + _SECONDS_BETWEEN_LOG_LINES
            tell(message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._display.stop()
