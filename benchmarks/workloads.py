"""The workloads on which gpubench is compared with its peers."""

from dataclasses import dataclass

from gpubench.resolve import resolve


@dataclass(frozen=True)
class Workload:
    flags: dict
    steps_per_turn: int  # about half a second's worth on two slow cores, or one step

    def plan(self, mode="synthetic", **flags):
        return resolve(mode, {**self.flags, "gpus": "cpu", "weights": "none", **flags})


WORKLOADS = {
    "mnist-mlp": Workload({"config": "mnist-mlp"}, 200),
    "cifar10-dnn": Workload({"config": "cifar10-dnn"}, 60),
    "mnist-cnn": Workload({"config": "mnist-cnn"}, 2),
    "cifar-resnet20": Workload({"model": "cifar-resnet20"}, 1),
    "densenet121": Workload({"model": "densenet121", "batch_size": 8}, 1),
}
