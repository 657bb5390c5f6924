"""The `actor` section."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rldata.config.section import Section


class ActorConfig(Section):
    lr: NonNegativeFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.0
    grad_clip: PositiveFloat = 1.0
    mini_batch_size: PositiveInt | None = None  # prompts over all ranks; None is the whole batch
    clip_ratio_low: PositiveFloat = 0.2
    clip_ratio_high: PositiveFloat = 0.2
    kl_coeff: NonNegativeFloat = 0.0
    entropy_coeff: float = 0.0
    freeze_vision_tower: bool = False
    gradient_checkpointing: bool = False
    share_prompts: bool = True
    ulysses_sequence_parallel_size: PositiveInt = 1
    max_token_len_per_gpu: PositiveInt = 16384
