"""The `rollout.vllm` section."""

from typing import Annotated

from pydantic import AfterValidator, HttpUrl, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from rldata.config.section import PathText, Section


def _server_root(url: str) -> str:
    try:
        root = str(TypeAdapter(HttpUrl).validate_python(url)).rstrip("/")
    except ValueError:
        raise ValueError(f'"{url}" is not an http(s) address. Write it as http://HOST:PORT.') from None
    if root.endswith("/v1"):
        raise ValueError("the routes that rldata uses are not under /v1. Leave that ending out.")
    return root


class VllmConfig(Section):
    url: Annotated[str, AfterValidator(_server_root)] | None = None  # required when rollout.engine is vllm
    weights_dir: PathText | None = None  # the server must see it at the same path; by default trainer.output_dir
    concurrency: PositiveInt = 64  # requests in flight, from each rank
    timeout: PositiveFloat = 600.0  # seconds for one answer, time in the server's queue included
    retries: NonNegativeInt = 3
