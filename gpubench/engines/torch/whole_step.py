"""Compile a whole training step on the CPU: the loss, the backward pass and the update, as one graph.

`torch.compile` stops at the loss, which leaves autograd and the optimizer to run between its graphs. In one graph each
weight's update is a single loop, and the operations that are slow on a CPU can be replaced: see `cpu_operations`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpubench.engines.torch.cpu_operations import REPLACEMENTS
from gpubench.engines.torch.model.network import Network
from gpubench.engines.torch.optimizers import step_constants, update_in_place
from gpubench.worker.schedule import CLIP_EPSILON


class WholeStep:
    """Takes the optimizer's steps on its own state, so a checkpoint is the same as an eager run's."""

    def __init__(self, network: Network, optimizer: Any) -> None:
        self._network, self._optimizer = network, optimizer
        weights = dict(network.named_parameters())
        decays = {weight: group["weight_decay"] for group in optimizer.param_groups for weight in group["params"]}
        self._decays = {name: decays[weight] for name, weight in weights.items()}
        self._state = {name: tensor.detach() for name, tensor in (*weights.items(), *network.named_buffers())}
        self._slots = {name: optimizer.state[weight] for name, weight in weights.items()}
        self._tensors = [*self._state.values(), *(slot for slots in self._slots.values() for slot in slots.values())]
        self._compiled: dict[tuple[Any, ...], Callable[..., list[Tensor]]] = {}

    def __call__(self, inputs: Tensor, targets: Tensor, step: int) -> Tensor:
        """Take a step, with the rate that `set_step` has given the optimizer, and return the batch's loss."""
        arguments = self._arguments(inputs, targets, step)
        return self._graph_for(arguments)(*arguments)[0]

    def compile(self, inputs: Tensor, targets: Tensor) -> None:
        self._graph_for(self._arguments(inputs, targets, 0))

    def _arguments(self, inputs: Tensor, targets: Tensor, step: int) -> list[Tensor]:
        constants = torch.tensor(step_constants(self._optimizer, step), dtype=torch.float32)
        return [inputs.contiguous(), targets.contiguous(), constants, *self._tensors]

    def _graph_for(self, arguments: list[Tensor]) -> Callable[..., list[Tensor]]:
        """Return the compiled step for batches like this one. It checks nothing itself, which is why it is quick."""
        kind = tuple((part.shape, part.dtype) for part in arguments[:2])
        if kind not in self._compiled:
            # Imported here because the compiler takes a second to import, which an eager run need not pay.
            from torch import _inductor
            from torch.fx.experimental.proxy_tensor import make_fx

            graph = make_fx(self._step, REPLACEMENTS, tracing_mode="fake")(*arguments)
            # With PyTorch's own generator, dropout draws what it would in an eager run.
            options = {"fallback_random": True, "size_asserts": False}
            self._compiled[kind] = _inductor.compile(graph, arguments, options)
        return self._compiled[kind]

    def _step(self, inputs: Tensor, targets: Tensor, constants: Tensor, *tensors: Tensor) -> list[Tensor]:
        """The step as it is traced. `tensors` stand for `self._tensors`."""
        config, given = self._network.config, iter(tensors)
        state = {name: next(given) for name in self._state}
        weights = {name: state[name].detach().requires_grad_() for name in self._slots}
        loss = torch.func.functional_call(self._network, state | weights, (inputs, targets))
        gradients = torch.autograd.grad(loss, list(weights.values()))
        if config.clip_norm:
            norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
            factor = (config.clip_norm / (norm + CLIP_EPSILON)).clamp(max=1)
            gradients = tuple(gradient * factor for gradient in gradients)
        for name, gradient in zip(weights, gradients, strict=True):
            slots = {slot: next(given) for slot in self._slots[name]}
            update_in_place(config, state[name], gradient, slots, self._decays[name], constants)
        return [loss.detach()]
