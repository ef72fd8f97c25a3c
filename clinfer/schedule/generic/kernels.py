"""The generic kernels' sources, which depend on the device alone, and their launches."""

from dataclasses import dataclass, field
from functools import cache

from clinfer.ir.integer import EXACT_FLOAT_TERMS
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.plan import GENERIC
from clinfer.schedule.codegen.kernel_builder import KernelBuilder, _isolate, kernel_file

REGISTERS = 32
MOST_ITEM_ROWS, MOST_ROW_COLS = 240, 1024  # of a CPU's work-item in a product
ARGUMENT_BYTES = 512  # no kernel has more

_OPERATIONS = """end literal number load read store raise_at check copy next_step next_chunk halve upper_half
    next_half where and or xor add_int sub_int mul_int div_int shl_int shr_int lt_int eq_int int_to_float
    float_to_int add_float sub_float mul_float div_float min_float max_float lt_float le_float eq_float
    to_half from_half sqrt floor ceil rint trunc exp erf tanh log log1p expm1 sin cos pow"""
_WIDE_OPERATIONS = """add_long sub_long mul_long div_long rem_long div_ulong rem_ulong shl_long shr_long
    shr_ulong lt_long lt_ulong long_to_float ulong_to_float float_to_long float_to_ulong add_double sub_double
    mul_double div_double lt_double eq_double sqrt_double floor_double ceil_double rint_double trunc_double
    long_to_double ulong_to_double double_to_long double_to_ulong double_to_int float_to_double
    double_to_float"""
# These take long to compile, as do the functions of doubles, so only a second interpreter has them.
_RARE_FUNCTIONS = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "fmod")
WIDE = 128  # operations from here on take 64 bits: first the functions of doubles, in the order of floats'
OPERATIONS = {name: code for code, name in enumerate((*_OPERATIONS.split(), *_RARE_FUNCTIONS))}
OPERATIONS |= {name: code for code, name in enumerate(_WIDE_OPERATIONS.split(), 2 * WIDE)}

_WINDOW = """height width out_height out_width taps_y taps_x stride_y stride_x dilation_y dilation_x
    pad_y pad_x"""
_PRODUCT = f"""{_WINDOW} a_buffer b_buffer c_buffer values_buffer zeros_buffer scales_buffer
    rows cols channels item_rows item_cols row_items col_items a_offset a_picture a_line a_pixel
    b_offset b_col b_tap_y b_tap_x b_channel c_offset c_row inner_batches middle_batches
    a_inner b_inner c_inner a_middle b_middle c_middle a_outer b_outer c_outer
    bits block_size zero_col zero_block scale_col group_cols has_plain_codes is_integer is_one_row"""
_SLIDING = f"""{_WINDOW} x_buffer weights_buffer result_buffer x_offset x_picture x_line x_pixel
    channels pitch units span has_weights is_max"""


class NoGenericKernelError(Exception):
    """The layer needs its final kernel."""


@dataclass(frozen=True)
class Kernel:
    file: str
    buffers: int
    named: str  # its numbers after the buffers' bases
    includes: tuple[str, ...] = ()
    unnamed: int = 0  # further numbers
    is_rare: bool = False

    @property
    def names(self) -> list[str]:
        return ["groups_before", "items", *self.named.split(), *(f"p{at}" for at in range(self.unnamed))]


MAP = Kernel("generic_map", 12, "units span length parts entry", ("vector_math",), 45)
RARE_MAP = Kernel(MAP.file, MAP.buffers, MAP.named, MAP.includes, MAP.unnamed, is_rare=True)
PANEL = Kernel("generic_panel", 6, _PRODUCT, ("generic_operands",))
REGISTER = Kernel("generic_register", 6, _PRODUCT, ("generic_operands",))
WINDOW = Kernel("generic_window", 3, _SLIDING, (), 2)


def rare_functions(device: DeviceInfo) -> tuple[str, ...]:
    """Mesa links no sine with some builds of its library, which must not cost the models that need none."""
    return (*_RARE_FUNCTIONS, "sin", "cos") if device.quirks.may_not_compile else _RARE_FUNCTIONS


def lanes(device: DeviceInfo) -> int:
    return 16 if device.is_cpu else 4


def chunk(device: DeviceInfo) -> int:
    """The elements in a register of the interpreter."""
    return 256 if device.is_cpu else 4


def panel_cols(device: DeviceInfo) -> int:
    return 32 if device.vector_width >= 16 else 16


def group_size(device: DeviceInfo) -> int:
    return 1 if device.is_cpu else 1 << min(64, device.max_work_group).bit_length() - 1


@cache
def _source(kernel: Kernel, on_cpu: bool, constants: tuple[tuple[str, int], ...]) -> tuple[str, str]:
    vectors, rest = divmod(kernel.buffers + len(kernel.names), 16)
    assert not rest, rest
    buffers = [f"buffer{at}" for at in range(kernel.buffers)]
    parameters = [f"Buffer {name}" for name in buffers] + [f"int16 scalars{at}" for at in range(vectors)]
    macros: dict[str, object] = {
        **dict(constants),
        "PACKED_PARAMETERS": ", ".join(parameters),
        "BUFFERS": ", ".join(buffers),
        "NUMBER_COUNT": 16 * vectors,
        "UNPACKING": "; ".join(
            f"STORE_VECTOR(int, 16, __private, numbers + {16 * at}, scalars{at})" for at in range(vectors)
        ),
    }
    named = kernel.names[: -kernel.unnamed or None]
    macros |= {name: f"numbers[{at}]" for at, name in enumerate(named, kernel.buffers)}
    if kernel.file == MAP.file:
        macros |= {f"OP_{name}": code for name, code in OPERATIONS.items()}
        macros |= {"WIDE": WIDE, "IS_RARE": int(kernel.is_rare), "REGISTERS": REGISTERS}
    text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    text += "".join(map(kernel_file, ("generic_entry", *kernel.includes, kernel.file)))
    assert kernel.file.startswith(GENERIC)
    return _isolate(kernel.file, ("common",), on_cpu, text)


def source_of(kernel: Kernel, device: DeviceInfo) -> tuple[str, str]:
    """Its name and text."""
    constants = {
        "GROUP_SIZE": group_size(device),
        "LANES": lanes(device),
        "MATH_LANES": lanes(device),
        "CHUNK": chunk(device),
        "SLACK": lanes(device) if device.is_cpu else 0,
        "VECTORS": panel_cols(device) // 16,
        "SINES_ARE_USUAL": int("sin" not in rare_functions(device)),
        "HAS_INT64": int(device.has_int64),
        "HAS_FP64": int(device.has_fp64),
        "EXACT_TERMS": EXACT_FLOAT_TERMS,
        "MOST_ITEM_ROWS": MOST_ITEM_ROWS,
        "MOST_ROW_COLS": MOST_ROW_COLS,
    }
    return _source(kernel, device.is_cpu, tuple(constants.items()))


def usual_kernels(device: DeviceInfo) -> dict[str, str]:
    """They compile together, once for a device."""
    return dict(source_of(x, device) for x in (MAP, PANEL if device.is_cpu else REGISTER, WINDOW))


@dataclass
class GenericLaunch(KernelBuilder):
    kernel: Kernel = field(kw_only=True)

    def source(self) -> tuple[str, str]:
        return source_of(self.kernel, self.device)
