"""Prompts to scored groups: for a training step, with dynamic sampling if asked, and for validation."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from tqdm import tqdm

from rldata.batching.group import Group
from rldata.cache import digest
from rldata.config import Config
from rldata.dataset.dataset import PromptDataset
from rldata.errors import RLDataError, RowError
from rldata.families.plan import Sample
from rldata.train.engine import Engine
from rldata.train.mesh import Ranks
from rldata.train.metrics import Outcome, summarize
from rldata.train.rollout import roll_out
from rldata.train.score import ScoredGroup
from rldata.train.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collector:
    """Both public methods are collectives, and their results do not depend on how the ranks are laid out."""

    config: Config
    task: Task
    engine: Engine
    ranks: Ranks

    def collect(self, step: int, batches: Iterator[Sequence[Sample]]) -> tuple[list[Group], dict[str, float]]:
        """This data-parallel rank's groups to train on, and metrics of all that any rank rolled out."""
        rollout, wanted = self.config.rollout, self.config.data.train_batch_size
        outcomes: list[Outcome] = []
        kept: dict[tuple[int, int], Group | None] = {}  # by place in the global batch and refill; None is elsewhere
        for refill in range(1 + rollout.max_refills):
            groups = self._draw(next(batches), step, refill)
            for place, outcome in enumerate(self._outcomes(groups)):
                outcomes.append(outcome)
                if len(kept) < wanted and not (rollout.dynamic_sampling and outcome.flat):
                    kept[place, refill] = groups.get(place)
            if len(kept) == wanted:
                break
        metrics = summarize(outcomes, self.config.data.max_response_length)
        if rollout.dynamic_sampling:
            metrics |= {"refills": refill, "prompts_kept": len(kept)}
        if len(kept) < wanted and self.ranks.rank == 0:
            logger.warning(
                "Step %d trains on %d of %d prompts: all others had equal rewards, and rollout.max_refills is %d.",
                *(step, len(kept), wanted, refill),
            )
        # By place first: a rank holds a run of places, so the ranks' lists then join to one order on any layout.
        return [group for key in sorted(kept) if (group := kept[key])], metrics

    def validate(self, dataset: PromptDataset) -> dict[str, float]:
        """One greedy response to each row. Every rank takes its own rows, whatever Ulysses group it is in."""
        samples, size = self._readable(dataset), self.config.rollout.batch_size
        outcomes: list[Outcome] = []
        while chunk := list(itertools.islice(samples, size)):
            outcomes += map(Outcome.of, self._scored(chunk, [[0]] * len(chunk), greedy=True))
        if not (outcomes := [outcome for part in self.ranks.gather(outcomes) for outcome in part]):
            raise RLDataError("No row of data.val_files could be decoded. `python -m rldata check --decode` says why.")
        return summarize(outcomes, self.config.data.max_response_length, "val/")

    def _draw(self, samples: Sequence[Sample], step: int, refill: int) -> dict[int, ScoredGroup]:
        """Groups by place in the global batch. The ranks of a Ulysses group share the work, then all hold all."""
        ranks, n = self.ranks, self.config.rollout.n
        by_place = dict(enumerate(samples, start=ranks.dp_rank * len(samples)))
        places = list(by_place)[ranks.sp_rank :: ranks.sp_size]
        seeds = [[int(digest(self.config.data.seed, step, refill, p, i)[:15], 16) for i in range(n)] for p in places]
        groups = self._scored([by_place[place] for place in places], seeds)
        mine = {place: (g.responses, g.rewards, g.extras, g.fallbacks) for place, g in zip(places, groups, strict=True)}
        parts = [mine] * ranks.sp_size
        if ranks.sp_group is not None:
            ranks.barrier()  # the long wait is here, since a Ulysses group has only torch's short timeout
            dist.all_gather_object(parts, mine, group=ranks.sp_group)
        shared = {place: result for part in parts for place, result in part.items()}
        return {place: ScoredGroup(sample, *shared[place]) for place, sample in by_place.items()}

    def _outcomes(self, groups: dict[int, ScoredGroup]) -> list[Outcome]:
        """Of the whole global batch, in its order."""
        mine = [Outcome.of(group) for group in groups.values() if self.ranks.sp_rank == 0]
        return [outcome for part in self.ranks.gather(mine) for outcome in part]

    def _scored(
        self, samples: Sequence[Sample], seeds: Sequence[Sequence[int]], greedy: bool = False
    ) -> list[ScoredGroup]:
        limits = {"max_tokens": self.config.data.max_response_length, "max_turns": self.config.rollout.max_turns}
        groups = roll_out(samples, seeds, self.engine, self.task.family, self.task.toolbox, greedy=greedy, **limits)
        return [self.task.scorer(group) for group in groups]

    def _readable(self, dataset: PromptDataset) -> Iterator[Sample]:
        """Not through the loader, which honours weights and puts another row in the place of a damaged one."""
        rows = range(self.ranks.rank, len(dataset), self.ranks.world_size)
        for index in tqdm(rows, desc="Validating", leave=False, delay=2, disable=self.ranks.rank != 0):
            try:
                yield dataset.load(index)
            except RowError as error:
                if self.config.data.on_bad_row == "error":
                    raise
                logger.warning("Validation leaves out %s: %s.", error.origin, error.cause)
