"""Give the state dicts of published ResNets, GPT-2 and ViT the names and layouts of `weights.npz`."""

import re
from collections.abc import Collection

import numpy as np

from gpubench.storage.arrays import Arrays, prefixed
from gpubench.worker.weights.state_dicts import unwrapped

NORM_PARTS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
GPT2_LAYERS = {
    "ln_1": "norm1",
    "attn.c_attn": "qkv",
    "attn.c_proj": "mix",
    "ln_2": "norm2",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
}
_VIT_LAYERS = {
    "layernorm_before": "norm1",
    "attention.output.dense": "mix",
    "layernorm_after": "norm2",
    "intermediate.dense": "up",
    "output.dense": "down",
}
_UNUSED = re.compile(r"\.(num_batches_tracked|attn\.bias|attn\.masked_bias)$")  # a counter, and GPT-2's causal mask


def for_built_in(stored: Arrays, names: Collection[str]) -> Arrays:
    """Return a state dict under a built-in model's `names`. What has no place there keeps its name, to be refused."""
    stored = {name: np.asarray(array) for name, array in stored.items()}
    if stored.keys() & set(names):
        return stored
    left = {key: array for key, array in stored.items() if not _UNUSED.search(key)}
    for first, read in (("wte.weight", _gpt2), ("vit.embeddings.cls_token", _vit), ("conv1.weight", _resnet)):
        if first in (plain := unwrapped(left, [first])):
            return read(plain) | plain  # `read` takes out what it renames
    return stored


def _take(stored: Arrays, theirs: str, ours: str, *, transposed: bool = True) -> Arrays:
    """Take out the layers whose names match the pattern `theirs`, and name them by the template `ours`.

    A kernel is `transposed` if it has its outputs first, as PyTorch's do.
    """
    arrays: Arrays = {}
    for match in filter(None, [re.fullmatch(rf"{theirs}\.weight", key) for key in stored]):
        layer, name = match[0].removesuffix(".weight"), match.expand(ours).replace(".", "_")
        parts = {part: stored.pop(f"{layer}.{part}") for part in NORM_PARTS if f"{layer}.{part}" in stored}
        if (kernel := parts["weight"]).ndim == 1:
            arrays |= prefixed(name, {NORM_PARTS[part]: array for part, array in parts.items()})
        else:
            del parts["weight"]
            parts["kernel"] = kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T if transposed else kernel
            arrays |= prefixed(name, parts)
    return arrays


def _resnet(stored: Arrays) -> Arrays:
    return _take(stored, "fc", "head") | _take(stored, "(.+)", r"\1")


def _gpt2(stored: Arrays) -> Arrays:
    arrays = {"embedding/tokens": stored.pop("wte.weight")}
    if "wpe.weight" in stored:
        arrays["embedding/positions"] = stored.pop("wpe.weight")
    for head in [key for key in stored if key.endswith("lm_head.weight")]:
        if np.array_equal(stored[head], arrays["embedding/tokens"]):  # tied, as the model's is
            del stored[head]
    for theirs, ours in GPT2_LAYERS.items():
        arrays |= _take(stored, rf"h.(\d+).{theirs}", rf"block\1_{ours}", transposed=False)
    return arrays | _take(stored, "ln_f", "final_norm")


def _vit(stored: Arrays) -> Arrays:
    arrays, block = _take(stored, "vit.embeddings.patch_embeddings.projection", "embedding"), r"vit.encoder.layer.(\d+)"
    arrays["embedding/class_token"] = stored.pop("vit.embeddings.cls_token")[0, 0]
    if "vit.embeddings.position_embeddings" in stored:
        arrays["embedding/positions"] = stored.pop("vit.embeddings.position_embeddings")[0]
    for theirs, ours in _VIT_LAYERS.items():
        arrays |= _take(stored, f"{block}.{theirs}", rf"block\1_{ours}")
    three = [_take(stored, f"{block}.attention.attention.{one}", r"block\1_qkv") for one in ("query", "key", "value")]
    whole = [key for key in three[0] if all(key in projection for projection in three)]
    arrays |= {key: np.concatenate([projection[key] for projection in three], axis=-1) for key in whole}
    return arrays | _take(stored, "vit.layernorm", "final_norm") | _take(stored, "classifier", "head")
