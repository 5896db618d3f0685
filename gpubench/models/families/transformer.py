"""The transformers of pre-norm blocks: nanoGPT's small character model, GPT-2 in three published sizes, and ViT."""

from dataclasses import dataclass
from functools import partial

from gpubench.models.family import Architecture, Family, Language
from gpubench.models.graph import INITIAL_DEVIATION, Kit, Layer

PATCH = 16  # the side of a ViT's patches


@dataclass(frozen=True, kw_only=True)
class Transformer:
    layers: int
    heads: int
    width: int
    causal: bool
    epsilon: float
    activation: str = "gelu"
    bias: bool = True

    def blocks(self, kit: Kit, x: Layer) -> Layer:
        """Add the blocks and the last layer norm."""
        # Layers that add to the residual stream start smaller, so that its variance does not grow with depth.
        into_stream = INITIAL_DEVIATION / (2 * self.layers) ** 0.5
        norm = partial(kit.layer_norm, epsilon=self.epsilon, bias=self.bias)
        dense = partial(kit.dense, bias=self.bias, deviation=INITIAL_DEVIATION)
        for block in range(self.layers):
            name = kit.block = f"block{block}"
            y = dense(norm(x, f"{name}_norm1"), 3 * self.width, f"{name}_qkv")
            y = kit.attention(y, self.heads, causal=self.causal)
            x = kit.add(x, dense(y, self.width, f"{name}_mix", deviation=into_stream))
            y = dense(norm(x, f"{name}_norm2"), 4 * self.width, f"{name}_up", self.activation)
            x = kit.add(x, dense(y, self.width, f"{name}_down", deviation=into_stream))
        kit.block = None
        return norm(x, "final_norm")


def _gpt(name: str, title: str, preset: str, transformer: Transformer, language: Language) -> Family:
    """No GPT has dropout, as in pretraining."""

    def body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
        x = kit.embed_tokens(x, variant.vocabulary, language.context, transformer.width, "embedding")
        return transformer.blocks(kit, x)

    return Family(name=name, title=title, preset=preset, body=body, language=language, convolutional=False)


def _gpt2(name: str, title: str, layers: int, heads: int) -> Family:
    transformer = Transformer(
        layers=layers, heads=heads, width=64 * heads, causal=True, epsilon=1e-5, activation="gelu_tanh"
    )
    return _gpt(name, title, "text-gpt2", transformer, Language(1024, "openai-community/gpt2", 50_257))


def _vit(name: str, title: str, heads: int) -> Family:
    transformer = Transformer(layers=12, heads=heads, width=64 * heads, causal=False, epsilon=1e-12)

    def body(kit: Kit, x: Layer, variant: Architecture) -> Layer:
        return kit.first_token(transformer.blocks(kit, kit.embed_patches(x, PATCH, transformer.width, "embedding")))

    return Family(name=name, title=title, preset="imagenet-vit", body=body, smallest_image=PATCH, convolutional=False)


FAMILIES = [
    _gpt(
        "gpt-mini",
        "A GPT of 0.8M parameters, for characters",
        "shakespeare-gpt-mini",
        Transformer(layers=4, heads=4, width=128, causal=True, epsilon=1e-5, bias=False),
        Language(64, "chars", 65),
    ),
    _gpt2("distilgpt2", "DistilGPT-2, 82M", 6, 12),
    _gpt2("gpt2", "GPT-2, 124M", 12, 12),
    _gpt2("gpt2-medium", "GPT-2, 355M", 24, 16),
    _vit("vit-tiny", "ViT-Ti/16, 5.7M", 3),
    _vit("vit-base", "ViT-B/16, 87M", 12),
]
