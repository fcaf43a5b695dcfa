"""score_mod and mask_mod. The reference calls the same functions on whole tensors of indices."""

import numpy
import pytest
import support
import torch
from attention_reference import (
    MAIN_TARGETS,
    QUICK,
    assert_near_product,
    check,
    main_targets_or,
    operands,
    probabilities,
)
from torch.nn import functional
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import fuser
from fuser.frontend.attention.mods import trace
from fuser.frontend.attention.traces import parse

main_targets = pytest.mark.parametrize("arch", MAIN_TARGETS)


def small():
    return operands(QUICK, 12, 20, leading=(2, 2))


@main_targets_or("sm_90a")
def test_document_mask(arch):
    q, k, v = operands(arch, 300, 300, leading=(1, 1))

    def within(*lengths):
        document = torch.repeat_interleave(torch.tensor(lengths, device=q.device))
        return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)

    (kernel,) = check(arch, q, k, v, mask_mod=within(130, 1, 169))
    assert check(arch, q, k, v, mask_mod=within(7, 293)) == [kernel]


@main_targets_or("sm_80")
def test_relative_position_bias_wraps_negative_indices(arch):
    q, k, v = operands(arch, 20, 150)
    table = support.random(2, 171, dtype=torch.float32, device=q.device)
    assert len(check(arch, q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, i - j])) == 1


def test_ways_to_index_a_captured_tensor():
    q, k, v = small()
    table = support.random(2, 3, 20, dtype=torch.float32)
    order = torch.randperm(20, device=q.device)
    gain, shift = torch.tensor(0.5, device=q.device), torch.tensor(0.25)

    def score_mod(s, b, h, i, j):
        return gain * s + table[b, -1, order[j]] * table[0][1][j] * shift + table[1, 2, 3] * h * j

    check(QUICK, q, k, v, score_mod=score_mod)


def test_a_captured_tensor_indexed_in_steps():
    q, k, v = small()
    bias = support.random(2, 2, 12, 20)
    (kernel,) = check(QUICK, q, k, v, score_mod=lambda s, b, h, i, j: s + bias[b, h, i, j])
    with fuser.record() as launched:
        fuser.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[b][h][i, j], arch=QUICK)
    assert launched == [kernel]


def pointwise_functions(s, b, h, i, j):
    s = torch.clamp(s, min=-6, max=6) + functional.softplus(s) - functional.logsigmoid(s)
    s = s.where(i > 2, -s.abs()) + torch.where(j > 3, s.sigmoid(), 2 ** (-s.square()))
    s = s.masked_fill((i + j) % 5 == 0, 1.5) * torch.sign(j - 7) / (1 + h).to(s.dtype)
    s = torch.where(i == j + 9, torch.finfo(s.dtype).min, +s * numpy.float32(0.5))
    s = s + torch.where(j == 4, torch.full_like(s, 2), torch.ones_like(i).to(s.device))
    return s + torch.log1p((i - j).abs().float()) + torch.div(j - 9, 4, rounding_mode="floor")


@pytest.mark.parametrize(
    "score_mod",
    [pointwise_functions, lambda s, b, h, i, j: j - i, lambda s, b, h, i, j: 0.0],
    ids=["pointwise functions", "ignores the score", "constant"],
)
def test_score_mods(score_mod):
    check(QUICK, *small(), score_mod=score_mod, return_lse=True)


def causal(b, h, i, j):
    return i >= j


@pytest.mark.parametrize(
    "mask_mod",
    [
        or_masks(lambda b, h, i, j: j < 3 + b, and_masks(causal, lambda b, h, i, j: i - j < 4)),
        lambda b, h, i, j: torch.logical_or((i - j) // 4 == -h, ~((j ^ i) & 1 == 0)),
        noop_mask,
        lambda b, h, i, j: False,
    ],
    ids=["flex's combinators", "integer arithmetic", "everything", "nothing"],
)
def test_mask_mods(mask_mod):
    check(QUICK, *small(), mask_mod=mask_mod, return_lse=True)


def test_h_is_the_query_head():
    q, k, v = operands(QUICK, 12, 20, leading=(1, 6))
    check(QUICK, q, k[:, :2], v[:, :2], enable_gqa=True, mask_mod=lambda b, h, i, j: j >= 3 * h)


def test_a_captured_number_is_read_on_every_call():
    q, k, v = small()
    limit = [3]

    def mask_mod(b, h, i, j):
        return j < limit[0]

    check(QUICK, q, k, v, mask_mod=mask_mod)
    limit[0] = 9
    check(QUICK, q, k, v, mask_mod=mask_mod)


def rows_mods(device):
    a, c = (support.random(length, 4, dtype=torch.float32, device=device) for length in (12, 20))
    long_a, long_c = (support.integers(length, 40, device=device) for length in (12, 20))
    chosen = torch.tensor([[0, 2], [1, -1], [4, 3]], device=device)

    def of_rows(s, b, h, i, j):
        x, y = a[i].chunk(2)
        turned = torch.cat([-y, x]).view(2, 2).t()[1] * c[j, 1:3]
        near = c.t()[0, (j + torch.arange(2, device=device)) % 20].max(0).values
        return s + turned.sum() / a[i].size(0) + near + (a[i] * 2)[j % 4]

    cube = support.random(2, 2, 5, dtype=torch.float32, device=device)

    def by_lists(s, b, h, i, j):
        apart = cube[b, :, chosen[i // 4]].flatten()[1] + (cube * 2)[h, :, chosen[0]][0, 1]
        return s + a[i, [0, -1]].sum() * c[j, range(2)].sum() + apart * j / 8

    return {
        "lists, and indices that are apart": {"score_mod": by_lists},
        "relu and dot": {"score_mod": lambda s, b, h, i, j: functional.relu(s) + a[i].dot(c[j])},
        "functions of rows": {"score_mod": of_rows},
        "long rows": {"score_mod": lambda s, b, h, i, j: s + long_a[i] @ long_c[j] / 16},
        "chosen blocks": {
            "mask_mod": lambda b, h, i, j: (chosen[i // 4] == (j // 4).unsqueeze(-1)).any(-1)
        },
    }


def mapped(mod):
    """The reference gives whole tensors of indices."""

    def on_tensors(*arguments):
        whole = torch.broadcast_tensors(*arguments)
        return torch.vmap(mod)(*(x.flatten() for x in whole)).view(whole[0].shape)

    return on_tensors


@pytest.mark.parametrize("name", rows_mods("cpu"))
def test_a_mod_computes_on_rows_of_captured_tensors(name):
    q, k, v = small()
    mods = rows_mods(q.device)[name]
    with fuser.record() as launched:
        out = fuser.attention(q, k, v, arch=QUICK, **mods)
    p, _ = probabilities(q, k, **{kind: mapped(mod) for kind, mod in mods.items()})
    assert_near_product(out, p, v)
    assert len(launched) == 1 or name == "long rows"

    def attend(q):
        return fuser.attention(q, k, v, arch=QUICK, **mods)

    if name in ("functions of rows", "chosen blocks"):
        assert torch.equal(torch.compile(attend, fullgraph=True, backend="eager")(q), out)


def test_a_mod_may_change_its_values_in_place():
    def in_place(s, b, h, i, j):
        distance = i - j
        distance //= 4
        s += distance
        return s - (i - j) / 8

    def attend(q, mod=in_place):
        return fuser.attention(q, q, q, score_mod=mod, arch=QUICK)

    q = small()[0]
    expected = attend(q, lambda s, b, h, i, j: s + (i - j) // 4 - (i - j) / 8)
    assert torch.equal(attend(q), expected)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="eager")(q), expected)


@pytest.mark.parametrize("read", [lambda s: s, lambda s: s * 2])
def test_a_value_that_a_mod_has_changed_cannot_be_read_under_another_name(read):
    def mod(s, b, h, i, j):
        alias = s
        read(alias)
        s += j
        return read(alias)

    with pytest.raises(fuser.DefinitionError, match="changes score in place"):
        fuser.attention(*small(), score_mod=mod)


def test_constants_are_told_apart_by_their_bits():
    def traced(number):
        return trace("score_mod", lambda s, b, h, i, j: s * number, {"query": torch.empty(0)})[0]

    traces = [traced(number) for number in (0.0, -0.0, 0, False, 1, 1.0, True, float("nan"))]
    assert len(set(traces)) == len(traces)
    assert traced(float("nan")) == traces[-1]
    assert [parse("score_mod", each.as_text()) for each in traces] == traces


def test_an_unknown_operation_is_named_with_its_line():
    with pytest.raises(fuser.DefinitionError, match=rf"{__name__}.py:\d+: .* operation digamma"):
        fuser.attention(*small(), score_mod=lambda s, b, h, i, j: torch.digamma(s))
