"""Each entry of the table gives torch's values, shape and type. A group is one fusion."""

import math

import pytest
import support
import torch
from torch.utils._pytree import tree_leaves
from traced import check, fusion_of, spelled

import fuser
from fuser.language.torchlike import ENTRIES
from fuser.language.torchlike.table import Entry

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 30.0, -30.0, 1e-4, 0.5, 2.5]


def floats(*shape, dtype=torch.float32):
    return support.random(*shape, dtype=dtype, device="cpu")


def integers(*shape, dtype=torch.int64, limit=3):
    return support.integers(*shape, dtype=dtype, device="cpu", limit=limit)


def special():
    return torch.cat([torch.tensor(SPECIAL), floats(12) * 3])


def halves(*shapes):
    return [integers(*shape, dtype=torch.float16, limit=2) for shape in shapes]


UNARY = """
    x.abs(); torch.absolute(x); x.neg(); x.negative(); x.positive(); x.ceil(); x.floor(); x.trunc()
    x.round(); x.frac(); x.fix(); x.sign(); x.sgn(); x.square(); x.sqrt(); x.rsqrt(); x.reciprocal()
    x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); torch.sin(input=x)
    x.cos(); x.tan(); x.sinh(); x.cosh(); torch.tanh(x); x.erf(); x.sigmoid(); x.nan_to_num()
    x.isnan(); x.isinf(); x.isfinite(); x.isposinf(); x.isneginf(); x.nan_to_num(1.0, neginf=2.0)
"""
ACTIVATIONS = """
    F.relu(x); F.relu6(x); F.silu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.mish(x)
    F.elu(x, 0.5); F.leaky_relu(x, negative_slope=0.2); F.softplus(x); F.softplus(x, 2, 1)
    F.logsigmoid(x); F.hardtanh(x, -2, 3); F.hardsigmoid(x); F.hardswish(x); F.softsign(x)
    F.dropout(x, 0.5, training=False); F.dropout(x, 0.0); x.round(decimals=1); x / 3 * 2
"""
BINARY = """
    x.add(y, alpha=2); x.sub(y); torch.subtract(x, other=y, alpha=3); torch.rsub(x, y); x.mul(y)
    x.multiply(2); x.div(y); x.divide(4); x.true_divide(y); x.div(y, rounding_mode="trunc")
    x.div(y, rounding_mode="floor"); x.floor_divide(y); x.remainder(y); x.fmod(y); x.pow(2); 2 - x
    x.maximum(y); x.minimum(y); torch.max(x, y); x.min(other=y); x.clamp(min=0); x.clip(-1, 1)
    x.clamp_min(0); x.clamp_max(1); x.where(x > y, y); torch.where(x > 0, 1.5, y); x == y; x != 0
    x.masked_fill(y > 0, 7); x.eq(y); x.ne(y); x.not_equal(y); x.lt(y); x.less(y); x.le(y); x.gt(y)
    x.less_equal(y); x.greater(y); x.ge(y); x.greater_equal(y); x.addcmul(x, y, value=2)
    x.logical_and(y); x.logical_or(y); x.logical_xor(y); x.logical_not(); x.type_as(y > 0)
"""
ON_FLOATS = """
    x.lerp(y, 0.25); x.addcdiv(x, y); x.logaddexp(y); x.half(); x.bfloat16().float(); x.long()
    x.int(); x.char(); x.abs().byte(); x.bool(); x.to(torch.float16); x.to(x.device, torch.int32)
    x.to(dtype=torch.bfloat16, device=x.device); x.type(torch.int64); x.to(y.half()); x.to("cpu")
    (x * 1e8).lerp(y, 1.0); x.lerp(y, y); (y * 2**20).half().isinf()
    x.to(torch.float8_e5m2).clone().to(x.dtype)
    x.contiguous(); x.clone(); x.detach(); x.data; x.cpu(); F.mse_loss(x, y, reduction="none")
    F.l1_loss(x, y, reduction="none"); torch.zeros_like(x); torch.ones_like(x, dtype=torch.int32)
    torch.full_like(x, -inf); x.new_zeros(x.shape); x.new_ones(x.size(0)); x.new_full(x.shape, 2)
    x + x.new_tensor(2); x / x.numel(); x * x.dim() * x.nelement() * x.ndimension() * len(x)
    x * x.is_floating_point() * x.element_size(); torch.special.erf(x); torch.special.expit(x)
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), y, reduction="none", pos_weight=y)
    F.kl_div(x, y.relu(), reduction="none"); F.kl_div(x, y, reduction="batchmean", log_target=True)
"""
ON_INTEGERS = """
    x.bitwise_and(y); x.bitwise_or(y); x.bitwise_xor(y); x.bitwise_not(); 1 << x.abs()
    x.bitwise_left_shift(2); x.bitwise_right_shift(1); x * 1.0; x / 1; x.round(); x.isinf()
    (x + 2**40).masked_fill(y > 0, 2.0); F.pad(x + 2**40, (1, 0), value=1.0); (x > 0).square()
    (x > 0) * x.size(0); torch.where(x > 0, x.size(0), 0); x.byte()[0] + x.size(0)
    x.byte().all(0); x.new_ones(3, dtype=bool); (x > 0).to(int)
"""
REDUCTIONS = """
    x.sum(-1); x.sum(dim=[1], keepdim=True); torch.sum(x > 0, axis=1); x.mean(1); x.amax(-1)
    x.amin(1, True); x.max(1); torch.min(x, dim=-1, keepdim=True).values; x.argmax(1); x.var(1)
    x.argmin(-1, keepdim=True); (x > 2).any(1); x.all(-1); x.count_nonzero(1); x.logsumexp(1)
    x.any(dim=())
    x.std(1, correction=0); x.var(-1, unbiased=False, keepdim=True); x.norm(dim=1); x.norm(1, 1)
    x.norm(p=inf, dim=1); torch.linalg.vector_norm(x, 3, dim=1); torch.linalg.norm(x, dim=-1)
    torch.special.logsumexp(x, 1); torch.linalg.vecdot(x, x)
"""
WHOLE = "x.sum(); x.mean(); x.max(); x.min(); x.argmax(); x.var(); x.norm(); x.sum().sum(0)"
NORMALISATIONS = """
    x.softmax(-1); F.softmax(x, dim=1); torch.special.softmax(x, 1); F.log_softmax(x, -1)
    torch.special.log_softmax(x, 1); F.layer_norm(x, (6,), w, w, eps=1e-3); F.normalize(x)
    F.rms_norm(x, x.shape[-1:], w); F.normalize(x, p=1, dim=-1); F.cosine_similarity(x, w)
    x.masked_fill(x > -inf, -inf).softmax(1)
"""
OVER_SEVERAL = "F.layer_norm(x, x.shape[1:]); F.group_norm(x, 2, w, w)"
LOSSES = """
    F.cross_entropy(x, t); F.cross_entropy(x, t, w, ignore_index=1, label_smoothing=0.1)
    F.cross_entropy(x, t, reduction="none", ignore_index=2); F.cross_entropy(x, x.softmax(1), w)
    F.nll_loss(x, t, w, reduction="sum"); F.mse_loss(x, x * x); F.one_hot(t, x.size(1))
"""
VIEWS = """
    x.view(-1, 6); x.reshape((4, 3, 2, 3)); x.view_as(x.mT); x.reshape_as(x); x.permute(2, 0, 1)
    x.transpose(0, 1); x.swapaxes(0, 2); x.swapdims(1, 2); x.movedim(0, -1); x.moveaxis(2, 0)
    x[0].T; x[0].t(); x.unsqueeze(-2); x[:1].squeeze(); x[:, :1].squeeze((0, 1)); x.flatten(1)
    x.unflatten(-1, (-1, 2)); x[:, :1].expand(2, -1, 5, -1); x[0].expand_as(x); x.repeat(2, 1, 1, 2)
    x[0].broadcast_to(x.shape); x.repeat_interleave(2, dim=1); x.tile((2,))
"""
SLICES = """
    x[:, :2]; x[..., : x.shape[-1] // 2]; x[..., x.size(-1) // 2 :]; x[..., None]; x[-1, None, 1]
    x[..., ::2]; x[..., 1::2]; x[:, -2:, 1:-1]; x[:, 9:]; x.select(1, -2); x.narrow(2, 1, 3)
    x.chunk(2, dim=-1); x.chunk(4, -1); x.split(4, dim=2); torch.split(x, [1, 2], 1); x.unbind(1)
    x.split_with_sizes([1, 3]); F.glu(x); x.tril(); x.triu(1); x.diagonal(1, 1, 2)
"""
GATHERS = """
    x[i]; x[:, i]; x[i, :, i]; x[:, i[0], i[1]]; x[1, :, i]; x[[2, 0]]
    x.index_select(1, i[0].abs()); x[i[0, 0], :, i[1]]; x[i[1], :, i[0, 0]]
    torch.embedding(x[0], i.abs())
    F.embedding(i.abs(), x[0]); F.embedding(i.abs(), x[0], 1); x[0].gather(1, i.abs()); x.flip(0, 2)
    x.take_along_dim(i[:1, None].abs(), 2); x.roll(2, -1); torch.roll(x, (1, -7), (0, 2))
    F.pad(x, (1, 2)); F.pad(x, (0, -1, 2, 0), value=3.0)
"""
JOINS = """
    torch.cat([x, x[:1], -x]); torch.concat((x, x.half()), dim=-1); torch.stack([x, x * 2], -1)
    torch.hstack([x, x]); torch.vstack([x[0, 0], x[1]])
    torch.concatenate([x[:, :0], x], axis=1); torch.cat((-x[..., 3:], x[..., :3]), -1)
"""
FACTORIES = """
    torch.arange(x.size(0)); torch.arange(1, x.size(1), 2, dtype=torch.float32); torch.eye(3, 4)
    torch.arange(x.size(1), 0, -2); torch.arange(0, 1, 0.3); torch.linspace(0, 1, x.size(0))
    torch.ones(x.size(0), x.size(1), dtype=torch.bool, device=x.device).tril(); torch.zeros(x.shape)
    torch.tensor([[1, 2.5], [3, 4]]); torch.as_tensor(x)
    x * torch.tensor(0.5) + torch.scalar_tensor(2); torch.outer(x[0], x[1])
    torch.full((x.size(0), 2), x.size(1)); torch.linspace(0, 1, 42).long(); torch.linspace(2, 3, 1)
"""
PRODUCTS = """
    a @ b; torch.linalg.matmul(a[0], b); a[0].mm(b); a.bmm(a.mT); a[0].mv(b[:, 0])
    F.linear(a, b.T, b[0]); torch.addmm(b[0], a[0], b, beta=2, alpha=0.5); b[0].dot(b[1])
    torch.baddbmm(b[0, 0], batch1=a, batch2=a.mT, beta=0); b[0].vdot(b[1]); a.float() @ b.float()
    a.int() @ b.int()
"""
EINSUMS = """
    torch.einsum("bik,kj->bji", a, b); torch.einsum("...k,kj", a, b); torch.einsum("bik->i", a)
    torch.einsum("bik,kj,lj->bil", [a, b, b]); torch.einsum("bii->bi", a[..., :5])
    torch.einsum("ii", b[:7]); torch.einsum("i,j", b[0], b[1])
"""
ATTENTIONS = """
    F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
    F.scaled_dot_product_attention(q, q, q, q[..., :5] > 0, scale=0.5)
"""
GROUPS = {
    "unary": (UNARY, "x", lambda: [special()]),
    "activations": (ACTIVATIONS, "x", lambda: [floats(24) * 4]),
    "binary on floats": (BINARY + ON_FLOATS, "x, y", lambda: [floats(24) * 4, floats(24)]),
    "binary on integers": (BINARY + ON_INTEGERS, "x, y", lambda: [integers(24), integers(24) | 1]),
    "reductions": (REDUCTIONS, "x", lambda: [integers(5, 6, dtype=torch.float32) / 4]),
    "whole": (WHOLE, "x", lambda: [floats(5, 6)]),
    "normalisations": (NORMALISATIONS, "x, w", lambda: [floats(5, 6), floats(6)]),
    "over several": (OVER_SEVERAL, "x, w", lambda: [floats(3, 4, 5), floats(4)]),
    "losses": (LOSSES, "x, t, w", lambda: [floats(9, 4), integers(9).abs(), floats(4).abs()]),
    "views": (VIEWS, "x", lambda: [floats(4, 3, 6)]),
    "slices": (SLICES, "x", lambda: [floats(4, 3, 6)]),
    "gathers": (GATHERS, "x, i", lambda: [floats(4, 3, 6), integers(2, 5, limit=2)]),
    "joins": (JOINS, "x", lambda: [floats(4, 3, 6)]),
    "factories": (FACTORIES, "x", lambda: [floats(5, 6)]),
    "products": (PRODUCTS, "a, b", lambda: halves((2, 5, 8), (8, 7))),
    "einsums": (EINSUMS, "a, b", lambda: halves((2, 5, 8), (8, 7))),
    "attentions": (ATTENTIONS, "q, k", lambda: halves((1, 4, 5, 8), (1, 2, 7, 8))),
}


@pytest.mark.parametrize("group", GROUPS)
def test_values(group):
    lines, parameters, inputs = GROUPS[group]
    tolerance = {"atol": 2e-3, "rtol": 2e-3} if group == "attentions" else {}
    check(spelled(parameters, lines), *inputs(), symbolic=True, **tolerance)


def test_what_overflows_16_bits_counts_as_infinite():
    functions = spelled("a", "(a @ a).nan_to_num(); (a @ a).isinf(); (a * a * a).isfinite()")
    check(functions, torch.full((8, 8), 200.0).half())


def test_a_whole_quotient_is_not_truncated_to_the_one_below():
    functions = spelled("x", '(x * 7).div(x, rounding_mode="trunc")')
    check(functions, torch.arange(1.0, 200.0))


def like_products(function):
    """With each float16 operand a product's result, which the fusion holds in float32."""

    def on_products(*operands):
        return function(
            *(x @ torch.eye(x.size(-1)).to(x) if x.dtype is torch.half else x for x in operands)
        )

    return on_products


@pytest.mark.parametrize("group", GROUPS)
def test_16_bit_types_and_fixed_shapes(group):
    lines, parameters, make_inputs = GROUPS[group]
    inputs = [x.half() if x.is_floating_point() else x for x in make_inputs()]
    for text, plain in spelled(parameters, lines).items():
        expected = [(x.dtype, tuple(x.shape)) for x in tree_leaves(plain(*inputs))]
        for function in (plain, like_products(plain)):
            fusion = fusion_of([function], inputs)
            assert [(x.dtype, x.shape) for x in fusion.outputs] == expected, text


@pytest.mark.parametrize("group", ["slices", "joins"])
def test_a_fusion_s_opaque_extents(group):
    """All but what needs a count, and the method `split`, which is a primitive here."""
    lines, parameters, make_inputs = GROUPS[group]
    inputs, fusion = make_inputs(), fuser.Fusion()
    operands = [fusion.input([None] * x.ndim, x.dtype) for x in inputs]
    refused = ("x.split(", "unbind", "x.chunk(4")
    functions = [
        f
        for text, f in spelled(parameters, lines).items()
        if not any(map(text.__contains__, refused))
    ]
    for result in tree_leaves([function(*operands) for function in functions]):
        fusion.output(result)
    results = fuser.compile(fusion)(*(x.to(support.device_for()) for x in inputs))
    expected = tree_leaves([function(*inputs) for function in functions])
    torch.testing.assert_close([x.cpu() for x in results], expected)


def test_no_entry_is_left_out(monkeypatch):
    called, call = set(), Entry.__call__

    def noted(entry, *arguments, **keywords):
        called.add(entry.name)
        return call(entry, *arguments, **keywords)

    monkeypatch.setattr(Entry, "__call__", noted)
    for lines, parameters, inputs in GROUPS.values():
        fusion_of(spelled(parameters, lines).values(), inputs())
    no_values = {"empty", "empty_like", "new_empty", "cuda", "is_cuda"}
    refused = {"rand", "randn", "randint", "randperm", "double"}
    assert set(ENTRIES) - called - no_values - refused == {"fma", "__assign__"}  # tested apart


def test_sinh_and_cosh_are_finite_as_far_as_float32_reaches():
    x = torch.tensor([1e-20, 1e-3, 89.3, -89.3, 90, -90])
    results = fuser.fuse(lambda x: (x.sinh(), x.cosh()))(x.to(support.device_for()))
    for result, exact in zip(results, (x.double().sinh(), x.double().cosh()), strict=True):
        torch.testing.assert_close(result.cpu(), exact.float(), atol=0, rtol=2e-5)
