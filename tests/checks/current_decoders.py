"""Tiny seeded models from onnxruntime-genai's builder give that library's tokens: make current-decoders.

In fp32 the greedy tokens must be the same. With fewer bits, each of clinfer's tokens must be within the
library's own rounding of its best one. The forms for other providers, which the library cannot run on a CPU,
are held to the CPU's form in that way. The check needs torch, transformers and onnxruntime-genai.
"""

import argparse
import contextlib
import importlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.append(str(Path(genai.__file__).with_name("models")))  # the builder imports its siblings by name
builder = importlib.import_module("builder")

VOCABULARY, WINDOW, LENGTHS, NEW_TOKENS = 256, 8, (5, 70), 24
SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "tie_word_embeddings": False,
}
LOCAL = {"head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
DELTA_NET = {
    **{"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": ROPE},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
CONVOLVING = {"layer_types": ["conv", "full_attention"]}
GEMMA4 = LOCAL | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "tie_word_embeddings": True}
MODELS = {
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}),
    "gemma2": ("Gemma2ForCausalLM", LOCAL | {"query_pre_attn_scalar": 32}),
    "gemma3": ("Gemma3ForCausalLM", LOCAL | {"head_dim": 256}),
    "gemma4": ("Gemma4UnifiedForConditionalGeneration", GEMMA4),
    "lfm2": ("Lfm2ForCausalLM", CONVOLVING | {"block_auto_adjust_ff_dim": False}),
    "lfm2-moe": ("Lfm2MoeForCausalLM", CONVOLVING | EXPERTS | {"num_dense_layers": 1}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", DELTA_NET),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64},
    ),
    "gpt-oss": ("GptOssForCausalLM", LOCAL | {"num_local_experts": 8, "num_experts_per_tok": 2}),
}
# The provider, the precision and the options; and the form whose tokens it is held to.
FORMS = {
    "fp32": (["cpu", "fp32"], "fp32"),
    "int4": (["cpu", "int4"], "int4"),
    "cuda": (["cuda", "fp16"], "fp32"),
    "webgpu-graph": (["webgpu", "fp32", "enable_webgpu_graph=true"], "fp32"),
    "qdq": (["cpu", "int4", "use_qdq=true"], "qdq"),
    "int8-cache": (
        ["cpu", "fp32", "kv_cache_quant_scheme=int8_per_channel", "windowed_kv_cache=false"],
        "int8-cache",
    ),
    "delta-net": (["cuda", "fp16", "linear_attn_op=gated_delta_net"], "fp32"),
    "cuda-bf16": (["cuda", "bf16"], "fp32"),
    "cuda-int4": (["cuda", "int4", "qmoe_weights_prepacked=0"], "int4"),
    "webgpu": (["webgpu", "fp32"], "fp32"),
    "webgpu-int4": (["webgpu", "int4"], "int4"),
}
ROUNDING = 0.15  # of the logits' standard deviation


def save_original(folder: Path, name: str) -> None:
    torch.manual_seed(0)
    kind, settings = getattr(transformers, MODELS[name][0]), SIZES | MODELS[name][1]
    if "text_config" in kind.config_class.sub_configs:
        tied = {"tie_word_embeddings": settings["tie_word_embeddings"]}
        settings = {"text_config": settings, "vision_config": None if name == "gemma4" else VISION, **tied}
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for vector in (x for x in (*model.parameters(), *model.buffers()) if x.ndim == 1):
            vector += 0.1 * torch.randn(vector.shape)  # gains and biases start as ones and zeros
    model.save_pretrained(folder)
    if name == "gpt-oss":  # the builder quantises its experts from the form in which they were published
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            count, depth, cols = tensors[key].shape
            tensors[f"{key}_blocks"] = torch.randint(256, (count, cols, depth // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(121, 124, (count, cols, depth // 32), dtype=torch.uint8)
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    names = {"</s>" if n == SIZES["eos_token_id"] else f"w{n}": n for n in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(names, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def save_scales(folder: Path, name: str) -> Path:
    settings = SIZES | MODELS[name][1]
    kinds = settings.get("layer_types", ["full_attention"] * 2)
    layers = [
        index for index, kind in enumerate(kinds) if kind.endswith(("full_attention", "sliding_attention"))
    ]
    scales = np.random.default_rng(0).uniform(0.03, 0.06, (2, len(layers), 2 * settings.get("head_dim", 16)))
    content = {"layer_ids": layers, "scales": dict(zip(("k_scales", "v_scales"), scales.tolist()))}
    (path := folder / "scales.json").write_text(json.dumps(content))
    return path


def mend_for_builder(config, name: str, original: Path) -> None:
    """It reads Gemma's settings where earlier versions of transformers kept them."""
    if name == "gemma3":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
        builder.Gemma3Model.load_weights = lambda *_: transformers.Gemma3ForCausalLM.from_pretrained(original)
    if name == "gemma4":
        for part in (config, config.text_config):
            part.allow_global_per_layer_attribute_access = True
        config.update({key: GEMMA4[key] for key in ("global_head_dim", "num_global_key_value_heads")})


def built(scratch: Path, name: str, form: str) -> Path:
    original, folder = scratch / f"{name}-original", scratch / f"{name}-{form}"
    if not (folder / "genai_config.json").exists():
        provider, precision, *options = FORMS[form][0]
        places = [None, str(original), str(folder), precision, provider, str(scratch / "cache")]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if not original.exists():
                save_original(original, name)
            if form == "int8-cache":
                options.append(f"kv_cache_scale_file={save_scales(original, name)}")
            parsed = builder.parse_extra_options(
                *places, ["hf_token=false", "exclude_embeds=false", *options]
            )
            mend_for_builder(parsed["hf_details"]["hf_config"], name, original)
            builder.create_model(*places, **parsed)
        for path in original.glob("tokenizer*"):  # transformers takes it for the family's own, and spoils it
            shutil.copy(path, folder)
    return folder


def shortfalls(folder: Path, prompt: list[int], tokens: list[int]) -> list[float]:
    """How far each of `tokens` lies below the library's choice after the same text."""
    model, gaps = genai.Model(str(folder)), []
    generator = genai.Generator(model, genai.GeneratorParams(model))
    for new, token in zip([prompt, *([token] for token in tokens)], tokens):
        generator.append_tokens(new)
        logits = generator.get_logits().ravel()
        gaps.append(float((logits.max() - logits[token]) / logits.std()))
    return gaps


def our_tokens(python: str, folder: Path, prompt: list[int], flags: list[str]) -> list[int]:
    text = " ".join(f"w{token}" for token in prompt)
    command = [python, "-m", "clinfer", "generate", folder, text, "--max-tokens", str(NEW_TOKENS), "--json"]
    return json.loads(subprocess.check_output([*command, *flags]))["tokens"]


def agrees(python: str, scratch: Path, name: str, form: str, flags: list[str]) -> bool:
    folder, reference, gaps = built(scratch, name, form), built(scratch, name, FORMS[form][1]), []
    for length in LENGTHS:
        prompt = np.random.default_rng(length).integers(3, VOCABULARY, length).tolist()
        gaps += shortfalls(reference, prompt, our_tokens(python, folder, prompt, flags))
    print(f"{name}, {form}: {gaps.count(0)} of {len(gaps)} are the same; the worst is {max(gaps):.3f} below")
    return max(gaps) <= (0 if FORMS[form][0][1] == "fp32" else ROUNDING)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `clinfer generate`.")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with clinfer")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=["fp32", "int4"])
    parser.add_argument("--keep", type=Path, help="a folder for the models, which later runs reuse")
    transformers.logging.set_verbosity_error()
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [
            agrees(options.python, options.keep or Path(scratch), name, form, flags)
            for name in options.models
            for form in options.forms
        ]
    sys.exit(not all(verdicts))
