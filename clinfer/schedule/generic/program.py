"""Writes expressions as programs for the interpreter, `cl/generic/generic_map.cl`.

An instruction has eight words: its operation, the registers of its result and of two operands, and four
that depend on the operation. A value of 64 bits takes two registers. Narrower integers are extended to 32
bits, and a bool is 0 or 1. A size is twice its value; if it is free, twice its place among the launch's
numbers, plus 1.
"""

from collections.abc import Callable, Sequence

import numpy as np

from clinfer.ir import expr as ex
from clinfer.ir.expr import BOOL, FLOAT16, FLOAT32, FLOAT64, Expr, compute_type
from clinfer.ir.extent import is_free, plain
from clinfer.ir.tensor import POSITIONS, Dims, DType, Tensor, Value
from clinfer.schedule.codegen.exact_rounding import with_exact_rounding
from clinfer.schedule.generic.context import GenericContext
from clinfer.schedule.generic.kernels import (
    MAP,
    OPERATIONS,
    RARE_MAP,
    REGISTERS,
    WIDE,
    NoGenericKernelError,
    rare_functions,
)
from clinfer.schedule.storage import Storage

_WORDS = 8
_FIRST_UNNAMED = MAP.buffers + len(MAP.names) - MAP.unnamed
_SIGN = -(2**31)
_FIRST_OVERFLOWING = 65520.0
_PLAIN_FUNCTIONS = ("sqrt", "floor", "ceil", "rint", "trunc")


class TooLargeError(NoGenericKernelError):
    """It needs more buffers, numbers or registers than the interpreter has."""


class Register:
    """It gets its number once the program is whole."""


Word = int | Register
Held = tuple[Register, ...]  # a value's low word, and its high word if it has one
Split = Callable[[Tensor], tuple[Dims, Dims]]  # into those of the outer coordinate and those of the lanes


def along_lanes(tensor: Tensor) -> tuple[Dims, Dims]:
    return [], tensor.dims


def _is_wide(dtype: DType) -> bool:
    return dtype.itemsize == 8


class Program:
    def __init__(self, context: GenericContext) -> None:
        self._context = context
        self._instructions: list[list[Word]] = []
        self._buffers = {context.table: 0}
        self._numbers: dict[int, int] = {}
        self._kept: set[Register] = set()  # from one trip of a loop to the next
        self._is_rare = False

    def _size(self, size: int) -> int:
        if not is_free(size) and abs(size := int(size)) < 2**30:
            return 2 * size
        return 2 * (_FIRST_UNNAMED + self._numbers.setdefault(plain(size), len(self._numbers))) + 1

    def _emit(self, op: str | int, *words: Word) -> None:
        self._instructions.append([OPERATIONS[op] if isinstance(op, str) else op, *words])

    def _apply(self, op: str, a: Word = 0, b: Word = 0, *more: Word) -> Register:
        self._emit(op, result := Register(), a, b, *more)
        return result

    def _word(self, bits: int) -> Register:
        return self._apply("literal", 0, 0, bits)

    def _with(self, op: str, a: Register, bits: int) -> Register:
        return self._apply(op, a, self._word(bits))

    def _wide(self, op: str | int, a: Held, b: Held = ()) -> Held:
        if not self._context.device.has_int64:
            raise NoGenericKernelError
        low, high, b = Register(), Register(), b or a
        self._emit(op, low, a[0], b[0], high, a[-1], b[-1])
        return low, high

    def _memory(self, storage: Storage) -> list[tuple[int, int]]:
        """The buffer and the format, for each word of an element."""
        buffer, itemsize = self._buffers.setdefault(storage, len(self._buffers)), storage.dtype.itemsize
        return [(buffer, itemsize | skipped << 4) for skipped in range(0, itemsize, 4)]

    def _wrapped(self, word: Register, dtype: DType) -> Register:
        if dtype == BOOL or (spare := 32 - 8 * dtype.itemsize) <= 0:
            return word
        if dtype.kind == "i":
            return self._with("shr_int", self._with("shl_int", word, spare), spare)
        return self._with("and", word, (1 << 32 - spare) - 1)

    def _from_bits(self, bits: Held, dtype: DType) -> Held:
        if dtype == FLOAT16:
            return (self._apply("from_half", bits[0]),)
        if dtype == BOOL:
            return (self._apply("lt_int", self._word(0), bits[0]),)
        return (self._wrapped(bits[0], dtype),) if dtype.kind == "i" and dtype.itemsize < 4 else bits

    def _load(self, tensor: Tensor, split: Split) -> Held:
        outer, inner = split(tensor)
        inner = [(1, 0)] * (2 - len(inner)) + inner
        words, view = self._context.words, len(self._context.words)
        words += [self._size(tensor.offset), self._size(tensor.value.extent), len(outer), len(inner)]
        words += [self._size(number) for dims in (outer, inner) for dim in reversed(dims) for number in dim]
        if tensor.value is POSITIONS:
            return (self._apply("load", 0, 0, 0, 0, view),)
        storage = self._context.storage(tensor.value)
        bits = tuple(self._apply("load", 0, 0, *memory, view) for memory in self._memory(storage))
        return self._from_bits(bits, storage.dtype)

    def _read(self, value: Value, address: Register) -> Held:
        storage, last = self._context.storage(value), self._size(value.extent - 1)
        bits = tuple(self._apply("read", address, 0, *memory, last) for memory in self._memory(storage))
        return self._from_bits(bits, storage.dtype)

    def _constant(self, number: np.generic) -> Held:
        array = np.array([number])
        if array.dtype.kind not in "biuf":  # bfloat16, of which only the bits are used
            array = array.view(np.uint16)
        words = array.astype(np.int32) if array.itemsize < 4 else array.view(np.int32)
        return tuple(map(self._word, words.tolist()))

    def _check(self, holds: Register, code: int) -> None:
        self._emit("check", 0, holds, 0, *self._memory(self._context.failure_flag)[0], code)

    def _extended(self, a: Held, dtype: DType) -> Held:
        if len(a) == 2:
            return a
        return a[0], self._with("shr_int", a[0], 31) if dtype.kind == "i" else self._word(0)

    def _where(self, condition: Register, a: Held, b: Held) -> Held:
        return tuple(self._apply("where", x, y, condition) for x, y in zip(a, b))

    def _not(self, a: Register) -> Register:
        return self._with("xor", a, 1)

    def _equal(self, a: Held, b: Held, dtype: DType) -> Register:
        if dtype.kind == "f":
            return self._wide("eq_double", a, b)[0] if len(a) == 2 else self._apply("eq_float", *a, *b)
        words = [self._apply("eq_int", x, y) for x, y in zip(a, b)]
        return self._apply("and", *words) if len(a) == 2 else words[0]

    def _less(self, a: Held, b: Held, dtype: DType) -> Register:
        if len(a) == 2:
            return self._wide("lt_" + {"i": "long", "u": "ulong", "f": "double"}[dtype.kind], a, b)[0]
        if dtype == np.uint32:
            return self._apply("lt_int", self._with("xor", a[0], _SIGN), self._with("xor", b[0], _SIGN))
        return self._apply("lt_float" if dtype.kind == "f" else "lt_int", a[0], b[0])

    def _extreme(self, op: str, a: Held, b: Held, dtype: DType) -> Held:
        """Of equals it gives the second, and a NaN wins."""
        if dtype == FLOAT32:
            return (self._apply(f"{op}_float", *a, *b),)
        wins = self._less(a, b, dtype) if op == "min" else self._less(b, a, dtype)
        if dtype.kind == "f":
            wins = self._apply("or", wins, self._not(self._equal(a, a, dtype)))
        return self._where(wins, a, b)

    def _float_operation(self, op: str, args: Sequence[Held], dtype: DType) -> Held:
        a, b, op = args[0], args[-1], "fmod" if op == "rem" else op
        if op in ("neg", "abs"):
            return *a[:-1], self._with("xor", a[-1], _SIGN) if op == "neg" else self._with(
                "and", a[-1], ~_SIGN
            )
        if op == "multiply_add":
            return self._float_operation("add", [self._float_operation("mul", args[:2], dtype), b], dtype)
        is_arithmetic = op in ("add", "sub", "mul", "div")
        if not is_arithmetic and op not in OPERATIONS:
            raise NoGenericKernelError
        if dtype == FLOAT32:
            self._is_rare |= op in rare_functions(self._context.device)
            return (self._apply(f"{op}_float" if is_arithmetic else op, *a, *b),)
        if is_arithmetic or op in _PLAIN_FUNCTIONS:
            return self._wide(f"{op}_double", a, b)
        self._is_rare = True
        return self._wide(WIDE + OPERATIONS[op], a, b)

    def _integer_operation(self, op: str, a: Held, b: Held, dtype: DType) -> Held:
        if op in ("and", "or", "xor"):
            return tuple(self._apply(op, x, y) for x, y in zip(a, b))
        if op == "not":
            ones = 1 if dtype == BOOL else -1
            return tuple(self._wrapped(self._with("xor", word, ones), dtype) for word in a)
        if op in ("neg", "abs"):
            zero = (self._word(0),) * len(a)
            negated = self._integer_operation("sub", zero, a, dtype)
            return negated if op == "neg" else self._where(self._less(a, zero, dtype), negated, a)
        if op not in ("add", "sub", "mul", "div", "rem", "shl", "shr"):
            raise NoGenericKernelError
        is_unsigned = dtype.kind == "u" and op in ("div", "rem", "shr")
        if len(a) == 2 or (is_unsigned and dtype.itemsize == 4):
            operands = self._extended(a, dtype), self._extended(b, dtype)
            return self._wide(f"{op}_{'ulong' if is_unsigned else 'long'}", *operands)[: len(a)]
        if op == "rem":
            rest = self._apply("sub_int", *a, self._apply("mul_int", self._apply("div_int", *a, *b), *b))
            return self._where(b[0], (rest,), b)
        return (self._wrapped(self._apply(f"{op}_int", *a, *b), dtype),)

    def _cast(self, a: Held, source: DType, target: DType) -> Held:
        if target == BOOL:
            return (self._not(self._equal(a, (self._word(0),) * len(a), source)),)
        if target == FLOAT16:
            return (self._apply("from_half", self._apply("to_half", *self._cast(a, source, FLOAT32))),)
        if source == target:
            return a
        if source.kind != "f" and target.kind != "f":
            return self._extended(a, source) if _is_wide(target) else (self._wrapped(a[0], target),)

        def named(dtype: DType) -> str:
            if dtype.kind == "f":
                return "double" if _is_wide(dtype) else "float"
            if dtype == np.uint64:
                return "ulong"
            return "long" if _is_wide(dtype) or dtype == np.uint32 else "int"

        start, end = named(source), named(target)
        if {start, end} == {"int", "float"}:
            result: Held = (self._apply(f"{start}_to_{end}", *a),)
        else:
            a = a if source.kind == "f" else self._extended(a, source)
            result = self._wide(f"{'long' if start == 'int' else start}_to_{end}", a)
        return result if _is_wide(target) else (self._wrapped(result[0], target),)

    def _bitcast(self, a: Held, source: DType, target: DType) -> Held:
        if BOOL in (source, target):
            return self._cast(a, source, target)
        bits = (self._apply("to_half", *a),) if source == FLOAT16 else a
        if target == FLOAT16:
            return self._from_bits(bits, target)
        return (self._wrapped(bits[0], target),) if target.itemsize < 4 else bits

    def _node(self, node: Expr, args: list[Held], split: Split) -> Held:
        self._context.require_type(node.dtype)
        op, dtype = node.op, compute_type(node.args[-1].dtype if node.args else node.dtype)
        match op:
            case "literal" | "argument":
                return self._constant(node.payload)
            case "size":
                return (self._apply("number", 0, 0, self._size(node.payload)),)
            case "load":
                return self._load(node.payload, split)
            case "read":
                return self._read(node.payload, args[0][0])
            case "check":
                self._check(args[1][0], self._context.check_code(node.payload))
                return args[0]
            case "cast":
                return self._cast(args[0], dtype, node.dtype)
            case "bitcast":
                return self._bitcast(args[0], node.args[0].dtype, node.dtype)
            case "where":
                return self._where(args[0][0], args[1], args[2])
            case "eq":
                return (self._equal(args[0], args[1], dtype),)
            case "lt":
                return (self._less(args[0], args[1], dtype),)
            case "le" if dtype == FLOAT32:
                return (self._apply("le_float", *args[0], *args[1]),)
            case "le" if dtype == FLOAT64:
                return (
                    self._apply(
                        "or", self._less(args[0], args[1], dtype), self._equal(args[0], args[1], dtype)
                    ),
                )
            case "le":
                return (self._not(self._less(args[1], args[0], dtype)),)
            case "min" | "max":  # a bound leaves a zero's sign alone
                a, b = args if node.args[1].number is None else args[::-1]
                return self._extreme(op, a, b, dtype)
        if not args:
            raise NoGenericKernelError
        if dtype.kind == "f":
            return self._float_operation(op, args, dtype)
        return self._integer_operation(op, args[0], args[-1], dtype)

    def evaluate(self, root: Expr, split: Split = along_lanes, own: Held = ()) -> Held:
        """`own` holds the accumulator."""
        held: dict[Expr, Held] = {}
        root = with_exact_rounding(root, self._context.device)
        for node in ex.walk([root]):
            args = [held[arg] for arg in node.args]
            held[node] = own if node.op == "accumulator" else self._node(node, args, split)
        return held[root]

    def variable(self, first: Expr) -> Held:
        """Registers that `assign` may change."""
        held = self.evaluate(first)
        self._kept.update(held)
        return held

    def assign(self, variable: Held, value: Held) -> None:
        """Lanes past the end keep what they had."""
        for to, word in zip(variable, value):
            self._emit("copy", to, word)

    def combine(self, op: str, total: Held, term: Held, dtype: DType) -> None:
        if op in ("min", "max"):
            self.assign(total, self._extreme(op, total, term, dtype))
        elif dtype.kind == "f":
            self.assign(total, self._float_operation("add" if op == "sum" else "mul", [total, term], dtype))
        else:
            self.assign(total, self._integer_operation("add" if op == "sum" else "mul", total, term, dtype))

    @property
    def here(self) -> int:
        return len(self._instructions)

    def repeat(self, op: str, start: int, steps: int = 0) -> None:
        """Ends a loop over steps, chunks or halves, which began at `start`."""
        self._emit(op, 0, 0, 0, _WORDS * (self.here + 1 - start), 0, self._size(steps))

    def fold(self, op: str, total: Held, dtype: DType) -> None:
        """Combines a part's lanes into the first, which from now on is the only one."""
        start = self.here
        self._emit("halve")
        self.combine(op, total, tuple(self._apply("upper_half", word) for word in total), dtype)
        self.repeat("next_half", start)

    def store(self, held: Held, dtype: DType, output: Value) -> None:
        storage = self._context.place_output(output)
        if storage.is_half:
            (value,) = self._cast(held, compute_type(dtype), FLOAT32)
            if code := self._context.overflow_code(output):
                size, limit = self._with("and", value, ~_SIGN), self._constant(np.float32(_FIRST_OVERFLOWING))
                is_finite = self._with("lt_int", size, 0x7F800000)
                self._check(
                    self._apply("or", self._apply("lt_int", size, *limit), self._not(is_finite)), code
                )
            held = (self._apply("to_half", value),)
        else:
            held = self._cast(held, compute_type(dtype), output.dtype)
        row = (output.cols, output.pitch) if output.has_gaps else (output.size, output.size)
        for word, memory in zip(held, self._memory(storage)):
            self._emit("store", 0, word, 0, *memory, *map(self._size, row))

    def raise_at(self, output: Value, address: Held, value: Held) -> None:
        """Each element of `output` that is named keeps the greatest int32 that it is given."""
        memory = self._memory(self._context.storage(output))[0]
        self._emit("raise_at", 0, address[0], value[0], *memory, self._size(output.extent - 1))

    def _encoded(self) -> list[int]:
        last = {
            word: at
            for at, words in enumerate(self._instructions)
            for word in words
            if type(word) is Register
        }
        numbers: dict[Register, int] = {}
        free, encoded = list(range(REGISTERS))[::-1], list[int]()
        for at, words in enumerate(self._instructions):
            registers = dict.fromkeys(word for word in words if type(word) is Register)
            for register in registers:
                if register not in numbers:
                    if not free:
                        raise TooLargeError
                    numbers[register] = free.pop()
            encoded += [numbers[word] if isinstance(word, Register) else word for word in words]
            encoded += [0] * (_WORDS - len(words))
            free += [numbers[x] for x in registers if last[x] == at and x not in self._kept]
        return [*encoded, OPERATIONS["end"]]

    def launch(self, units: int, span: int, length: int, parts: int = 0) -> None:
        """See the kernel for the meaning of these."""
        if len(self._buffers) > MAP.buffers or len(self._numbers) > MAP.unnamed:
            raise TooLargeError
        encoded, context = self._encoded(), self._context
        numbers = {f"p{at}": size for size, at in self._numbers.items()}
        numbers |= {
            "units": units,
            "span": span,
            "length": length,
            "parts": parts,
            "entry": len(context.words),
        }
        context.words += encoded
        context.launch(RARE_MAP if self._is_rare else MAP, list(self._buffers), -(-units // span), numbers)
