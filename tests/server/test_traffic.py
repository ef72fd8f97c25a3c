"""Seeded mixes of good and bad requests, and a fuzz of the parsers. `make test-serve` runs the long ones."""

import copy
import gzip
import io
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from tests.server.test_openai import HELLO, TOOLS, framed
from tests.support.commands import MEMORY_CAP, wait_until
from tests.support.decoders import BEGIN, byte_ids
from tests.support.servers import TABLE, chances_after, greedy, score_of, serving, text_of, vector_of

JSON_LENGTH = "Inference-Header-Content-Length"
FUZZ_SECONDS = 600


def words(rng, most=4):
    return " ".join(rng.choices("abcdefgh", k=rng.randint(1, most)))


def assert_greedy(text, prompt, most):
    """Where the two best tokens are all but equal, either will do."""
    if text != text_of(expected := greedy(prompt, most)):
        gaps = (
            np.diff(np.sort(chances_after(prompt + expected[:at]))[-2:]) for at in range(len(expected) + 1)
        )
        assert min(gaps) < 1e-4


def chat(server, rng):
    said, most = "A shared start. " * rng.randrange(8) + words(rng), rng.randint(1, 12)
    asked = {"messages": [{"role": "user", "content": said}], "max_tokens": most, "stream": True}
    *events, done = server.call("/v1/chat/completions", asked)[1].removeprefix(b"data: ").split(b"\n\ndata: ")
    assert done == b"[DONE]\n\n"
    text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    assert_greedy(text, framed(f"user:{said}".encode()), most)


def completion(server, rng):
    prompt, most = words(rng, 100), rng.randint(1, 12)
    answer = server.call("/v1/completions", {"prompt": prompt, "max_tokens": most})[1]
    assert_greedy(answer["choices"][0]["text"], byte_ids(BEGIN, prompt.encode()), most)


def constant(server, rng):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": (value := [words(rng)])}}}
    answer = server.call("/v1/chat/completions", {"messages": HELLO, "response_format": form})[1]
    assert json.loads(answer["choices"][0]["message"]["content"]) == value


def embedding(server, rng):
    texts = [words(rng, 10) for _ in range(rng.randint(1, 5))]
    found = [x["embedding"] for x in server.call("/v1/embeddings", {"input": texts})[1]["data"]]
    np.testing.assert_allclose(found, [*map(vector_of, texts)], atol=1e-5)


def reranking(server, rng):
    query, documents = words(rng), [words(rng) for _ in range(3)]
    results = server.call("/v1/rerank", {"query": query, "documents": documents})[1]["results"]
    found = {x["index"]: x["relevance_score"] for x in results}
    assert found == pytest.approx({at: score_of(query, x) for at, x in enumerate(documents)}, 1e-4)


def inference_body(x, index):
    inputs = [
        {"name": "x", "shape": [*x.shape], "datatype": "FP32", "parameters": {"binary_data_size": x.nbytes}},
        {"name": "index", "shape": [len(index)], "datatype": "INT64", "data": index},
    ]
    return {"inputs": inputs, "outputs": [{"name": "y", "parameters": {"binary_data": False}}]}, x.tobytes()


def inference(server, rng):
    index = [rng.randrange(len(TABLE)) for _ in range(rng.randint(1, 2))]
    x = np.random.default_rng(rng.getrandbits(32)).standard_normal((len(index), 8), np.float32)
    asked, binary = inference_body(x, index)
    text = json.dumps(asked).encode()
    answer = server.call("/v2/models/rows/infer", text + binary, {JSON_LENGTH: str(len(text))})[1]
    np.testing.assert_allclose(answer["outputs"][0]["data"], (x + TABLE[index]).ravel(), 1e-6)


def malformed(server, rng):
    beyond, binary = inference_body(np.zeros((1, 8), np.float32), [99])
    text = json.dumps(beyond).encode()
    request = rng.choice(
        [
            ("/v1/chat/completions", b'{"messages": ['),
            ("/v1/completions", {"prompt": [9999]}),
            ("/v1/embeddings", {"input": [["a"]]}),
            ("/v2/models/rows/infer", text + binary, {JSON_LENGTH: str(len(text))}),
        ]
    )
    assert server.call(*request)[0] == 400


def oversized(server, rng):
    if rng.random() < 0.5:
        assert server.call("/v1/embeddings", b" " * 100_000, {"Content-Length": str(10**10)})[0] == 413
    else:
        assert server.call("/v1/completions", {"prompt": "a" * rng.choice([500, 2_000_000])})[0] == 400


def abandoned(server, rng):
    asked = {"prompt": words(rng, 100), "max_tokens": 150, "n": 2, "stream": rng.random() < 0.5}
    is_unfinished = rng.random() < 0.3
    connection = server.begin("/v1/completions", asked, {"Content-Length": "9999"} if is_unfinished else {})
    if asked["stream"] and not is_unfinished:
        connection.getresponse().close()
    connection.close()


def send_mix(server, seeds):
    def send(seed):
        rng = random.Random(seed)
        good, bad = (
            (chat, completion, constant, embedding, reranking, inference),
            (malformed, oversized, abandoned),
        )
        rng.choice(good if seed % 10 else bad)(server, rng)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(send, seeds))
    wait_until(
        lambda: server.metric("clinfer_requests_open") == server.metric("clinfer_cache_tokens_held") == 0
    )
    assert server.metric("clinfer_requests_total", status="500") == 0


def test_a_short_mix(server):
    send_mix(server, range(200))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the metric of memory needs /proc")
def test_memory_stays_level_through_ten_thousand_requests(server):
    resident = []
    for start in range(0, 10_000, 1000):
        send_mix(server, range(start, start + 1000))
        resident.append(server.metric("process_resident_memory_bytes") / 2**20)
    print("MiB after each thousand:", *map(round, resident))
    assert max(resident[5:]) - max(resident[1:5]) < 8
    assert server.metric("clinfer_preemptions_total") and server.metric("clinfer_prompt_tokens_reused_total")


ODD = [
    *(None, True, False, 0, 1, -1, 2, 0.5, 2**31, 2**63, -(2**63) - 1, 10**400, 1e308, 1e-320, float("nan")),
    *(
        "",
        " ",
        "a",
        "\0",
        "\ud800",
        "é🙂",
        "<|im_end|>",
        "../x",
        "{{ 7 * 7 }}",
        "a" * 3000,
        "BYTES",
        "BOOL",
        "FP16",
    ),
    *([], {}, [[]], [0], [""], [None], {"": {}}, {"type": "object"}, {"$ref": "#"}, {"pattern": "(a*)*\\1"}),
]
CALL = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": '{"colour": "red"}'}}
SAMPLING = {"max_tokens": 3, "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 1}
SAMPLING |= {"stop": ["a"], "logit_bias": {"1": 1}, "presence_penalty": 1, "repetition_penalty": 1.1}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": TOOLS[0]["function"]["parameters"]}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": [{"type": "text", "text": "a"}]},
]
KINDS = {"text": ("BYTES", "a"), "flag": ("BOOL", True), "small": ("UINT8", 1), "half": ("FP16", 0.5)}
COPIED = [{"name": name, "shape": [1], "datatype": kind, "data": [x]} for name, (kind, x) in KINDS.items()]
BINARY_TEXT = {"name": "text", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": 5}}
CHAT, COPY = "/v1/chat/completions", "/v2/models/copy/infer"
SEEDS = [
    (
        CHAT,
        {"model": "chat", "messages": HISTORY, "tools": TOOLS, "tool_choice": "required", "max_tokens": 3},
        b"",
    ),
    (
        CHAT,
        {"messages": HELLO, "response_format": SCHEMA, "logprobs": True, "top_logprobs": 1, **SAMPLING},
        b"",
    ),
    (
        CHAT,
        {"messages": HELLO, "chat_template_kwargs": {"tools": False}, "max_tokens": 3, "stream": True},
        b"",
    ),
    (
        "/v1/completions",
        {"prompt": ["a", [1, 2]], "logprobs": 1, "echo": False, "suffix": "", **SAMPLING},
        b"",
    ),
    ("/v1/embeddings", {"input": ["a", [2, 3]], "dimensions": 2, "truncate": True, "prompt_name": None}, b""),
    ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "truncate": True}, b""),
    ("/v2/models/rows/infer", *inference_body(np.ones((2, 8), np.float32), [1, 2])),
    (COPY, {"id": "a", "inputs": COPIED, "parameters": {"binary_data_output": True}}, b""),
    (COPY, {"inputs": [BINARY_TEXT, *COPIED[1:]]}, b"\1\0\0\0a"),
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(data, rng):
    start = rng.randrange(len(data) + 1)
    return data[:start] + rng.randbytes(rng.randrange(4)) + data[start + rng.choice([0, 1, 4, 10**6]) :]


def form_request(rng):
    soundfile.write(sound := io.BytesIO(), np.zeros(100), 16000, format=rng.choice(["WAV", "FLAC", "OGG"]))
    fields = {
        '"language"': b"de",
        '"temperature"': b"0",
        '"stream"': b"false",
        '"file"; filename="a"': sound.getvalue(),
    }
    parts = (
        b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % (k.encode(), v)
        for k, v in fields.items()
    )
    kinds = (
        "multipart/form-data",
        "multipart/form-data; boundary=b; charset=x",
        "application/x-www-form-urlencoded",
    )
    kind = rng.choice(kinds) if rng.random() < 0.2 else "multipart/form-data; boundary=b"
    return "/v1/audio/transcriptions", damaged(b"".join(parts) + b"--b--\r\n", rng), {"Content-Type": kind}


def mutated_request(rng):
    if rng.random() < 0.12:
        return form_request(rng)
    path, asked, binary = copy.deepcopy(rng.choice(SEEDS))
    for _ in range(rng.choice([0, 1, 1, 1, 2])):
        (holder, key), (other, other_key) = rng.choices(list(places(asked)) or [({"": 0}, "")], k=2)
        if (choice := rng.random()) < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[other_key] if choice < 0.35 else rng.choice(ODD))
    text = json.dumps(asked).encode()
    body, headers = text + binary, {JSON_LENGTH: str(len(text))}
    if rng.random() < 0.05:
        headers[JSON_LENGTH] = rng.choice(["", "-1", "0", "9" * 5000, "²", str(len(text) - 1)])
    if rng.random() < 0.1:
        body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
    return path, damaged(body, rng) if rng.random() < 0.2 else body, headers


def fuzz(server, seeds):
    """Each answer is a success, or a refusal in its protocol's form."""
    statuses, deadline, connection = Counter(), time.monotonic() + FUZZ_SECONDS, server.connect()
    for seed in seeds:
        path, body, headers = mutated_request(random.Random(seed))
        status, answer = server.call(path, body, headers, connection=connection)
        assert status in (200, 400, 404, 413) and time.monotonic() < deadline, (seed, answer, server.log)
        if status != 200:
            assert (answer["error"] if path.startswith("/v2") else answer["error"]["message"]).strip()
        statuses[status] += 1
    connection.close()
    assert min(statuses[200], statuses[400]) > len(seeds) / 10
    return statuses


def test_a_short_fuzz(server):
    fuzz(server, range(400))


@pytest.mark.slow
@pytest.mark.posix
def test_a_long_fuzz(folders):
    names = ("chat", "vectors", "scores", "whisper", "rows.onnx", "copy.onnx")
    cap = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_CAP}, {MEMORY_CAP}))"
    with serving(
        *(folders / name for name in names), "--streams", 4, "--cache-tokens", 512, prelude=cap
    ) as server:
        print(dict(fuzz(server, range(400, 30_400))))
