"""The choices that shape a plan."""

from dataclasses import dataclass

from clinfer.errors import ClinferError

MEMS = ("auto", "image", "buffer")
PRECISIONS = ("fp32", "fp16")
CONVS = ("auto", "direct", "im2col")
CAPABILITIES = ("matrix", "subgroups", "half", "dot4", "local", "megakernel", "zero-copy")


@dataclass(frozen=True)
class Options:
    mem: str = "auto"
    precision: str = "fp32"
    keep_fp32: tuple[str, ...] = ()  # node names or operator types
    conv: str = "auto"
    tensor_cores: bool = True  # use them where the device has them
    disable: tuple[str, ...] = ()  # of CAPABILITIES

    def __post_init__(self) -> None:
        for name, allowed in (("mem", MEMS), ("precision", PRECISIONS), ("conv", CONVS)):
            if getattr(self, name) not in allowed:
                raise ClinferError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        if unknown := [name for name in self.disable if name not in CAPABILITIES]:
            raise ClinferError(
                f"cannot disable {unknown[0]!r}: the capabilities are {', '.join(CAPABILITIES)}"
            )

    @property
    def disabled(self) -> tuple[str, ...]:
        return self.disable if self.tensor_cores else (*self.disable, "matrix")
