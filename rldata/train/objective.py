"""The GRPO objective."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from rldata.config import ActorConfig

MAX_LOG_RATIO = 20.0  # keeps exp() finite
MAX_KL = 10.0  # one token's estimate is unbounded, and would drown the others


def advantages(rewards: Sequence[float]) -> list[float]:
    """(reward - mean) / standard deviation within a group. As in verl, a lone response keeps its reward."""
    if len(rewards) < 2:
        return list(rewards)
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)  # exact, so equal rewards give exactly 0
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def token_terms(
    log_probs: Tensor, entropy: Tensor, advantage: Tensor, old: Tensor, reference: Tensor | None, config: ActorConfig
) -> dict[str, Tensor]:
    """The loss and its parts, for each token. The caller sums them and divides by the token count of all ranks."""
    ratio = (log_probs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    unclipped = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    policy_loss = torch.maximum(unclipped, clipped)
    terms = {
        "loss": policy_loss - config.entropy_coeff * entropy,
        "policy_loss": policy_loss,
        "entropy": entropy,
        "clip_fraction": (clipped > unclipped).float(),
    }
    if reference is not None:
        gap = (reference - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        terms["kl"] = (gap.expm1() - gap).clamp(max=MAX_KL)  # the "k3" estimate, which is never negative
        terms["loss"] = terms["loss"] + config.kl_coeff * terms["kl"]
    return terms
