"""A tiny LongRoPE Phi-3 from onnxruntime-genai's builder gives that library's tokens: make longrope.

The forms for other providers, which the library cannot run on a CPU, must give the same. The check needs
torch, transformers and onnxruntime-genai. `--python` names an interpreter with clinfer, if this one lacks it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import torch
from onnxruntime_genai.models import builder
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import Phi3Config, Phi3ForCausalLM, PreTrainedTokenizerFast

VOCABULARY, LENGTHS, NEW_TOKENS = 256, (4000, 4093, 4500), 8
FORMS = {
    "cpu": ("cpu", "fp32"),
    "cuda": ("cuda", "fp16"),
    "webgpu": ("webgpu", "fp32"),
    "webgpu-graph": ("webgpu", "fp32", "enable_webgpu_graph=true"),
    "dml": ("dml", "fp16"),
}


def save_original(folder: Path) -> None:
    torch.manual_seed(0)
    factors = {
        "short_factor": [1 + n / 50 for n in range(16)],
        "long_factor": [1.0 + 2 * n for n in range(16)],
    }
    config = Phi3Config(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        original_max_position_embeddings=4096,
        rope_parameters={"rope_type": "longrope", "type": "longrope", "rope_theta": 10000.0, **factors},
        initializer_range=0.2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    Phi3ForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def build(original: Path, form: str) -> Path:
    (provider, precision, *options), folder = FORMS[form], original.with_name(form)
    places = ["-i", original, "-o", folder, "-c", original.with_name("cache")]
    command = [sys.executable, builder.__file__, *places, "-e", provider, "-p", precision]
    done = subprocess.run(
        [*command, "--extra_options", "hf_token=false", *options], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return folder


def their_tokens(folder: Path, prompt: list[int]) -> list[int]:
    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    for _ in range(NEW_TOKENS):
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def our_tokens(python: str, folder: Path, prompt: list[int], flags: list[str]) -> list[int]:
    text = " ".join(f"w{token}" for token in prompt)
    command = [python, "-m", "clinfer", "generate", folder, text, "--max-tokens", str(NEW_TOKENS), "--json"]
    return json.loads(subprocess.check_output([*command, *flags]))["tokens"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `clinfer generate`.")
    parser.add_argument("--python", default=sys.executable)
    options, flags = parser.parse_known_args()
    prompts = [np.random.default_rng(n).integers(3, VOCABULARY, n).tolist() for n in LENGTHS]
    is_right = True
    with tempfile.TemporaryDirectory() as scratch:
        save_original(original := Path(scratch, "original"))
        folders = {form: build(original, form) for form in FORMS}
        for prompt in prompts:
            expected = their_tokens(folders["cpu"], prompt)
            print(f"{len(prompt)} tokens, onnxruntime-genai {genai.__version__}: {expected}", flush=True)
            for form, folder in folders.items():
                tokens = our_tokens(options.python, folder, prompt, flags)
                print(f"  {form}: {'the same' if tokens == expected else tokens}", flush=True)
                is_right &= tokens == expected
    sys.exit(not is_right)
