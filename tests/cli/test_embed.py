import json

import numpy as np
import pytest

from clinfer.tasks import embedder, text_encoder
from tests.support.commands import DIGITS, assert_refused, clinfer, save_model, succeed
from tests.support.decoders import word_tokenizer, write_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh", "é"]
WIDTH, LONGEST = 8, 7
RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((len(WORDS), WIDTH), np.float32) * np.float32([30, *[1] * (WIDTH - 1)])
TEXTS = ["a b", "é", "h g f e d c b a a b", "c c d", "b a", "d e f g h"]
IDS = (np.int64, ["batch", "tokens"])
MIXING = [  # each token's vector depends on the text's other real tokens
    ("Gather", ["table", "input_ids"], "own"),
    ("Cast", ["attention_mask"], "real", {"to": 1}),
    ("Unsqueeze", ["real", "one"], "row"),
    ("MatMul", ["row", "own"], "context"),
    ("Add", ["own", "context"], "last_hidden_state"),
]
POOLS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


def save_encoder(folder, nodes=MIXING, ids=IDS, outputs=None):
    outputs = outputs or {"last_hidden_state": (np.float32, [*ids[1], WIDTH])}
    inputs = {"input_ids": ids, "attention_mask": ids}
    return save_model(folder / "model.onnx", nodes, inputs, outputs, table=TABLE, one=[1], zero=0)


@pytest.fixture
def folder(tmp_path):
    save_encoder(tmp_path)
    tokenizer = word_tokenizer(WORDS)
    write_json(tmp_path, tokenizer=tokenizer, tokenizer_config={"model_max_length": LONGEST})
    return tmp_path


def states(text, part=slice(LONGEST - 2)):
    own = TABLE[[2, *map(WORDS.index, text.split()[part]), 3]].astype(np.float64)
    return own + own.sum(0)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def means(texts, **cut):
    return np.array([states(text, **cut).mean(0) for text in texts])


def embed(*arguments):
    return json.loads(succeed("embed", *arguments, "--json").out)


def assert_vectors(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5, strict=False)


def describe(folder, **modules):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, (kind, config) in enumerate(modules.items(), 1):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"})
        (folder / f"{number}_{kind}").mkdir(exist_ok=True)
        write_json(folder / f"{number}_{kind}", config=config)
    write_json(folder, modules=listed)


def save_safetensors(path, arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        span = [len(data), len(data) + array.nbytes]
        header[name], data = (
            {"dtype": "F32", "shape": array.shape, "data_offsets": span},
            data + array.tobytes(),
        )
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_a_bare_folder_gives_unit_means_and_says_so(folder):
    result = succeed("embed", folder, *TEXTS)
    assert_vectors(np.loadtxt(result.out.splitlines()), unit(means(TEXTS)))
    assert (
        "mean" in result.err and "length 1" in result.err and "1 of 6 texts had over 7 tokens" in result.err
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_lines_keep_their_order_across_windows_and_batches(folder, monkeypatch, encoding):
    monkeypatch.setattr(embedder, "_WINDOW_TEXTS", 5)
    monkeypatch.setattr(text_encoder, "_CPU_BATCH", 14)
    texts = [*TEXTS, "", "a " * 500 + "b", " " * 500 + "c", *TEXTS[::-1]]
    (folder / "lines.txt").write_bytes("\r\n".join([*texts, "", ""]).encode(encoding))
    report = embed(folder, "--lines", folder / "lines.txt", "-o", folder / "out.npy")
    assert (report["cut"], report["shape"]) == (3, [len(texts), WIDTH])
    assert_vectors(np.load(folder / "out.npy"), unit(means(texts)))


def test_every_pooling_of_the_folder_is_joined_in_order(folder):
    describe(folder, Pooling={"pooling_mode": list(POOLS)[::-1]})
    report = embed(folder, *TEXTS)
    expected = [np.concatenate([pool(states(text)) for pool in POOLS.values()][::-1]) for text in TEXTS]
    assert_vectors(report["vectors"], expected)
    assert len(report["notes"]) == 1  # of the cut


def test_options_override_an_older_folder(folder):
    describe(
        folder, Pooling={"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, Normalize={}
    )
    first = np.array([states(text)[0] for text in TEXTS])
    assert_vectors(embed(folder, *TEXTS)["vectors"], unit(first))
    assert_vectors(embed(folder, *TEXTS, "--pooling", "mean", "--no-normalize")["vectors"], means(TEXTS))


def test_the_folder_sets_the_cut_the_case_the_prompt_and_the_width(folder):
    describe(folder, Pooling={"pooling_mode": "mean", "include_prompt": False})
    write_json(
        folder,
        sentence_bert_config={"max_seq_length": 5, "do_lower_case": True},
        tokenizer_config={"truncation_side": "left"},
        config_sentence_transformers={"prompts": {"query": "h "}, "truncate_dim": 3},
    )
    found = embed(folder, *map(str.upper, TEXTS))["vectors"]
    assert_vectors(found, means(TEXTS, part=slice(-3, None))[:, :3])
    found = embed(folder, "a b", "c", "--prompt-name", "query")["vectors"]
    assert_vectors(found, [states(text)[2:, :3].mean(0) for text in ("h a b", "h c")])
    assert_refused(clinfer("embed", folder, "a", "--prompt-name", "x"), "it has query")


def test_a_dense_module_follows_its_weights_when_they_change(folder):
    describe(folder, Pooling={"pooling_mode": "mean"}, Dense={"activation_function": "torch.nn.Tanh"})
    for _ in range(2):
        weight, bias = RNG.standard_normal((5, WIDTH), np.float32) / 99, RNG.standard_normal(5, np.float32)
        save_safetensors(folder / "2_Dense/model.safetensors", {"linear.weight": weight, "linear.bias": bias})
        assert_vectors(embed(folder, *TEXTS)["vectors"], np.tanh(means(TEXTS) @ weight.T + bias))


def test_a_model_that_pools_for_itself_is_believed(folder):
    nodes = [
        *MIXING,
        ("Gather", ["last_hidden_state", "zero"], "first", {"axis": 1}),
        ("ReduceL2", ["first", "one"], "norm"),
        ("Div", ["first", "norm"], "sentence_embedding"),
    ]
    outputs = {
        "last_hidden_state": (np.float32, [*IDS[1], WIDTH]),
        "sentence_embedding": (np.float32, ["batch", WIDTH]),
    }
    save_encoder(folder, nodes, outputs=outputs)
    first = np.array([states(text)[0] for text in TEXTS])
    assert_vectors(embed(folder, *TEXTS)["vectors"], unit(first))
    assert_vectors(embed(folder, *TEXTS, "--no-normalize")["vectors"], first)


def test_a_model_of_fixed_shape_is_padded_and_sets_the_cut(folder):
    save_encoder(folder, ids=(np.int32, [4, 6]))
    assert_vectors(embed(folder, *TEXTS)["vectors"], unit(means(TEXTS, part=slice(4))))


def test_a_cache_that_has_served_it_can_be_warmed(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("clinfer.engine.builtin.NAMES", ("digits",))
    succeed("embed", folder, "a text", "--cache-dir", tmp_path / "cache")
    report = json.loads(succeed("cache", "warm", "--json", "--cache-dir", tmp_path / "cache").out)
    assert [row["model"] for row in report["results"]] == ["digits"]


def test_bad_calls_are_explained_and_lose_no_earlier_output(folder):
    (output := folder / "out.npy").write_bytes(b"earlier")
    (lines := folder / "lines.txt").write_bytes(b"a\nb\0\n")
    assert_refused(clinfer("embed", folder, "--lines", lines, "-o", output), "line 2", "UTF-8")
    lines.write_text("\n \n")
    assert_refused(clinfer("embed", folder, "--lines", lines, "-o", output), "no text")
    assert_refused(clinfer("embed", folder, "--lines", output, "-o", output), "would overwrite")
    assert output.read_bytes() == b"earlier" and not list(folder.glob(".clinfer*"))
    assert_refused(clinfer("embed", folder), "either TEXT or --lines")
    assert_refused(clinfer("embed", folder, "a", "-o", folder / "out.csv"), ".npy")
    assert_refused(clinfer("embed", folder, "a", "--pooling", "median"), "one of cls")
    assert_refused(clinfer("embed", DIGITS, "a"), "no text encoder")
    describe(folder, Pooling={"pooling_mode": "mean"}, LSTM={})
    assert_refused(clinfer("embed", folder, "a"), "LSTM module")
