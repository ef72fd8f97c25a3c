"""Checks a caller's arrays against the model's declared inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clinfer.errors import InputError, UnsupportedError
from clinfer.ir.graph import Port
from clinfer.ir.tensor import Array


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join('?' if s is None else str(s) for s in shape)}]"


def _as_array(port: Port, given: Any) -> Any:
    try:
        # Lists and Python numbers have no type of their own, so they take the model's.
        is_on_device = hasattr(given, "lease")
        array = given if is_on_device else np.asarray(given, None if hasattr(given, "dtype") else port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"input {port.name!r} is not an array: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "SU" and port.dtype == np.dtype(object):
        array = array.astype(str).astype(object)
    if port.dtype is not None and array.dtype != port.dtype:
        raise InputError(f"input {port.name!r} has type {array.dtype}, and the model takes {port.dtype}")
    if not port.takes(array.shape):
        have, want = shape_text(array.shape), shape_text(port.shape)
        raise InputError(f"input {port.name!r} has shape {have}, and the model takes {want}")
    return array


def _as_value(port: Port, given: Any) -> Any:
    """A sequence is a list of arrays, and an empty optional is None."""
    if type(given) is np.ndarray and port.dtype is given.dtype and not port.containers:
        if port.takes(given.shape):  # a decoder has a hundred such inputs at every token
            return given
    elif port.is_map and not hasattr(given, "dtype"):
        from clinfer.engine.dictionaries import as_rows

        given = as_rows(port, given)
    if not port.containers:
        return _as_array(port, given)
    if port.containers[0] == "optional":
        return None if given is None else _as_value(replace(port, containers=port.containers[1:]), given)
    if port.containers != ("sequence",):
        raise UnsupportedError(
            f"input {port.name!r} is a {' of '.join(port.containers)}, which is not supported"
        )
    if not isinstance(given, list | tuple):
        raise InputError(f"input {port.name!r} is a sequence: give a list of arrays")
    return [_as_array(replace(port, shape=None), item) for item in given]


def check_feeds(
    ports: Sequence[Port], optional: Collection[str], given: Mapping[str, Any]
) -> dict[str, Array]:
    """The arrays in the model's order. An `optional` input has a default in the model."""
    names = {port.name: None for port in ports}
    if unknown := [name for name in given if name not in names]:
        required = [name for name in names if name not in optional]
        raise InputError(f"the model has no input {unknown[0]!r}; its inputs are {required}")
    if len(given) < len(names):
        given = {port.name: None for port in ports if port.containers[:1] == ("optional",)} | dict(given)
        if missing := [name for name in names if name not in given and name not in optional]:
            raise InputError(f"no value was given for the model's inputs {missing}")
    return {port.name: _as_value(port, given[port.name]) for port in ports if port.name in given}


def request_of(names: Sequence[str] | None, given: Mapping[str, Any]) -> list[object] | None:
    """Equal for runs that differ only in their values. None unless all inputs are plain arrays."""
    request: list[object] = [*(names or ())]
    for name, array in given.items():
        if type(array) is not np.ndarray or not array.dtype.isnative:
            return None
        request.append((name, array.shape, array.dtype))
    return request
