"""Gives each response its reward, from the function that the row's data source is assigned."""

from __future__ import annotations

import asyncio
import copy
import inspect
import itertools
import logging
import math
import re
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

from rldata.batching.group import Group
from rldata.config import RewardConfig, RewardFunction
from rldata.config.section import suggestion
from rldata.errors import ConfigError, RLDataError
from rldata.families.plan import MediaPlan, Response, Sample
from rldata.plugins import load_plugin
from rldata.rewards import BUILT_IN
from rldata.train.rollout import Trajectory

logger = logging.getLogger(__name__)

# A special token with one of these words in its name, like <|box_start|>, is part of an answer.
CONTENT_WORDS = {"answer", "box", "loc", "point", "quad", "ref", "think", "tool"}


class Scorer:
    def __init__(self, config: RewardConfig, tokenizer: Any) -> None:
        self.tokenizer, self.fallback_score = tokenizer, config.fallback_score
        self.default = _load(config, "reward")
        self.by_source = {name: _load(entry, f"reward.by_source.{name}") for name, entry in config.by_source.items()}
        self.hidden_ids = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and CONTENT_WORDS.isdisjoint(re.findall("[a-z]+", token.content.lower()))
        }
        self._seen: set[str] = set()

    def __call__(self, group: Group) -> Group:
        source = group.sample.record.data_source
        name, function = self.by_source.get(source, self.default)
        if source not in self._seen:  # shows up a misspelt key of by_source
            self._seen.add(source)
            logger.info('The data source "%s" is scored by %s.', source, name)

        def score(response: Response) -> float:
            return self._score(name, function, group.sample, response)

        if not inspect.iscoroutinefunction(function.func):
            return replace(group, rewards=tuple(map(score, group.responses)))
        with ThreadPoolExecutor(len(group.responses)) as pool:  # it waits on something, such as a judge
            return replace(group, rewards=tuple(pool.map(score, group.responses)))

    def turns(self, response: Response) -> list[str]:
        """The policy's turns as text. A tool's turn is left out, so that it cannot pass for the answer."""
        runs = itertools.groupby(zip(response.plan.input_ids, response.loss_mask, strict=True), lambda pair: pair[1])
        return [self.tokenizer.decode([i for i, _ in run if i not in self.hidden_ids]) for own, run in runs if own]

    def _score(self, name: str, function: Callable[..., Any], sample: Sample, response: Response) -> float:
        record, turns = sample.record, self.turns(response)
        # Copies, so that a function that changes its arguments cannot change the next response's score.
        truth, extra_info = copy.deepcopy((record.ground_truth, _extra_info(sample, response, len(turns))))
        try:
            result = function(
                data_source=record.data_source, solution_str="\n".join(turns), ground_truth=truth, extra_info=extra_info
            )
            return _number(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except Exception as error:  # the user's function may raise anything
            where = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == name]
            place = f" ({where[-1].filename}, line {where[-1].lineno})" if where and name not in BUILT_IN else ""
            problem = f"{record.origin}: the reward {name} failed{place}: {type(error).__name__}: {error}"
            if self.fallback_score is None:
                raise RLDataError(f"{problem}.\nFix that, or set reward.fallback_score to go on.") from error
            logger.warning("%s. The response gets reward.fallback_score, %s.", problem, self.fallback_score)
            return self.fallback_score


def _load(config: RewardFunction, key: str) -> tuple[str, partial[Any]]:
    name = config.name or ("compute_score" if config.path else "exact_match")
    if config.path:
        function = load_plugin(config.path, name, key)
    elif name in BUILT_IN:
        function = BUILT_IN[name]
    else:
        hint = suggestion(name, BUILT_IN)
        raise ConfigError(f'{key}.name: "{name}" is not built in. {hint} For your own function, set {key}.path too.')
    try:
        inspect.signature(function).bind(
            data_source="", solution_str="", ground_truth="", extra_info={}, **config.kwargs
        )
    except TypeError as error:
        raise ConfigError(
            f"{key}: {name} cannot be called as a reward: {error}. "
            f"It gets data_source, solution_str, ground_truth, extra_info and {key}.kwargs, by keyword."
        ) from None
    return name, partial(function, **config.kwargs)


def _extra_info(sample: Sample, response: Response, turns: int) -> dict[str, Any]:
    calls = response.calls if isinstance(response, Trajectory) else ()
    ours = {
        "image_sizes": [image_size(medium) for medium in sample.plan.media if medium.kind == "image"],
        "tool_calls": [
            {"name": c.name, "arguments": c.arguments, "reply": "".join(map(str, c.reply)), "ok": c.ok} for c in calls
        ],
        "successful_tool_calls": sum(call.ok for call in calls),
    }
    # The row's own keys win, as a function written for verl expects. verl sets num_turns, and counts the prompt.
    return ours | sample.record.extra_info | {"num_turns": 2 * turns}


def image_size(plan: MediaPlan) -> dict[str, float]:
    """The scales turn the policy's pixel coordinates into the original's; they allow for a padded strip."""
    height, width = plan.padded_size or plan.source_size
    return {
        "original_width": plan.source_size[1],
        "original_height": plan.source_size[0],
        "resized_width": plan.size[1],
        "resized_height": plan.size[0],
        "scale_x": width / plan.size[1],
        "scale_y": height / plan.size[0],
    }


def _number(result: Any) -> float:
    score = result.get("score") if isinstance(result, Mapping) else result
    if isinstance(score, str) or not isinstance(score, SupportsFloat) or not math.isfinite(score):
        raise ValueError(f'it returned {result!r}, not a finite number or a dict with one under "score"')
    return float(score)
