"""The half of `benchmarks.zoo` that needs PyTorch: building the modules and exporting them."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import generative, zoo

CLASSES = 1000
CALIBRATION_BATCH = 8
TRACED_SIDE = 16  # of Stable Diffusion's latents, whose sides stay free
GENERATIVE = {
    "sd_unet": generative.UNet,
    "sd_decoder": generative.image_decoder,
    "dit": generative.DiffusionTransformer,
    "rrdb": generative.SuperResolution,
}


class OneOutput(nn.Module):
    """A transformers picture classifier that returns its logits alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, picture: torch.Tensor) -> Any:
        return self.model(pixel_values=picture).logits


class TextEncoder(nn.Module):
    """A BertModel that returns its last hidden state alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state


def load(name: str, seeded: bool) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        if seeded or name == "mobilenetv2" or name not in zoo.NAMES:
            model = _architecture(name)
            _randomise(model)
            _calibrate(name, model)
        else:
            model = _trained(name)
    return model.eval()


def export(name: str, seeded: bool, exporter: str, path: Path) -> None:
    model = load(name, seeded)
    # Two samples, because torch.export takes an axis of length one for a constant.
    feeds = zoo.inputs(name, batch=2)
    is_text = name in zoo.TEXT_MODELS
    axes = {0: "batch", 1: "sequence"} if is_text else {0: "batch"}
    output = "last_hidden_state" if is_text else "picture" if name in GENERATIVE else "logits"
    free_axes = dict.fromkeys([*feeds, output], axes)
    if name in zoo.STABLE_DIFFUSION:
        feeds["sample"] = feeds["sample"][:, :, :TRACED_SIDE, :TRACED_SIDE].copy()
        free_axes |= {"sample": axes | {2: "height", 3: "width"}, output: axes | {2: "lines", 3: "columns"}}
    example = tuple(torch.from_numpy(feed) for feed in feeds.values())
    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "external_data": True, "dynamic_shapes": tuple(axes for _ in example)}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": free_axes}
    if exporter == "opset13":
        options |= {"opset_version": 13, "do_constant_folding": False}
        if name == "vit":  # scaled_dot_product_attention exports only from opset 14 on
            model.get_submodule("model").set_attn_implementation("eager")
    with torch.no_grad():
        torch.onnx.export(
            model,
            example,
            str(path),
            input_names=list(feeds),
            output_names=[output],
            verbose=False,
            **options,
        )


def _trained(name: str) -> nn.Module:
    if name == "resnet18":
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True)
    import transformers as hf

    if name == "resnet50":
        return OneOutput(hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))
    if name == "vit":
        return OneOutput(hf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    return TextEncoder(hf.BertModel.from_pretrained(repository, add_pooling_layer=False))


def _architecture(name: str) -> nn.Module:
    if name in GENERATIVE:
        return GENERATIVE[name]()
    library = zoo.PICTURE_MODELS[name][0] if name in zoo.PICTURE_MODELS else ""
    if library == "timm":
        import timm

        return timm.create_model(name)
    if library or name == "resnet18":
        from torchvision import models

        plain = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return models.get_model("mobilenet_v2" if name == "mobilenetv2" else name, **plain)
    import transformers as hf

    # The default configurations are ResNet-50 and ViT-Base/16.
    if name == "resnet50":
        return OneOutput(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES)))
    if name == "vit":
        return OneOutput(hf.ViTForImageClassification(hf.ViTConfig(num_labels=CLASSES)))
    layers, width, heads, tokens = zoo.TEXT_MODELS[name]
    config = hf.BertConfig(
        vocab_size=zoo.VOCABULARY,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        max_position_embeddings=max(tokens, 512),
    )
    return TextEncoder(hf.BertModel(config, add_pooling_layer=False))


def _randomise(model: nn.Module) -> None:
    """Replace the libraries' zeros and ones, which would hide a dropped bias or scale."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            # With a zero bias each ReLU and batch norm pair magnifies rounding errors by a fifth.
            module.weight.uniform_(0.4, 0.8)
            module.bias.normal_(0.7, 0.1)
        elif isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
            module.weight.uniform_(0.8, 1.2)
            module.bias.normal_(0, 0.1)
        elif isinstance(module, nn.Linear):
            module.weight.normal_(0, 0.7 * module.in_features**-0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.05)
        elif hasattr(module, "layer_scale"):  # ConvNeXt's starts at 1e-6, which hides its whole block
            module.layer_scale.uniform_(0.2, 0.6)
    for norm in _residual_branch_ends(model):
        norm.weight.mul_(0.4)
        norm.bias.normal_(0, 0.05)


def _residual_branch_ends(model: nn.Module) -> list[nn.BatchNorm2d]:
    """The batch norms whose results pile up along the skip connections."""
    return [
        [inner for path, inner in block.named_modules() if _is_branch_norm(path, inner)][-1]
        for block in model.modules()
        if type(block).__name__ in ("BasicBlock", "Bottleneck", "ResBottleneckBlock", "ResNetBottleNeckLayer")
        or getattr(block, "use_res_connect", False)
    ]


def _is_branch_norm(path: str, module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm2d) and not path.startswith(("downsample", "shortcut"))


def _calibrate(name: str, model: nn.Module) -> None:
    """Give every batch norm the statistics of what it really receives."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    model.eval()
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(torch.from_numpy(zoo.inputs(name, CALIBRATION_BATCH, seed=1234)["input"]))
