"""Jinja's sandbox, with bounds on a template's steps and memory.

No system's limits are used, since they differ and hold for a whole process. Instead each value is measured as
it is made, and an operation that can multiply a size is judged before it runs.
"""

import inspect
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from string import Formatter
from types import FrameType, GeneratorType
from typing import Any

from jinja2 import Environment, Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_MOST_STEPS = 2_000_000  # a message takes a few hundred at most
_LARGEST_VALUE = 1 << 22  # characters, beyond four times those of the conversation
_VALUES_IN_ALL = 16  # of the largest size
_ITEM = 8  # characters that an item of a list counts for
_KEPT = "kept value"  # a filter that no template can spell
_WIDTHS = ("center", "ljust", "rjust", "zfill", "to_bytes")
_COUNTS = ("batch", "slice", "round")
_REMAINDERS = ("divisibleby", "even", "odd")  # tests, which format a string that they are given


def _size(value: Any, most: int = sys.maxsize) -> int:
    """About the length of its text, so a part counts as often as it appears. It stops beyond `most`."""
    total, waiting = 0, [value]
    while waiting and total <= most:
        if isinstance(value := waiting.pop(), str | bytes):
            total += len(value)
        elif isinstance(value, int):
            total += value.bit_length()
        elif type(value).__module__ != "jinja2.runtime" and isinstance(value, Collection):
            total += _ITEM * len(value)
            if not isinstance(value, range):
                waiting += [*value, *value.values()] if isinstance(value, Mapping) else value
    return total


def _width(values: Sequence[Any]) -> int:
    return sum(abs(value) if isinstance(value, int) else _size(value) for value in values)


def _formatted_size(layout: Any, values: Sequence[Any], mark: str) -> int:
    """`mark` starts a field: a percent sign or a brace."""
    layout = layout.decode("latin-1") if isinstance(layout, bytes) else str(layout)
    if mark == "{":
        specs = [spec for _, _, spec, _ in Formatter().parse(layout) if spec is not None]
        if any("{" in spec for spec in specs):
            raise SecurityError("a format's computed width may be too large")
    else:
        specs = re.findall(r"[%)]([-+ #\d.*]*)", layout)
    widths = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[^\D0]\d*", spec))
    given = _width([x for x in values if isinstance(x, int)]) if any("*" in spec for spec in specs) else 0
    return len(layout) + widths + given + len(specs) * _size(values)


def _growth(name: str, subject: Any, others: Sequence[Any]) -> int:
    """A bound on the result of a filter or method; 0 for those that give a small multiple of their input."""
    if name in _WIDTHS or name in _COUNTS:
        return _width(others) * (_ITEM if name in _COUNTS else 1)
    if name in ("indent", "expandtabs"):
        breaks = len(str(subject).splitlines()) if name == "indent" else ascii(subject).count("\\t")
        return (breaks + 1) * _width(others)
    if name == "replace":
        subject, *parts = (x if isinstance(x, bytes) else str(x) for x in (subject, *others))
        texts = [part for part in parts if isinstance(part, type(subject))]
        pairs = ((old, new) for at, old in enumerate(texts) for new in texts[:at] + texts[at + 1 :])
        return max((subject.count(old) * len(new) for old, new in pairs), default=0)
    if name in ("translate", "wordwrap", "urlize", "pprint"):
        return _size(subject) * _size(subject if name == "pprint" else others)
    return 0


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Its members change after it was measured, so its text leaves them out."""
        return "<Namespace>"


class _Measured(NodeTransformer):
    """Sends the values that the syntax itself makes through a filter."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def filtered(value: nodes.Node, name: str) -> nodes.Node:
            return nodes.Filter(value, name, [], [], None, None, lineno=node.lineno)

        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.Concat):
            return filtered(filtered(nodes.List(node.nodes, lineno=node.lineno), _KEPT), "join")
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        return (
            filtered(node, _KEPT)
            if is_slice or is_tuple or isinstance(node, nodes.List | nodes.Dict)
            else node
        )


class Sandbox(ImmutableSandboxedEnvironment):
    """Renders one template at a time."""

    intercepted_binops = frozenset(("*", "**", "+", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(finalize=self._written, **options)
        self._allow(0)
        self.filters |= {"tojson": self._to_json, _KEPT: lambda value: value}
        self.filters = {name: self._guarded(name, function) for name, function in self.filters.items()}
        self.tests |= {name: self._guarded(name, self.tests[name]) for name in _REMAINDERS}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def _allow(self, conversation: int) -> None:
        self._largest = _LARGEST_VALUE + 4 * conversation
        self._room = _VALUES_IN_ALL * self._largest
        # Lists by their ids, so that one which grows in a loop is not gone through in each trip.
        self._lists: dict[int, tuple[list[Any], int]] = {}

    def _measured(self, value: Any) -> int:
        return self._lists[id(value)][1] if id(value) in self._lists else _size(value, self._largest)

    def _check(self, size: int, what: str = "a value") -> None:
        if size > self._largest:
            raise SecurityError(f"{what} is too large for a template's memory")

    def _kept(self, value: Any, size: int = 0) -> Any:
        if isinstance(value, GeneratorType):
            return iter(self._kept(list(value)))
        self._check(size := size or self._measured(value))
        if isinstance(value, list):
            self._lists[id(value)] = value, size
        self._room -= len(value) if isinstance(value, str) else sys.getsizeof(value)
        if self._room < 0:
            raise SecurityError("its values together are too large for a template's memory")
        return value

    def _written(self, value: Any) -> Any:
        return value if isinstance(value, str) else self._kept(str(value))

    def concat(self, pieces: Any) -> str:
        """Joins what a template, a macro or a block has written."""
        kept, size = [], 0
        for piece in pieces:
            self._check(size := size + len(piece), "its text")
            kept.append(piece)
        return str(self._kept("".join(kept)))

    def _to_json(self, value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        """Jinja's own filter escapes for HTML, and sorts the keys."""
        if unknown := layout.keys() - {"indent", "separators", "sort_keys"}:
            raise TemplateError(f"tojson takes no {min(unknown)!r}")
        self._check(_width([layout.get("indent")]), "the result of tojson")
        return self.concat(json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value))

    def _guarded(self, name: str, function: Any) -> Callable[..., Any]:
        @wraps(function)
        def guarded(*given: Any, **named: Any) -> Any:
            first = int(isinstance(given[0], Environment | Context | nodes.EvalContext))
            subject, others = given[first], [*given[first + 1 :], *named.values()]
            if name == "join":
                subject = list(subject)
                size = len(subject) * _size(others)
            elif name == "format" or (name in _REMAINDERS and isinstance(subject, str | bytes)):
                size = _formatted_size(subject, _operands(others), "%")
            else:
                size = _growth(name, subject, others)
            self._check(size, f"the result of {name}")
            return self._kept(function(*given[:first], subject, *given[first + 1 :], **named))

        return guarded

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        others = [
            *given,
            *(value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")),
        ]
        self._check(_size(others, self._largest), "an argument")
        method = inspect.unwrap(function) if inspect.isfunction(function) else function
        if inspect.isroutine(method) and isinstance(
            subject := getattr(method, "__self__", None), str | bytes | int
        ):
            if (name := method.__name__) == "join" and given:
                given = (list(given[0]), *given[1:])
                size = len(given[0]) * _size(subject)
            elif name in ("format", "format_map"):
                size = _formatted_size(subject, others, "{")
            else:
                size = _growth(name, subject, others)
            self._check(size, f"the result of {name}")
        return self._kept(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        size = 0
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            size = 64 * (
                bits * right if operator == "**" else bits + right.bit_length()
            )  # long ones are slow
        elif operator == "%" and isinstance(left, str | bytes):
            size = _formatted_size(left, _operands([right]), "%")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            size = left * _size(right) if isinstance(left, int) else _size(left) * right
        elif operator == "+" and isinstance(left, list) and isinstance(right, list):
            return self._kept(left + right, self._measured(left) + self._measured(right))
        self._check(size, f"the result of {operator}")
        return self._kept(super().call_binop(context, operator, left, right))

    def load(self, source: str, known: dict[str, Any]) -> Template:
        return self.from_string(_Measured().visit(self.parse(source)).set_environment(self), known)

    def render(self, template: Template, /, **values: Any) -> str:
        """The sandbox bounds one range, but not loops within loops, so the steps are counted."""
        steps, earlier = 0, sys.gettrace()

        def count(frame: FrameType, *_: object) -> Any:
            nonlocal steps
            if frame.f_code.co_filename != "<template>":
                return None
            if (steps := steps + 1) > _MOST_STEPS:
                raise SecurityError("it takes too many steps")
            return count

        self._allow(_size(values))
        sys.settrace(count)
        try:
            return template.render(values)
        finally:
            sys.settrace(earlier)


def _operands(values: Sequence[Any]) -> Sequence[Any]:
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
