"""`clinfer exec`."""

import os
import subprocess
import sys
from typing import Annotated

from typer import Argument, Exit

from clinfer.cli import options
from clinfer.errors import ClinferError

# What follows the program's name is the program's.
PARSING = {"allow_interspersed_args": False, "ignore_unknown_options": True}

Program = Annotated[list[str], Argument(metavar="SCRIPT.py|-m MODULE [ARG]...", show_default=False)]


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

    first = program[0]
    if program == ["-m"] or (first.startswith("-") and first != "-m"):
        raise ClinferError(f"exec takes its own options, and then SCRIPT.py or -m MODULE; not {first!r}")
    if first != "-m" and not os.path.exists(first):
        raise ClinferError(f"the script {first!r} does not exist; for a module, use -m {first}")
    named = {"device": device, "mem": mem, "precision": precision, "conv": conv, "power": power}
    caching = {"cache_dir": cache_dir, "use_cache": not no_cache, "require_cache": require_cache}
    hand_down(
        named
        | caching
        | {"keep_fp32": keep_fp32 or [], "tensor_cores": not no_tensor_cores, "no_host": no_host}
    )
    # A fresh Python, which none of the command line's settings have touched.
    command = [sys.executable, "-P", "-m", "clinfer.replacement", *program]
    if sys.platform == "win32":  # whose exec returns to the shell at once
        raise Exit(subprocess.call(command))
    os.execv(sys.executable, command)
