"""llama.cpp's rates for SmolLM2-135M in 4 bits. `llama-quantize` and `llama-bench` must be on the PATH."""

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks import zoo
from benchmarks.field_files import SMOLLM2


def _convert(path: Path) -> None:
    """It serves for timing only: it has no tokenizer, and its rotations pair other elements."""
    import gguf
    from transformers import AutoModelForCausalLM

    model, floats = AutoModelForCausalLM.from_pretrained(SMOLLM2).float(), path.with_suffix(".f32")
    config, writer = model.config, gguf.GGUFWriter(floats, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(["llama-quantize", "--pure", floats, path, "Q4_0"], check=True, capture_output=True)
    floats.unlink()


def rates(prompt: int, tokens: int, threads: int) -> list[float]:
    """Tokens a second: decoding, and reading a prompt."""
    path = zoo.made_once("smollm2-q4_0.gguf", _convert)
    command = [
        "llama-bench",
        "-m",
        path,
        "-p",
        str(prompt),
        "-n",
        str(tokens),
        "-t",
        str(threads),
        "-o",
        "json",
    ]
    tests = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [statistics.median(test["samples_ts"]) for test in reversed(tests)]
