"""The Llama decoder. Its weights have transformers' names and layouts, so published ones load as they are."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpubench.engines.torch.model.language import tied_head
from gpubench.models.decoder import NORM_EPSILON, ORIGINAL_CONTEXT, Decoder

_LOW_FACTOR, _HIGH_FACTOR = 1, 4  # Llama 3 stretches the waves that turn less often than this in its original context


def rotary_tables(shape: Decoder, tokens: int) -> Tensor:
    """Return the cosines and the signed sines that turn each position's queries and keys: (2, tokens, 1, head size)."""
    frequencies = shape.rope_base ** -(torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size)
    turns = ORIGINAL_CONTEXT * frequencies / (2 * math.pi)
    unstretched = ((turns - _LOW_FACTOR) / (_HIGH_FACTOR - _LOW_FACTOR)).clamp(0, 1)
    frequencies = torch.lerp(frequencies / shape.rope_factor, frequencies, unstretched)
    angles = torch.arange(tokens, dtype=torch.float32)[:, None, None] * frequencies
    return torch.stack([torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)])


def _rotated(heads: Tensor, rotary: Tensor) -> Tensor:
    """Turn each pair of values, which are half a head apart, by its position's angle."""
    return torch.addcmul(heads * rotary[0], heads.roll(heads.shape[-1] // 2, -1), rotary[1])


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # the fused kernel needs one type, and sums in float32
            return functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), NORM_EPSILON)


class Attention(nn.Module):
    def __init__(self, shape: Decoder) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_width, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_width, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        query, key, value = (
            project(x).unflatten(2, (-1, self.head_size)) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key, value = (heads.transpose(1, 2) for heads in (_rotated(query, rotary), _rotated(key, rotary), value))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, shape: Decoder) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, shape: Decoder) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(shape.width), Attention(shape)
        self.post_attention_layernorm, self.mlp = RMSNorm(shape.width), FeedForward(shape)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """From token ids to logits. Build it on the meta device, and `initialise` it once it is sharded."""

    def __init__(self, shape: Decoder, vocabulary: int, tokens: int) -> None:
        super().__init__()
        self.shape, self.tokens = shape, tokens
        self.model = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(vocabulary, shape.width),
                "layers": nn.ModuleList(Block(shape) for _ in range(shape.layers)),
                "norm": RMSNorm(shape.width),
            }
        )
        self.lm_head = None if shape.tied else nn.Linear(shape.width, vocabulary, bias=False)
        self.register_buffer("rotary", rotary_tables(shape, tokens), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.model.embed_tokens(ids)
        if torch.is_autocast_enabled(x.device.type):  # the residual stream takes the run's precision too
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rotary = self.rotary[:, : ids.shape[1]].to(x.dtype)
        for block in self.model.layers:
            x = block(x, rotary)
        return tied_head(self.model.norm(x), (self.lm_head or self.model.embed_tokens).weight)

    def initial_value(self, name: str, size: torch.Size, generator: torch.Generator) -> Tensor:
        """Draw a weight. Those that add to the residual stream start smaller, so that it does not grow with depth."""
        value = torch.empty(size, device=generator.device)
        if "norm" in name:
            return value.fill_(1)
        into_stream = "o_proj" in name or "down_proj" in name
        return value.normal_(
            0, self.shape.deviation / (2 * self.shape.layers) ** (0.5 * into_stream), generator=generator
        )
