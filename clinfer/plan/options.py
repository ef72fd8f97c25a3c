"""A session's options. Each is declared here alone: its field is its keyword, and gives its flag."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from clinfer.errors import ClinferError

MEMS = ("auto", "image", "buffer")
PRECISIONS = ("fp32", "fp16")
CONVS = ("auto", "direct", "im2col")
CAPABILITIES = ("matrix", "subgroups", "half", "dot4", "local", "megakernel", "zero-copy")
# The keywords of a session whose every run is as fast as it will get, and gives the same bits.
FINAL_KERNELS: dict[str, Any] = {"background": False, "awaits_megakernels": True}


@dataclass(frozen=True)
class Declaration:
    flag: str  # an option with none is for Python alone
    help: str
    metavar: str = ""
    choices: tuple[str, ...] = ()
    variable: str = ""  # of the environment, which is read if the option is not given


def option(default: Any, flag: str, help: str, **more: Any) -> Any:
    """The flag of a bool turns its default round, and that of a tuple may be repeated."""
    return field(default=default, metadata={"declaration": Declaration(flag, help, **more)})


@dataclass(frozen=True)
class Options:
    """Those that shape a plan, and so the results."""

    mem: str = option("auto", "--mem", "How tensors are stored.", choices=MEMS)
    precision: str = option("fp32", "--precision", "fp16 stores and multiplies halves.", choices=PRECISIONS)
    keep_fp32: tuple[str, ...] = option(
        (), "--keep-fp32", "Under fp16, leave these in fp32.", metavar="NODE_OR_OP"
    )
    conv: str = option("auto", "--conv", "One kernel, or im2col followed by GEMM.", choices=CONVS)
    round_activations: bool = option(
        False, "--round-activations", "Let products with packed weights round their activations to 8 bits."
    )
    tensor_cores: bool = option(True, "--no-tensor-cores", "The same as --disable matrix.")
    disable: tuple[str, ...] = option(
        (),
        "--disable",
        f"Plan as if the device lacked these: {', '.join(CAPABILITIES)}.",
        metavar="NAME,...",
        variable="CLINFER_DISABLE",
    )

    def __post_init__(self) -> None:
        for declared in fields(self):
            choices, value = declared.metadata["declaration"].choices, getattr(self, declared.name)
            if choices and value not in choices:
                raise ClinferError(f"{declared.name} must be one of {', '.join(choices)}, not {value!r}")
        if unknown := [name for name in self.disable if name not in CAPABILITIES]:
            raise ClinferError(
                f"cannot disable {unknown[0]!r}: the capabilities are {', '.join(CAPABILITIES)}"
            )

    @property
    def changed(self) -> dict[str, Any]:
        """The keywords whose values are not the defaults."""
        return {x.name: value for x in fields(self) if (value := getattr(self, x.name)) != x.default}

    @property
    def disabled(self) -> tuple[str, ...]:
        return self.disable if self.tensor_cores else (*self.disable, "matrix")


@dataclass(frozen=True)
class SessionConfig(Options):
    """With those that say where and how a plan runs."""

    device: int | str | None = option(
        None, "--device", "Default: the best that works.", metavar="N|NAME|gpu|cpu", variable="CLINFER_DEVICE"
    )
    power: str = option("normal", "--power", "How to wait for the device.", choices=("normal", "low", "high"))
    cache_dir: str | Path | None = option(
        None, "--cache-dir", "Default: the user's cache folder.", metavar="DIR", variable="CLINFER_CACHE_DIR"
    )
    use_cache: bool = option(True, "--no-cache", "Read and write no cache.")
    require_cache: bool = option(False, "--require-cache", "Fail instead of compiling.")
    background: bool = option(
        True,
        "--no-background",
        "Wait for the final kernels before the first answer, and leave no process behind.",
        variable="CLINFER_BACKGROUND",
    )
    awaits_megakernels: bool = option(
        False, "", "For timing: a repeated run waits for them.", variable="CLINFER_AWAIT_MEGAKERNELS"
    )
    speculation: bool = option(True, "--no-speculation", "Guess no tokens ahead from the text so far.")
    no_host: bool = option(False, "--no-host", "Fail instead of computing a node on the host.")
    pinned_outputs: bool = option(
        False, "", "Return large outputs in memory that the device writes directly."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.require_cache and not self.use_cache:
            raise ClinferError("--require-cache contradicts --no-cache")

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """From keywords as users give them. The environment stands in for those that are absent or None."""
        if unknown := keywords.keys() - (declared := {x.name: x for x in fields(cls)}).keys():
            raise TypeError(f"a session has no option {min(unknown)!r}; it has {', '.join(declared)}")
        values: dict[str, Any] = {}
        for name, each in declared.items():
            value, variable = keywords.get(name), each.metadata["declaration"].variable
            if value is None and (text := os.environ.get(variable)):
                value = text.lower() not in ("0", "false", "no") if isinstance(each.default, bool) else text
            if value is not None and isinstance(each.default, tuple):
                items = [value] if isinstance(value, str) else value
                if variable:  # which is one text, so its items cannot hold commas or spaces
                    items = ",".join(map(str, items)).replace(",", " ").split()
                value = tuple(sorted(set(items)))
            values[name] = each.default if value is None else value
        return cls(**values)

    @property
    def plan_options(self) -> Options:
        return Options(**{declared.name: getattr(self, declared.name) for declared in fields(Options)})
