"""The work that the loop drives: training steps, validation, checkpoints and logs."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec import structs

from gpubench.metrics import METRICS, merit, metric_value
from gpubench.protocol import Cycle, Job, Phase, Record
from gpubench.result import Block, Target, Validation
from gpubench.scoring.by_task import score
from gpubench.storage.arrays import Arrays, prefixed, under
from gpubench.storage.runs.checkpoints import (
    Checkpoint,
    checkpoint_files,
    drop_shards,
    has_its_shards,
    load_checkpoint,
    save_checkpoint,
    shards_folder,
    step_of,
)
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import Engine, Model, Replicas, Trainer
from gpubench.worker.evaluator import evaluator
from gpubench.worker.own_work import OwnWork
from gpubench.worker.schedule import rate_at
from gpubench.worker.tensorboard_log import FOLDER, TensorBoardLog

MOST_CYCLES = 256  # of validation in a result: enough for every epoch of the longest preset


class TrainingWork:
    """Every worker of a cluster must make the same calls in the same order."""

    def __init__(
        self, engine: Engine, job: Job, model: Model, trainer: Trainer, replicas: Replicas, channel: Channel
    ) -> None:
        self._engine, self._job, self._model, self._trainer = engine, job, model, trainer
        self._replicas, self._channel, self._folder = replicas, channel, Path(job.run_dir)
        validates = job.dataset and job.length.validate_every_steps
        self._validator = evaluator(engine, job, model, replicas, "valid", channel) if validates else None
        logs = job.config.tensorboard and replicas.is_chief
        self.board = TensorBoardLog(self._folder / FOLDER, job, model.task, trainer) if logs else None
        self._profiling: ExitStack | None = None
        self.best: Arrays = {}  # with --keep-best, the weights of the best validation so far
        self._shards: dict[int, Arrays] = {}  # what is recorded of the last shards saved or loaded, by their step
        self.peak_bytes: int | None = None  # of the fullest GPU, over the timed blocks
        self.own_work = OwnWork()
        self.buffered_steps, self.total = trainer.buffered_steps, replicas.total

    def run_block(self, first_step: int, steps: int) -> float:
        return self._trainer.run_block(first_step, steps)

    def start_input(self, step: int) -> None:
        self._trainer.start_input(step)
        self._replicas.reset_peak()  # the warm-up, or a validation, has just ended

    def after_block(self, block: Block, timed: bool) -> None:
        if timed:
            self.own_work.add(self._trainer.own_seconds, block.seconds)
        if timed and (peak := self._replicas.peak_bytes()):
            self.peak_bytes = max(peak, self.peak_bytes or 0)
        if self.board:
            self.board.block(block, timed)

    def profile(self, on: bool) -> None:
        if on and self._replicas.is_chief and self._profiling is None:
            self._profiling = ExitStack()
            self._profiling.enter_context(self._engine.profiling(self._folder / FOLDER))
        elif not on and self._profiling is not None:
            self._profiling.close()

    def validate(self, record: Record) -> Record:
        job, validator = self._job, self._validator
        assert validator and job.length.steps_per_epoch
        with self._model.averaged_statistics():
            quality = score(job.task, validator.outputs(), "valid", intervals=False)
            cycle = Validation(
                epoch=record.steps / job.length.steps_per_epoch,
                step=record.steps,
                train_seconds=record.warmup_seconds + sum(block.seconds for block in record.blocks),
                train_loss=record.cycle.loss_sum / record.cycle.steps,
                lr=rate_at(job.config, job.length, record.steps - 1),
                examples_per_second=record.cycle.examples_per_second,
                loss=quality.loss,
                accuracy=quality.accuracy,
                mean_auc=quality.mean_auc,
                metrics=quality.metrics,
            )
            record = self._judged(record, cycle)
        if self.board:
            self.board.quality("valid", cycle.step, cycle)
        return structs.replace(record, validation=add_cycle(record.validation, cycle, job.task.metric), cycle=Cycle())

    def _judged(self, record: Record, cycle: Validation) -> Record:
        """Keep the weights if they are the best so far, and note whether the target is reached."""
        config, metric = self._job.config, self._job.task.metric
        if config.keep_best and all(merit(cycle, metric) > merit(earlier, metric) for earlier in record.validation):
            self.best = self._model.read_weights()
            record = structs.replace(record, best_step=cycle.step)
        if config.stop_at is None:
            return record
        target = Target(metric=metric, value=config.stop_at, reached=False)
        if (value := metric_value(cycle, metric)) is not None and METRICS[metric].reaches(value, config.stop_at):
            target = structs.replace(target, reached=True, steps=cycle.step, seconds=cycle.train_seconds)
        return structs.replace(record, target=target)

    def save(self, record: Record) -> None:
        if self._job.config.mode != "train":
            return
        self._channel.send(Phase(name="Saving a checkpoint"))
        arrays = self._trainer.snapshot() | prefixed("best", self.best)
        if self._job.config.shard:
            arrays |= self._saved_shards(record.steps)
        if self._replicas.is_chief:
            save_checkpoint(self._folder, Checkpoint(record, arrays), self._job.config.keep_checkpoints)
        if self._job.config.shard:  # a host with a runs folder of its own must hear from the chief which ones to keep
            oldest = step_of(checkpoint_files(self._folder)[-1]) if self._replicas.is_chief else 0
            drop_shards(self._folder, int(self.total(np.array([oldest]))[0]), record.steps)
        self._replicas.barrier()  # no worker leaves, or restarts its clock, before the file is whole

    def _saved_shards(self, step: int) -> Arrays:
        """Write this step's shards, but only once: a kill while they are overwritten would ruin a whole checkpoint."""
        if step not in self._shards:
            self._shards = {step: self._trainer.save_shards(shards_folder(self._folder, step))}
            if self._replicas.is_chief and not has_its_shards(self._folder, step, self._shards[step]):
                self._channel.warn(
                    "shards-apart",
                    "The hosts do not share the runs folder, so each has only its own shards of a checkpoint. "
                    "To resume, first merge their folders of this run, and give every host the whole.",
                )
        return self._shards[step]

    def resume(self) -> Record:
        checkpoint, notices = load_checkpoint(self._folder)
        for notice in notices:
            self._channel.warn(notice.code, notice.message)
        if checkpoint is None:
            return Record()
        self._trainer.restore(checkpoint.arrays)
        if self._job.config.shard:
            folder = shards_folder(self._folder, checkpoint.record.steps)
            self._trainer.load_shards(folder, checkpoint.arrays)
            self._shards = {checkpoint.record.steps: prefixed("shards", under("shards", checkpoint.arrays))}
        self.best = under("best", checkpoint.arrays)
        if self._job.config.pipeline in ("tfrecord", "own"):
            self._channel.warn(
                "stream-restarted",
                "This input pipeline cannot resume from its position, so the run saw its examples in a different "
                "order than an uninterrupted one.",
            )
        return checkpoint.record


def add_cycle(cycles: list[Validation], cycle: Validation, metric: str, limit: int = MOST_CYCLES) -> list[Validation]:
    """Return `cycles` plus `cycle`.

    Past `limit`, drop the one with the nearest neighbours, but never the first, the last or the best.
    """
    cycles = [*cycles, cycle]
    if len(cycles) > limit:
        best = max(range(len(cycles)), key=lambda index: merit(cycles[index], metric))
        spare = (index for index in range(1, len(cycles) - 1) if index != best)
        del cycles[min(spare, key=lambda index: cycles[index + 1].step - cycles[index - 1].step)]
    return cycles
