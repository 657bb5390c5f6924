import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rldata.parallel import Segments, packed_attention


def visible(lengths):
    """The T x T mask that packed attention does without."""
    tags = [(tree, part) for tree, sizes in enumerate(lengths) for part, size in enumerate(sizes) for _ in range(size)]
    tree, part = torch.tensor(tags).T
    return ((tree[:, None] == tree) & ((part[:, None] == part) | (part == 0))).tril()


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.bfloat16, 0.1, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("seed", range(10))
def test_it_equals_attention_under_a_full_mask(seed, device, dtype, tolerance):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = [rng.choices([1, 2, 7, 33, 35, 60], k=rng.randint(1, 5)) for _ in range(rng.randint(1, 5))]
    mask, kv_heads = visible(lengths), rng.choice([1, 2, 4])
    *inputs, weights = (torch.randn(1, n, len(mask), 16, generator=generator) for n in (4, kv_heads, kv_heads, 4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    expected = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.2, enable_gqa=True)
    moved = [tensor.to(device, dtype) for tensor in inputs]
    output, _ = packed_attention(None, *moved, segments=Segments(lengths, device=device), scaling=0.2)
    output = output.transpose(1, 2).cpu().float()
    ours, theirs = ((result, *torch.autograd.grad(result, inputs, weights)) for result in (output, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def test_many_short_responses_take_few_calls_and_long_ones_little_padding():
    assert Segments([(20, *[2] * 8)] * 64).shapes == [(64, 20, 20), (512, 2, 22)]
    assert Segments([(100, 1000, 10, 20)]).shapes == [(1, 100, 100), (1, 1000, 1100), (2, 20, 120)]


def test_misuse_is_refused():
    states = [torch.zeros(1, 2, 5, 8)] * 3
    for options, message in [
        ({}, "segments"),
        ({"segments": Segments([2, 2])}, "hold 4 tokens"),
        ({"segments": Segments([5]), "attention_mask": torch.ones(1, 5)}, "no attention mask"),
        ({"segments": Segments([5]), "sliding_window": 4}, "sliding_window"),
    ]:
        with pytest.raises(ValueError, match=message):
            packed_attention(None, *states, **options)
    with pytest.raises(ValueError, match="at least one token"):
        Segments([(3, 0)])
