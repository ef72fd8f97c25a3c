"""The command line: thin commands over library functions. Each imports what it needs when it runs."""

import io
import sys
import warnings
from typing import Annotated

import typer

from clinfer.cli import (
    bench,
    cache,
    devices,
    embed,
    exec,
    generate,
    inspect,
    run,
    serve,
    transcribe,
    tune,
    verify,
)
from clinfer.cli.failures import exit_status
from clinfer.cli.lifetime import hasten_start, leave, show_compile_progress
from clinfer.cli.terminal import plain
from clinfer.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(generate.generate)
app.command()(transcribe.transcribe)
app.command()(embed.embed)
app.command()(serve.serve)
app.command("exec", context_settings=exec.PARSING)(exec.execute)
app.command()(bench.bench)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(tune.tune)
app.command()(devices.devices)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"clinfer {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run ONNX models on any OpenCL device."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {plain(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    hasten_start(app)
    show_compile_progress()
    leave(exit_status(lambda: app(prog_name="clinfer")))
