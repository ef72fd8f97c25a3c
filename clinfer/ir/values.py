"""What a name in a graph can stand for, besides a tensor."""

from dataclasses import dataclass

from clinfer.errors import ModelError
from clinfer.ir.tensor import DType, Tensor


@dataclass(frozen=True, eq=False)
class Items:
    """A sequence. `dtype` is None when it is empty and nothing declares its type."""

    tensors: tuple[Tensor, ...]
    dtype: DType | None


@dataclass(frozen=True)
class Held:
    """While lowering, a sequence made before this plan. Its length is unknown, so it may grow in a loop."""

    name: str


@dataclass(frozen=True)
class Nothing:
    """An empty optional. A full one is simply its content."""


Item = Tensor | Items | Held | Nothing


def is_known(item: Item) -> bool:
    """Whether lowering has its whole content."""
    if isinstance(item, Items):
        return all(map(is_known, item.tensors))
    if isinstance(item, Tensor):
        return item.value.state is None and (item.is_constant or item.size == 0)
    return isinstance(item, Nothing)


def as_tensor(item: Item | None, role: str) -> Tensor:
    if not isinstance(item, Tensor):
        raise ModelError(f"{role} must be a tensor")
    return item


def as_items(item: Item | None) -> Items:
    if not isinstance(item, Items):
        raise ModelError("it needs a sequence")
    return item
