"""A whole run's settings, and the `model`, `rollout` and `trainer` sections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rldata.config.actor import ActorConfig
from rldata.config.data import DataConfig
from rldata.config.reward import RewardConfig, ToolConfig
from rldata.config.section import PathText, Section
from rldata.config.vllm import VllmConfig


class ModelConfig(Section):
    path: PathText
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


class RolloutConfig(Section):
    n: PositiveInt = 8
    temperature: PositiveFloat = 1.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0  # 0 keeps every token
    engine: Literal["transformers", "vllm"] = "transformers"
    batch_size: PositiveInt = 128  # sequences that one rank generates at a time
    vllm: VllmConfig = VllmConfig()
    tools: tuple[ToolConfig, ...] = ()
    max_turns: PositiveInt = 5
    dynamic_sampling: bool = False
    max_refills: NonNegativeInt = 3

    @model_validator(mode="after")
    def _check_together(self) -> RolloutConfig:
        if self.engine == "vllm" and self.vllm.url is None:
            raise ValueError("engine is vllm, so rollout.vllm.url is required.")
        if self.dynamic_sampling and self.n == 1:
            raise ValueError("dynamic_sampling would drop every group, since n is 1. Raise rollout.n.")
        return self


Loggers = Annotated[
    tuple[Literal["tensorboard", "wandb"], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ()),
]


class TrainerConfig(Section):
    total_training_steps: PositiveInt = 100
    save_freq: int = Field(
        default=50, ge=-1
    )  # the last step is always saved and validated; 0, or verl's -1, means only it
    test_freq: int = Field(default=0, ge=-1)
    val_before_train: bool = False
    output_dir: PathText = "outputs"
    keep_checkpoints: PositiveInt = 2
    force_resume: bool = False  # go on from the checkpoint although the data or the model's name changed
    saved_rollouts: NonNegativeInt = 2  # prompts a step, each with all its responses
    logger: Loggers = ()  # beside metrics.jsonl
    project_name: str = "rldata"  # in W&B


class Config(Section):
    model: ModelConfig
    data: DataConfig = Field(default_factory=DataConfig)
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    actor: ActorConfig = ActorConfig()
    trainer: TrainerConfig = TrainerConfig()

    @model_validator(mode="before")
    @classmethod
    def _stable_sizes_for_vllm(cls, values: Any) -> Any:
        """Its server runs the processor again on our pixels. Set here, so that `check` sees the same rows."""
        match values:
            case {"rollout": {"engine": "vllm"}} if isinstance(data := values.get("data") or {}, Mapping):
                return {**values, "data": {**data, "stable_size": True}}
        return values
