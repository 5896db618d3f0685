"""Log a run's progress for TensorBoard."""

import io
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpubench.dataset_info import Task
from gpubench.protocol import Cycle, Job
from gpubench.result import Block, Quality, Validation
from gpubench.storage.atomic import make_folder
from gpubench.worker.batches.images import read_examples
from gpubench.worker.batches.source import open_source, synthetic_batch
from gpubench.worker.engine_api import Trainer
from gpubench.worker.schedule import rate_at

FOLDER = "tensorboard"  # in the run's folder; it holds the profiler's traces too
_EVERY_SECONDS = 5.0  # writing is on the training clock, and the L2 term reads every weight
_IMAGES = 6


class TensorBoardLog:
    def __init__(self, folder: Path, job: Job, task: Task, trainer: Trainer) -> None:
        self._job, self._trainer = job, trainer
        self._file = make_folder(folder) / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._pending, self._step = Cycle(), 0
        self._written_at = 0.0
        self._loss = "cross_entropy" if task.loss in ("softmax", "sigmoid") else task.loss
        self._write(0, [])  # so that the import is off the clock
        if task.image and task.inputs and task.inputs.shape[2] in (1, 3, 4):
            if job.dataset:
                source = open_source(job.config, task, job.dataset, "train", training=True)
                images, _ = read_examples(source, *(part[:_IMAGES] for part in source.training_order().take(0, 1)))
            else:
                images, _ = synthetic_batch(job.config, task, 0)
            row = np.concatenate(images[:_IMAGES], axis=1) * (255 / task.image.pixel_max)
            Image.fromarray(row.round().astype(np.uint8).squeeze()).save(png := io.BytesIO(), "PNG")
            self._write(0, [{"tag": "input", "image": {"encoded_image_string": png.getvalue()}}])

    def _write(self, step: int, values: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # imported late: most runs write no events
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._file.open("ab") as file:
            event = Event(wall_time=time.time(), step=step, summary={"value": values})
            RecordWriter(file).write(event.SerializeToString())

    def _scalars(self, step: int, values: dict[str, float | None]) -> None:
        self._write(step, [{"tag": tag, "simple_value": value} for tag, value in values.items() if value is not None])

    def block(self, block: Block, timed: bool) -> None:
        self._pending, self._step = self._pending.plus(block, timed), block.first_step + block.steps
        if time.monotonic() - self._written_at >= _EVERY_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write one point for all blocks since the last."""
        if not self._pending.steps:
            return
        values = {
            f"loss/{self._loss}": self._pending.loss_sum / self._pending.steps,
            "loss/l2": self._trainer.weight_penalty(),
            "learning_rate": rate_at(self._job.config, self._job.length, self._step - 1),
            "examples_per_second": self._pending.examples_per_second,
        }
        self._scalars(self._step, values)
        self._pending, self._written_at = Cycle(), time.monotonic()

    def quality(self, split: str, step: int, scores: Validation | Quality) -> None:
        self.flush()
        figures = {name: getattr(scores, name) for name in ("loss", "accuracy", "mean_auc")} | scores.metrics
        self._scalars(step, {f"{split}/{name}": value for name, value in figures.items()})
