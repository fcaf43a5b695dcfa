"""flex_attention under the backend: its values at small sizes, and its choices at real ones."""

import math
from unittest import mock

import pytest
import support
import torch
from compiling import ROWS, Compiled
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

from fuser.frontend.backend import flex
from fuser.frontend.backend.options import checked_options

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)
EMULATED = {"emulate": True}  # so that the price does not matter


def heads(count, length=ROWS):
    return support.random(2, length, count, 32).transpose(1, 2)


def causal(b, h, i, j):
    return i >= j


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=3e-3)


def test_mods_that_capture_tensors_with_grouped_heads_a_scale_and_the_lse():
    q, k, v = heads(4, 24), heads(2, 24), heads(2, 24)
    slopes, document = support.random(4) / 20, torch.arange(24, device=q.device) // 17
    mask_mod = and_masks(lambda b, h, i, j: i > j, lambda b, h, i, j: document[i] == document[j])
    blocks = create_block_mask(mask_mod, None, None, 24, 24, q.device, BLOCK_SIZE=8)

    def score_mod(s, b, h, i, j):
        return torch.tanh(s) * (b + 1) + slopes[h] * (i - j).abs()

    def attend(q, k, v):
        out, lse = flex_attention(q, k, v, score_mod, blocks, 0.3, True, return_lse=True)
        return out.transpose(1, 2).view(2, 24, -1), lse

    compiled = Compiled(attend, options=EMULATED)
    assert_close(compiled(q, k, v), attend(q, k, v))
    assert compiled.took("attention, with its mods") == 1


@pytest.mark.parametrize("has_full", [False, True])
def test_blocks_hide_more_than_the_mask_mod_and_full_ones_skip_it(has_full):
    q, k, v = heads(2), heads(2, 100), heads(2, 100)
    states = torch.randint(3 if has_full else 2, (1, 2, 3, 7), device=q.device)
    states[0, 0, 1] = 0
    lists = []
    for state in (1, 2) if has_full else (1,):
        order = ((states == state) + torch.rand_like(states, dtype=torch.float32) / 2).argsort()
        lists += [(states == state).sum(-1).int(), order.flip(-1).int()]
    blocks = BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=(32, 16), mask_mod=causal, seq_lengths=(ROWS, 100)
    )
    compiled = Compiled(flex_attention, options=EMULATED, dynamic=has_full)
    out = compiled(q, k, v, None, blocks)
    each = states.repeat_interleave(32, 2).repeat_interleave(16, 3)[..., :ROWS, :100]
    visible = (each == 2) | (each == 1).tril()
    scores = (q.double() @ k.double().mT / math.sqrt(32)).masked_fill(~visible, -math.inf)
    assert_close(out.double(), scores.softmax(-1).nan_to_num() @ v.double())
    assert compiled.took("attention, with its mods") == 1


def test_a_captured_size_may_change_without_another_compilation():
    def attend(q, k, v):
        last = k.shape[2] - 1
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (last - j) % 7)

    compiled = Compiled(attend, dynamic=True, options=EMULATED)
    for keys in (40, 57):
        inputs = heads(3, 1), heads(3, keys), heads(3, keys)
        assert_close(compiled(*inputs), attend(*inputs))
    assert compiled.took("attention, with its mods") == 1


@pytest.mark.parametrize(
    ("score_mod", "dtype", "words"),
    [
        (None, torch.float64, "torch.float64"),
        (lambda s, b, h, i, j: torch.special.i0(s / 9), torch.float16, "the operation special_i0"),
    ],
)
def test_what_fuser_cannot_compute_is_left_with_the_reason(score_mod, dtype, words):
    x = heads(1).to(dtype)
    compiled = Compiled(flex_attention, options=EMULATED)
    assert_close(compiled(x, x, x, score_mod), flex_attention(x, x, x, score_mod))
    assert compiled.report[0].startswith("left flex_attention") and words in compiled.report[0]


# ---- Choices ----


def choice_for(is_listed):
    """As on an H100, at 2, 16, 8192, 128, with a causal mask within the blocks on the diagonal."""
    report, blocks = [], None
    if is_listed:
        i, j = torch.arange(64)[:, None], torch.arange(64)
        dense = (x[None, None].int() for x in (i == j, (i > j) & is_listed(i, j)))
        lists = [y.int() for x in dense for y in (x.sum(-1), (-x).argsort(stable=True))]
        blocks = BlockMask.from_kv_blocks(*lists, mask_mod=causal)

    def decide(module, examples):
        options = checked_options(None, {"report": report.append})
        with mock.patch.multiple(flex, refusal=lambda *_: None, run_directly=lambda *_: None):
            inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
            flex.rewrite_flex(module.graph, dict(inputs), options)
        return lambda *inputs: [None]

    torch._dynamo.reset()
    operands = torch.empty(3, 2, 16, 8192, 128, dtype=torch.bfloat16)
    torch.compile(flex_attention, backend=decide)(*operands, block_mask=blocks)
    return report[0]


@pytest.mark.parametrize("is_listed", [None, lambda i, j: j >= 0, lambda i, j: j % 8 == 0])
def test_a_dense_causal_or_scattered_call_is_taken(is_listed):
    assert choice_for(is_listed).startswith("took")


def test_a_mask_of_partial_blocks_alone_is_left_with_both_figures():
    assert "µs and Inductor" in choice_for(lambda i, j: j < 0)
