"""What fuser.matmul and fuser.attention refuse, and in what words."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right

import fuser


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    "a, b, options, words",
    [
        ([[1.0]], half(1, 1), {}, "a must be a torch.Tensor, not list"),
        (
            half(2, 2).double(),
            half(2, 2),
            {},
            r"a is torch.float64.*Cast it with .to\(torch.float16",
        ),
        (half(2, 2), half(2, 2).bfloat16(), {}, "b is torch.bfloat16, but must be torch.float16"),
        (half(2, 2).to_sparse(), half(2, 2), {}, "a is sparse or nested. Pass a dense tensor"),
        (half(), half(2), {}, "each needs at least one dimension"),
        (half(2, 3), half(4, 5), {}, r"\(2, 3\) by b of shape \(4, 5\).*extents 3 and 4 differ"),
        (half(2, 1), half(4, 5), {}, "extents 1 and 4 differ"),
        (half(2, 4, 4), half(3, 4, 4), {}, "batch dimensions do not broadcast"),
        (half(*[2, 1] * 4, 1, 1), half(*[1, 2] * 4, 1, 1), {}, "8 dimensions, and the limit is 7"),
        (half(2, 2), half(2, 2), {"out_dtype": torch.int32}, "out_dtype must be float16, bf"),
        (half(2, 2), half(2, 2), {"arch": "sm_91"}, "'sm_91' is not a target.*sm_90a"),
        (half(2, 2), half(2, 2).to("meta"), {}, "b is on meta"),
    ],
)
def test_matmul(a, b, options, words):
    with pytest.raises(fuser.InputError, match=words):
        fuser.matmul(a, b, **options)


def attend(**changes):
    shapes = {"query": (2, 4, 5, 8), "key": (2, 4, 6, 8), "value": (2, 4, 6, 8)}
    return fuser.attention(**{name: half(*shape) for name, shape in shapes.items()} | changes)


def heads(count):
    return {"key": half(2, count, 6, 8), "value": half(2, count, 6, 8)}


TABLE = torch.zeros(5)
PACKED = dict.fromkeys(["query", "key", "value"], half(6, 2, 8))
PACKED |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], TABLE.int())


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"query": half(5, 8).double()}, "query is torch.float64, but must be torch.float16 or"),
        ({"key": None}, "key must be a torch.Tensor, not NoneType"),
        ({"value": half(6, 8).bfloat16()}, "value is torch.bfloat16, but must be torch.float16"),
        ({"query": half(8)}, r"query is \(8,\).*each must be \[..., heads, length, head size\]"),
        ({"key": half(6, 16)}, "query and key must have the same head size"),
        ({"value": half(6, 1025)}, "head sizes must be from 1 to 1024"),
        ({"value": half(7, 8)}, "key and value must have the same length"),
        ({"value": half(2, 6, 8)}, "heads of key and value do not broadcast"),
        ({"query": half(3, 4, 5, 8)}, "their batch dimensions do not broadcast"),
        (heads(2), "heads differ. Pass enable_gqa=True"),
        (heads(3) | {"enable_gqa": True}, "query's heads must be a multiple of the key's"),
        ({"attn_mask": torch.zeros(6, 5)}, r"attn_mask has shape \(6, 5\).*\(2, 4, 5, 6\)"),
        ({"attn_mask": torch.zeros(6).long()}, "attn_mask is torch.int64, but must be torch.bool"),
        ({"alibi_slopes": TABLE}, r"alibi_slopes has shape \(5,\).*\[batch, heads\], \(2, 4\)"),
        ({"sink_logits": TABLE}, r"sink_logits has shape \(5,\).*\[heads\], \(4,\)"),
        ({"kv_lengths": TABLE.int()}, r"kv_lengths has shape \(5,\).*\[batch\], \(2,\)"),
        ({"kv_lengths": TABLE.long()}, r"kv_lengths is torch.int64.*\.to\(torch.int32\)"),
        ({"align": "bottom"}, "align must be 'top_left' or 'bottom_right', not 'bottom'"),
        ({"window": 3}, r"window must be a pair \(left, right\), not 3"),
        ({"window": (-1, 0)}, "left side must be an integer of at least 0, or None for no bound"),
        ({"window": (0, 1.5)}, "right side must be an integer"),
        ({"sink_tokens": -1}, "sink_tokens must be an integer of at least 0, not -1"),
        ({"scale": math.nan}, r"scale must be from -1e\+24 to 1e\+24.*not nan"),
        ({"scale": -3e38}, "scale must be from .* or float32 scores could overflow"),
        ({"softcap": math.nan}, "softcap must be positive, or None for no cap; not nan"),
        ({"scale": 1e20, "softcap": 1e-20}, "scale / softcap must be within float32's range"),
        ({"scale": 1e-20, "softcap": 1e20}, "scale / softcap must be within float32's range"),
        ({"dropout_p": math.nan}, "dropout_p must be from 0 to 1, not nan"),
        ({"window": (math.inf, 0)}, "left side must be an integer of at least 0, or None"),
        ({"sink_tokens": math.nan}, "sink_tokens must be an integer of at least 0, not nan"),
        ({"scale": torch.tensor(1.0)}, "scale must be a Python number"),
        ({"softcap": 0.0}, "softcap must be positive, or None for no cap"),
        ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1, not 1.5"),
        ({"dropout_p": True}, "dropout_p must be a Python number, not True"),
        ({"scale": 10**400}, "scale must be from .* not inf"),
        ({"is_causal": 0.125}, "is_causal must be True or False, not 0.125"),
        ({"is_causal": TABLE}, "is_causal must be True or False, not a tensor"),
        ({"attn_mask": causal_lower_right(5, 6)}, 'CausalBias.*is_causal=True.*"bottom_right"'),
        ({"arch": "hopper"}, "'hopper' is not a target"),
        ({"cu_seqlens_q": TABLE.int()}, "need both cu_seqlens_q and cu_seqlens_k"),
        (
            PACKED | {"cu_seqlens_k": TABLE},
            "cu_seqlens_k is torch.float32, but must be torch.int32",
        ),
        (PACKED | {"cu_seqlens_k": TABLE[1:].int()}, r"\(4,\), but .* must hold B \+ 1 offsets"),
        (PACKED | {"key": half(6, 8)}, r"key must be \[total length, heads, head size\]"),
        (PACKED | {"kv_lengths": TABLE.int()}, r"kv_lengths has shape \(5,\).*\[batch\], \(4,\)"),
        ({"mask_mod": TABLE}, "mask_mod must be a function, not Tensor"),
        ({"mask_mod": lambda b, h, i, j: TABLE[j] > 0}, r"shape \(5,\) up to 5. Capture a tensor"),
    ],
)
def test_attention(changes, words):
    with pytest.raises(fuser.InputError, match=words):
        attend(**changes)


def test_a_call_like_one_that_passed_is_still_checked():
    """No rows, so that nothing is compiled."""
    right = {"query": half(2, 4, 0, 8), "window": [1, 0], "sink_tokens": 1}
    for _ in range(2):
        assert attend(**right).shape == (2, 4, 0, 8)
    for wrong, words in (
        ({"sink_tokens": True}, "sink_tokens must be an integer"),
        ({"window": [1.0, 0]}, "left side must be an integer"),
        ({"key": half(2, 4, 6, 8).bfloat16()}, "key is torch.bfloat16"),
        ({"key": half(2, 4, 6, 8).to_sparse()}, "key is sparse"),
        ({"key": half(2, 4, 6, 8).to("meta")}, "key is on meta"),
        ({"key": torch._neg_view(half(2, 4, 6, 8))}, "key is a lazily negated view"),
    ):
        with pytest.raises(fuser.InputError, match=words):
            attend(**right | wrong)
    assert attend(**right, key=half(2, 4, 6, 8).requires_grad_()).requires_grad


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
@pytest.mark.parametrize(
    "function", [lambda x: fuser.matmul(x, x), lambda x: attend(query=x), fuser.fuse(torch.sin)]
)
def test_torch_func(transform, function):
    with pytest.raises(fuser.InputError, match=r"vmap or torch.func. Pass the batch as a leading"):
        transform(function)(half(4, 8, 8))


def test_a_score_mod_that_turns_gradients_off_cannot_train():
    x, mod = half(4, 8).to("meta"), torch.no_grad()(lambda s, b, h, i, j: s * 2)
    assert fuser.attention(x, x, x, score_mod=mod).shape == x.shape
    with pytest.raises(fuser.DefinitionError, match="score_mod computes under no_grad"):
        fuser.attention(x.requires_grad_(), x, x, score_mod=mod)


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, copies):
        return x * 1 if copies else x

    @staticmethod
    def backward(context, gradient):
        return gradient / 2, None


def test_an_autograd_function_may_work_on_captured_tensors_but_not_on_scores():
    x, table = half(4, 8).to("meta").requires_grad_(), torch.ones(4, device="meta").requires_grad_()

    def biased(score, b, h, i, j):
        return score + Damped.apply(table.exp(), True)[j] + table.sin().detach()[i]

    assert fuser.attention(x, x, x, score_mod=biased).requires_grad
    with pytest.raises(fuser.DefinitionError, match="score_mod computes under no_grad or in an"):
        fuser.attention(x, x, x, score_mod=lambda s, b, h, i, j: Damped.apply(s, False))


def test_a_graph_that_was_traced_without_gradients_has_them():
    x = half(4, 8).to("meta")
    traced = make_fx(lambda x: fuser.attention(x, x, x))(x)
    traced(x.requires_grad_()).sum().backward()
    assert x.grad.shape == x.shape


def test_shapes_are_checked_on_meta_tensors_too():
    with pytest.raises(fuser.InputError, match="query and key must have the same head size"):
        fuser.attention(*(half(4, size).to("meta") for size in (8, 16, 8)))


def endless(s, b, h, i, j):
    while True:
        s = s + 1


@pytest.mark.parametrize(
    "score_mod, words",
    [
        (lambda s, b, h, i, j: s if i > j else -s, "cannot branch on its arguments.*torch.where"),
        (lambda s, b, h, i, j: math.exp(s), "turn them into Python numbers"),
        (lambda s, b, h, i, j: s * [1, 2, 3, 4][h], "tensors for lists"),
        (lambda s, b, h, i, j: torch.cumsum(s, -1), "does not know the operation cumsum"),
        (lambda s, b, h, i, j: s + TABLE, r"returns a tensor of shape \(5,\). Index or reduce"),
        (lambda s, b, h, i, j: s + TABLE[h, i], r"gives 2 indices to a tensor of shape \(5,\)"),
        (lambda s, b, h, i, j: s + TABLE[i : i + 2].sum(), "torch.arange.n. for a slice"),
        (lambda s, b, h, i, j: s + TABLE[s], "In score_mod, indexing.*must be int32 or int64"),
        (lambda s, b, h, i, j: s * 1j, "tensors and Python numbers, not complex"),
        (
            lambda s, b, h, i, j: s.div(2, rounding_mode='"'),
            "which none of torch's operations takes",
        ),
        (lambda s, b, h, i, j: s.add(1, beta=2), "In score_mod, add.*beta"),
        (lambda s, b, h, i, j: None, "score_mod must return a score, not None"),
        (lambda s, b, h, i, j: i >= j, "a score, not a boolean. Use mask_mod"),
        (lambda b, h, i, j: i, r"score_mod\(score, b, h, i, j\) failed: .*takes 4 positional"),
        (lambda s, b, h, i, j: s + TABLE[7], "failed: index 7 is out of bounds"),
        (endless, "more than 2000 operations"),
    ],
)
def test_score_mods(score_mod, words):
    with pytest.raises(fuser.DefinitionError, match=words):
        attend(score_mod=score_mod)


def test_a_mask_mod_that_gives_no_boolean():
    with pytest.raises(fuser.DefinitionError, match=r"must return a boolean.*not torch.int32"):
        attend(mask_mod=lambda b, h, i, j: i - j)


def test_a_value_kept_from_another_function():
    kept = []

    def score_mod(s, b, h, i, j):
        kept.append(i)
        return s

    with pytest.raises(fuser.DefinitionError, match="mask_mod uses a value kept from another call"):
        attend(score_mod=score_mod, mask_mod=lambda b, h, i, j: j < kept[0])
