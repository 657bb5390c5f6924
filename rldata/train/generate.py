"""The Engine that generates with transformers, on an unsharded model in this process."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, TopKLogitsWarper, TopPLogitsWarper

from rldata.batching.collate import Batch
from rldata.batching.keys import RULES, pad_tokens
from rldata.config import ActorConfig, RolloutConfig
from rldata.families.family import Family
from rldata.train.engine import Request, stop_ids

# The keys with a value for each token, and the axis along which the tokens lie. The batch is the axis before it.
TOKEN_AXES = {key: 1 for key, rule in RULES.items() if rule is pad_tokens}
TOKEN_AXES |= {"input_ids": 1, "attention_mask": 1, "position_ids": -1}


class TransformersEngine:
    """Takes over `model`: its generation config is replaced, and `load_weights` replaces its tensors."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        settings: RolloutConfig,
        prefill_tokens: int = ActorConfig().max_token_len_per_gpu,
    ) -> None:
        self.prefill_tokens = prefill_tokens
        self.model, self.family, self.settings = model.eval().requires_grad_(False), family, settings
        self.stop_ids = stop_ids(model.name_or_path, family)
        # `generate` fills every setting that its caller leaves out from this object: top_k=1, a repetition penalty...
        model.generation_config = GenerationConfig(eos_token_id=self.stop_ids, pad_token_id=family.pad_token_id)

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            tensor.data = weights[name].detach().to(tensor)  # no copy, where the device and the dtype agree

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        responses: dict[int, list[int]] = {}
        for chunk in self._chunks(requests):
            responses.update(zip(chunk, self._generate_batch([requests[index] for index in chunk]), strict=True))
        return [responses[index] for index in range(len(requests))]

    def _chunks(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """At most `batch_size` requests, whose prompts, padded, fit `prefill_tokens` unless there is only one."""
        shares, chunk, prompts = self.family.media_inputs.gives_positions, list[int](), set[object]()
        # Like lengths go together, to save padding. The sort is stable, so a prompt's requests stay neighbours.
        for index in sorted(range(len(requests)), key=lambda index: -len(requests[index].sample)):
            prompt = requests[index].sample if shares else index
            if chunk and (
                len(chunk) == self.settings.batch_size
                or (prompt not in prompts and (len(prompts) + 1) * len(requests[chunk[0]].sample) > self.prefill_tokens)
            ):
                yield chunk
                chunk, prompts = [], set()
            chunk.append(index)
            prompts.add(prompt)
        if chunk:
            yield chunk

    @torch.no_grad()
    def _generate_batch(self, requests: Sequence[Request]) -> list[list[int]]:
        inputs = self._prefill(requests)
        sequences = self.model.generate(
            **inputs,
            max_new_tokens=max(request.max_tokens for request in requests),
            do_sample=False,  # the argmax of what Sampler returns is a sample
            use_cache=True,
            logits_processor=LogitsProcessorList([Sampler(requests, self.family, self.settings, self.model.device)]),
        )
        rows = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        return [self._up_to_end(row[: request.max_tokens]) for row, request in zip(rows, requests, strict=True)]

    def _prefill(self, requests: Sequence[Request]) -> dict[str, torch.Tensor]:
        """`generate`'s inputs, one row a request, with a cache of all but each prompt's last token.

        Each distinct prompt goes through the model once, with its media, and its requests get copies of the cache.
        """
        if not self.family.media_inputs.gives_positions:  # the model works them out, and needs the whole prompts
            return Batch.of([request.sample for request in requests], self.family).model_inputs(self.model.device)
        samples = list(dict.fromkeys(request.sample for request in requests))
        inputs = Batch.of(samples, self.family).model_inputs(self.model.device)
        axes = {key: axis for key, axis in TOKEN_AXES.items() if key in inputs}
        head = {key: inputs[key].narrow(axis, 0, inputs[key].shape[axis] - 1) for key, axis in axes.items()}
        output = self.model(**inputs | head, use_cache=True, logits_to_keep=1)
        name = "cache" if "cache" in output else "past_key_values"  # by transformers' version
        rows = torch.tensor([samples.index(request.sample) for request in requests], device=self.model.device)
        output[name].reorder_cache(rows)
        return {key: inputs[key].index_select(axis - 1, rows) for key, axis in axes.items()} | {name: output[name]}

    def _up_to_end(self, ids: list[int]) -> list[int]:
        return next((ids[: place + 1] for place, token in enumerate(ids) if token in self.stop_ids), ids)


class Sampler:
    """A logits processor whose argmax is a sample (the Gumbel-max trick).

    Each row's noise comes from its own generator, so what it samples does not depend on the rest of the batch.
    """

    def __init__(
        self, requests: Sequence[Request], family: Family, settings: RolloutConfig, device: torch.device
    ) -> None:
        self.settings = settings
        self.banned = torch.tensor(sorted(family.placeholder_ids), dtype=torch.long, device=device)
        self.generators = {
            row: torch.Generator(device).manual_seed(request.seed)
            for row, request in enumerate(requests)
            if not request.greedy
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.index_fill(1, self.banned, -torch.inf).div_(self.settings.temperature)
        if not self.generators:
            return scores
        if self.settings.top_k:
            scores = TopKLogitsWarper(self.settings.top_k)(input_ids, scores)
        if self.settings.top_p < 1:
            scores = TopPLogitsWarper(self.settings.top_p)(input_ids, scores)
        uniform = torch.full_like(scores, 0.5)  # a greedy row keeps this constant
        for row, generator in self.generators.items():
            # Not from 0, whose noise of -inf could sink the only token that top_k left.
            uniform[row].uniform_(torch.finfo(scores.dtype).tiny, 1, generator=generator)
        return scores.sub_(uniform.log_().neg_().log_())
