"""The `rollout.vllm` section."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rldata.config.section import PathText, Section


class VllmConfig(Section):
    url: str | None = None
    weights_dir: PathText | None = None
    concurrency: PositiveInt = 64
    timeout: PositiveFloat = 600.0
    retries: NonNegativeInt = 3
