"""Networks that make pictures, in plain PyTorch. They call the functions that diffusers' modules call, so
their exports have the same nodes."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

GROUPS = 32


def conv3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def upsampler(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2.0), conv3(width, width))


def norm_and_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), conv3(inputs, outputs))


class TimeEmbedding(nn.Module):
    def __init__(self, waves: int, width: int) -> None:
        super().__init__()
        self.register_buffer("indices", torch.arange(waves // 2))  # integers, which `half()` leaves alone
        self.decay = -2 * math.log(10000) / waves
        self.mlp = nn.Sequential(nn.Linear(waves, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, step):
        angles = step[:, None].float() * (self.indices.float() * self.decay).exp()
        return self.mlp(torch.cat([angles.cos(), angles.sin()], -1).to(self.mlp[0].weight.dtype))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int = 0, bias: bool = True) -> None:
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.q, self.out = nn.Linear(width, width, bias), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(context or width, width, bias) for _ in range(2))

    def forward(self, x, context=None):
        context, batch = x if context is None else context, x.shape[0]
        parts = (self.q(x), self.k(context), self.v(context))
        q, k, v = (part.view(batch, -1, self.heads, self.size).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(batch, -1, self.heads * self.size))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time: int = 0) -> None:
        super().__init__()
        self.first, self.second = norm_and_conv(inputs, outputs), norm_and_conv(outputs, outputs)
        self.time = nn.Linear(time, outputs) if time else None
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, time=None):
        y = self.first(x)
        y = self.second(y if time is None else y + self.time(F.silu(time))[:, :, None, None])
        return self.shortcut(x) + y


class PixelAttention(nn.Module):
    """One head as wide as the picture is deep."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(GROUPS, width), Attention(width, 1)

    def forward(self, x):
        batch, channels, height, width = x.shape
        tokens = self.norm(x.view(batch, channels, height * width)).transpose(1, 2)
        return self.attention(tokens).transpose(1, 2).reshape(x.shape) + x


def image_decoder(widths: tuple[int, ...] = (512, 512, 256, 128)) -> nn.Module:
    """Stable Diffusion 1.5's."""
    first = widths[0]
    layers = [nn.Conv2d(4, 4, 1), conv3(4, first)]
    layers += [Residual(first, first), PixelAttention(first), Residual(first, first)]
    for level, (before, width) in enumerate(pairwise((first, *widths))):
        layers += [upsampler(before)] if level else []
        layers += [Residual(inputs, width) for inputs in (before, width, width)]
    return nn.Sequential(*layers, norm_and_conv(widths[-1], 3))


class PixelTransformer(nn.Module):
    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, heads, bias=False), Attention(width, heads, context, False)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x, text):
        batch, channels, height, width = x.shape
        y = self.enter(x).permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        y = self.own(self.norms[0](y)) + y
        y = self.cross(self.norms[1](y), text) + y
        value, gate = self.widen(self.norms[2](y)).chunk(2, -1)
        y = self.narrow(value * F.gelu(gate)) + y
        return self.leave(y.reshape(batch, height, width, channels).permute(0, 3, 1, 2)) + x


class Stage(nn.Module):
    def __init__(self, residual: Residual, transformer: PixelTransformer | None) -> None:
        super().__init__()
        self.residual, self.transformer = residual, transformer

    def forward(self, x, time, text):
        x = self.residual(x, time)
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    """Stable Diffusion 1.5's, whose heads are 40, 80 and 160 wide."""

    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280, 1280), heads: int = 8, text: int = 768):
        super().__init__()
        now, time, last = widths[0], 4 * widths[0], len(widths) - 1

        def stage(inputs: int, width: int, attends: bool) -> Stage:
            transformer = PixelTransformer(width, heads, text) if attends else None
            return Stage(Residual(inputs, width, time), transformer)

        self.time, self.leave = TimeEmbedding(now, time), norm_and_conv(now, 4)
        self.down, self.up, skips = nn.ModuleList([conv3(4, now)]), nn.ModuleList(), [now]
        for level, width in enumerate(widths):
            self.down += [stage(inputs, width, level < last) for inputs in (now, width)]
            self.down += [conv3(width, width, 2)] if level < last else []
            now, skips = width, skips + [width] * (len(self.down) - len(skips))
        self.middle = nn.ModuleList([stage(now, now, True), stage(now, now, False)])
        for level, width in reversed(list(enumerate(widths))):
            self.up += [stage(inputs + skips.pop(), width, level < last) for inputs in (now, width, width)]
            self.up += [upsampler(width)] if level else []
            now = width

    def forward(self, x, step, text):
        time, skips = self.time(step), []
        for layer in self.down:
            skips.append(x := layer(x, time, text) if isinstance(layer, Stage) else layer(x))
        for layer in self.middle:
            x = layer(x, time, text)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1), time, text) if isinstance(layer, Stage) else layer(x)
        return self.leave(x)


class ModulatedBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.modulation = nn.Linear(width, 6 * width)
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.branches = nn.ModuleList([Attention(width, heads), mlp])

    def forward(self, x, condition):
        parts = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        for branch, (shift, scale, gate) in zip(self.branches, (parts[:3], parts[3:])):
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return x


class DiffusionTransformer(nn.Module):
    """DiT-B/2, with no class label."""

    def __init__(self, side: int = 32, width: int = 768, heads: int = 12, depth: int = 12) -> None:
        super().__init__()
        self.patches, self.time = nn.Conv2d(4, width, 2, 2), TimeEmbedding(256, width)
        self.places = nn.Parameter(torch.randn((side // 2) ** 2, width) / 2)
        self.blocks = nn.ModuleList(ModulatedBlock(width, heads) for _ in range(depth))
        self.leave = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 32))
        self.grid = (side // 2, side // 2)

    def forward(self, x, step):
        x, condition = self.patches(x).flatten(2).transpose(1, 2) + self.places, self.time(step)
        for block in self.blocks:
            x = block(x, condition)
        return F.pixel_shuffle(self.leave(x).transpose(1, 2).reshape(-1, 32, *self.grid), 2)


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.growing = nn.ModuleList(conv3(width + index * growth, growth) for index in range(4))
        self.closing = conv3(width + 4 * growth, width)

    def forward(self, x):
        features = [x]
        for conv in self.growing:
            features.append(F.leaky_relu(conv(torch.cat(features, 1)), 0.2))
        return self.closing(torch.cat(features, 1)) * 0.2 + x


class SuperResolution(nn.Module):
    """Real-ESRGAN's network of six groups, which makes a picture four times as wide."""

    def __init__(self, width: int = 64, growth: int = 32, depth: int = 6) -> None:
        super().__init__()
        self.enter, self.join = conv3(3, width), conv3(width, width)
        self.groups = nn.ModuleList(
            nn.Sequential(*(DenseBlock(width, growth) for _ in range(3))) for _ in range(depth)
        )
        wide = (upsampler(width), upsampler(width), conv3(width, width))
        self.leave = nn.Sequential(*(nn.Sequential(x, nn.LeakyReLU(0.2)) for x in wide), conv3(width, 3))

    def forward(self, x):
        y = x = self.enter(x)
        for group in self.groups:
            y = group(y) * 0.2 + y
        return self.leave(x + self.join(y))
