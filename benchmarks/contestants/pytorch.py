"""A hand-written PyTorch loop, eager or compiled. It runs in an environment without gpubench.

In its favour: a constant learning rate, and one batch that is already normalised, unless `from_bytes` is set.
"""

import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from benchmarks.contestants.torch_models import MODELS
from benchmarks.contestants.turns import serve

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def batch(run, layout):
    if run.language:
        inputs, targets = torch.randint(run.classes, (2, run.batch_size, *run.shape))
        return inputs, targets.flatten()
    images = torch.randn(run.batch_size, *run.shape).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    images = images.sigmoid().mul(255).byte() if run.from_bytes else images
    if run.multi_label:
        return images, torch.randint(2, (run.batch_size, run.classes)).float()
    return images, torch.randint(run.classes, (run.batch_size,))


def normalised(images, kind):
    if kind != "standardize":
        return images.float().div_(255)
    pixels = images.permute(0, 2, 3, 1).float()
    return functional.layer_norm(pixels, pixels.shape[1:]).permute(0, 3, 1, 2)


def optimizer_for(run, weights):
    spare_vectors = run.optimizer == "adamw" or not run.decay_batch_norm
    groups = [{"params": [weight for weight in weights if weight.ndim > 1 or not spare_vectors]}]
    if spare_vectors:
        groups.append({"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0})
    kind, options = {
        "adam": (torch.optim.Adam, {"betas": tuple(run.betas), "fused": True}),
        "adamw": (torch.optim.AdamW, {"betas": tuple(run.betas), "fused": True}),
        "momentum": (torch.optim.SGD, {"momentum": run.momentum, "fused": True}),
        "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9, "foreach": True}),  # it has no fused kernel
    }[run.optimizer]
    optimizer = kind(groups, run.lr, weight_decay=run.weight_decay, **options)
    if run.optimizer == "momentum":  # if loss scaling skips its first step, fused SGD leaves these uninitialised
        optimizer.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in weights})
    return optimizer


def main(settings):
    """`settings` are a run's, with its task's shapes, the device, and perhaps the three that have defaults here."""
    run = SimpleNamespace(
        **{"compile_options": None, "compile_update": False, "from_bytes": False} | json.loads(settings)
    )
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    if run.intra_op_threads:
        torch.set_num_threads(run.intra_op_threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = run.tf32
    layout = torch.channels_last if run.data_format == "channels_last" else torch.contiguous_format
    model = nn.Sequential(*MODELS[run.model](run.classes)).to(run.device, memory_format=layout)
    weights, (inputs, targets) = list(model.parameters()), (part.to(run.device) for part in batch(run, layout))
    criterion = functional.binary_cross_entropy_with_logits if run.multi_label else functional.cross_entropy
    optimizer = optimizer_for(run, weights)
    scaler = torch.amp.GradScaler(run.device) if run.precision == "fp16" else None

    def loss_of(inputs, targets):
        inputs = normalised(inputs, run.normalize) if inputs.dtype == torch.uint8 else inputs
        with torch.autocast(run.device, HALVES[run.precision]) if run.precision in HALVES else nullcontext():
            return criterion(model(inputs), targets)

    update = optimizer.step
    if run.compile:
        loss_of = torch.compile(loss_of, dynamic=False, options=run.compile_options)
        update = torch.compile(update) if run.optimizer == "rmsprop" or run.compile_update else update

    def run_turn():
        total = torch.zeros((), device=run.device)
        for _ in range(run.steps):
            optimizer.zero_grad()
            loss = loss_of(inputs, targets)
            total += loss.detach()
            (scaler.scale(loss) if scaler else loss).backward()
            if run.clip_norm:
                if scaler:
                    scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(weights, run.clip_norm, foreach=True)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                update()
        return float(total) / run.steps

    def peak():
        return {"peak_gpu_bytes": torch.cuda.max_memory_allocated() if run.device == "cuda" else None}

    reset_peak = torch.cuda.reset_peak_memory_stats if run.device == "cuda" else lambda: None
    serve(run_turn, reset_peak, peak, parameters=sum(weight.numel() for weight in weights))


if __name__ == "__main__":
    main(*sys.argv[1:])
