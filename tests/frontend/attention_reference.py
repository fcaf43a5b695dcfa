"""Attention in float64, straight from docs/attention.md, and the ramp that needs no reference."""

import math

import pytest
import support
import torch

import fuser

MAIN_TARGETS = ["sm_90a", "sm_80"]
OTHER_TARGETS = ["sm_70", "sm_75", "sm_86", "sm_89", "sm_100a", "sm_120"]
QUICK = "sm_80"  # the quickest to compile: for what is decided before any target matters


def main_targets_or(arch):
    """Both main targets on a GPU. Without one, time allows just this."""
    return pytest.mark.parametrize("arch", MAIN_TARGETS if support.HAS_GPU else [arch])


def operands(arch, queries=70, keys=150, size=64, leading=(1, 2), dtype=torch.float16):
    """Ragged, and with scores peaked enough that a row's maximum moves from tile to tile."""
    device = support.device_for(arch)
    q, k, v = (
        support.random(*leading, length, size, dtype=dtype, device=device)
        for length in (queries, keys, keys)
    )
    return q * 4, k, v


def probabilities(
    q,
    k,
    attn_mask=None,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    align="top_left",
    window=(None, None),
    sink_tokens=0,
    sink_logits=None,
    alibi_slopes=None,
    softcap=None,
    score_mod=None,
    mask_mod=None,
    kv_lengths=None,
):
    """P and the log-sum-exp."""
    if enable_gqa:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    s = q.double() @ k.double().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    *batch, heads, queries, keys = (1, *s.shape) if s.ndim == 2 else s.shape
    i, j = torch.arange(queries, device=s.device)[:, None], torch.arange(keys, device=s.device)
    b = torch.arange(math.prod(batch), device=s.device).view(*batch, 1, 1, 1)
    h = torch.arange(heads, device=s.device).view(-1, 1, 1)
    length = keys if kv_lengths is None else kv_lengths.clamp(0, keys)[..., None, None, None]
    diagonal = i + (length - queries if align == "bottom_right" else 0)

    visible = j < length
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        s = s + attn_mask
    if alibi_slopes is not None:
        s = s - alibi_slopes[..., None, None].double() * (diagonal - j).abs()
    if score_mod:
        s = torch.zeros_like(s) + score_mod(s, b, h, i, j)
    if mask_mod:
        visible = visible & mask_mod(b, h, i, j)
    if is_causal:
        visible = visible & (j <= diagonal)
    if window[0] is not None:
        visible = visible & ((j >= diagonal - min(window[0], 2**40)) | (j < sink_tokens))
    if window[1] is not None:
        visible = visible & (j <= diagonal + min(window[1], 2**40))
    s = s.where(visible, -math.inf)
    lse = s.logsumexp(-1)
    if sink_logits is not None:
        lse = torch.logaddexp(lse, sink_logits[:, None].double())
    return (s - lse.nan_to_num(neginf=0)[..., None]).exp(), lse


def assert_near_product(out, p, v):
    """As near to p @ v as rounding p and the result allows: a half ulp each, and as much again."""
    expected, v = p @ v.double(), v.double()
    bound = 2 * torch.finfo(out.dtype).eps * (p @ v.abs()) + 1e-6
    assert out.shape == expected.shape
    excess = ((out - expected).abs() / bound).nan_to_num(nan=math.inf)
    assert (excess <= 1).all(), f"{excess.max():.3g} times the bound, at {(excess > 1).nonzero()}"


def check(arch, q, k, v, return_lse=False, **options):
    """Compare fuser.attention with float64. Returns the kernels that it launched."""
    with fuser.record() as launched:
        result = fuser.attention(q, k, v, return_lse=return_lse, arch=arch, **options)
    out, lse = result if return_lse else (result, None)
    p, expected_lse = probabilities(q, k, **options)
    if options.get("enable_gqa"):
        v = v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)
    assert out.dtype is q.dtype
    assert_near_product(out, p, v.nan_to_num())
    if return_lse:
        tolerance = 2**-10 if "softcap" in options else 1e-5  # the GPU's tanh has 11 good bits
        torch.testing.assert_close(lse, expected_lse.float(), rtol=tolerance, atol=10 * tolerance)
    return launched


def ramp(arch, queries, keys, size=64, value_size=None, batch=1):
    """With q = 0 and v[j] = j + 1, a row's output is the mean of j + 1 over the keys it sees."""
    device = support.device_for(arch)
    q = torch.zeros(batch, 1, queries, size, dtype=torch.float16, device=device)
    k = support.random(batch, 1, keys, size, device=device)
    v = torch.arange(1, keys + 1, dtype=torch.float16, device=device)[:, None]
    return q, k, v.repeat(batch, 1, 1, value_size or size)


def assert_rows(out, rows):
    expected = torch.tensor(rows, dtype=torch.float32, device=out.device)[:, None]
    torch.testing.assert_close(out.float(), expected.expand(out.shape), rtol=2**-10, atol=0)


def assert_lse(lse, rows):
    expected = torch.tensor(rows, dtype=torch.float32, device=lse.device)
    torch.testing.assert_close(lse, expected.expand(lse.shape), rtol=1e-5, atol=1e-5)


def everything(arch, batch, heads, queries, keys):
    device = support.device_for(arch)
    documents = torch.arange(keys, device=device) // (keys // 3)
    return {
        "attn_mask": support.random(heads, queries, keys, device=device),
        "is_causal": True,
        "scale": 0.1,
        "enable_gqa": True,
        "align": "bottom_right",
        "window": (keys // 2, 3),
        "sink_tokens": 2,
        "sink_logits": torch.linspace(-2, 9, heads, device=device),
        "alibi_slopes": torch.rand(batch, heads, device=device) / 8,
        "softcap": 8.0,
        "score_mod": lambda s, b, h, i, j: s + (h - b) * 0.25 * (j % 3),
        "mask_mod": lambda b, h, i, j: (documents[j] != 1) | (i % 2 == 0),
        "kv_lengths": torch.linspace(keys - 3, keys // 3, batch, device=device).int(),
    }


def of_sequence(options, b, rows, columns):
    """The options of a packed call, for one of its sequences alone."""
    own = dict(options)
    for name, option in options.items():
        if name in ("kv_lengths", "alibi_slopes"):
            own[name] = option[b : b + 1]
        elif name == "attn_mask":
            own[name] = option[..., rows, columns]
        elif name.endswith("_mod"):
            own[name] = lambda *x, f=option: f(*x[:-4], x[-4] + b, *x[-3:])
    return own
