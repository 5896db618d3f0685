"""The end of a language model: a head that tensor cores can take, and a loss that keeps no float32 logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpubench.dataset_info import IGNORED

ALIGNMENT = 64
CHUNK_LOGITS = 2**27  # half a gigabyte in float32


def tied_head(features: Tensor, table: Tensor) -> Tensor:
    """Return the logits for the rows of the embedding table; on a GPU, padded."""
    if features.is_cuda and len(table) % ALIGNMENT:
        return padded_logits(features, table)
    return functional.linear(features, table)


def padded_logits(features: Tensor, table: Tensor) -> Tensor:
    """Return logits for a multiple of ALIGNMENT tokens. The added ones are minus infinity, which a softmax ignores.

    An odd size, such as GPT-2's 50,257, sends cuBLAS to kernels that are several times slower.
    """
    added = -len(table) % ALIGNMENT
    bias = functional.pad(table.new_zeros(len(table)), (0, added), value=-torch.inf)
    return functional.linear(features, functional.pad(table, (0, 0, 0, added)), bias)


def token_losses(logits: Tensor, targets: Tensor, *, overwrite: bool) -> Tensor:
    """Return each token's cross-entropy in float32, and 0 where its target is IGNORED.

    With `overwrite`, the logits' memory may be taken for their gradient.
    """
    rows, flat = logits.flatten(0, -2), targets.flatten()
    if torch.compiler.is_compiling() or rows.numel() <= CHUNK_LOGITS:  # the compiler fuses the float32 copy away
        return functional.cross_entropy(rows.float(), flat, reduction="none").view(targets.shape)
    return _ChunkedCrossEntropy.apply(rows, flat, overwrite).view(targets.shape)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Cross-entropy on a few rows at a time. It keeps only its gradient, the softmax less 1 at each target.

    The plain function holds three float32 copies of the logits, which are half of GPT-2's peak memory.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, overwrite: bool) -> Tensor:
        counted, columns = targets != IGNORED, targets.clamp(min=0)[:, None]
        gradient = logits.detach() if overwrite or not ctx.needs_input_grad[0] else torch.empty_like(logits)
        chunks, picked = -(-logits.numel() // CHUNK_LOGITS), []
        for rows, column, out in zip(*(each.chunk(chunks) for each in (logits, columns, gradient)), strict=True):
            log_chances = functional.log_softmax(rows, 1, dtype=torch.float32)
            picked.append(log_chances.gather(1, column))
            if ctx.needs_input_grad[0]:
                torch.exp(log_chances, out=out)
            del log_chances  # before the next chunk is allocated
        of_targets = torch.cat(picked)
        if ctx.needs_input_grad[0]:
            # Subtracted in float32: in half precision, a chance near 1 would lose its whole gradient.
            ctx.save_for_backward(gradient.scatter_(1, columns, of_targets.expm1().to(gradient.dtype)), counted)
        return torch.where(counted, -of_targets[:, 0], 0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        gradient, counted = ctx.saved_tensors
        return gradient.mul_((upstream * counted)[:, None].to(gradient.dtype)), None, None
