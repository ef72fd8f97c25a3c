"""What the planners of single layers share: the device, the options, storages and the launches so far."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any

from clinfer.errors import ClinferError, UnsupportedError
from clinfer.ir.expr import FLOAT16, FLOAT32, FLOAT64, INT32
from clinfer.ir.extent import divides, free_factor, greatest, is_free, today
from clinfer.ir.layers import Layer, Network
from clinfer.ir.tensor import Array, DType, State, Tensor, Value, ceil_div
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.plan.plan import FIRST_OVERFLOW, STATE
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.matmul_choice import GEMM_TENSOR, Choice, Problem
from clinfer.schedule.precision import half_values, is_kept
from clinfer.schedule.staging import staging_for
from clinfer.schedule.storage import Storage, is_supported_type
from clinfer.schedule.tuning_keys import GROUP_SIZES, find_record, group_fields, is_matmul, storage_key
from clinfer.schedule.variants import Planner, Variant, routes_for

Tuning = Mapping[str, Mapping[str, Any]]  # kernel choices by problem
_TYPICAL_ON_CPU = 768
_SMALLEST_CLASS = 16
_NARROWEST_IMAGE = 8  # as a shift. One width lets most tensors share images.


@dataclass
class Report:
    """What a planner says of the layer in hand."""

    kernel: str = ""
    problem: str = ""
    traffic: int = 0
    slices: int = 1  # among which the layer's work is shared evenly, each with launches of its own
    notes: list[str] = field(default_factory=list)


class Context:
    def __init__(
        self, network: Network, device: DeviceInfo, options: Options, tuning: Tuning, widened: Collection[str]
    ) -> None:
        self.device, self.options, self.tuning = device, options, tuning
        self.mem = device.default_mem(options.precision) if options.mem == "auto" else options.mem
        if options.mem == "auto" and tuning and device.has_images:
            tuned_mem = tuning.get(storage_key(network, options), {}).get("mem")
            self.mem = tuned_mem if tuned_mem in ("image", "buffer") else self.mem
        self._tuned_group_size: int | None = None
        self._layer: Layer | None = None
        self._steered: list[Layer] = []  # whose kernels were chosen by today's sizes
        if self.mem == "image" and not device.has_images:
            raise ClinferError(f"{device.name} has no images: use --mem buffer")
        self.device = device.under(self.mem, options.precision).without(options.disabled)
        self.builders: list[KernelBuilder] = []
        self.report = Report()
        self.checks: list[str] = []
        self.compiled_choices: dict[object, set[Choice]] = {}  # by what else shapes a product's kernel
        self.sorted_slots: dict[Tensor, tuple[Tensor, Tensor]] = {}  # so that scatters share a sort
        self.rounded_rows: dict[tuple[Tensor, int], tuple[Storage, Storage]] = {}  # bytes and their steps
        self.packed_in_run: dict[object, Storage] = {}  # for the products of the layer in hand
        self.problems: dict[str, Problem] = {}
        self.failure_flag = Storage("flags", INT32, 1)
        self._counters = Storage("flags", INT32, 0)
        self.has_state = any(layer.output.state for layer in network.layers)
        self.staging = staging_for(network, self.device, self.mem, options.precision)
        self.stage_group_size = 0  # that lets the layer in hand be a stage of a megakernel, if any does
        self._storages: dict[Value, Storage] = {}
        self.homes: dict[Value, Tensor] = {}  # the values that are columns of a wider one
        self._constants: dict[str, Storage] = {}
        self._ports = {tensor.value for tensor in (*network.inputs.values(), *network.outputs.values())}
        is_fp16 = options.precision == "fp16"
        halves = half_values(network.layers, options.keep_fp32, widened) if is_fp16 else {}
        self._halves = {value: name for value, name in halves.items() if value not in self._ports}
        self._has_half_state = is_fp16 and not options.keep_fp32 and STATE not in widened
        self.narrowed: dict[str, int] = {}  # the code by which each reports an overflow
        self._crowded: set[Value] = set()
        if self.mem == "image":
            self._crowded = {v for layer in network.layers for v in layer.sources()[device.max_read_images :]}
        for tensor in network.inputs.values():
            self._storages[tensor.value] = Storage("input", tensor.dtype, tensor.value.extent)

    def allows(self, variant: Variant) -> bool:
        return variant.is_usable(self.device, self.mem)

    def planner_for(self, layer: Layer) -> Planner | None:
        """That of the best variant that fits."""
        fitting = (
            plan for variant, fits, plan in routes_for(layer) if self.allows(variant) and fits(layer, self)
        )
        return next(fitting, None)

    def multiplies_on_tensor_cores(self, half: bool) -> bool:
        return self.allows(GEMM_TENSOR) and self.device.tensor_cores_win(half)

    def start_layer(self, layer: Layer) -> None:
        self.report, self._tuned_group_size, self._layer = Report(), None, layer
        self.packed_in_run.clear()
        self.stage_group_size = (
            self.staging.group_size if self.staging and self.staging.is_short(layer) else 0
        )
        if self.tuning and not is_matmul(layer):
            size = (find_record(self.tuning, group_fields(layer, self.options, self.mem)) or {}).get(
                "group_size"
            )
            if size in GROUP_SIZES:
                self._tuned_group_size = min(int(size), self.device.local_memory // 16)

    def checkpoint(self) -> Callable[[], None]:
        """What it returns takes back all launches that are planned from now on."""
        launches, report = len(self.builders), replace(self.report, notes=list(self.report.notes))
        lengths = [(table, len(table)) for table in (self._storages, self.sorted_slots, self.packed_in_run)]

        def undo() -> None:
            del self.builders[launches:]
            self.report = report
            for table, length in lengths:
                while len(table) > length:
                    table.popitem()

        return undo

    def placed(self, value: Value) -> Storage | None:
        return self._storages.get(value)

    def start_kernel(self, template: str, *includes: str) -> KernelBuilder:
        """Start the next launch."""
        if template in self.device.failed_kernels:
            raise UnsupportedError(
                f"its kernel, {template}, failed `clinfer devices --check` on {self.device.name} and has no "
                "substitute; try another --mem, --precision or --device"
            )
        self.builders.append(KernelBuilder(template, self.device, list(includes)))
        self.builders[-1].can_be_stage = self.stage_group_size > 0
        self.report.kernel = self.report.kernel or template
        return self.builders[-1]

    def group_size(self, wanted: int) -> int:
        """The largest power of two up to `wanted` that the device allows; 1 on a CPU."""
        wanted = self._tuned_group_size or wanted
        return 1 if self.device.is_cpu else 1 << min(wanted, self.device.max_work_group).bit_length() - 1

    def stage_group_size_or(self, otherwise: int) -> int:
        """For a kernel that can be a stage of a megakernel. A tuned size wins."""
        return otherwise if self._tuned_group_size else self.stage_group_size or otherwise

    def typical(self, size: int) -> int:
        """What to choose a kernel by, where every choice is right at every size.

        A CPU's choices hardly depend on size, so it takes those for a large one. A GPU's follow today's
        sizes, and `guard_size_class` then keeps the plan near them.
        """
        if not is_free(size):
            return int(size)
        if self.device.is_cpu:
            return _TYPICAL_ON_CPU
        self._steered += [self._layer] if self._layer else []
        return today(size)

    def guard_size_class(self) -> None:
        """Keep the heaviest such layer within a factor of two."""
        if layer := max(self._steered, key=lambda layer: today(layer.flops), default=None):
            size = layer.output.size if is_free(layer.output.size) else layer.flops
            count = free_factor(size)
            if not 2 < count <= _SMALLEST_CLASS:
                (count - 1).bit_length()

    def span(self, items: int, fewest: int) -> int:
        """How many items a work-item takes: one on a GPU; on a CPU a share, but at least `fewest`."""
        return (
            greatest(ceil_div(items, 8 * self.device.cores), greatest(fewest, 1)) if self.device.is_cpu else 1
        )

    def lanes(self, cols: int) -> int:
        return 16 if self.device.is_cpu and self.typical(cols) > 8 else 4

    def wide_lanes(self, cols: int, output: Value) -> int:
        """`lanes`, or as many as a GPU stores at once if `output` is in halves."""
        is_half = output.dtype == FLOAT16 or output in self._halves
        if self.device.is_cpu or self.mem == "image" or output.state or not (is_half and divides(8, cols)):
            return self.lanes(cols)
        return 8

    def require_type(self, dtype: DType) -> None:
        if not is_supported_type(dtype):
            raise UnsupportedError(f"tensors of type {dtype} cannot be computed")
        if dtype.itemsize == 8 and not (self.device.has_fp64 if dtype == FLOAT64 else self.device.has_int64):
            raise UnsupportedError(f"it computes in {dtype}, which {self.device.name} lacks")

    def check_code(self, message: str) -> int:
        if message not in self.checks:
            self.checks.append(message)
        return self.checks.index(message) + 1

    def overflow_code(self, value: Value) -> int:
        """For a float32 that is stored as a half, else 0. The earliest layer has the highest."""
        if value.dtype != FLOAT32 or not self.storage(value).is_half:
            return 0
        name = STATE if value.state else self._halves.get(value)
        return 0 if name is None else self.narrowed.setdefault(name, FIRST_OVERFLOW - len(self.narrowed))

    def counters(self, count: int) -> Storage:
        """Words that are zero when a launch starts, and that it must leave so."""
        self._counters.extent = greatest(self._counters.extent, count)
        return self._counters

    @property
    def uses_flags(self) -> bool:
        return bool(self.checks or self.narrowed or self._counters.extent)

    def wants_half(self, layer: Layer) -> bool:
        return self.options.precision == "fp16" and not is_kept(layer, self.options.keep_fp32)

    def _state(self, value: Value, state: State) -> Storage:
        """Every plan must agree on a slot's type, so all of a model's slots are halves, or none."""
        self.require_type(value.dtype)
        is_half = value.dtype == FLOAT32 and self._has_half_state and not state.is_fixed
        dtype = FLOAT16 if is_half else value.dtype
        return self._storages.setdefault(
            value, Storage("state", dtype, value.extent, key=state.slot, start=state.start)
        )

    def storage(self, value: Value) -> Storage:
        if value.state:
            return self._state(value, value.state)
        if value.data is None or value in self._storages:
            return self._storages[value]
        data = value.data
        return self.constant(value.key, value.dtype, value.extent, lambda: data, value.label is not None)

    def constant(
        self, key: str, dtype: DType, extent: int, content: Callable[[], Array], shared: bool
    ) -> Storage:
        """`content` runs only if the block is not there yet. `shared` if no input shape can change it."""
        self.require_type(dtype)
        fresh = Storage("weights" if shared else "constants", dtype, extent, key=key, content=content)
        return self._constants.setdefault(key, fresh)

    def scratch(self, dtype: DType, extent: int) -> Storage:
        return Storage("activations", dtype, extent)

    def bind(self, value: Value, storage: Storage) -> None:
        """Fix the storage of a value that is not written yet."""
        self._storages[value] = storage

    def house(self, value: Value, home: Tensor) -> None:
        """Have it written as these columns of a value that is bound. Its readers must read that one."""
        self.homes[value] = home
        self.bind(value, self.storage(home.value))

    def stored_type(self, value: Value) -> DType:
        """Of an activation."""
        return FLOAT16 if value in self._halves else value.dtype

    def place_output(self, value: Value, in_texels: bool = False) -> Storage:
        """Choose a value's storage. `in_texels` says that its kernel stores whole texels only."""
        if value.state or value in self._storages:
            return self.storage(value)
        self.require_type(value.dtype)
        storage = self.scratch(self.stored_type(value), value.extent)
        if value in self._ports:
            storage.role = "output"
        if self.mem == "image":
            texels = ceil_div(value.extent, 4)
            widest = self.device.image_width.bit_length() - 1
            narrowest = min(_NARROWEST_IMAGE, widest)
            needed = (max(ceil_div(texels, self.device.image_height), 1 << narrowest) - 1).bit_length()
            reasons = {
                "it is a model output": value in self._ports,
                f"its type is {value.dtype}": value.dtype not in (FLOAT16, FLOAT32),
                "it is not written in whole texels": not in_texels,
                "it is too large for an image": needed > widest
                or today(storage.nbytes) + (16 << needed) > self.device.max_allocation,
                "its reader takes too many images": value in self._crowded,
            }
            if reason := next((text for text, applies in reasons.items() if applies), None):
                self.report.notes.append(f"in a buffer, since {reason}")
            else:
                storage.role, storage.shift = "image", needed
        self._storages[value] = storage
        return storage


@singledispatch
def plan_layer(layer: Layer, context: Context) -> None:
    """Append the layer's launches. A kind that needs more than its best variant registers a planner."""
    *_, (_, _, last) = routes_for(layer)  # which says why it cannot be used
    (context.planner_for(layer) or last)(layer, context)
