"""The command line that starts a program. Python itself runs it, so that nothing differs but the import."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence

from clinfer.errors import ClinferError

_PYTHON = re.compile(r"python[\d.]*t?")
_ISOLATING = re.compile(r"-[a-zA-Z]*[EIS][a-zA-Z]*")  # with these, Python would find ONNX Runtime itself
_LONG_PATH_MARK = "'''exec' "  # pip's second line, where the first cannot hold the interpreter's path


def _without_isolation(words: Sequence[str]) -> list[str]:
    def relaxed(flags: str) -> str:
        return re.sub("[ES]", "", flags).replace("I", "s") if _ISOLATING.fullmatch(flags) else flags

    start = next((at + 1 for at, word in enumerate(words) if _is_python(word)), len(words))
    return [*words[:start], *(flags for flags in map(relaxed, words[start:]) if flags != "-")]


def _is_python(path: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(path)))


def _interpreter(script: str) -> list[str]:
    """The words that the file asks to be run with, if any."""
    with open(script, "rb") as file:
        first, second = (os.fsdecode(file.readline(4096)) for _ in range(2))
    if not first.startswith("#!"):
        return []
    if second.startswith(_LONG_PATH_MARK):
        return shlex.split(second.removeprefix(_LONG_PATH_MARK))[:-2]
    return first[2:].split()


def _installed(path: str) -> list[str]:
    if sys.platform == "win32" or _is_python(path):
        return [path]
    if not (interpreter := _interpreter(path)):
        raise ClinferError(f"{path} is no Python command, so clinfer cannot stand in for its ONNX Runtime")
    return [*_without_isolation(interpreter), path]


def _is_program(path: str) -> bool:
    return os.path.exists(os.path.join(path, "__main__.py") if os.path.isdir(path) else path)


def command_for(program: Sequence[str]) -> list[str]:
    first = program[0]
    if first == "-" or (first in ("-m", "-c") and len(program) > 1):
        return [sys.executable, *program]
    if first.startswith("-"):
        raise ClinferError(
            f"exec takes its own options, and then SCRIPT.py, COMMAND or -m MODULE; not {first!r}"
        )
    if _is_program(first) and not (_is_python(first) and shutil.which(first)):
        return [sys.executable, *program]
    if path := shutil.which(first):
        return [*_installed(path), *program[1:]]
    if os.path.isdir(first):
        raise ClinferError(f"the folder {first!r} has no __main__.py")
    raise ClinferError(f"the script or command {first!r} does not exist; for a module, use -m {first}")
