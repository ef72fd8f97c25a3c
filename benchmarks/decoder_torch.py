"""The peer for decoding on a GPU: a Llama in PyTorch with a static cache, compiled, under a CUDA graph."""

import time

import torch
from torch import nn
from torch.nn import functional

from benchmarks.decoder_graphs import Llama


class _Layer(nn.Module):
    def __init__(self, s: Llama, room: int) -> None:
        super().__init__()
        self.counts, self.size = (s.heads, s.kv_heads, s.kv_heads), s.head_size
        self.norms = nn.ModuleList(nn.RMSNorm(s.width, 1e-5) for _ in range(2))
        self.qkv = nn.Linear(s.width, sum(self.counts) * s.head_size, bias=False)
        self.out = nn.Linear(s.heads * s.head_size, s.width, bias=False)
        self.gate_up = nn.Linear(s.width, 2 * s.hidden, bias=False)
        self.down = nn.Linear(s.hidden, s.width, bias=False)
        self.register_buffer("keys", torch.zeros(1, s.kv_heads, room, s.head_size))
        self.register_buffer("values", torch.zeros(1, s.kv_heads, room, s.head_size))

    def forward(self, x, position, cos, sin, mask):
        q, k, v = self.qkv(self.norms[0](x)).view(1, -1, 1, self.size).split(self.counts, 1)
        half = self.size // 2
        q, k = (y * cos + torch.cat([-y[..., half:], y[..., :half]], 3) * sin for y in (q, k))
        self.keys[:, :, position], self.values[:, :, position] = k, v
        heads = functional.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(heads.reshape(1, -1))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, 1)
        return x + self.down(functional.silu(gate) * up)


class _Decoder(nn.Module):
    def __init__(self, s: Llama, room: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(s.vocabulary, s.width), nn.RMSNorm(s.width, 1e-5)
        self.layers = nn.ModuleList(_Layer(s, room) for _ in range(s.layers))
        self.head = nn.Linear(s.width, s.vocabulary, bias=False)
        self.register_buffer("places", torch.arange(room))
        angles = torch.outer(self.places, 1e4 ** -(torch.arange(0, s.head_size, 2) / s.head_size)).repeat(
            1, 2
        )
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, token, position):
        x, mask = self.embedding(token), (self.places <= position).view(1, 1, 1, -1)
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], mask)
        return self.head(self.norm(x)).argmax(1)


class GraphedDecoder:
    """Greedy, in fp16. Each token feeds the next on the device."""

    @torch.no_grad()
    def __init__(self, shape: Llama, room: int) -> None:
        with torch.device("cuda"):
            self._model = _Decoder(shape, room).half()
            self._token, self._position = torch.ones(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
        compiled = torch.compile(self._model, fullgraph=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):
                compiled(self._token, self._position)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._token.copy_(compiled(self._token, self._position))
            self._position += 1

    def seconds_a_token(self, past: int, count: int) -> float:
        self._position.fill_(past)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            self._graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count
