"""Which kernel variant, with which tiles, computes a matrix product or a convolution."""

import json
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache, partial
from math import inf
from typing import Any

from clinfer.errors import UnsupportedError
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.plan.device_info import DeviceInfo
from clinfer.resources import PACKAGE
from clinfer.schedule.staging import Staging
from clinfer.schedule.variants import VARIANTS, Variant

TILE_TABLE = PACKAGE / "schedule" / "tiles.json"  # fitted by generators/tiles.py
GPU_PANEL = 32
GPU_DEPTH_STEP = 64  # packed depths are multiples of it, and it is one of every tile's depth
_USABLE_SHARE = 0.965  # of a core's local memory; the driver keeps some for each group
CORE_REGISTERS, OTHER_REGISTERS = 65536, 48  # on Hopper; and those of a work-item, beside its sums
_MOST_PARTIAL_SUMS = 1 << 22
_WARPGROUP_STAGE = 0.4  # microseconds that such a stage takes beyond what its launch suggests
_WORTH_OF_A_BODY = 0.25  # microseconds of a stage, for not compiling another

PRODUCTS = "Products"
product_variant = partial(Variant, work=PRODUCTS, sample="products", rank=9)
GEMM_PANEL = product_variant(
    "gemm_panel", serves="MatMul and Conv, in 8 bits too", on="cpu", stage_in=("layers",)
)
product_variant("gemm_tiled", serves="MatMul and Conv, where local memory is fast", needs=("local",))
product_variant("gemm_join", serves="Adds the split sums of `gemm_tiled`", sample="")
product_variant("gemm_register", serves="MatMul and Conv, in registers", stage_in=("layers",))
product_variant("gemm_vector", serves="One or two rows", sample="two rows", stage_in=("layers",))
product_variant(
    "gemm_matrix",
    serves="Halves, on AMD's and Intel's matrix units",
    needs=("matrix_units",),
    takes_floats=False,
)
GEMM_TENSOR = product_variant(
    "gemm_tensor",
    serves="MatMul and Conv on NVIDIA's tensor cores, in 8 bits too if the weights are symmetric",
    sample="products and integers",
    needs=("tensor_cores",),
    takes_images=False,
    stage_in=("layers",),
)
HALF_SUMS = Variant(
    "half_sums",
    "Arithmetic",
    "Short sums in halves, in the portable products and `attention_tiled`",
    "halves",
    needs=("half_sums",),
    takes_floats=False,
)
ROUND_ROWS = Variant(
    "round_rows",
    "Rounding",
    "Packed products in bytes, under `--round-activations`",
    "rounded",
    on="gpu",
    needs=("dot4",),
)
_WORD_LEVELS = {"": 1, "half": 2, "byte": 4}
IM2COL = Variant(
    "im2col", "Windows as rows", "Conv, under `--conv im2col`", "convolution", shares_memory=False
)


@dataclass(frozen=True)
class Problem:
    """`batches` products of [rows, depth] and [depth, cols]."""

    batches: int
    rows: int
    cols: int
    depth: int
    taps: int  # 0 when A is a plain matrix
    is_conv: bool
    half: bool  # how A is stored
    image: bool
    tensor_cores: bool  # whether they may be used
    bits: int = 0  # of weights that are decoded as they load
    matrix_unit: str = ""  # another vendor's instruction that may be used
    arithmetic: str = ""  # half or byte, if a portable kernel may use that in place of floats

    def sized_by(self, change: Callable[[int], int]) -> "Problem":
        sizes = {name: change(getattr(self, name)) for name in ("batches", "rows", "cols", "depth", "taps")}
        return replace(self, **sizes)  # type: ignore[arg-type]

    @property
    def key(self) -> str:
        return "".join(map(str, self.fields))

    @property
    def fields(self) -> tuple[str | int, ...]:
        traits = [f"conv{self.taps}" if self.is_conv else "matmul", "fp16" if self.half else "fp32"]
        traits.append("image" if self.image else "tensor" if self.tensor_cores else "buffer")
        if self.bits:
            traits.append(f"{self.bits}bit")
        if self.arithmetic == "byte":
            traits.append("rounded")
        return "/".join(traits) + "/", self.batches, "x", self.rows, "x", self.cols, "x", self.depth


@dataclass(frozen=True)
class Choice:
    """A variant and its parameters; each variant's source says what they mean, and ignores the rest."""

    variant: str  # panel, vector, tensor, warpgroup, matrix; or tiled or register, perhaps with an arithmetic
    tile_rows: int = 0
    tile_cols: int = 0
    tile_depth: int = 0
    item_rows: int = 0
    item_cols: int = 0
    slices: int = 1
    stages: int = 1
    splits: int = 1
    method: str = "direct"  # or im2col

    @property
    def is_on_tensor_cores(self) -> bool:
        return self.variant in ("tensor", "warpgroup")

    @property
    def form(self) -> str:
        """The variant without its arithmetic."""
        return self.variant.partition(" ")[0]

    @property
    def word_levels(self) -> int:
        """How many levels one instruction multiplies."""
        return 2 if self.variant == "matrix" else _WORD_LEVELS[self.variant.partition(" ")[2]]

    @property
    def template(self) -> str:
        return "gemm_tensor" if self.is_on_tensor_cores else f"gemm_{self.form}"

    @property
    def group_size(self) -> int:
        if self.variant == "panel":
            return 1
        items = (self.tile_rows // self.item_rows) * (self.tile_cols // self.item_cols)
        return items * {"tensor": 32, "warpgroup": 128}.get(self.variant, self.slices)

    @property
    def split_buffers(self) -> int:
        """A warpgroup that takes a depth of 32 at a time, in fp32, keeps the parts of B beside its stages."""
        return 3 * (self.variant == "warpgroup" and self.tile_depth == 32)

    @property
    def local_bytes(self) -> int:
        if self.is_on_tensor_cores:
            return (
                self.stages * (self.tile_rows + self.tile_cols) + self.split_buffers * self.tile_cols
            ) * 128
        if self.form == "tiled":
            tiles = self.stages * self.tile_depth // self.word_levels * (self.tile_rows + 4 + self.tile_cols)
            return 4 * max(tiles, (self.slices - 1) * self.tile_rows * self.tile_cols)
        if self.variant == "matrix":
            return 80 * self.tile_rows + 64 * (self.tile_cols + 4)
        return 16 * self.group_size if self.variant == "vector" else 0

    @property
    def kernel(self) -> "Choice":
        """Equal for choices that share a kernel."""
        return replace(self, splits=min(self.splits, 2), method="direct")

    def __str__(self) -> str:
        depth = f"x{self.tile_depth}" if self.tile_depth else ""
        counts = {"slices": self.slices, "stages": self.stages, "splits": self.splits}
        text = f"{self.variant} {self.tile_rows}x{self.tile_cols}{depth} by {self.item_rows}x{self.item_cols}"
        text += "".join(f" {name} {count}" for name, count in counts.items() if count > 1)
        return f"im2col + {text}" if self.method == "im2col" else text


_STAGE_VECTOR = Choice("vector", 1, 16, 0, 1, 4, 32)
_STAGE_REGISTER = Choice("register", 32, 16, 32, 1, 4)
# All items of a group read the same weights. The smallest groups are for tiny devices.
_NARROW_TILES = [
    Choice("register", rows * items, cols, 32, rows, cols)
    for items in (64, 128, 16, 1)
    for rows, cols in ((4, 4), (4, 8), (2, 8), (1, 4))
]


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(TILE_TABLE.read_text(encoding="utf-8"))
    return table


def _tiles(kind: str, device: DeviceInfo) -> list[tuple[Choice, Mapping[str, float]]]:
    entries = (entry for entry in _table()[kind] if device.traits.takes_tile(entry.get("not_for", ())))
    return [(Choice(**entry["choice"]), entry.get("cost", {})) for entry in entries]


def depth_step(problem: Problem, choice: Choice) -> int:
    return (64 if problem.half else 32) if choice.is_on_tensor_cores else choice.tile_depth


def tile_count(problem: Problem, choice: Choice) -> int:
    return (
        problem.batches * ceil_div(problem.rows, choice.tile_rows) * ceil_div(problem.cols, choice.tile_cols)
    )


def split_depth(problem: Problem, choice: Choice) -> int:
    """The depth that one group takes."""
    return round_up(ceil_div(problem.depth, choice.splits), depth_step(problem, choice))


def _with_splits(problem: Problem, choice: Choice, device: DeviceInfo) -> Iterator[Choice]:
    yield choice
    tiles = tile_count(problem, choice)
    for splits in (2, 3, 4, 6, 8, 12, 16):
        split = replace(choice, splits=splits)
        if (
            tiles * splits > 5 * device.cores
            or tiles * splits * choice.tile_rows * choice.tile_cols > _MOST_PARTIAL_SUMS
        ):
            return
        if ceil_div(problem.depth, split_depth(problem, split)) == splits:
            yield split


def resident_groups(choice: Choice, device: DeviceInfo) -> int:
    """How many share a core."""
    room, items = int(_USABLE_SHARE * device.capabilities.core_local_memory), device.traits.core_items
    if choice.variant == "warpgroup":
        sums = choice.item_rows * choice.item_cols // 128
        items = CORE_REGISTERS // (sums * (2 if choice.split_buffers else 1) + OTHER_REGISTERS)
    return max(min(room // max(choice.local_bytes, 1), items // choice.group_size), 1)


def cost_terms(problem: Problem, choice: Choice, device: DeviceInfo) -> dict[str, float]:
    """What a launch's time is made of. Each tile in the table has a fitted weight for each term."""
    groups = tile_count(problem, choice) * choice.splits
    steps = split_depth(problem, choice) // depth_step(problem, choice)
    turns = ceil_div(groups, device.cores)  # groups on the busiest core
    waves = ceil_div(turns, resident_groups(choice, device))
    return {
        "launch": 1,
        "wave": waves,
        "wave_step": waves * steps,
        "mean_step": groups * steps / device.cores,
        "output": problem.batches * problem.rows * problem.cols / device.cores,
        "gather_step": steps * (problem.taps > 0),
        "step": steps,
        "group": turns,
        "group_step": turns * steps,
        "gather": turns * steps * (problem.taps > 0),
        "split": choice.splits > 1,
        "share": choice.splits * (choice.splits > 1),
        "split_group": turns * (choice.splits > 1),
    }


def _stage_estimate(
    problem: Problem, choice: Choice, weights: Mapping[str, float], device: DeviceInfo, groups: int
) -> float:
    """Microseconds as a stage of a megakernel, whose `groups` take its tiles in waves."""
    terms = cost_terms(problem, choice, device)
    waves = ceil_div(tile_count(problem, choice) * choice.splits, groups)
    terms |= {"wave": waves, "wave_step": waves * terms["step"]}
    extra = _WARPGROUP_STAGE * (choice.variant == "warpgroup")
    return extra + sum(weights.get(name, 0) * term for name, term in terms.items())


def tile_kinds(problem: Problem) -> list[str]:
    """The sections of the table that serve it."""
    if problem.tensor_cores:
        return ["tensor fp32" if not problem.half else "tensor packed" if problem.bits else "tensor fp16"]
    arithmetics = dict.fromkeys((problem.arithmetic, ""))
    return [f"{form} {arithmetic}".strip() for arithmetic in arithmetics for form in ("tiled", "register")]


@lru_cache(maxsize=1024)
def _estimates(problem: Problem, device: DeviceInfo) -> dict[Choice, float]:
    """Microseconds for each choice in the table, on the GPU that it was fitted on."""
    return {
        choice: sum(weights.get(name, 0) * term for name, term in cost_terms(problem, choice, device).items())
        for kind in tile_kinds(problem)
        for tile, weights in _tiles(kind, device)
        for choice in _with_splits(problem, tile, device)
    }


def _is_tiny(problem: Problem) -> bool:
    """It gains nothing from tensor cores, so it keeps every bit of fp32."""
    weights = problem.cols * problem.depth
    return not problem.half and weights <= 1 << 12 and problem.batches * problem.rows * weights <= 1 << 20


def _matrix_candidates(problem: Problem, device: DeviceInfo) -> list[Choice]:
    """The largest tile that fills the device comes first."""
    tiles = [tile for tile, _ in _tiles(problem.matrix_unit, device)]
    return sorted(tiles, key=lambda tile: max(2 * device.cores - tile_count(problem, tile), 0))


def _local_memory_for(problem: Problem, choice: Choice, device: DeviceInfo) -> int:
    if choice.variant == "warpgroup":  # its tiles come straight from memory, so packed weights cannot
        return device.capabilities.core_local_memory * (device.capabilities.warpgroups and not problem.bits)
    return device.capabilities.large_local_memory if choice.variant == "tensor" else device.local_memory


def _fitting(choices: list[Choice], problem: Problem, device: DeviceInfo) -> list[Choice]:
    return [
        choice
        for choice in choices
        if choice.group_size <= device.max_work_group
        and VARIANTS[choice.template].is_usable(device)
        and choice.local_bytes <= _local_memory_for(problem, choice, device)
    ]


def _gpu_candidates(problem: Problem, device: DeviceInfo) -> list[Choice]:
    if problem.tensor_cores or problem.matrix_unit:
        portable = _gpu_candidates(replace(problem, tensor_cores=False, matrix_unit=""), device)
        if problem.matrix_unit:
            own, wins = _matrix_candidates(problem, device), problem.rows > 16
        else:
            own = sorted(estimates := _estimates(problem, device), key=estimates.__getitem__)
            wins = device.tensor_cores_win(problem.half) and not _is_tiny(problem)
        own = _fitting(own, problem, device)
        first, second = (own, portable) if wins else (portable, own)
        return first[:3] + second[:1] + first[3:] + second[1:]  # so that `tune` soon tries the other kind
    vector = [
        Choice("vector", 1, cols, 0, 1, 4, slices) for cols, slices in ((16, 64), (32, 32), (16, 16), (32, 2))
    ]
    estimates, best_form = (
        _estimates(problem, device),
        "tiled" if device.capabilities.fast_local else "register",
    )
    general = (
        sorted(estimates, key=lambda choice: (choice.form != best_form, estimates[choice])) + _NARROW_TILES
    )
    choices = vector + general if problem.rows <= 2 else general + vector if problem.rows <= 16 else general
    return _fitting(choices, problem, device)


def _cpu_shapes(cols: int, device: DeviceInfo) -> list[tuple[int, int]]:
    # Sums, one row of B and a broadcast element must fit in the vector registers.
    shapes = (
        [(6, 64), (8, 48), (12, 32), (12, 16), (5, 64), (7, 48)]
        if device.vector_width >= 16
        else [(device.tile_vectors, 16), (min(device.tile_vectors - 1, 4), 16)]
    )
    # The width is chosen without the rows, so that one packing serves every input shape.
    return sorted(shapes, key=lambda shape: round_up(cols, shape[1]) * (1 + 2 / shape[1]))


def cpu_panel(cols: int, device: DeviceInfo) -> int:
    return _cpu_shapes(cols, device)[0][1]


def _cpu_candidates(problem: Problem, device: DeviceInfo) -> list[Choice]:
    shapes = _cpu_shapes(problem.cols, device)
    if problem.rows <= 2:
        shapes.insert(0, (1, shapes[0][1]))
    blocks = [(100, 256, 256), (100, 256, 128), (48, 512, 256), (200, 128, 384)]
    if device.vector_width < 16:  # a narrow panel of this depth still fits the first cache
        blocks.insert(0, (100, 256, 384))
    return [
        Choice("panel", round_up(tile_rows, rows), tile_cols // cols * cols, depth, rows, cols)
        for tile_rows, tile_cols, depth in blocks
        for rows, cols in shapes
    ]


def candidates(problem: Problem, device: DeviceInfo) -> list[Choice]:
    """Every choice that the device's limits allow, the likely fastest first. The method is left open."""
    if GEMM_PANEL.is_usable(device):
        return _cpu_candidates(problem, device)
    if not GEMM_TENSOR.is_usable(device):
        problem = replace(problem, tensor_cores=False)
    return _gpu_candidates(problem, device)


def _untuned(problem: Problem, device: DeviceInfo, allowed: list[Choice], compiled: Set[Choice]) -> Choice:
    """A kernel that the plan has anyway is worth a little speed, since each new one delays a cold start."""
    problem = replace(problem, tensor_cores=allowed[0].is_on_tensor_cores)
    estimates = {} if device.is_cpu else _estimates(problem, device)
    if allowed[0] not in estimates:
        return allowed[0]
    limit = estimates[allowed[0]] + max(0.05 * estimates[allowed[0]], 1.0)
    close = (x for x in allowed if x.form == allowed[0].form and estimates.get(x, inf) <= limit)
    return next((choice for choice in close if choice.kernel in compiled), allowed[0])


def choose_stage(
    problem: Problem, device: DeviceInfo, staging: Staging, compiled: Set[Choice]
) -> Choice | None:
    """The likely fastest in a megakernel. None if its kernel failed the self-test."""
    if _is_tiny(problem):
        choice = _STAGE_VECTOR if problem.rows <= problem.depth else _STAGE_REGISTER
    else:
        estimates = {
            choice: _stage_estimate(problem, choice, weights, device, staging.groups)
            for kind in tile_kinds(problem)
            for tile, weights in _tiles(kind, device)
            if tile.group_size == _STAGE_REGISTER.group_size
            and tile.local_bytes <= min(_local_memory_for(problem, tile, device), staging.local_bytes)
            for choice in _with_splits(problem, tile, device)
        }
        choice = min(estimates, key=lambda x: estimates[x] - _WORTH_OF_A_BODY * (x.kernel in compiled))
    return choice if VARIANTS[choice.template].is_usable(device) else None


def choose(
    problem: Problem,
    device: DeviceInfo,
    tuned: Mapping[str, Any] | None,
    conv: str,
    compiled: Set[Choice] = frozenset(),
) -> Choice:
    """The tuned choice if it is still a candidate, else the likely fastest. `conv` may fix the method."""
    allowed = candidates(problem, device)
    if not allowed:
        raise UnsupportedError(
            f"every product kernel that fits {device.name} failed `clinfer devices --check`; "
            "try another --mem, --precision or --device"
        )
    if conv == "auto" and not IM2COL.is_usable(device):
        conv = "direct"
    method = str(tuned.get("method")) if tuned and conv == "auto" else conv
    record = {**(tuned or {}), "method": "direct"}
    choice = next((choice for choice in allowed if tuned and asdict(choice) == record), None)
    choice = choice or _untuned(problem, device, allowed, compiled)
    return replace(choice, method="im2col") if problem.is_conv and method == "im2col" else choice
