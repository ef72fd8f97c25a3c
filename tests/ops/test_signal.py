import numpy as np
import pytest

from clinfer.errors import ModelError
from tests.support.graphs import Const, Net, assert_matches, check, check_device, random_array, single


def as_complex(x):
    return x[..., 0].astype(complex) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_parts(numbers, dtype):
    return np.stack([numbers.real, numbers.imag][: 1 + np.iscomplexobj(numbers)], -1).astype(dtype)


# Direct, factored, prime, and factored with a long prime.
@pytest.mark.parametrize("length", [1, 2, 7, 12, 1000, 521, 1042])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 0), (1, 1, 0), (2, 1, 1)]
)
def test_dft(length, parts, inverse, onesided):
    rng = np.random.default_rng(length)
    for given in (length, length + 3, length // 3 + 1):
        x = random_array(rng, (2, given, 3, parts), np.float64 if length < 20 else np.float32)
        function = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
        expected = function(x[..., 0] if function is np.fft.rfft else as_complex(x), length, 1)
        net = single("DFT", x, Const(length), Const(-3), inverse=inverse, onesided=onesided)
        assert_matches(net.run_numpy(), [as_parts(expected, x.dtype)], atol=1e-5 * abs(expected).max())


def test_dft_default_axis_changed_in_opset_20():
    x = random_array(np.random.default_rng(0), (2, 4, 6, 1))
    for opset, axis in ((17, 1), (20, 2)):
        expected = as_parts(np.fft.fft(x[..., 0], axis=axis), x.dtype)
        assert_matches(single("DFT", x, opset=opset).run_numpy(), [expected])


@pytest.mark.parametrize(("length", "step"), [(16, 5), (600, 160)])
def test_stft(length, step):
    rng = np.random.default_rng(1)
    x, window = random_array(rng, (2, 1500, 1)), rng.random(length, np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, ::step]
    plain = single("STFT", x, Const(step), None, Const(length), onesided=0)
    assert_matches(plain.run_numpy(), [as_parts(np.fft.fft(frames), x.dtype)], atol=1e-4)
    expected = [as_parts(np.fft.rfft(frames * window), x.dtype)]
    check_device(single("STFT", x, Const(step), window), expected=expected, atol=1e-4)


@pytest.mark.parametrize("samples", [2, 90])
def test_stft_takes_a_real_signal_without_its_last_axis(samples):
    x, length = random_array(np.random.default_rng(2), (3, samples)), min(samples, 20)
    frames = np.lib.stride_tricks.sliding_window_view(x, length, 1)[:, ::5]
    expected = [as_parts(np.fft.rfft(frames), x.dtype)]
    check_device(single("STFT", x, Const(5), None, Const(length)), expected=expected, atol=1e-4)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    check(single(op, Const(13), periodic=periodic))


def test_hamming_coefficients_changed_in_opset_29():
    net = single("HammingWindow", Const(9), periodic=0, output_datatype=11, opset=29)
    assert_matches(net.run_numpy(), [np.hamming(9)])


@pytest.mark.parametrize(("bands", "length", "rate", "low"), [(8, 16, 8192, 0), (80, 400, 16000, 20)])
def test_mel_weights(bands, length, rate, low):
    edges = Const(low, np.float32), Const(rate / 2, np.float32)
    check(single("MelWeightMatrix", Const(bands), Const(length), Const(rate), *edges))


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 5, 5), (2, 2, 12, 12), (0, 3, 3), (2, 0, 0)])
def test_determinants(shape):
    x = random_array(np.random.default_rng(2), shape, np.float64)
    assert_matches(single("Det", x).run_numpy(), [np.linalg.det(x)])


def test_determinants_that_need_pivots_or_are_zero():
    x = np.float32([[[0, 2, 0], [0, 0, 3], [4, 0, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]], np.eye(3)[::-1]])
    assert_matches(single("Det", x).run_device(), [np.float32([24, 0, -1])])


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize(
    "code",
    [{"bits": 1}, {"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 5}, {"radix": 3, "group_size": 39}],
)
def test_pack_and_unpack(code, word):
    x = np.random.default_rng(3).integers(0, code.get("radix") or 2 ** code["bits"], (2, 101, 3), np.uint8)
    net = single("Pack", x, axis=1, output_type=word, opset=29, **code)
    packed = net.run_onnx_reference()
    assert_matches(net.run_numpy(), packed)
    assert_matches(single("Unpack", *packed, Const(101), axis=1, opset=29, **code).run_numpy(), [x])


X = np.ones((1, 8, 2), np.float32)


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (single("DFT", X, onesided=1), "real input"),
        (single("DFT", X, None, Const(-1)), "axis 2"),
        (single("STFT", X, Const(1), None, Const(9), onesided=0), "do not fit"),
        (single("Det", X), "square"),
        (single("Pack", X.astype(np.uint8), bits=2, radix=3, opset=29), "radix"),
    ],
)
def test_refusals(net, words):
    with pytest.raises(ModelError, match=words):
        net.run_numpy()


def phase_of(net, x, y):
    zero, pi = Const(0, np.float32), Const(np.pi, np.float32)
    angle = net.op("Atan", net.op("Div", y, x))
    turned = net.op("Where", net.op("Greater", y, zero), net.op("Add", angle, pi), net.op("Sub", angle, pi))
    return net.op("Where", net.op("Less", x, zero), turned, angle)


def spectrum_parts(net, signal, length):
    spectrum = net.op("STFT", signal, Const(length), None, Const(length))
    return [net.op("Gather", spectrum, Const(part), axis=3) for part in (0, 1)]


@pytest.mark.parametrize(("length", "precision"), [(5, None), (20, None), (800, None), (6, "fp16")])
def test_a_phase_as_exports_spell_it_is_that_of_atan2(length, precision):
    signal, net = random_array(np.random.default_rng(0), (1, 6 * length, 1)) - 1, Net()
    signal[0, :length] = 0
    phase_of(net, *spectrum_parts(net, signal, length))
    (phase,) = net.run_device(precision=precision) if precision else net.run_numpy()
    expected = np.fft.rfft(signal.reshape(1, 6, length).astype(np.float64))
    np.testing.assert_allclose(phase, np.angle(expected + 0), atol=1e-2)
    np.testing.assert_allclose(phase[0, 1:, 0], net.run_onnxruntime()[0][0, 1:, 0], atol=1e-2)


def test_any_other_phase_is_as_it_is_spelled():
    signal, net = random_array(np.random.default_rng(0), (1, 24, 1)) - 1, Net()
    x, y = np.float32([[-1, 0, 1], [0, 0, 0]])
    spectrum_parts(net, signal, 6)
    outputs = phase_of(net, *spectrum_parts(net, signal, 2)), phase_of(net, net.name(x), net.name(y))
    of_pairs, of_inputs = net.run_numpy(*outputs)
    is_negative = np.fft.rfft(signal.reshape(1, 12, 2)).real < 0
    np.testing.assert_array_equal(of_pairs, np.float32(-np.pi) * is_negative)
    np.testing.assert_array_equal(of_inputs, np.float32([-np.pi, np.nan, 0]))


@pytest.mark.parametrize("length", [4, 20, 521, 800])
def test_silence_and_a_real_signals_lowest_frequency_have_exact_zeros(length):
    signal = random_array(np.random.default_rng(0), (2, length, 1)) * np.float32([[[0]], [[1]]])
    (spectrum,) = single("DFT", signal).run_numpy()
    assert not spectrum[0].any()
    assert spectrum[1, 0, 1] == 0
