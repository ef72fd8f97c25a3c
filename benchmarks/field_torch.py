"""The part of `tests.checks.field_models` that needs PyTorch: exporting three transformers models."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn


class Outputs(nn.Module):
    """A model of one input that returns these fields of its result."""

    def __init__(self, model: nn.Module, *fields: str) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x: torch.Tensor) -> Any:
        result = self.model(x)
        return tuple(result[field] for field in self.fields)


class Decoder(nn.Module):
    """A language model that takes and returns its key-value cache as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, past: Any) -> Any:
        cache = hf.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def _export(model: nn.Module, example: tuple[Any, ...], path: Path, **options: Any) -> None:
    with torch.no_grad():
        torch.onnx.export(model.eval(), example, str(path), verbose=False, **options)


def whisper(path: Path) -> None:
    encoder = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    names = {"input_names": ["input_features"], "output_names": ["last_hidden_state"]}
    _export(Outputs(encoder, "last_hidden_state"), (torch.randn(1, 80, 3000),), path, dynamo=True, **names)


def detr(path: Path) -> None:
    model = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    _export(
        Outputs(model, "logits", "pred_boxes"),
        (torch.randn(1, 3, 320, 416),),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["pixel_values"],
        output_names=["logits", "pred_boxes"],
        dynamic_axes={"pixel_values": {2: "height", 3: "width"}},
    )


def distilgpt2(path: Path) -> None:
    model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    config, new, old = model.config, 3, 5
    parts = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.randn(1, config.n_head, old, config.n_embd // config.n_head) for _ in parts]
    ids, mask = torch.arange(new)[None], torch.ones(1, old + new, dtype=torch.int64)
    free = torch.export.Dim.DYNAMIC
    _export(
        Decoder(model),
        (ids, mask, ids + old, past),
        path,
        dynamo=True,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: free}, {1: free}, {1: free}, [{2: free} for _ in parts]),
    )
