"""What the generic planners share. Values lie in buffers, in their own types; only state may be narrowed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from clinfer.ir.expr import INT32
from clinfer.ir.layers import Network
from clinfer.ir.tensor import Array, ceil_div, constant
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.generic.kernels import GenericLaunch, Kernel, group_size
from clinfer.schedule.storage import Access, Storage


def _zero() -> Array:
    return np.zeros(1, INT32)


class GenericContext(Context):
    def __init__(
        self, network: Network, device: DeviceInfo, options: Options, widened: Collection[str]
    ) -> None:
        # Rare layers take their final kernels, and plain ones need no probe.
        plain = (*options.disable, "matrix", "subgroups", "megakernel")
        super().__init__(network, device, replace(options, mem="buffer", disable=plain), {}, widened)
        self._halves = {}
        self.words: list[int] = []  # of all the interpreter's programs
        self.table = Storage("constants", INT32, 0, content=lambda: np.array(self.words, np.int32))
        self._fillers: list[Storage] = []

    def guard_size_class(self) -> None:
        """It is called last. One plan serves every size, and its programs are now whole."""
        self.table.extent = len(self.words)
        self.table.key = constant(self.words, INT32).value.key

    def array(self, content: Array) -> Storage:
        return self.storage(constant(content).value)

    def launch(
        self, kernel: Kernel, buffers: Sequence[Storage], items: int, numbers: Mapping[str, int]
    ) -> None:
        """`buffers` must differ from each other. Numbers that are not given are 0."""
        while len(self._fillers) < kernel.buffers - len(buffers):
            self._fillers.append(self.constant(f"filler {len(self._fillers)}", INT32, 1, _zero, False))
        builder = GenericLaunch(kernel.file, self.device, kernel=kernel)
        for storage in [*buffers, *self._fillers][: kernel.buffers]:
            builder.accesses[storage, False] = Access("", storage, self.device.is_cpu)
        builder.scalars = dict.fromkeys(kernel.names, 0)
        assert numbers.keys() <= builder.scalars.keys()
        builder.sizes(items=items, **numbers)
        builder.grid(ceil_div(items, group_size(self.device)), group_size(self.device))
        self.builders.append(builder)
        self.report.kernel = self.report.kernel or kernel.file
