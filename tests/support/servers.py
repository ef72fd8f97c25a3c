"""`clinfer serve` in a process of its own on the loopback address, with tiny seeded models."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache

import numpy as np
import onnxruntime
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import TIME_CAP, command, save_model, wait_until
from tests.support.decoders import (
    END,
    HEADS,
    WIDTH,
    byte_ids,
    decoder_folder,
    decoder_model,
    word_tokenizer,
    write_json,
)
from tests.support.encoder_decoders import log_softmax

WORDS, LONGEST = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"], 12
_RNG = np.random.default_rng(0)
TABLE, KINDS, WEIGHTS = (_RNG.standard_normal(shape, np.float32) for shape in ((12, 8), (2, 8), (8, 1)))
CONTEXT = 400
DECODER = decoder_model(context=CONTEXT)
# Turns as in `decoders.TEMPLATE`, with the tools' names before them, and calls in the style of Hermes.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name + ':' + tool.function.description }}"
    "{% endfor %}{% for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def chat_folder(folder):
    decoder_folder(folder, DECODER)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    write_json(folder, generation_config={"eos_token_id": byte_ids(END)})
    return folder


@cache
def _decoder():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(DECODER, options)


def chances_after(ids):
    """ONNX Runtime's log-probabilities of the next token."""
    feeds = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
    feeds = {name: np.array(rows, np.int64) for name, rows in feeds.items()}
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)
    feeds |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    return log_softmax(_decoder().run(["logits"], feeds)[0][0, -1])


def greedy(prompt, most, adjust=lambda new, scores: scores):
    """Without the stop token."""
    new = []
    while len(new) < most:
        if [token := int(adjust(new, chances_after(prompt + new)).argmax())] == byte_ids(END):
            break
        new.append(token)
    return new


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def encoder_folder(folder, scores=False):
    """Each token's vector depends on the text's other real tokens, and on their types."""
    folder.mkdir()
    ids = (np.int64, ["batch", "tokens"])
    nodes = [
        ("Gather", ["table", "input_ids"], "words"),
        ("Gather", ["kinds", "token_type_ids"], "types"),
        ("Mul", ["words", "types"], "own"),
        ("Cast", ["attention_mask"], "real", {"to": 1}),
        ("Unsqueeze", ["real", "one"], "row"),
        ("MatMul", ["row", "own"], "context"),
    ]
    if scores:
        nodes += [("Squeeze", ["context", "one"], "sum"), ("MatMul", ["sum", "weights"], "logits")]
    else:
        nodes += [("Add", ["own", "context"], "last_hidden_state")]
    outputs = {nodes[-1][2]: (np.float32, ["batch", 1] if scores else ["batch", "tokens", 8])}
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ids)
    save_model(
        folder / "model.onnx", nodes, inputs, outputs, table=TABLE, kinds=KINDS, weights=WEIGHTS / 8, one=[1]
    )

    tokenizer = word_tokenizer(WORDS)
    write_json(folder, tokenizer=tokenizer, tokenizer_config={"model_max_length": LONGEST})
    return folder


def word_ids(text):
    return [2, *map(WORDS.index, text.split()), 3]


def vector_of(text):
    own = TABLE[word_ids(text)].astype(np.float64) * KINDS[0]
    mean = (own + own.sum(0)).mean(0)
    return mean / np.linalg.norm(mean)


def score_of(query, document):
    total = (TABLE[word_ids(query)] * KINDS[0]).sum(0) + (TABLE[word_ids(document)[1:]] * KINDS[1]).sum(0)
    return 1 / (1 + np.exp(-(total.astype(np.float64) @ WEIGHTS / 8).item()))


def tensor_models(folder):
    """`rows` keeps the rows of a batch apart, and `centred` mixes them."""
    matrix = (np.float32, ["batch", 8])
    looked_up = [
        ("Gather", ["table", "index"], "row"),
        ("Add", ["x", "row"], "y"),
        ("Neg", ["index"], "minus"),
    ]
    index = (np.int64, ["batch"])
    centring = [("ReduceMean", ["x", "zero"], "mean"), ("Sub", ["x", "mean"], "y")]
    kinds = {
        "text": (object, ["n"]),
        "flag": (bool, ["n"]),
        "small": (np.uint8, ["n"]),
        "half": ("f2", ["n"]),
    }
    copies = [("Identity", [name], f"{name}_out") for name in kinds]
    return [
        save_model(
            folder / "rows.onnx",
            looked_up,
            {"x": matrix, "index": index},
            {"y": matrix, "minus": index},
            table=TABLE,
        ),
        save_model(folder / "centred.onnx", centring, {"x": matrix}, {"y": matrix}, zero=[0]),
        save_model(folder / "copy.onnx", copies, kinds, {f"{name}_out": x for name, x in kinds.items()}),
    ]


class Server:
    def __init__(self, process, log, headers):
        self.process, self._log, self._headers = process, log, headers
        wait_until(lambda: "listening on" in self.log or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(re.search(r"listening on http://127.0.0.1:(\d+)", self.log)[1])
        self.address = f"127.0.0.1:{self.port}"

    @property
    def log(self):
        with open(self._log) as file:
            return file.read()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIME_CAP)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), TIME_CAP)

    def accepts(self):
        try:
            with self.socket():
                return True
        except ConnectionError:
            return False

    def begin(self, path, body=None, headers=None, connection=None):
        """A POST if there is a body. Anything but bytes is sent as JSON."""
        connection = connection or self.connect()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, self._headers | (headers or {}))
        return connection

    def call(self, *arguments, **keywords):
        """The status, and the JSON or else the bytes."""
        connection = self.begin(*arguments, **keywords)
        response = connection.getresponse()
        content = response.read()
        if "connection" not in keywords:
            connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, json.loads(content) if is_json else content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(*arguments, prelude="pass", headers=None, **environment):
    """At the end it must stop for SIGTERM, and have logged no fault."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w") as log:
        line = command("serve", *arguments, "--port", 0, "--disable", "megakernel", prelude=prelude)
        with subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | environment) as process:
            try:
                yield (server := Server(process, log.name, headers or {}))
                process.send_signal(signal.SIGTERM)
                assert process.wait(TIME_CAP) == 0 or os.name == "nt", server.log
                assert "a fault in" not in server.log and "Traceback" not in server.log, server.log
            finally:
                process.kill()
