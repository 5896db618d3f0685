"""The workloads on which gpubench is compared with its peers, and the goal."""

from dataclasses import dataclass

from gpubench.planning import resolve

GOAL = 1.1  # gpubench's best rate over the best peer's


@dataclass(frozen=True)
class Workload:
    flags: dict
    steps_per_turn: int  # enough to dwarf the start and end of a call

    def plan(self, mode="synthetic", **flags):
        return resolve(mode, {"engine": "tensorflow", "gpus": "cpu", "weights": "none", **self.flags, **flags})


WORKLOADS = {
    "mnist-mlp": Workload({"config": "mnist-mlp"}, 1500),
    "cifar10-dnn": Workload({"config": "cifar10-dnn"}, 400),
    "mnist-cnn": Workload({"config": "mnist-cnn"}, 8),
    "cifar-resnet20": Workload({"model": "cifar-resnet20"}, 4),
    "densenet121": Workload({"model": "densenet121", "batch_size": 8}, 2),
    "gpt-mini": Workload({"model": "gpt-mini"}, 12),
}
