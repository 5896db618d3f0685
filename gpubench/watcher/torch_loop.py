"""Follow a PyTorch training loop through its batches, forward passes, backward passes and updates.

A `Pass` is a model's call that led to a backward pass. `Work` is the passes up to one update, and a `Step` is one or
more of those. Only the next step's first update shows that a step is over, so each is reported one update late.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Iterator
from typing import Any

from .patches import Call, hooked, timed_as
from .stacks import call_site
from .torch_cuda import Events, Waits
from .torch_flops import NotCounted, graph_flops
from .torch_input import Batches, loader_batch_size
from .torch_models import Models, has_weights, is_loss, wraps_a_whole_step
from .torch_steps import BY_HAND, Pass, Step, Work
from .watch import gpu_masks, watch

# Slow looks are taken in the first steps only, which are warm-up.
_INSPECTED_STEPS = 3  # inner layers and FLOPs
_STEPS_FOR_WAITS = 7


class Loop:
    """The methods that take a `Call` are hooks."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.has_optimizer = False  # whose `step` the script calls. Otherwise steps are told by their gradients
        self.reset()

    def reset(self) -> None:
        self._step, self._work, self._batches, self._models = Step(), Work(), Batches(), Models(self._torch)
        self._pass: Pass | None = None  # on its way to a backward pass
        self._pass_in_eval_mode: Pass | None = None  # taken for evaluation, unless a backward pass follows
        self._usual_site = 0  # of a step's first pass. One from elsewhere, as for drawing samples, yields to it
        self._batch_learned: bool | None = None  # whether any model recorded gradients on the latest batch
        self._in_update = self._script_updates = False
        self._gradient: tuple[Any, int] | None = None  # one weight's, with its version, after the last backward pass
        self._device: Any = None
        self._waits: Waits | None = None
        self._compilations, self._ranks = 0, 1

    def start_loader(self, call: Call) -> Iterator[None]:
        yield from self._fetching(call.args[0].dataset)

    def next_batch(self, call: Call) -> Iterator[None]:
        iterator = call.args[0]
        yield from self._fetching(iterator._dataset)
        if not call.returned:
            self._batches.run_out(iterator._dataset)
            return
        self._batches.add(iterator._dataset, loader_batch_size(self._torch, iterator, call.result))
        self._work.fetched = True
        if watch.part != "evaluation" and watch.steps < _INSPECTED_STEPS:
            watch.note(loader_workers=iterator._num_workers, loader_unpinned=not iterator._pin_memory)

    def _fetching(self, dataset: Any) -> Iterator[None]:
        if self._batch_learned is False:  # the batch before went through a model and taught it nothing
            self._batches.drop_evaluated()
        self._batch_learned = None
        part = self._batches.part_for(dataset)
        watch.switch(part, in_call=True)
        yield
        watch.switch("other" if part == "input" else part)

    def looks_at_forward(self) -> bool:
        """Look at outermost calls, and in the first steps at inner layers. `torch.jit.trace` would record the look."""
        is_wanted = not watch.in_call or (watch.steps < _INSPECTED_STEPS and watch.part == "forward")
        return is_wanted and watch.is_on() and not self._torch.jit.is_tracing()

    def forward(self, call: Call) -> Iterator[None]:
        module = call.args[0]
        is_outermost = not watch.in_call
        if is_outermost and has_weights(module) and not wraps_a_whole_step(module):
            self._call_model(module, call)
        elif is_outermost and not is_loss(module):
            return  # a metric or a transform, which is the script's own time
        if self._pass and watch.steps < _INSPECTED_STEPS:
            self._models.inspect(call, self._pass)
        if is_outermost:
            yield from timed_as("evaluation" if watch.part == "evaluation" else "forward")(call)

    def _call_model(self, model: Any, call: Call) -> None:
        """Tell training from evaluation, and note the inputs of a model that trains."""
        evaluated = self._models.is_evaluated(model)
        learns = self._torch.is_grad_enabled() and not evaluated
        self._batch_learned = self._batch_learned or learns
        if evaluated and not self._pass:
            self._batches.drop_evaluated()
            watch.switch("evaluation")
            if self._torch.is_grad_enabled():
                self._pass_in_eval_mode = self._models.pass_of(call, call_site())
        elif not learns:
            if watch.part != "evaluation":
                self._work.flops_unknown = "a model runs without gradients, where its operations cannot be seen"
        elif self._pass is None or (self._pass.site != self._usual_site and call_site() == self._usual_site):
            watch.switch("other")
            watch.note(training=True)
            self._pass = self._models.pass_of(call, call_site())
        elif self._pass.model != id(model):
            self._models.meet(model)
        else:
            self._work.model_repeated = True
            self._work.model_looped |= self._pass.site == call_site()

    def looks_at_backward(self) -> bool:
        if not watch.in_call and self._device is None and not watch.is_loader_worker:
            watch.thread = get_ident()  # the thread that trains need not be the main one
        return watch.is_in_script()

    def backward(self, call: Call) -> Iterator[None]:
        loss = call.args[0] if call.args else call.kwargs["tensors"]
        loss = loss if isinstance(loss, self._torch.Tensor) else loss[0]
        if self._device is None:
            self._begin_training(loss.device)
        if not self.has_optimizer and self._gradient_was_used():
            self._finish_step()
        if watch.part == "evaluation" and self._pass_in_eval_mode and not self._pass:
            self._pass = self._pass_in_eval_mode
            self._models.forget_modes()
        self._add_pass(loss, retains_graph=any(call.args[2:4]) or bool(call.kwargs.get("retain_graph")))
        watch.switch("backward", in_call=True)
        hook = loss.register_hook(self._mark_communication) if self._is_distributed() and loss.grad_fn else None
        yield
        if hook:  # `torch.save` would warn of it
            hook.remove()
        watch.switch("other")
        if not self.has_optimizer and call.returned:
            self._close_work(BY_HAND, site=0)
            gradient = self._models.first_weight.grad if self._models.first_weight is not None else None
            self._gradient = None if gradient is None else (id(gradient), gradient._version)

    def gradients(self, call: Call) -> Iterator[None]:
        """Time `torch.autograd.grad`, as for a gradient penalty or adversarial examples. It claims no batch."""
        if watch.part != "evaluation":
            self._work.flops_unknown = "torch.autograd.grad takes gradients apart from the loss's"
            yield from timed_as("backward")(call)

    def _is_distributed(self) -> bool:
        return bool(self._torch.distributed.is_available() and self._torch.distributed.is_initialized())

    def _gradient_was_used(self) -> bool:
        """Return whether the gradients were cleared or changed since the last backward pass, or are accumulating."""
        gradient = self._gradient and self._models.first_weight.grad
        return gradient is None or (id(gradient), gradient._version) != self._gradient

    def _mark_communication(self, _: Any) -> None:
        """Autograd runs callbacks in order once all gradients are made, so ours precedes the wait for their sums."""
        engine = self._torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: watch.switch("communication", in_call=True))

    def _add_pass(self, loss: Any, retains_graph: bool) -> None:
        work = self._work
        if self._pass and not (self._in_update and work.passes):  # L-BFGS calls its closure again on the same batch
            work.passes.append(self._pass)
        self._pass = self._pass_in_eval_mode = self._batch_learned = None
        work.batch_sizes += self._batches.claim_next()
        if watch.steps < _INSPECTED_STEPS:
            try:
                if retains_graph or self._models.any_frozen:
                    raise NotCounted("a graph is used twice" if retains_graph else "a part of the model is frozen")
                work.flops += graph_flops(loss)
            except (NotCounted, AttributeError, RuntimeError) as reason:  # the last two: what autograd does not show
                work.flops_unknown = str(reason)

    def looks_at_update(self) -> bool:
        if watch.part == "backward" and not self._script_updates:  # hooks on the weights call the optimizers
            self.has_optimizer = False
        return watch.is_in_script()

    def scaled_update(self, call: Call) -> Iterator[None]:
        yield from self._updating(call.args[1] if len(call.args) > 1 else call.kwargs["optimizer"], call)

    def update(self, call: Call) -> Iterator[None]:
        # Lightning passes the forward and backward pass as a closure, which is not the optimizer's time.
        as_script = timed_as("other", in_call=False)
        if len(call.args) == 2 and callable(call.args[1]):
            call.args = call.args[0], hooked(call.args[1], as_script, watch.is_on)
        if callable(call.kwargs.get("closure")):
            call.kwargs["closure"] = hooked(call.kwargs["closure"], as_script, watch.is_on)
        yield from self._updating(call.args[0], call)

    def _updating(self, optimizer: Any, call: Call) -> Iterator[None]:
        if watch.clock.events and watch.clock.events.is_capturing():
            raise RuntimeError("the script records its steps in a CUDA graph, whose replays cannot be seen")
        site = call_site(of_the_loop=watch.steps < _INSPECTED_STEPS)
        if self._step.is_over(id(optimizer), site, self._work):
            self._finish_step()
        self._in_update = self._script_updates = self.has_optimizer = True
        yield from timed_as("optimizer")(call)
        self._in_update = False
        if call.returned and self._device is not None:
            self._close_work(id(optimizer), site)

    def _close_work(self, optimizer: int, site: int) -> None:
        self._work.surplus_sizes = self._batches.claim_surplus()
        compilations = _count_compilations()
        self._work.compiled, self._compilations = compilations != self._compilations, compilations
        self._step.add(optimizer, site, self._work, watch.cut())
        self._work, self._pass = Work(), None

    def _finish_step(self, *, may_stop: bool = True) -> None:
        step, self._step = self._step, Step(self._step)
        if not step.works:
            return
        self._usual_site = step.works[0].passes[0].site if step.works[0].passes else 0
        counts = step.counts(self._models.time_major, self._ranks)
        if watch.steps < _INSPECTED_STEPS:
            counts.update(step.flops())
            hidden = self._compilations and self._models.precision == "fp32" and "accelerate" in sys.modules
            watch.note(precision=None if hidden else self._models.precision)  # its autocast is inside the compiled code
        watch.report(step.stretches, compiled=any(work.compiled for work in step.works), **counts)
        if self._waits:
            watch.note(waits=self._waits.end_step())
            if watch.steps >= _STEPS_FOR_WAITS:
                self._waits.stop()
                self._waits = None
        if watch.steps >= watch.link.last_step and may_stop:
            self._note_gpus()
            watch.stop()

    def explicit_wait(self, call: Call) -> Iterator[None]:
        if self._waits:
            self._waits.add()
        yield

    def _begin_training(self, device: Any) -> None:
        torch, self._device = self._torch, device
        rank = 0
        if self._is_distributed():
            rank, self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        watch.note(engine="torch", version=str(torch.__version__), rank=rank, ranks=self._ranks, device=device.type)
        watch.before_end += [lambda: self._finish_step(may_stop=False), self._note_gpus]
        if device.type == "cuda":
            watch.clock.events, self._waits = Events(torch, device), Waits(torch)
            self._note_gpus()

    def _note_gpus(self) -> None:
        if self._device.type == "cuda":
            cuda = self._torch.cuda
            peaks = {index: cuda.max_memory_allocated(index) for index in range(cuda.device_count())}
            used = [self._device.index] if self._is_distributed() else [index for index, peak in peaks.items() if peak]
            watch.note(gpus=used, gpu_masks=gpu_masks(), peak_bytes=max(peaks.values()))
            watch.note(tf32=bool(self._torch.backends.cuda.matmul.allow_tf32))


def _count_compilations() -> int:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return int(sum(getattr(compiler, "FRAME_COMPILE_COUNTER", {}).values()))
