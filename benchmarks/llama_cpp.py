"""llama.cpp's rates in 4 bits. `llama-bench` must be on the PATH."""

import json
import os
import statistics
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import zoo
from benchmarks.decoder_graphs import BLOCK, SHAPES, Llama

WITHOUT_MATRIX_UNITS = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
_Q4_0 = np.dtype([("scale", np.float16), ("codes", np.uint8, BLOCK // 2)])


def _writer(path: Path, shape: Llama, has_words: bool = False):
    """Its file serves for timing only: its tokens are made up, and its rotations pair other elements."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("llama" if has_words else "none")
    if has_words:  # which llama-server needs
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        writer.add_token_list(first + [f"w{n}" for n in range(len(first), shape.vocabulary)])
    return writer


def _finish(writer) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_seeded(path: Path, shape: Llama, has_words: bool = False) -> None:
    """Random Q4_0 blocks, scaled as in `decoder_graphs`. The embedding is also the last product's weight."""
    import gguf

    writer, rng = _writer(path, shape, has_words), np.random.default_rng(0)

    def add_matrix(name: str, depth: int, cols: int) -> None:
        count = cols * depth // BLOCK
        blocks = np.frombuffer(bytearray(rng.bytes(count * _Q4_0.itemsize)), _Q4_0)
        blocks["scale"] = rng.standard_normal(count, np.float32) * (3.5 / 16 * depth**-0.5)
        rows = blocks.view(np.uint8).reshape(cols, -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    gain = np.ones(shape.width, np.float32)
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    add_matrix("token_embd", shape.width, shape.vocabulary)
    writer.add_tensor("output_norm.weight", gain)
    for layer in (f"blk.{index}" for index in range(shape.layers)):
        for name, cols in ("attn_q", queries), ("attn_k", keys), ("attn_v", keys):
            add_matrix(f"{layer}.{name}", shape.width, cols)
        add_matrix(f"{layer}.attn_output", queries, shape.width)
        for name in "ffn_gate", "ffn_up":
            add_matrix(f"{layer}.{name}", shape.width, shape.hidden)
        add_matrix(f"{layer}.ffn_down", shape.hidden, shape.width)
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"{layer}.{name}.weight", gain)
    _finish(writer)


def seeded(size: str, has_words: bool = False) -> Path:
    name = f"llama-{size}-q4_0{'-words' * has_words}.gguf"
    return zoo.made_once(name, partial(save_seeded, shape=SHAPES[size], has_words=has_words))


def bench(path: Path, *options: object, environment: dict[str, str] | None = None) -> list[dict]:
    """`llama-bench`'s rows, each with its median "rate" in tokens a second."""
    command = ["llama-bench", "-m", path.resolve(), "-o", "json", *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (environment or {}))
    if done.returncode:
        raise RuntimeError(f"llama-bench failed:\n{done.stderr[-2000:]}")
    return [row | {"rate": statistics.median(row["samples_ts"])} for row in json.loads(done.stdout)]


def stream_rates(
    path: Path, streams: list[int], prompt: int, tokens: int, *options: object
) -> dict[int, float]:
    """`llama-batched-bench`'s total rates of decoding. A process starts slowly, so the best counts."""
    counts = ",".join(map(str, streams * 3))
    sizes = ["-npp", prompt, "-ntg", tokens, "-npl", counts, "-c", 256 * max(streams)]
    command = ["llama-batched-bench", "-m", path.resolve(), "--output-format", "jsonl", *sizes, *options]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama-batched-bench failed:\n{done.stderr[-2000:]}")
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {count: max(row["speed_tg"] for row in rows if row["pl"] == count) for count in streams}
