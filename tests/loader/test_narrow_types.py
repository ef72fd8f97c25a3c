"""Initializers of the types that NumPy lacks."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from clinfer.errors import ModelError
from clinfer.loader.tensors import TensorReader

PACKED = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]


def drawn(shape, dtype):
    rng = np.random.default_rng(0)
    if dtype not in PACKED:
        return rng.standard_normal(shape).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, np.int8, endpoint=True).astype(dtype)


def moved_out(proto, folder, **fields):
    """Between other tensors' bytes."""
    (folder / "w.bin").write_bytes(b"\xff" * 3 + proto.raw_data + b"\xff" * 64)
    external = onnx.TensorProto(
        dims=proto.dims, data_type=proto.data_type, data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": "w.bin", "offset": 3, **fields}.items():
        external.external_data.add(key=key, value=str(value))
    return external


@pytest.mark.parametrize(
    "dtype", [*PACKED, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), (601, 503)])
def test_inline_and_external(tmp_path, dtype, shape):
    array = drawn(shape, dtype)
    proto = numpy_helper.from_array(np.asarray(array))
    for stored in (proto, moved_out(proto, tmp_path), moved_out(proto, tmp_path, length=len(proto.raw_data))):
        found = TensorReader(tmp_path / "m.onnx").dense(stored)
        assert (found.dtype, found.shape) == (dtype, shape)
        np.testing.assert_array_equal(found.astype(np.float32), array.astype(np.float32))


@pytest.mark.parametrize("dtype", PACKED)
def test_data_of_another_length(dtype):
    proto = numpy_helper.from_array(drawn((3, 7), dtype))
    for raw in (proto.raw_data[:-1], proto.raw_data + b"\0"):
        with pytest.raises(ModelError, match="is not that of"):
            TensorReader(None).dense(TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=raw))


@pytest.mark.parametrize("dtype", [*PACKED, ml_dtypes.bfloat16])
def test_nothing_is_held_but_the_stored_bytes_and_the_array(tmp_path, dtype):
    proto = numpy_helper.from_array(array := drawn(1 << 22, dtype))
    allowed = array.nbytes + len(proto.raw_data) * (dtype in PACKED) + (1 << 19)
    for stored in (proto, moved_out(proto, tmp_path)):
        tracemalloc.start()
        try:
            TensorReader(tmp_path / "m.onnx").dense(stored)
            assert tracemalloc.get_traced_memory()[1] < allowed
        finally:
            tracemalloc.stop()
