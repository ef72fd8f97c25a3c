"""`clinfer exec`."""

import os
import signal
import subprocess
import sys
from typing import Annotated

from typer import Argument, Exit

from clinfer.cli import options

# What follows the program's name is the program's.
PARSING = {"allow_interspersed_args": False, "ignore_unknown_options": True}

Program = Annotated[list[str], Argument(metavar="SCRIPT.py|COMMAND|-m MODULE [ARG]...", show_default=False)]


@options.with_session_flags()
def execute(program: Program, *, keywords: options.Keywords) -> None:
    """Run a Python program whose `import onnxruntime` gets clinfer. Options come before the program.

    Example: clinfer exec --precision fp16 ocr.py page.png
    """
    from clinfer.replacement.install import hand_down
    from clinfer.replacement.programs import command_for

    command = command_for(program)
    hand_down(keywords)
    if sys.platform == "win32":  # whose exec returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the program hears it too, and decides
        raise Exit(subprocess.call(command))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and a shell script would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    os.execvp(command[0], command)
