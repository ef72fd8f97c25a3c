"""Tables and progress show names as they are, and fit a terminal or a pipe."""

import io
import sys

from clinfer.cli import progress
from clinfer.cli.tables import table_lines
from clinfer.cli.terminal import show, tell


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_cells_stay_text_and_line_up():
    rows = [["[bold]a[/b]", "1"], [":smile:\x1b\n", "22"], ["名前", "333"]]
    assert table_lines(rows, "<>") == ["[bold]a[/b]      1", ":smile:\\x1b\\n   22", "名前           333"]


def test_only_the_elastic_column_is_cut_and_at_its_start():
    assert table_lines([["7", "a" * 99 + "/end", "1.5"]], "><>", 1) == ["7  .." + "a" * 66 + "/end  1.5"]
    assert table_lines([["b" * 90, "a" * 99, "1.5"]], "<<>", 1) == ["b" * 90 + "  .." + "a" * 10 + "  1.5"]


def test_progress_on_a_terminal_leaves_results_in_their_pipe(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(sys, "stdout", pipe := io.StringIO())
    with progress.Status(4) as status:
        status("[/red] is read", 1)
        show("a result")
        tell(note := "note: [b]" + "word " * 60)
    assert pipe.getvalue() == "a result\n" and sys.stderr is screen
    assert "[/red] is read" in screen.getvalue() and note in screen.getvalue()


def test_progress_in_a_log_is_whole_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0)
    with progress.Status() as status:
        status("model\x1b: preparing")
    assert capsys.readouterr() == ("", "model\\x1b: preparing\n")
