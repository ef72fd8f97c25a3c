"""Encoder-decoder exports give transformers' tokens and text, greedy and with beams.

    python -m tests.checks.encoder_decoders [flan-t5-small bart marian]

BART and Marian are tiny and seeded, with the settings of bart-large-cnn and of the opus-mt models.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from optimum.exporters.onnx import main_export

from benchmarks.zoo import made_once
from tests.checks.half_translation import export

PROMPTS = (
    "translate English to German: The house is wonderful, and my neighbour sells old clocks.",
    "Summarize: The river rose for days. The bridge was closed, and the farmers moved their cattle uphill.",
    "Why is the sky blue?",
)
SIZES = {"d_model": 64, "max_position_embeddings": 128, "init_std": 0.25}
SIZES |= {
    f"{side}coder_{key}": size
    for side in ("en", "de")
    for key, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 96))
}


def bart(scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained("facebook/bart-large-cnn")
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**SIZES))
    settings = {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3, "min_length": 12}
    model.generation_config.update(num_beams=4, max_length=30, forced_bos_token_id=0, **settings)
    return tokenizer, model


def marian(scratch):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS), model_prefix=scratch / "pieces", vocab_size=50, minloglevel=2
    )
    pieces = [line.split("\t")[0] for line in (scratch / "pieces.vocab").read_text().splitlines()[3:]]
    ids = {piece: number for number, piece in enumerate(["</s>", "<unk>", *pieces, "<pad>"])}
    (scratch / "vocab.json").write_text(json.dumps(ids))
    tokenizer = transformers.MarianTokenizer(
        *[str(scratch / "pieces.model")] * 2, str(scratch / "vocab.json")
    )
    pad = ids["<pad>"]
    config = transformers.MarianConfig(len(ids), pad_token_id=pad, decoder_start_token_id=pad, **SIZES)
    model = transformers.MarianMTModel(config)
    model.generation_config.update(num_beams=4, max_length=30, bad_words_ids=[[pad]], renormalize_logits=True)
    return tokenizer, model


def seeded(make, folder):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer, model = make(Path(scratch))
        model.final_logits_bias[0, model.config.eos_token_id] = (
            3 if make is marian else 7
        )  # so that texts end
        for part in (tokenizer, model):
            part.save_pretrained(folder / "original")
    main_export(str(folder / "original"), folder, task="text2text-generation-with-past")


def check(name):
    if make := {"bart": bart, "marian": marian}.get(name):
        folder = made_once(f"seeded-{name}", lambda folder: seeded(make, folder))
        original, most = folder / "original", None
    else:
        folder, original, most = made_once(name, export), f"google/{name}", 40
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    model, failures = transformers.AutoModelForSeq2SeqLM.from_pretrained(original), 0
    for beams in (1, 4):
        options = ["--json", "--beams", str(beams), *(["--max-tokens", str(most)] if most else [])]
        command = [sys.executable, "-m", "clinfer", "generate", folder, *options]
        done = subprocess.run(
            command, input="\n".join(PROMPTS), stdout=subprocess.PIPE, text=True, check=True
        )
        for prompt, reply in zip(PROMPTS, map(json.loads, done.stdout.splitlines()), strict=True):
            _, *tokens = model.generate(
                **tokenizer(prompt, return_tensors="pt"), num_beams=beams, max_new_tokens=most
            )[0].tolist()
            tokens = tokens[:-1] if tokens[-1] == model.config.eos_token_id else tokens
            expected = tokens, tokenizer.decode(tokens, skip_special_tokens=True)
            is_same = (reply["tokens"], reply["text"]) == expected
            failures += not is_same
            print(
                f"{name}, {beams} beams, {len(tokens)} tokens:",
                "same" if is_same else f"{reply} is not {expected}",
            )
    return failures


if __name__ == "__main__":
    sys.exit(sum(map(check, sys.argv[1:] or ["flan-t5-small", "bart", "marian"])))
