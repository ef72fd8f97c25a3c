"""The embedded PoCL compiles for the vector instructions that the processor has."""

import pytest

from clinfer.runtime.drivers.embedded_pocl import fitting_name

SSE = {"sse2", "sse4_1"}
AVX = SSE | {"avx"}
AVX2 = AVX | {"avx2", "fma", "f16c", "bmi2"}
AVX512 = AVX2 | {"avx512f", "avx512vl", "avx512dq", "avx512bw", "avx512cd"}


@pytest.mark.parametrize(
    ("detected", "flags", "expected"),
    [
        pytest.param("znver3", AVX512, "skylake-avx512", id="zen-4"),
        pytest.param("generic", AVX512, "skylake-avx512", id="zen-5"),
        pytest.param("generic", AVX2, "haswell", id="unknown-with-avx2"),
        pytest.param("generic", SSE, "x86-64", id="unknown-without-avx"),
        pytest.param("icelake-server", AVX2, "haswell", id="avx512-hidden"),
        pytest.param("skylake", SSE, "x86-64", id="avx-hidden"),
        pytest.param("nocona", AVX2, "haswell", id="old-model-number"),
    ],
)
def test_a_name_that_disagrees_with_the_flags_is_replaced(detected, flags, expected):
    assert fitting_name(detected, flags) == expected


@pytest.mark.parametrize(
    ("detected", "flags"),
    [("cascadelake", AVX512), ("znver3", AVX2), ("skylake", AVX2), ("ivybridge", AVX), ("goldmont", SSE)],
)
def test_a_name_that_agrees_with_the_flags_is_kept(detected, flags):
    assert fitting_name(detected, flags) == detected
