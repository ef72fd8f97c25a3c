"""What `make test-arm` must find, beside the kernels' answers."""

import platform

import numpy as np

import clinfer
from clinfer.runtime.devices import choose_device


def test_the_device_is_an_arm_processor_with_its_own_tiles():
    info = choose_device().info
    assert (platform.machine(), info.kind, info.vector_width, info.has_neon) == ("aarch64", "cpu", 4, True)


def test_a_handwritten_two_is_read():
    session = clinfer.InferenceSession("models/digits.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: np.load("models/digit.npy")})
    assert scores.argmax() == 2
