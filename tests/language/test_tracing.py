"""What a traced function may assume of extents, and what it is refused."""

import math
import re

import pytest
import torch
from torch.nn import functional as F
from traced import check, fusion_of, spelled

import fuser


def traces_for(function, *shapes):
    """How many these calls take, once both extents are symbolic."""
    traces = []
    fused = fuser.fuse(lambda x: (traces.append(None), function(x))[1])
    for shape in [(20, 30), *shapes]:
        fused(torch.empty(shape, device="meta"))
    return len(traces) - 1


def test_arithmetic_on_extents_assumes_nothing():
    def function(x):
        rows, columns = x.shape
        ones = torch.ones(rows, columns) * torch.arange(columns)
        return (x.view(columns * rows, 1) / rows).view(rows, -1) + ones + (2 * rows - 1) // 3

    assert traces_for(function, (4, 6), (5, 9)) == 1
    check({"function": function}, torch.randn(4, 6), symbolic=True)


@pytest.mark.parametrize(
    "function, alike, different",
    [
        (lambda x: x if x.size(0) > 3 else -x, 9, 3),
        (lambda x: x if x.size(0) % 2 == 0 else -x, 8, 5),
        (lambda x: x[:3], 3, 2),
        (lambda x: x * math.sqrt(x.size(0)), 4, 5),
        (lambda x: x * x.shape[0] ** -0.5, 4, 5),
        (lambda x: sum(row for row in x), 4, 5),
    ],
)
def test_a_trace_serves_the_shapes_that_python_would_treat_alike(function, alike, different):
    assert traces_for(function, (4, 6), (alike, 7)) == 1
    assert traces_for(function, (4, 6), (different, 6)) == 2


def scaled_part(x):
    first, second = x.clone().chunk(2)
    first *= 2
    half = second.half()
    half += first
    return half, x


def test_an_augmented_assignment_keeps_its_type_and_spares_other_chunks():
    check({"scaled part": scaled_part}, torch.randn(4, 6), atol=4e-3, rtol=4e-3)


def under_another_name(x):
    y = x
    y += 1
    return x


def through_a_view(x):
    row = x[0]
    row += 1
    return x * 2


def through_a_diagonal(x):
    diagonal = x.diagonal()
    diagonal += 1
    return x


def under_an_expansion(x):
    repeated = x[:1].expand(3, 6)
    x += 1
    return repeated


def by_a_keyword(x):
    return F.relu(x, inplace=True) + x


@pytest.mark.parametrize(
    "function",
    [under_another_name, through_a_view, through_a_diagonal, under_an_expansion, by_a_keyword],
)
def test_reading_what_was_changed_in_place_is_refused(function):
    with pytest.raises(fuser.DefinitionError, match=r"test_tracing.py:\d+ changes \w+ in place"):
        fusion_of([function], [torch.empty(4, 6)])


REFUSALS = {
    "x.cumsum(0)": "does not know the operation cumsum",
    "torch.fft.rfft(x)": "does not know the operation fft_rfft",
    "F.interpolate(x)": "does not know the operation interpolate",
    "x.mul_(2)": "mul_ changes a tensor in place, which a fusion cannot. Use mul.",
    "x.__setitem__(0, 1)": "cannot be assigned to",
    "setattr(x, 'data', -x)": "cannot be assigned to",
    "x.sum().item()": "item needs a tensor's values",
    "x if x.sum() else -x": "has no value until the program runs",
    "float(x.sum())": "cannot become a Python number",
    "x.sum(-1, keep=True)": "sum cannot take these arguments: got an unexpected keyword",
    "torch.add(x, x, out=x)": "add cannot write to `out`",
    "x.index_select(0, [0])": "index_select cannot take these arguments: 'list' object",
    "x.sum(2)": "has 2 dimensions, so no dimension 2",
    "x[4]": "has 4 elements, so no index 4",
    "x[0, 0, 0]": "Too many indices",
    "x[x > 0]": "by a mask gives a shape that depends on values",
    "x[::-1]": "integer bounds and a positive step",
    "x[1.5]": "indexed by integers, slices, None, ... and tensors, not 1.5",
    "x.expand(5, 6)": "Dimension 0 in expand of in0: the extents 4 and 5 differ",
    "x.split([1, 2])": "sum of the pieces of in0: the extents 3 and 4 differ",
    "x.type()": "gives no name of a type here. Read dtype.",
    "x.double()": "float64 is not a supported type",
    "x + torch.randn(6)": "no random numbers",
    "F.mse_loss(x, x, False)": "its `reduction`, not size_average or reduce",
    "F.dropout(x)": "dropout in training",
    "x.half() @ x.bfloat16().T": "must have one type or both be FP8, but cast is torch.float16",
    "F.layer_norm(x, [4])": "normalized_shape: the extents 6 and 4 differ",
}


@pytest.mark.parametrize("text", REFUSALS)
def test_a_refusal_names_the_user_s_line(text):
    words = rf"^<string>:1: .*{re.escape(REFUSALS[text])}"
    with pytest.raises(fuser.DefinitionError, match=words):
        fusion_of(spelled("x", text).values(), [torch.empty(4, 6)])


def test_a_fusion_keeps_identity_and_the_primitives():
    x = fuser.Fusion().input([4, 6], torch.float32)
    assert x == x and x != x.relu() and not hasattr(x, "cumsum")
    assert len(torch.split(x, 2)) == 2 and F.relu(x).shape == (4, 6)
    assert x.split(0, 2) is None and len(x.axes) == 3
