"""A small GPT: RMSNorm, rotary position embeddings, SwiGLU, no biases, and tied input and output embeddings.

GPU decoding is bound by kernel launches, so projections are fused, and queries and keys are rotated together.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalcallbacks.engine.backends.kv_cache import CacheAdapter, KeyValueCache, to_additive_mask
from evalcallbacks.errors import SetupError

ROTARY_BASE = 10_000
INIT_STD = 0.02


class GPT(nn.Module):
    """Maps token ids `[batch, length]` to logits `[batch, length, vocab_size]`, for lengths up to `block_size`."""

    cos: Tensor
    sin: Tensor

    def __init__(
        self, vocab_size: int, width: int, layers: int, heads: int, block_size: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if min(width, layers, heads) < 1 or width % (2 * heads):
            raise SetupError(f"model: {width=}, {layers=} and {heads=} must be > 0, and width a multiple of 2 * heads.")
        self.block_size = block_size
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, layer_index, layers) for layer_index in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        cos, sin = build_rotary_tables(block_size, width // heads)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)
        nn.init.normal_(self.embedding.weight, std=INIT_STD)

    def forward(self, ids: Tensor) -> Tensor:
        return self.compute_logits(ids, self.cos[: ids.shape[1]], self.sin[: ids.shape[1]])

    def compute_logits(
        self, ids: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None, cache: KeyValueCache | None = None
    ) -> Tensor:
        """Run the model with the rotary table rows `cos` and `sin`. `mask=None` selects causal attention."""
        x = self.embedding(ids)
        if torch.is_autocast_enabled(x.device.type):
            # Otherwise the fp32 tables would promote queries and keys to fp32, and attention would cast them back.
            dtype = torch.get_autocast_dtype(x.device.type)
            cos = cos.to(dtype)
            sin = sin.to(dtype)
        for block in self.blocks:
            x = block(x, cos, sin, mask, cache)
        return cast(Tensor, self.head(self.norm(x)))

    def cache_adapter(self) -> CacheAdapter:
        """Return the adapter that enables the native backend: prefix sharing and KV-cache decoding."""
        return GPTAdapter(self)


class Block(nn.Module):
    """A pre-norm transformer block with causal self-attention and a SwiGLU MLP."""

    def __init__(self, width: int, heads: int, dropout: float, layer_index: int, layers: int) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.layer_index = layer_index
        mlp_width = 32 * math.ceil(8 * width / 3 / 32)
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.mlp_in = nn.Linear(width, 2 * mlp_width, bias=False)
        self.mlp_out = nn.Linear(mlp_width, width, bias=False)
        nn.init.normal_(self.mlp_in.weight, std=INIT_STD)
        nn.init.normal_(self.mlp_out.weight, std=INIT_STD / math.sqrt(2 * layers))
        nn.init.normal_(self.attention_in.weight, std=INIT_STD)
        # Orthogonal value and output projections: with a small initialization, a short run ignores the context.
        for weight in (self.attention_in.weight.detach()[2 * width :], self.attention_out.weight):
            nn.init.orthogonal_(weight, gain=layers**-0.5)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        x = x + F.dropout(self._attend(self.attention_norm(x), cos, sin, mask, cache), self.dropout, self.training)
        gate, value = self.mlp_in(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + F.dropout(self.mlp_out(F.silu(gate) * value), self.dropout, self.training)

    def _attend(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        heads = self.attention_in(x).unflatten(-1, (3 * self.heads, -1))
        queries_and_keys, values = heads.split([2 * self.heads, self.heads], dim=2)
        queries, keys = apply_rotary_embedding(queries_and_keys, cos, sin).transpose(1, 2).chunk(2, dim=1)
        values = values.transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_index)
        attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, is_causal=mask is None)
        return cast(Tensor, self.attention_out(attended.transpose(1, 2).flatten(2)))


class GPTAdapter(CacheAdapter):
    """The `CacheAdapter` of `GPT`."""

    def __init__(self, model: GPT) -> None:
        self.model = model

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor, cache: KeyValueCache | None) -> Tensor:
        mask = to_additive_mask(mask, self.model.head.weight.dtype)
        return self.model.compute_logits(tokens, self.model.cos[positions], self.model.sin[positions], mask, cache)


def build_rotary_tables(length: int, head_size: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines, `[length, 1, head_size]`. Channel i pairs with channel i + head_size / 2."""
    angles = torch.arange(length)[:, None, None] * ROTARY_BASE ** (-torch.arange(0, head_size, 2) / head_size)
    return torch.cat([angles.cos(), angles.cos()], dim=-1), torch.cat([-angles.sin(), angles.sin()], dim=-1)


def apply_rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the channel pairs of `x` by the angles in the tables from `build_rotary_tables`."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)
