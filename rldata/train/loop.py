"""GRPO, from a Config to a final model."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from rldata.batching.loader import make_dataloader
from rldata.config import Config
from rldata.families.family import Family
from rldata.families.plan import Sample
from rldata.train.actor import Actor, check_actor
from rldata.train.checkpoint import Checkpoints, Progress
from rldata.train.collect import Collector
from rldata.train.engine import Engine
from rldata.train.generate import TransformersEngine
from rldata.train.log import RunLog, check_loggers
from rldata.train.mesh import Ranks
from rldata.train.metrics import Stopwatch
from rldata.train.output import claimed, resume, resume_weights, save_final_model
from rldata.train.policy import load_model
from rldata.train.task import Task, open_task
from rldata.train.vllm_engine import VllmEngine

logger = logging.getLogger(__name__)


def train(config: Config) -> None:
    check_loggers(config.trainer)
    task = open_task(config)  # before the ranks meet: indexing may take longer than a collective may wait
    ranks = Ranks.start(config.model.device, config.actor.ulysses_sequence_parallel_size)
    with claimed(Path(config.trainer.output_dir), ranks):
        Run(config, task, ranks).train()
    ranks.stop()  # not after a failure, where it would wait for ranks that wait for this one


class Run:
    def __init__(self, config: Config, task: Task, ranks: Ranks) -> None:
        """Whatever can be refused without weights is refused before they load."""
        self.config, self.task, self.ranks, self.timed = config, task, ranks, Stopwatch()
        self.loader = make_dataloader(
            task.train,
            batch_size=config.data.train_batch_size,
            shuffle=config.data.shuffle,
            drop_last=True,
            seed=config.data.seed,
            num_workers=config.data.dataloader_num_workers,
            dp_rank=ranks.dp_rank,
            dp_size=ranks.dp_size,
        )
        self.checkpoints = Checkpoints(config.trainer, ranks)
        saved = resume(config, self.checkpoints, self.loader)
        self.done = saved.step if saved else 0
        check_actor(task.family, config.actor, ranks.world_size)
        self.dtype = compute_dtype(config, ranks.device)
        self.engine = make_engine(config, task.family, ranks)
        self.actor = Actor(config.model.path, task.family, config.actor, ranks, self.dtype, config.rollout.temperature)
        if saved:
            resume_weights(config, self.checkpoints, saved, self.actor)

    def train(self) -> None:
        if self.done < self.config.trainer.total_training_steps:
            with RunLog(self.config, self.task.family, self.ranks, self.done) as log:
                self._take_steps(log)
        else:
            logger.info("All %d steps are done. To train on, raise trainer.total_training_steps.", self.done)
        save_final_model(self.config, self.actor, self.ranks)

    def _take_steps(self, log: RunLog) -> None:
        actor, engine, task, timed, settings = self.actor, self.engine, self.task, self.timed, self.config.trainer
        collector, batches = Collector(self.config, task, engine, self.ranks), self._batches()
        engine.load_weights(actor.weights(self.dtype))
        if task.val and settings.val_before_train and not self.done:
            log.write(0, collector.validate(task.val))

        for step in range(self.done + 1, settings.total_training_steps + 1):
            with timed("rollout"):
                groups, metrics = collector.collect(step, batches)
            with timed("update"):
                metrics |= actor.update(groups)
            with timed("weights"):
                engine.load_weights(actor.weights(self.dtype))
            if task.val and self._due(step, settings.test_freq):
                with timed("validation"):
                    metrics |= collector.validate(task.val)
            log.write(step, metrics | timed.lap(), groups)
            if self._due(step, settings.save_freq):
                progress = Progress(step, self.loader.state_dict(), self.config.model_dump(mode="json"), actor.began_as)
                self.checkpoints.save(actor, progress)

    def _due(self, step: int, every: int) -> bool:
        return step == self.config.trainer.total_training_steps or (every > 0 and step % every == 0)

    def _batches(self) -> Iterator[Sequence[Sample]]:
        """Epoch after epoch."""
        batches = itertools.chain.from_iterable(itertools.repeat(self.loader))
        while True:
            with self.timed("data"):
                batch = next(batches)
            yield batch.samples


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.model.dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.bfloat16 if config.model.dtype == "bfloat16" else torch.float32


def make_engine(config: Config, family: Family, ranks: Ranks) -> Engine:
    if config.rollout.engine == "vllm":
        return VllmEngine(config, family, ranks)
    model = load_model(config.model.path, family, compute_dtype(config, ranks.device))
    return TransformersEngine(model.to(ranks.device), family, config.rollout, config.actor.max_token_len_per_gpu)
