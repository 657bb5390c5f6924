"""A whole run's settings, and the `model`, `rollout` and `trainer` sections."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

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
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    engine: Literal["transformers", "vllm"] = "transformers"
    batch_size: PositiveInt = 128
    vllm: VllmConfig = VllmConfig()
    tools: tuple[ToolConfig, ...] = ()
    max_turns: PositiveInt = 5
    dynamic_sampling: bool = False
    max_refills: NonNegativeInt = 3


class TrainerConfig(Section):
    total_training_steps: PositiveInt = 100
    save_freq: NonNegativeInt = 0
    test_freq: NonNegativeInt = 0
    output_dir: PathText = "outputs"


class Config(Section):
    model: ModelConfig
    data: DataConfig = Field(default_factory=DataConfig)
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    actor: ActorConfig = ActorConfig()
    trainer: TrainerConfig = TrainerConfig()
