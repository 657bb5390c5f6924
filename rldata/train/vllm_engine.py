"""The Engine that generates on a vLLM server, through its token-in route."""

import copy
import os
import shutil
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
import torch
from requests.adapters import HTTPAdapter
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from urllib3.util import Retry

from rldata.adapters.vllm import NO_VIDEO, png_url, vllm_http_request
from rldata.config import VllmConfig
from rldata.config.run import Config
from rldata.dataset.dataset import PromptRows
from rldata.errors import ConfigError, RLDataError
from rldata.families.family import Family
from rldata.families.plan import Sample
from rldata.train.engine import Request, stop_ids
from rldata.train.mesh import Ranks

GENERATE = "/inference/v1/generate"
VERSION = "Check that rollout.vllm.url is a server of vLLM 0.34 or later."
BANNED = -1e9  # JSON has no -inf. Unlike the OpenAI routes, this one does not clamp a bias to -100.


class VllmEngine:
    def __init__(self, config: Config, family: Family, ranks: Ranks) -> None:
        self.settings, self.family, self.ranks = config.rollout, family, ranks
        self.server, self.stop_ids = Server(config.rollout.vllm), stop_ids(config.model.path, family)
        self.weights_dir = Path(config.rollout.vllm.weights_dir or config.trainer.output_dir).absolute()

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        # Tensors hash by identity, and a prompt's requests and trajectories share theirs: each is encoded once.
        images = list(dict.fromkeys(image for request in requests for image in request.sample.images or ()))
        pool = ThreadPoolExecutor(self.settings.vllm.concurrency)
        try:
            urls = dict(zip(images, pool.map(png_url, images), strict=True))
            bodies = [vllm_http_request(item.sample, self._sampling(item), urls.__getitem__) for item in requests]
            return list(pool.map(self._generate_one, requests, bodies))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _sampling(self, request: Request) -> dict[str, Any]:
        return {
            "n": 1,
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "temperature": 0.0 if request.greedy else self.settings.temperature,
            "top_p": self.settings.top_p,
            "top_k": self.settings.top_k,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(sorted(self.family.placeholder_ids), BANNED),
            "stop_token_ids": self.stop_ids,
            "ignore_eos": True,  # so that the server adds no stop ids of its own
            "watermarking": False,
            "detokenize": False,
        }

    def _generate_one(self, request: Request, body: dict[str, Any]) -> list[int]:
        try:
            reply = self.server.post(GENERATE, body)
            if not isinstance(reply, dict) or not reply.get("prompt_token_ids"):
                raise RLDataError(f"{str(reply)[:200]} is not an answer of vLLM's with the prompt's ids.\n{VERSION}")
            check_prompt(request.sample, reply["prompt_token_ids"])
            return self._response(request, reply["choices"][0])
        except RLDataError as error:
            raise RLDataError(f"{request.sample.record.origin}: {error}") from None

    def _response(self, request: Request, choice: Mapping[str, Any]) -> list[int]:
        ids: list[int] = choice["token_ids"] or []
        if len(ids) < request.max_tokens and set(ids[-1:]).isdisjoint(self.stop_ids):
            fix = (
                "Raise its --max-model-len to data.max_prompt_length plus data.max_response_length."
                if choice["finish_reason"] == "length"
                else "Nothing else may pause the server or abort its requests during a run."
            )
            raise RLDataError(
                f"vLLM cut the response off after {len(ids)} of {request.max_tokens} tokens "
                f"(finish_reason: {choice['finish_reason']}).\n{fix}"
            )
        if banned := set(ids).intersection(self.family.placeholder_ids):
            raise RLDataError(
                f"vLLM sampled the media placeholder {min(banned)}, which the request banned.\n"
                "Use a server that honours logit_bias."
            )
        return ids

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.ranks.barrier()  # no rank is still generating
        failure = None
        if self.ranks.rank == 0:
            try:
                self._send_weights(weights)
            except RLDataError as error:
                failure = error
        if failure := self.ranks.gather(failure)[0]:  # all wait for rank 0, and stop with it
            raise failure

    def _send_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        # A new name each time: a server that sees a late copy of the disk fails, and cannot load older weights.
        folder = self.weights_dir / f"vllm-weights-{uuid.uuid4().hex}"
        try:
            write_weights(weights, self.family, folder)
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.server.post("/collective_rpc", call, f"It must see rollout.vllm.weights_dir at {self.weights_dir}.")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        # Both caches hold what the old weights computed. The cache of pixels stays true.
        if not self.server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise RLDataError("vLLM could not clear its prefix cache after loading the new weights. See its log.")
        self.server.post("/reset_encoder_cache")


def check_rows(dataset: PromptRows[Any]) -> None:
    """Refuse at start-up, from the index alone, what would stop the run at some later step."""
    (videos,) = dataset.entries["videos"].nonzero()
    if len(videos):
        raise ConfigError(
            f"{dataset.record(int(videos[0])).origin}: the row has a video ({len(videos)} of {len(dataset)} rows do). "
            f"{NO_VIDEO}.\nSet rollout.engine=transformers, or leave these rows out."
        )


def check_prompt(sample: Sample, theirs: list[int]) -> None:
    ours = sample.plan.input_ids
    if theirs != ours:
        shared = min(len(ours), len(theirs))
        first = next((place for place in range(shared) if ours[place] != theirs[place]), shared)
        raise RLDataError(
            f"vLLM's prompt has {len(theirs)} tokens and ours {len(ours)}; they differ from token {first}.\n"
            "Serve the model at model.path with its own processor settings, without --mm-processor-kwargs."
        )


def write_weights(weights: Mapping[str, torch.Tensor], family: Family, folder: Path) -> None:
    """A checkpoint in the hub's layout: save_pretrained undoes the renaming and fusing of transformers' loader."""
    auto = AutoModelForImageTextToText if family.has_vision else AutoModelForCausalLM
    with torch.device("meta"):
        shell = auto.from_config(copy.deepcopy(family.model_config))
    try:
        shell.save_pretrained(folder, state_dict=dict(weights), max_shard_size="5GB")
        for shard in folder.glob("*.safetensors"):  # written for their owner alone; the server may be another user
            shutil.copymode(folder / "config.json", shard)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"rollout.vllm.weights_dir: cannot write the weights to {folder}: {error}") from None


class Server:
    """POSTs with a timeout. A lost connection, a timeout or a 5xx answer is tried again; a 4xx answer is final."""

    def __init__(self, settings: VllmConfig) -> None:
        assert settings.url is not None  # RolloutConfig requires it of this engine
        self.url, self.settings, self.session = settings.url, settings, requests.Session()
        retry = Retry(
            total=settings.retries,
            backoff_factor=0.5,
            allowed_methods=["POST"],
            status_forcelist=range(500, 600),
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self.session.mount(self.url, HTTPAdapter(pool_maxsize=settings.concurrency, max_retries=retry))
        if key := os.environ.get("VLLM_API_KEY"):
            self.session.headers["Authorization"] = f"Bearer {key}"

    def post(self, route: str, body: Any = None, on_failure: str = "See its log.") -> Any:
        try:
            reply = self.session.post(self.url + route, json=body, timeout=self.settings.timeout, allow_redirects=False)
            if reply.status_code == 200:
                return reply.json() if reply.content else None
        except requests.RequestException as error:
            raise RLDataError(
                f"no usable answer from vLLM at {self.url}{route}: {error}\n"
                f"Check that it runs at rollout.vllm.url, or raise rollout.vllm.timeout ({self.settings.timeout:g} s)."
            ) from None
        fixes = {
            401: "Set VLLM_API_KEY to the server's --api-key.",
            403: "Start it with --enable-scale-out.",
            404: "Check rollout.vllm.url, and start the server with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out.",
        }
        fix = fixes.get(reply.status_code, on_failure)
        raise RLDataError(f"vLLM answered {reply.status_code} to {route}: {reply.text[:500]}\n{fix}")
