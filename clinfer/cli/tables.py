"""Tables as plain text. Import it only to show one, since rich is slow to load."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.table import Column, Table
from rich.text import Text

from clinfer.cli.layout import width
from clinfer.cli.terminal import plain

_NARROWEST_NAME = 12


class _Name(Text):
    """Where space is short it loses its start, since the names in a model differ at their ends."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:  # type: ignore[override]
        text = self.plain
        if self.cell_len > options.max_width:
            text = text[-options.max_width :]
            while cell_len(text) > options.max_width - 2:
                text = text[1:]
            text = f"..{text}"
        yield Text(text)


def table_lines(rows: Sequence[Sequence[str]], align: str, elastic: int = 0) -> list[str]:
    """A line for each row. `align` has < or > for each column, and only the `elastic` one is ever cut."""
    cells = [[(_Name if at == elastic else Text)(plain(x)) for at, x in enumerate(row)] for row in rows]
    columns = [
        Column(justify="left" if side == "<" else "right", no_wrap=at != elastic)
        for at, side in enumerate(align)
    ]
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in cells:
        table.add_row(*row)
    needed = [max(cell.cell_len for cell in column) for column in zip(*cells)]
    needed[elastic] = min(needed[elastic], _NARROWEST_NAME)
    # A line may overflow, where rich would cut a figure.
    parts = Console(width=max(width(), sum(needed) + 2 * (len(align) - 1))).render(table)
    return [line.rstrip() for line in "".join(part.text for part in parts).split("\n")[:-1]]


def show_table(rows: Sequence[Sequence[str]], align: str, elastic: int = 0) -> None:
    print("\n".join(table_lines(rows, align, elastic)))
