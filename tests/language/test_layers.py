"""Layers as researchers write them in torch: right, and in as few kernels as by hand."""

import math

import pytest
import support
import torch
from torch.nn import functional as F
from traced import check, fusion_of

import fuser
from fuser.ir.graph.formulas import formulas_of
from fuser.language.handles import graph_of

HALF_ULPS = {"atol": 4e-3, "rtol": 4e-3}  # torch rounds between operations, and a fusion does not


def halves(*shapes):
    return [support.random(*shape, device="cpu") for shape in shapes]


def kernels_of(function, *shapes):
    inputs = [support.meta(*shape) for shape in shapes]
    fusion = fusion_of([function], inputs)
    return fuser.compile(fusion, arch="sm_90a").kernels(*inputs)


def rope_by_halves(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos[: x.size(-2)] + torch.cat((-second, first), dim=-1) * sin[: x.size(-2)]


def rope_by_pairs(x, *unused):
    length, width = x.shape[-2:]
    rates = 100 ** (-torch.arange(0, width, 2, device=x.device).float() / width)
    angles = torch.outer(torch.arange(length, device=x.device), rates)
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2).type_as(x)


def rms_norm(x, weight, *unused):
    hidden = x.to(torch.float32)
    hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight[0] * hidden.to(x.dtype)


def swiglu(x, weight, *unused):
    gate, up = F.linear(x, weight / 4).chunk(2, dim=-1)
    return F.silu(gate) * up


def test_layers():
    layers = {f.__name__: f for f in (rope_by_halves, rope_by_pairs, rms_norm, swiglu)}
    check(layers, *halves((2, 9, 16), (12, 16), (12, 16)), symbolic=True, **HALF_ULPS)


def by_arange(s):
    i = torch.arange(s.size(-1), device=s.device)
    return s.masked_fill(i[None, :] > i[:, None], float("-inf"))


def by_booleans(s):
    return s.masked_fill(~torch.ones(s.shape[-2:], dtype=torch.bool).tril(), -math.inf)


def by_ones(s):
    n = s.size(-1)
    return s.masked_fill(torch.tril(torch.ones(n, n)).view(1, 1, n, n) == 0, -math.inf)


def by_adding(s):
    s += torch.full(s.shape[-2:], -math.inf).triu(1)
    return s


def grouped_attention(mask):
    def attention(q, k, v):
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), dim=1) for x in (k, v))
        s = mask(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)))
        return F.softmax(s, dim=-1, dtype=torch.float32).to(q.dtype) @ v

    return attention


def test_grouped_causal_attention():
    inputs = halves((1, 4, 20, 16), (1, 2, 20, 16), (1, 2, 20, 16))
    check({"attention": grouped_attention(by_ones)}, *inputs, symbolic=True, **HALF_ULPS)


@pytest.mark.parametrize("mask", [by_arange, by_booleans, by_ones, by_adding])
def test_a_causal_mask_is_index_arithmetic_however_it_is_spelled(mask):
    check({"mask": mask}, torch.randn(1, 1, 5, 5), atol=0, rtol=0)
    fusion = fusion_of([mask], [torch.randn(1, 1, 5, 5)], symbolic=True)
    graph = graph_of(fusion)
    assert graph.outputs[0].producers[0] in formulas_of(graph)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda q, k: (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ k, [(64, 1024, 64)] * 2),
        (lambda q, k: (q.float() @ k.float().mT).amax(-1), [(64, 1024, 64)] * 2),
        (lambda x, centres: (x @ centres.T).argmin(-1), [(32768, 128), (4096, 128)]),
        (lambda x, w: torch.einsum("bshd,hde->bse", x, w), [(4, 4096, 8, 64), (8, 64, 512)]),
    ],
    ids=["attention", "widened operands", "nearest centre", "two depths"],
)
def test_one_kernel_on_tensor_cores(function, shapes):
    (kernel,) = kernels_of(function, *shapes)
    assert "wgmma" in kernel.cuda


def test_the_nearest_centre_is_the_first_of_equals():
    x, centres = (support.integers(n, 16, device="cpu", limit=1) for n in (70, 150))
    check({"nearest": lambda x, centres: (x @ centres.T).argmin(-1)}, x, centres)


def test_a_fusion_s_product_rounds_a_float32_operand():
    fusion = fuser.Fusion()
    q, v = fusion.input([None, 16], torch.float16), fusion.input([None, 8], torch.float16)
    fusion.output((q @ q.mT * 0.25).softmax(-1) @ v)
    q, v = support.random(9, 16), support.random(9, 8)
    expected = (q.float() @ q.float().T * 0.25).softmax(-1) @ v.float()
    torch.testing.assert_close(fuser.compile(fusion)(q, v), expected, **HALF_ULPS)


def test_a_target_out_of_range_gives_nan():
    x, target = torch.randn(3, 4), torch.tensor([4, -100, -1])
    fusion = fusion_of([lambda x, t: F.cross_entropy(x, t, reduction="none")], [x, target])
    losses = fuser.compile(fusion)(x.to(support.device_for()), target.to(support.device_for()))
    support.assert_exact(losses, torch.tensor([math.nan, 0, math.nan]))
