"""What the trainer asks of whatever generates its responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from rldata.families.plan import Sample


@dataclass(frozen=True)
class Request:
    sample: Sample  # the prompt, or the whole trajectory so far; the n requests of a prompt share the object
    max_tokens: int
    seed: int  # below 2**63; with the weights, it alone decides what is sampled
    greedy: bool = False  # for validation


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        """The new ids for each request, unpadded, with the end token if one was sampled. Not a collective."""

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Take the policy's whole state dict. Every rank calls this, before the first step and after each update."""
