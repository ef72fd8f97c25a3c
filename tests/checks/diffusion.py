"""A tiny Stable Diffusion from optimum gives ONNX Runtime's picture under `clinfer exec`.

    python -m tests.checks.diffusion

Its weights are seeded, and it needs no network. Its heads are 10, 20 and 160 wide.
"""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.zoo import made_once

PROGRAM = """
import sys, numpy, torch
from optimum.onnxruntime import ORTStableDiffusionPipeline

pipeline = ORTStableDiffusionPipeline.from_pretrained(sys.argv[1])
pipeline.set_progress_bar_config(disable=True)
settings = {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
numpy.save(sys.argv[2], pipeline("a red fox", height=64, width=80, **settings).images)
"""
# The most that a pixel may differ, of 255 levels.
RUNS = {
    "first start": ([], 0.05),
    "final kernels": (["--no-background"], 0.05),
    "fp16": (["--no-background", "--precision", "fp16"], 4),
}


def save_pipeline(folder):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(x + end for x in string.ascii_lowercase for end in ("", "</w>")),
    ]
    (vocabulary := folder / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(words)}))
    (merges := folder / "merges.txt").write_text("#version: 0.2\n")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes)
    shared = {"layers_per_block": 1, "norm_num_groups": 4}
    diffusers.StableDiffusionPipeline(
        tokenizer=transformers.CLIPTokenizer(vocabulary, merges, model_max_length=77),
        text_encoder=transformers.CLIPTextModel(text),
        unet=diffusers.UNet2DConditionModel(
            sample_size=32,
            block_out_channels=(40, 80),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
            attention_head_dim=4,
            **shared,
        ),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(16, 160),
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            **shared,
        ),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def export(folder):
    with tempfile.TemporaryDirectory() as source:
        save_pipeline(Path(source))
        task = ["--model", source, "--task", "text-to-image"]
        subprocess.run([sys.executable, "-m", "optimum.exporters.onnx", *task, folder], check=True)


def main():
    folder, faults = made_once("tiny-stable-diffusion", export), []
    with tempfile.TemporaryDirectory() as scratch:
        (program := Path(scratch, "paint.py")).write_text(PROGRAM)

        def paint(*launcher):
            command = [sys.executable, *launcher, program, folder, saved := Path(scratch, "picture.npy")]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr)
            return 255 * np.load(saved)

        expected = paint()
        assert expected.std() > 10, "the picture is flat"
        for name, (options, limit) in RUNS.items():
            picture = paint("-m", "clinfer", "exec", "--cache-dir", Path(scratch, "cache"), *options)
            difference = np.abs(picture - expected).max()
            print(f"{name}: pixels differ by at most {difference:.2g} of 255", flush=True)
            # The same bits would mean that ONNX Runtime computed both.
            faults += [] if 0 < difference <= limit else [name]
    if faults:
        sys.exit(f"the pictures differ: {', '.join(faults)}")


if __name__ == "__main__":
    main()
