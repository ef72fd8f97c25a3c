"""Processors with vectors of 128 bits, and models that reach each of the CPU's register tiles."""

from functools import partial

import numpy as np

from clinfer.tools.selftest.samples import SAMPLES, Sample

_PLAIN = {"kind": "cpu", "vector_width": 4, "has_avx2": False, "has_vnni": False}
PROCESSORS = {"neon": _PLAIN | {"has_neon": True}, "sse": _PLAIN | {"has_neon": False}}


def _attention(m, queries, size):
    q, k, v = (m.normal(1, 2, tokens, size) for tokens in (queries, 150, 150))
    scores = m.op(
        "Mul", m.op("MatMul", q, m.op("Transpose", k, perm=[0, 1, 3, 2])), m.constant(np.float32(0.2)[None])
    )
    m.output(m.op("MatMul", m.op("Softmax", scores), v))


def _gated_recurrence(m):
    m.output(m.op("GRU", m.normal(5, 3, 5), m.weight(1, 3 * 70, 5), m.weight(1, 3 * 70, 70), hidden_size=70))


def _depthwise(m):
    m.output(m.op("Conv", m.normal(1, 40, 12, 19), m.weight(40, 1, 3, 3), group=40, pads=[1] * 4))


_CONVOLUTIONS = [f"{kind}convolution" for kind in ("", "wide ", "grouped ", "first ", "separable ")]
MODELS = {name: SAMPLES[name] for name in ("products", "integers", "one row", "recurrence", *_CONVOLUTIONS)}
MODELS |= {
    "attention": partial(_attention, queries=70, size=64),
    "one query": partial(_attention, queries=1, size=64),
}
MODELS |= {"gated recurrence": _gated_recurrence, "depthwise": _depthwise}


def sample_of(name):
    MODELS[name](sample := Sample())
    return sample
