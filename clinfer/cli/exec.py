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


def execute(
    program: Program,
    device: options.Device = None,
    mem: options.Mem = "auto",
    precision: options.Precision = "fp32",
    keep_fp32: options.KeepFp32 = None,
    conv: options.Conv = "auto",
    no_tensor_cores: options.NoTensorCores = False,
    power: options.Power = "normal",
    cache_dir: options.CacheDir = None,
    no_cache: options.NoCache = False,
    require_cache: options.RequireCache = False,
    no_host: options.NoHost = False,
) -> None:
    """Run a Python program whose `import onnxruntime` gets clinfer. Options come before the program.

    Example: clinfer exec --precision fp16 ocr.py page.png
    """
    from clinfer.replacement.install import hand_down
    from clinfer.replacement.programs import command_for

    command = command_for(program)
    named = {"device": device, "mem": mem, "precision": precision, "conv": conv, "power": power}
    caching = {"cache_dir": cache_dir, "use_cache": not no_cache, "require_cache": require_cache}
    hand_down(
        named
        | caching
        | {"keep_fp32": keep_fp32 or [], "tensor_cores": not no_tensor_cores, "no_host": no_host}
    )
    if sys.platform == "win32":  # whose exec returns to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the program hears it too, and decides
        raise Exit(subprocess.call(command))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and a shell script would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    os.execvp(command[0], command)
