"""A stand-in engine: softmax regression with momentum, in NumPy. It shows that the jobs need no framework."""

from contextlib import nullcontext

import numpy as np

from gpubench.worker.engine_api import Replicas
from gpubench.worker.schedule import rate_at
from gpubench.worker.weights.warm_start import LayerWeights


class Model:
    buffered_steps, chunk_steps, skipped_steps = 0, 1, None  # it is its own trainer
    averaged_statistics = nullcontext

    def __init__(self, job):
        self.config, self.task = job.config, job.task
        shape = (np.prod(job.task.inputs.shape), job.task.outputs)
        self.kernel = np.random.default_rng(job.config.seed).normal(0, 0.01, shape)
        self.velocity = np.zeros(shape)

    def parameters(self):
        return self.kernel.size

    def read_weights(self):
        return {"head/kernel": self.kernel.copy()}

    def write_weights(self, arrays):
        self.kernel = arrays["head/kernel"].copy()

    def layer_weights(self):
        return [LayerWeights("Dense", "head", ["head/kernel"])]

    def batches(self, source, selection):
        return lambda: (source.cut(*selection.take(step, 1))[0] for step in range(selection.steps))

    def batch_of(self, inputs, targets):
        return inputs

    def predict(self, images):
        return images.reshape(len(images), -1) / self.task.image.pixel_max @ self.kernel

    def trainer(self, source, length):
        self.source, self.length = source, length
        self.order, self.own_seconds = source.training_order(), ()
        return self

    def start_input(self, step):
        self.step = step

    def run_block(self, first_step, steps):
        assert first_step == self.step
        total = 0.0
        for self.step in range(first_step + 1, first_step + steps + 1):
            images, labels = self.source.cut(*self.order.take(self.step - 1, 1))
            logits = self.predict(images)
            logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            total -= logs[range(len(labels)), labels].mean()
            errors = np.exp(logs) - np.eye(self.task.outputs)[labels]
            gradient = images.reshape(len(images), -1).T / self.task.image.pixel_max @ errors / len(labels)
            self.velocity = 0.9 * self.velocity - rate_at(self.config, self.length, self.step - 1) * gradient
            self.kernel += self.velocity
        return total

    def snapshot(self):
        return {"kernel": self.kernel, "velocity": self.velocity}

    def restore(self, arrays):
        self.kernel, self.velocity = arrays["kernel"], arrays["velocity"]


def start(job, channel):
    return Replicas()


def check_operations(replicas, compiled=False):
    """NumPy has no devices to check."""


def build(job, replicas, channel):
    return Model(job)


def tuning(job, model):
    return {}
