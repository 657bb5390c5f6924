"""The `reward` section, and the tools of a multi-turn rollout."""

from typing import Any

from pydantic import Field

from rldata.config.data import Plugin
from rldata.config.section import PathText, Section


class RewardFunction(Section):
    name: str | None = None  # compute_score in a file, as in verl; with no file, exact_match
    path: PathText | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)


class RewardConfig(RewardFunction):
    by_source: dict[str, RewardFunction] = Field(default_factory=dict)
    fallback_score: float | None = None


class ToolConfig(Plugin):
    kwargs: dict[str, Any] = Field(default_factory=dict)
