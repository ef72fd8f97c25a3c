"""The Open Inference Protocol, with NVIDIA's tritonclient as the client."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.servers import KINDS, TABLE, word_ids

RNG = np.random.default_rng(1)


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.address, concurrency=40) as opened:
        yield opened


def inputs(is_binary=True, **arrays):
    made = (triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items())
    return [each.set_data_from_numpy(x, is_binary) for each, x in zip(made, arrays.values())]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("chat", "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready("rows", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("rows")["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 8]},
        {"name": "index", "datatype": "INT64", "shape": [-1]},
    ]
    assert client.get_model_config("copy")["output"][0]["data_type"] == "TYPE_STRING"
    assert (
        len(client.get_model_repository_index()) == len(client.get_inference_statistics()["model_stats"]) == 6
    )
    with pytest.raises(InferenceServerException, match="cannot load"):
        client.load_model("digits")


@pytest.mark.parametrize("is_binary", [True, False])
def test_every_kind_of_tensor_comes_back_whole(client, is_binary):
    arrays = {
        "text": np.array(["", "é\0🙂", "b"], object),
        "flag": np.array([True, False, True]),
        "small": np.array([0, 255, 7], np.uint8),
        "half": np.array([np.nan, -np.inf, 0.1], np.float16),
    }
    outputs = [triton.InferRequestedOutput(f"{name}_out", is_binary) for name in arrays]
    result = client.infer("copy", inputs(is_binary, **arrays), outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert [x.decode() if is_binary else x for x in result.as_numpy("text_out")] == [*arrays.pop("text")]
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
def test_chosen_outputs_and_compression(client, packing):
    x, index = RNG.standard_normal((3, 8), np.float32), np.array([4, 0, 11])
    packed = {"request_compression_algorithm": packing, "response_compression_algorithm": packing}
    result = client.infer(
        "rows", inputs(x=x, index=index), outputs=[triton.InferRequestedOutput("y")], **packed
    )
    np.testing.assert_allclose(result.as_numpy("y"), x + TABLE[index], 1e-6)
    assert result.as_numpy("minus") is None


def test_a_text_model_takes_tensors_too(client):
    ids = np.array([word_ids("a b")])
    result = client.infer(
        "vectors", inputs(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
    )
    own = TABLE[ids] * KINDS[0]
    np.testing.assert_allclose(result.as_numpy("last_hidden_state"), own + own.sum(1), atol=1e-5)


def counts(client, model):
    (found,) = client.get_inference_statistics(model)["model_stats"]
    return np.array([found["inference_count"], found["execution_count"]])


def test_requests_at_once_get_their_own_results_and_a_bad_one_fails_alone(client):
    xs, before = RNG.standard_normal((40, 1, 8), np.float32), counts(client, "centred")
    looked_up = [client.async_infer("rows", inputs(x=x, index=np.array([n % 13]))) for n, x in enumerate(xs)]
    for n, pending in enumerate(looked_up):
        if n % 13 == len(TABLE):
            with pytest.raises(InferenceServerException, match="400"):
                pending.get_result()
        else:
            np.testing.assert_allclose(pending.get_result().as_numpy("y"), xs[n] + TABLE[n % 13], 1e-6)
    for pending in [client.async_infer("centred", inputs(x=x)) for x in xs]:
        assert not pending.get_result().as_numpy("y").any()
    assert (counts(client, "centred") - before).tolist() == [40, 40]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": [1.5]}, "only values"),
        ({"data": [True]}, "only values"),
        ({"data": [2**63]}, "too large"),
        ({"data": [1, 2]}, "reshape"),
        ({"data": [[1]]}, "nested"),
        ({"datatype": "INT32"}, "int32"),
        ({"shape": [0, 2**40], "data": []}, "limit"),
        ({"name": "other"}, "no input"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
        ({"data": None, "parameters": {"binary_data_size": 8}}, "body ends"),
    ],
)
def test_a_bad_tensor_is_refused(server, change, words):
    x = {"name": "x", "shape": [1, 8], "datatype": "FP32", "data": [[0] * 8]}
    index = {"name": "index", "shape": [1], "datatype": "INT64", "data": [1]}
    assert server.call("/v2/models/rows/infer", {"inputs": [x, index]})[1]["outputs"][1]["data"] == [-1]
    status, answer = server.call("/v2/models/rows/infer", {"inputs": [x, index | change]})
    assert status in (400, 413) and words in answer["error"]
