"""The values of a run in progress, and how a segment's signature reads them and its results replace them."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from clinfer.ir.tensor import Array, Tensor, allocate
from clinfer.ir.values import Item, Items, Nothing
from clinfer.plan.formulas import Register, resolved
from clinfer.plan.segment import (
    Computed,
    Constant,
    Counted,
    Labels,
    Listed,
    Passed,
    Result,
    Signature,
    Source,
)
from clinfer.runtime.memory import RunTensor

RunValue = RunTensor | Items | Nothing
Scope = dict[str, RunValue]
Read = Callable[[RunTensor], Array]  # gives the content on the host, waiting for it if need be
WHOLE_FLOATS = 1 << 23
_OTHER_FLOATS = 1 << 64


@dataclass(frozen=True)
class Labelled:
    """The origin of a tensor of which only the free axes are known."""

    labels: Labels


def labels_of(tensor: RunTensor) -> Labels:
    labels: Labels = getattr(tensor.origin, "labels", ())
    return labels if len(labels) == len(tensor.shape) else (None,) * len(tensor.shape)


def on_host(array: Array, origin: object = None) -> RunTensor:
    return RunTensor(array.shape, array.dtype, array, None, origin)


def as_item(value: RunValue) -> Item:
    """For an operator that runs between plans."""
    if not isinstance(value, RunTensor):
        return value
    tensor = allocate(value.shape, value.dtype)
    tensor.value.live = value
    return tensor


def constant_result(array: Array) -> Constant:
    once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    once = np.array(once, order="C")
    content = repr(once.tolist()).encode() if once.dtype.hasobject else once.tobytes()
    digest = hashlib.sha256(repr((once.dtype.name, once.shape, array.shape)).encode() + content)
    return Constant(once, array.shape, digest.hexdigest()[:32])


def element_of(tensor: Tensor) -> RunTensor:
    """A sequence holds only whole run's tensors, and weights."""
    value = tensor.value.live
    return value if isinstance(value, RunTensor) else on_host(tensor.array())


def source_of(scope: Mapping[str, RunValue], source: Source) -> RunValue:
    name, place = source
    value = scope[name]
    if place is None or not isinstance(value, Items):
        return value
    return element_of(value.tensors[place])


def element_code(array: Array, index: int) -> int:
    """An element's value; or for a float that is no small whole number, an integer of its own."""
    element = array.flat[index]
    if array.dtype.kind in "biu":
        return int(element)
    if (
        abs(number := float(element)) < WHOLE_FLOATS
        and number.is_integer()
        and (number or math.copysign(1, number) > 0)
    ):
        return int(number)
    return _OTHER_FLOATS + int.from_bytes(element.tobytes())


def match(signature: Signature, scope: Mapping[str, RunValue], read: Read) -> tuple[int, ...] | None:
    """The variables, if the values fit the signature. Its guards are not checked."""
    values: dict[int, int] = {}
    controls = []
    for operand in signature.operands:
        if (value := scope.get(operand.source[0])) is None:
            return None
        if operand.source[1] is not None:  # the sequence's own operand came before, and had its length
            value = source_of(scope, operand.source)
        if not isinstance(value, RunTensor):
            is_sequence = isinstance(value, Items)
            if operand.kind != ("sequence" if is_sequence else "nothing"):
                return None
            if isinstance(value, Items) and operand.shape not in ((), (len(value.tensors),)):
                return None
        elif operand.kind == "constant":
            if not isinstance(value.origin, Constant) or value.origin.key != operand.key:
                return None
        elif (
            operand.kind != "tensor" or value.dtype != operand.dtype or len(value.shape) != len(operand.shape)
        ):
            return None
        else:
            for wanted, size in zip(operand.shape, value.shape):
                if size != (values.setdefault(wanted.index, size) if type(wanted) is Register else wanted):
                    return None
            if operand.elements:
                controls.append((operand, value))
    for operand, value in controls:  # last, since reading may wait for the device
        array = read(value)
        for index, wanted in operand.elements:
            code = element_code(array, index) if index < array.size else None
            if code is None or code != (
                values.setdefault(wanted.index, code) if type(wanted) is Register else wanted
            ):
                return None
    return tuple([values[index] for index in range(signature.variables)])


def delivered(
    result: Result, scope: Mapping[str, RunValue], outputs: Sequence[RunTensor], registers: Sequence[int]
) -> RunValue:
    if isinstance(result, Computed):
        output, shape = outputs[result.output], resolved(result.shape, registers)
        if output.origin is not None or output.shape != shape:
            return output.reshaped(shape, result)
        output.origin = result
        return output
    if isinstance(result, Passed):
        value = source_of(scope, result.source)
        if result.shape is None or not isinstance(value, RunTensor):
            return value
        shape = resolved(result.shape, registers)
        return value if shape == value.shape else value.reshaped(shape, result)
    if isinstance(result, Counted):
        elements = np.array(resolved(result.elements, registers), result.dtype)
        return on_host(elements.reshape(resolved(result.shape, registers)), result)
    if isinstance(result, Constant):
        is_whole = result.array.shape == result.shape
        return on_host(result.array if is_whole else np.broadcast_to(result.array, result.shape), result)
    if isinstance(result, Listed):
        items = [as_item(delivered(item, scope, outputs, registers)) for item in result.items]
        return Items(tuple(item for item in items if isinstance(item, Tensor)), result.dtype)
    return Nothing()
