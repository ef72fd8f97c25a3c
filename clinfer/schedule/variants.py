"""The one registry of kernel variants. Each is declared beside its planner, in `layers/`.

The scheduler, calibration, the tuner, the self-test and the table in docs/kernels.md all read it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from clinfer.ir.layers import Layer
from clinfer.plan.device_info import DeviceInfo

Planner = Callable[[Any, Any], None]  # of a layer and the context
Test = Callable[[Any, Any], object]  # likewise
AnyPlanner = TypeVar("AnyPlanner", bound=Planner)
Stretch = Literal["layers", "decoding"]
ANY_STRETCH: tuple[Stretch, ...] = ("layers", "decoding")

VARIANTS: dict[str, "Variant"] = {}
_ROUTES: dict[type, list[tuple["Variant", Test, Planner]]] = defaultdict(list)


@dataclass(frozen=True)
class Variant:
    name: str  # of its kernel, and of its file in cl/
    work: str  # variants of the same work stand in for each other
    serves: str  # which of that work, for the docs
    sample: str  # the model in tools/selftest/samples.py that reaches it; none if another's trial does
    rank: int = 0  # the lowest that fits is taken, then the first declared; products have a cost model
    on: Literal["cpu", "gpu", "any"] = "any"
    needs: tuple[str, ...] = ()  # members of `Capabilities`
    takes_images: bool = True
    takes_halves: bool = True
    takes_floats: bool = True
    stage_in: tuple[Stretch, ...] = ()  # the megakernels that may run it
    shares_memory: bool = True  # even in groups of one; those for CPUs never do

    def __post_init__(self) -> None:
        VARIANTS[self.name] = self

    @property
    def is_plain(self) -> bool:
        """Whether on a CPU it is an ordinary function, with no local memory."""
        return self.on == "cpu" or not self.shares_memory

    @property
    def rivals(self) -> list[str]:
        """Those that a plan may take in its place."""
        others = (other for other in VARIANTS.values() if other.work == self.work and other is not self)
        return [other.name for other in others if other.sample and other.rank <= self.rank]

    def suits(self, device: DeviceInfo, mem: str) -> bool:
        return (
            self.on in ("any", "cpu" if device.is_cpu else "gpu")
            and (self.takes_images or mem != "image")
            and all(getattr(device.capabilities, name) for name in self.needs)
        )

    def is_usable(self, device: DeviceInfo, mem: str = "buffer") -> bool:
        return self.suits(device, mem) and self.name not in device.failed_kernels

    def plans(self, kind: type[Layer], when: Test = lambda *_: True) -> Callable[[AnyPlanner], AnyPlanner]:
        """Decorates the planner for the layers of this kind that pass the test."""

        def register(planner: AnyPlanner) -> AnyPlanner:
            _ROUTES[kind].append((self, when, planner))
            _ROUTES[kind].sort(key=lambda route: route[0].rank)
            return planner

        return register


def routes_for(layer: Layer) -> list[tuple[Variant, Test, Planner]]:
    return _ROUTES[type(layer)]
