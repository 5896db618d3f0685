"""A PyTorch model with its preprocessing and its loss."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, Task
from gpubench.engines.torch.model.language import token_losses
from gpubench.models.pixels import SMALLEST_PROBABILITY, scale_and_shift
from gpubench.worker.custom_model import custom_loss, main_output

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Network(nn.Module):
    """Called with a batch, it returns the mean loss: the unit that is compiled, and whose gradients are summed."""

    def __init__(self, model: nn.Module, config: RunConfig, task: Task) -> None:
        super().__init__()
        source = models.parse(config.model)
        self.model, self.config, self.task, self.built_in = model, config, task, source.family is not None
        self.custom_loss = custom_loss(config, "outputs")
        self.by_blocks = source.runs_by_blocks(config)
        compiles_loss = config.compile and self.by_blocks  # else the whole network is compiled, or nothing
        self._cross_entropy = torch.compile(token_losses, dynamic=False) if compiles_loss else token_losses
        self._channels = task.example.shape[-1]
        # A built-in model takes any three-dimensional example as an image; a custom one takes other arrays as they are.
        self._is_image = task.image is not None or (self.built_in and len(task.example.shape) == 3)
        self._to_float = task.image is not None or (self.built_in and task.kind != "language")
        self._format = torch.channels_last if config.data_format == "channels_last" else torch.contiguous_format
        factors = scale_and_shift(config.normalize, task)
        for name, values in zip(("scale", "shift"), factors, strict=True):
            by_channel = None if values is None else torch.tensor(values).view((-1, 1, 1) if values.ndim else ())
            self.register_buffer(name, by_channel, persistent=False)

    def normalise(self, x: Tensor) -> Tensor:
        """Put channels first, repeat grey pixels to the model's channels, and scale them as --normalize says."""
        if not self._is_image:
            return x.float() if self._to_float else x
        given = x if x.shape[-1] == self._channels else x.expand(-1, -1, -1, self._channels)
        # Always a copy: one channel passes for either memory format, and a convolution would take it for channels-last.
        pixels = given.permute(0, 3, 1, 2).to(torch.float32, copy=True, memory_format=self._format)
        if (scale := self.scale) is not None:
            return pixels.mul_(scale) if self.shift is None else pixels.mul_(scale).sub_(self.shift)
        if self.task.image and self.config.normalize == "standardize":
            return self._standardised(pixels)
        return pixels

    def _standardised(self, pixels: Tensor) -> Tensor:
        """Standardise in one kernel. Whole numbers need no floor on the variance: any that vary at all reach it."""
        if self._format != torch.channels_last:
            return functional.layer_norm(pixels, pixels.shape[1:], eps=1e-10)
        as_stored = pixels.permute(0, 2, 3, 1)
        return functional.layer_norm(as_stored, as_stored.shape[1:], eps=1e-10).permute(0, 3, 1, 2)

    def _raw_outputs(self, inputs: Tensor) -> Tensor:
        dtype = DTYPES[self.config.precision]
        with nullcontext() if dtype == torch.float32 else torch.autocast(inputs.device.type, dtype):
            return main_output(self.model(self.normalise(inputs)), Tensor)

    def outputs(self, inputs: Tensor) -> Tensor:
        """Return logits, or a regression's values, in float32."""
        outputs = self._raw_outputs(inputs).float()
        if self.built_in:
            return outputs[..., : self.task.outputs] if outputs.ndim == 3 else outputs  # less a padded vocabulary
        task, outputs = self.task, outputs[:, None] if outputs.ndim == 1 else outputs
        if self.config.outputs == "probabilities":
            is_sigmoid = task.multi_label or task.one_logit
            outputs = _log(outputs) - _log(1 - outputs) if is_sigmoid else _log(outputs)
        return functional.pad(outputs, (1, 0)) if task.one_logit else outputs  # softmax(0, z) is the sigmoid of z

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the batch's mean loss."""
        kind = self.task.loss
        if self.custom_loss:
            if self.task.one_logit:
                outputs, targets = outputs[:, 1:], targets[:, None].float()
            return self.custom_loss(outputs, targets).mean()
        if kind == "softmax":
            return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())
        if kind == "sigmoid":
            return functional.binary_cross_entropy_with_logits(outputs, targets.float())
        return (functional.mse_loss if kind == "squared" else functional.l1_loss)(outputs, targets)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.task.kind == "language" and not self.custom_loss:
            return self._token_losses(inputs, targets).sum() / (targets != IGNORED).sum().clamp(min=1)
        return self.loss(self.outputs(inputs), targets)

    def _token_losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self._raw_outputs(inputs) if self.config.outputs == "logits" else self.outputs(inputs)
        # The last layer of a custom model may need its result for the backward pass.
        return self._cross_entropy(logits, targets, overwrite=self.built_in)

    def predict(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the outputs or, for a language model, each example's loss: its logits are far too many to keep."""
        if self.task.kind != "language":
            return self.outputs(inputs)
        return self._token_losses(inputs, targets).sum(1) / (targets != IGNORED).sum(1).clamp(min=1)


def _log(chances: Tensor) -> Tensor:
    return chances.clamp(min=SMALLEST_PROBABILITY).log()
