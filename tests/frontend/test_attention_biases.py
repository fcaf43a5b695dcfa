"""Biases of the scores arrive through shared memory, where TMA accepts their layout."""

import math

import pytest
import support
import torch
from attention_reference import check, operands

ARCH = "sm_90a"


def bias(*shape, dtype=torch.float16):
    return support.random(*shape, dtype=dtype, device=support.device_for(ARCH))


def is_staged(launched):
    return any("attn_mask_map" in kernel.cuda for kernel in launched)


BIASES = {
    "dense": lambda: bias(2, 2, 72, 200),
    "of each head": lambda: bias(2, 72, 200),
    "expanded": lambda: bias(2, 1, 72, 200).expand(2, 2, 72, 200),
    "transposed": lambda: bias(200, 72).mT,
    "float32": lambda: bias(72, 200, dtype=torch.float32),
    "float32 transposed": lambda: bias(200, 72, dtype=torch.float32).mT,
    "of keys": lambda: bias(2, 1, 1, 200),
}


@pytest.mark.parametrize("name", BIASES)
def test_aligned_biases_are_staged(name):
    q, k, v = operands(ARCH, 72, 200, leading=(2, 2))
    assert is_staged(check(ARCH, q, k, v, attn_mask=BIASES[name]()))


def test_an_unaligned_bias_is_read_in_place():
    assert not is_staged(check(ARCH, *operands(ARCH, 70, 150), attn_mask=bias(70, 150)))


def test_what_a_mask_or_an_edge_hides_of_a_bias_is_not_seen():
    padded = bias(208, 336).masked_fill(bias(208, 336).isfinite().triu(1), math.nan)
    q, k, v = operands(ARCH, 201, 331, leading=(1, 1))
    assert is_staged(check(ARCH, q, k, v, attn_mask=padded[:201, :331], is_causal=True))
