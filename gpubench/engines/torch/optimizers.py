"""PyTorch's fused optimizers, set up so that they take the same steps as TensorFlow's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gpubench.config import RunConfig
from gpubench.engines.torch.model.layers import BatchNorm
from gpubench.protocol import Length
from gpubench.worker.schedule import ADAMW_EPSILON, EPSILON, RHO, rate_at


class RMSprop(torch.optim.Optimizer):
    """RMSprop with epsilon under the square root, as Keras has it. PyTorch's own adds it after the root."""

    _step_supports_amp_scaling = True  # so the gradient scaler hands over its overflow flag, and never reads it

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        overflow, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            gradients, squares = [w.grad for w in weights], [self.state[w]["square_avg"] for w in weights]
            if not weights:
                continue
            if scale is not None:
                torch._foreach_div_(gradients, scale)
            if group["weight_decay"]:
                torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
            if overflow is None:
                torch._foreach_mul_(squares, RHO)
            else:  # no gradient and no decay of the average: the step changes nothing
                gradients = [torch.where(overflow == 0, gradient, 0) for gradient in gradients]
                torch._foreach_mul_(squares, torch.where(overflow == 0, RHO, 1.0).reshape(()))
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - RHO)
            roots = torch._foreach_add(squares, EPSILON)
            torch._foreach_sqrt_(roots)
            torch._foreach_addcdiv_(weights, gradients, roots, -group["lr"])


def decayed(model: nn.Module, config: RunConfig) -> list[Tensor]:
    """Return the parameters that weight decay covers."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad and config.weight_decay]
    if config.optimizer == "adamw":
        return [weight for weight in trainable if weight.ndim > 1]
    norms = [module for module in model.modules() if isinstance(module, BatchNorm | nn.modules.batchnorm._BatchNorm)]
    spared = set() if config.decay_batch_norm else {weight for norm in norms for weight in norm.parameters()}
    return [weight for weight in trainable if weight not in spared]


def build_optimizer(model: nn.Module, config: RunConfig) -> Any:
    """Return the optimizer with all its state made, so that a checkpoint has one layout from step 0 on."""
    covered = dict.fromkeys(decayed(model, config))
    spared = [weight for weight in model.parameters() if weight.requires_grad and weight not in covered]
    groups = [
        {"params": weights, "weight_decay": decay}
        for weights, decay in ((list(covered), config.weight_decay), (spared, 0.0))
        if weights
    ]
    slots: tuple[str, ...] = ("exp_avg", "exp_avg_sq")
    if config.optimizer == "rmsprop":
        optimizer, slots = RMSprop(groups, config.lr), ("square_avg",)
    elif config.optimizer in ("sgd", "momentum"):
        momentum = config.momentum if config.optimizer == "momentum" else 0.0
        fused = config.fused and not config.shard  # the fused kernel of SGD cannot take shards
        optimizer = torch.optim.SGD(groups, config.lr, momentum, fused=fused)
        slots = ("momentum_buffer",) if momentum else ()
    else:
        kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        optimizer = kind(groups, config.lr, tuple(config.betas), ADAMW_EPSILON, fused=config.fused)
    for weight in [*covered, *spared]:
        optimizer.state[weight] = {name: torch.zeros_like(weight, requires_grad=False) for name in slots}
        if "exp_avg" in slots:
            optimizer.state[weight]["step"] = torch.zeros((), device=weight.device if config.fused else "cpu")
    return optimizer


def set_step(optimizer: Any, config: RunConfig, length: Length, step: int) -> None:
    """Set the step's rate, and the constants that turn PyTorch's rules into Keras'."""
    rate = rate_at(config, length, step)
    changes = {"lr": rate}
    if config.optimizer == "adam":  # Keras adds epsilon before the bias correction, and PyTorch after it
        changes["eps"] = EPSILON / math.sqrt(1 - config.betas[1] ** (step + 1))
    elif config.optimizer == "momentum" and rate:  # Keras' velocity holds past rates, and PyTorch's none
        changes["momentum"] = config.momentum * rate_at(config, length, max(step - 1, 0)) / rate
    for group in optimizer.param_groups:
        group.update(changes)


def step_constants(optimizer: Any, step: int) -> list[float]:
    """Return what `update_in_place` needs of the step that `set_step` has set: the rate, and the rule's own values."""
    group = optimizer.param_groups[0]
    if "betas" not in group:
        return [group["lr"], group.get("momentum", 0.0)]
    first, second = (1 - beta ** (step + 1) for beta in group["betas"])  # Adam's bias corrections
    return [group["lr"], group["lr"] * math.sqrt(second) / first, group["eps"] * math.sqrt(second)]


def update_in_place(
    config: RunConfig, weight: Tensor, gradient: Tensor, slots: dict[str, Tensor], decay: float, constants: Tensor
) -> None:
    """Take the optimizer's step on one weight, in plain operations that a compiler can fuse into one loop."""
    rate = constants[0]
    if decay and config.optimizer == "adamw":
        weight.mul_(1 - rate * decay)
    elif decay:
        gradient = gradient + decay * weight
    if "exp_avg" in slots:
        (first, second), (size, epsilon) = config.betas, constants[1:]
        mean = slots["exp_avg"].mul_(first).add_(gradient, alpha=1 - first)
        square = slots["exp_avg_sq"].mul_(second).add_(gradient.square(), alpha=1 - second)
        weight.sub_(size * mean / (square.sqrt() + epsilon))
        slots["step"].add_(1)
    elif "square_avg" in slots:
        square = slots["square_avg"].mul_(RHO).add_(gradient.square(), alpha=1 - RHO)
        weight.sub_(rate * gradient / (square + EPSILON).sqrt())
    elif "momentum_buffer" in slots:
        weight.sub_(rate * slots["momentum_buffer"].mul_(constants[1]).add_(gradient))
    else:
        weight.sub_(rate * gradient)
