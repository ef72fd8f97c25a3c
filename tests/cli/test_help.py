"""`-h` is `--help`."""

import subprocess

import pytest
from typer.main import get_command

from clinfer.cli import app
from tests.support.commands import command, succeed


def command_lines(group):
    yield ()
    for name, member in getattr(group, "commands", {}).items():
        yield from ((name, *rest) for rest in command_lines(member))


@pytest.mark.parametrize("words", list(command_lines(get_command(app))), ids=" ".join)
def test_every_command_has_it(words):
    assert " ".join(["Usage: clinfer", *words]) in succeed(*words, "-h").out


def test_after_the_name_of_a_program_it_is_the_programs(tmp_path):
    (tmp_path / "app.py").write_text("import sys; print(sys.argv[1:])")
    assert subprocess.check_output(command("exec", tmp_path / "app.py", "-h"), text=True).strip() == "['-h']"
