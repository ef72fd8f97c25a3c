"""Generating with an encoder and a decoder. `make encoder-decoders` checks real exports."""

import io
import json
from itertools import pairwise, zip_longest

import numpy as np
import pytest
import sentencepiece

from clinfer import TextGenerator
from clinfer.errors import InputError, ModelError
from clinfer.files.model_parts import find_parts
from clinfer.generation.beams import Beams, search_beams
from clinfer.generation.source_text import TidyStream, open_tokenizer
from clinfer.generation.tokenizer import TextStream
from tests.support.commands import assert_refused, clinfer, succeed
from tests.support.decoders import byte_tokenizer, decoder_folder, write_json
from tests.support.encoder_decoders import (
    END,
    LAYOUTS,
    PLACES,
    START,
    log_softmax,
    reference,
    searched,
    text_folder,
    whisper_folder,
)

PROMPTS = ("Hello there", "a", "The quick brown fox jumps over")
FEW_KERNELS = ("--disable", "megakernel")
IN_ALL_LAYOUTS = [x if x in ("merged", "split") else pytest.param(x, marks=pytest.mark.slow) for x in LAYOUTS]


def expected(prompt, most, beams=1, adjust=lambda text, scores: scores, **settings):
    logits = reference([258, *prompt.encode()])
    tokens = searched(
        lambda text: adjust(text, log_softmax(logits(text))), [START], most, beams, END, **settings
    )
    return [token for token in tokens if token != END]


def replies(monkeypatch, folder, *options):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(PROMPTS)))
    return [json.loads(line) for line in succeed("generate", folder, "--json", *options).out.splitlines()]


@pytest.mark.parametrize("layout", IN_ALL_LAYOUTS)
@pytest.mark.parametrize("beams", [1, 3])
def test_each_line_gets_the_references_tokens(tmp_path, monkeypatch, layout, beams):
    folder = text_folder(tmp_path, layout, num_beams=beams, max_length=21)
    found = replies(monkeypatch, folder, *FEW_KERNELS)
    assert [reply["tokens"] for reply in found] == [expected(prompt, 20, beams) for prompt in PROMPTS]
    assert [reply["prompt_tokens"] for reply in found] == [len(prompt) + 1 for prompt in PROMPTS]
    assert found[0]["sampling"]["beams"] == beams and not found[0]["host_nodes"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--precision", "fp16"), ("--mem", "image")])
@pytest.mark.parametrize("beams", [1, 3])
def test_megakernels_halves_and_images(tmp_path, monkeypatch, options, beams):
    found = replies(monkeypatch, text_folder(tmp_path), "--beams", beams, "--max-tokens", 8, *options)
    assert [reply["tokens"] for reply in found] == [expected(prompt, 8, beams) for prompt in PROMPTS]


def test_beams_honour_the_folders_other_settings(tmp_path, monkeypatch):
    def adjust(text, scores):
        scores[text] *= 1.3
        scores[[after for before, after in pairwise(text) if before == text[-1]]] = -np.inf
        scores[END] = -np.inf if len(text) < 6 else scores[END]
        forced = {1: 7, 15: END}.get(len(text))
        return scores if forced is None else np.where(np.arange(len(scores)) == forced, 0, -np.inf)

    search = {"length_penalty": 2.0, "early_stopping": True}
    filters = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_length": 6, "max_length": 16}
    forced = {"forced_bos_token_id": 7, "forced_eos_token_id": END}
    found = replies(
        monkeypatch, text_folder(tmp_path, num_beams=3, **search, **filters, **forced), *FEW_KERNELS
    )
    assert [reply["tokens"] for reply in found] == [expected(x, 15, 3, adjust, **search) for x in PROMPTS]


def test_the_source_is_not_copied_if_the_folder_says_so(tmp_path):
    def adjust(text, scores):
        scores[[258, *prompt.encode()]] = -np.inf
        return scores

    prompt = "Hello there{9"
    folder = text_folder(tmp_path, num_beams=3, encoder_no_repeat_ngram_size=1, max_length=21)
    reply = json.loads(succeed("generate", folder, prompt, "--json", *FEW_KERNELS).out)
    assert reply["tokens"] == expected(prompt, 20, 3, adjust) != expected(prompt, 20, 3)


def test_streams_take_turns_and_one_plan_serves_every_length(tmp_path):
    with TextGenerator(text_folder(tmp_path, num_beams=3), disable=["megakernel"]) as model:
        options = {"max_tokens": 20, "temperature": 0}
        alone = [model.generate(prompt, **options) for prompt in PROMPTS]
        turns = list(zip_longest(*(model.stream(prompt, **options) for prompt in PROMPTS), fillvalue=""))
        assert ["".join(pieces) for pieces in zip(*turns)] == alone
        texts = [bytes(n for n in expected(x, 20) if n < 256).decode(errors="replace") for x in PROMPTS]
        assert alone == texts and len(set(texts)) == len(PROMPTS)
        assert model._conversation.generator.plans <= 2  # the export treats an empty cache apart


@pytest.mark.parametrize("seed", range(24))
def test_the_search_on_a_table_of_scores(seed):
    rng = np.random.default_rng(seed)
    table = rng.standard_normal((12, 6, 6)) + np.where(rng.random((12, 6, 6)) < 0.2, -np.inf, 0)
    table[..., 0] = rng.standard_normal((12, 6)) - 1
    count, settings = 2 + seed % 4, ([0.0, 0.6, 1.0, 2.0][seed // 6], [True, False, "never"][seed % 3])
    held = [[3]] * count

    def scores_after(text):
        return log_softmax(table[len(text), text[-1]])

    def advance(texts, parents):
        assert all(parents[parent] == parent for parent in parents)
        assert len(texts[0]) == 1 or [held[parent] for parent in parents] == [text[:-1] for text in texts]
        held[:] = texts
        return np.array([*map(scores_after, texts)], np.float32), np.tile(np.arange(6), (count, 1))

    found = search_beams(advance, [3], 10, Beams(count, *settings), [0], {})
    assert found.tokens == searched(scores_after, [3], 10, count, 0, *settings)


@pytest.mark.parametrize("score", [np.nan, -np.inf])
def test_a_search_with_no_token_to_take_says_so(score):
    with pytest.raises(InputError, match="NaN or infinity"):
        search_beams(lambda *_: (np.full((2, 1), score), np.ones((2, 1))), [3], 4, Beams(2), [0], {})


E, M, F, L = "encoder_model", "decoder_model_merged", "decoder_model", "decoder_with_past_model"
ALL = [stem + variant for stem in (E, M, F, L) for variant in ("", "_q4")]


@pytest.mark.parametrize(
    ("stems", "named", "chosen"),
    [
        (ALL, None, (E, M, M)),
        (ALL, f"{E}_q4", (f"{E}_q4", f"{M}_q4", f"{M}_q4")),
        (ALL, f"{L}_q4", (f"{E}_q4", f"{F}_q4", f"{L}_q4")),
        ([E, f"{M}_q4"], None, (E, f"{M}_q4", f"{M}_q4")),
        ([f"{E}_q4", f"{F}_q4", f"{L}_q4"], None, (f"{E}_q4", f"{F}_q4", f"{L}_q4")),
        ([E, F], None, (E, F, F)),
        ([M, F, L], None, None),
        ([E, L], None, "has neither"),
        ([f"{E}_q4", f"{M}_q4", f"{E}_fp16", f"{M}_fp16"], None, "several variants"),
    ],
)
def test_the_files_of_a_variant_are_found(tmp_path, stems, named, chosen):
    for stem in stems:
        (tmp_path / f"{stem}.onnx").touch()
    given = tmp_path / f"{named}.onnx" if named else tmp_path
    if isinstance(chosen, str):
        with pytest.raises(ModelError, match=chosen):
            find_parts(given)
    else:
        found = find_parts(given)
        assert (found and (found.encoder.stem, found.first.stem, found.later.stem)) == chosen


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({}, ["x" * PLACES], f"has {PLACES + 1} tokens, and the model reads {PLACES}"),
        ({}, [" "], "empty"),
        ({}, ["a", "--system", "b"], "needs a chat template"),
        ({}, ["a", "--beams", 0], "from 1 to"),
        ({}, ["a", "--beams", 2, "--top-k", 5], "cannot be combined with sampling"),
        ({}, ["a", "--keep-fp32", "Absent"], "no node or operator"),
        ({"num_beams": 2, "do_sample": True}, ["a"], "num_beams"),
        ({"num_beams": 4, "num_beam_groups": 2}, ["a"], "num_beam_groups"),
        ({"num_beams": 2, "early_stopping": "soon"}, ["a"], "early_stopping"),
        ({"decoder_start_token_id": None}, ["a"], "decoder_start_token_id"),
    ],
)
def test_refusals(tmp_path, settings, arguments, words):
    assert_refused(clinfer("generate", text_folder(tmp_path, **settings), *arguments), words)


def test_other_kinds_of_model_are_named(tmp_path):
    assert_refused(clinfer("generate", whisper_folder(tmp_path / "a"), "a"), "clinfer transcribe")
    assert_refused(clinfer("generate", decoder_folder(tmp_path / "b"), "a", "--beams", 2), "encoder-decoder")


def streamed(stream, tokens):
    return "".join(map(stream.add, tokens)) + stream.finish()


def test_spaces_are_tidied_across_tokens(tmp_path):
    write_json(tmp_path, tokenizer=byte_tokenizer())
    stream = TidyStream(open_tokenizer(tmp_path / "model.onnx"))
    assert streamed(stream, b"i 'm not , they 're n't ' a no ? ") == "i'm not, they'ren't'a no? "


def test_marians_tokenizer(tmp_path):
    pieces = {"</s>": 0, "<unk>": 1, ">>deu<<": 2}
    for name, text in (("source", "the cat sat"), ("target", "die süße Katze")):
        with (tmp_path / f"{name}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([text]),
                model_writer=file,
                model_type="word",
                vocab_size=6,
                minloglevel=2,
            )
        pieces |= {f"▁{word}": len(pieces) + at for at, word in enumerate(text.split())}
    write_json(tmp_path, vocab=pieces | {"<pad>": 9})
    tokenizer = open_tokenizer(tmp_path / "model.onnx")
    assert tokenizer.encode(">>deu<< the  dog sat", is_framed=True) == [2, 3, 1, 5, 0]
    assert streamed(TextStream(tokenizer), [9, 6, 7, 8, 0]) == "die süße Katze"
