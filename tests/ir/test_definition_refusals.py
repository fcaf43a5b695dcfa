"""Wrong maths is refused at the call that wrote it, in words that say what to change."""

import re
from types import SimpleNamespace

import pytest
import torch

import fuser
from fuser import ops
from fuser.ir.graph import records
from fuser.language.ops import window


@pytest.fixture
def t():
    f = fuser.Fusion()
    return SimpleNamespace(
        f=f,
        x=f.input([4, 6], torch.float32, "x"),
        h=f.input([4, 6], torch.float16, "h"),
        g=f.input([6, 4], torch.bfloat16, "g"),
        point=f.input([], torch.float16, "point"),
        index=f.input([4], torch.int32, "index"),
        flag=f.input([4, 6], torch.bool, "flag"),
        stranger=fuser.Fusion().input([4, 6], torch.float32, "stranger"),
    )


REFUSALS = {
    "float64 is not a supported type. Choose one of": lambda t: t.f.input([2], torch.float64),
    "shape is a list of None and integers from 0": lambda t: t.f.input([-1], torch.float16),
    "may have 12 dimensions, not 13": lambda t: t.f.input([2] * 13, torch.float16),
    "already has a tensor named 'x'": lambda t: t.f.scalar(torch.int32, "x"),
    "name is a non-empty string, not 3": lambda t: t.x.named(3),
    "Name tensors before scheduling": lambda t: (t.x.split(0, 2), t.x.named("y")),
    "no tensor named 'y'. It has: x, h": lambda t: t.f["y"],
    "output must be a tensor of this fusion": lambda t: t.f.output(t.stranger),
    "not Tensor. Pass data in through fusion.input": lambda t: t.x + torch.ones(6),
    "add needs a tensor of a fusion": lambda t: ops.add(1, 2),
    "x and stranger, are of different fusions": lambda t: t.x * t.stranger,
    "Dimension 0 in add of x and g: the extents 4 and 6 differ": lambda t: t.x + t.g,
    "where was given the result of == or !=": lambda t: ops.where(t.x == 0, 1.0, t.x),
    "Compare elements with ops.eq or ops.ne": lambda t: (t.x != t.h) & t.flag,
    "has no value until the program runs": lambda t: max(t.x, 0),
    "Use ops.where, &, |": lambda t: 0 < t.x < 1,
    "does not fit in 64 bits": lambda t: t.index + 2**64,
    "condition of where must be boolean": lambda t: ops.where(t.x, 1, 2),
    "and takes integers or booleans, not torch.float32": lambda t: t.x & t.flag,
    "sub is not defined on booleans": lambda t: t.flag - t.flag,
    "matmul takes tensors, not numbers": lambda t: ops.matmul(t.h, 2.0),
    "sum: x has 2 dimensions, so no dimension 2": lambda t: ops.sum(t.x, [2]),
    "the dimensions [1, -1] of x repeat": lambda t: ops.max(t.x, [1, -1]),
    "sum of x needs a dimension to reduce": lambda t: ops.sum(t.x, []),
    "one False for each of its 2 dimensions": lambda t: ops.broadcast(t.x, [True, False]),
    "broadcast takes a list of flags, not 1": lambda t: ops.broadcast(t.x, 1),
    "permute must list all 2 dimensions of x": lambda t: ops.permute(t.x, [0]),
    "at most one -1, not [-1, -1]": lambda t: ops.view(t.x, [-1, -1]),
    "view takes a list of extents, not 24": lambda t: ops.view(t.x, 24),
    "elements in a view of x: the extents 24 and 25 differ": lambda t: ops.view(t.x, [5, 5]),
    "integer bounds and a positive step": lambda t: ops.slice(t.x, 0, step=-1),
    "gather needs 2 indices for x, not 1": lambda t: ops.gather(t.x, [t.index]),
    "gather takes a list of index tensors": lambda t: ops.gather(t.index, t.index),
    "indices into index must be int32 or int64": lambda t: ops.gather(t.index, [t.x]),
    "x is torch.float32 and h is torch.float16. Cast": lambda t: ops.fused_multiply_sum(
        t.x, t.h, [1]
    ),
    "g is torch.bfloat16. Cast one of them": lambda t: ops.matmul(t.h, t.g),
    "matmul of h and point needs at least one dimension": lambda t: ops.matmul(t.h, t.point),
    "linear of point and h needs at least one dimension": lambda t: ops.linear(t.point, t.h),
    "inner dimension in matmul of h and h: the extents 6 and 4": lambda t: t.h @ t.h,
    "Dimension 1 in cat of x and g: the extents 6 and 4": lambda t: ops.cat([t.x, t.g]),
    "need equally many dimensions: x has 2, index has 1": lambda t: ops.stack([t.x, t.index]),
    "cat needs a tensor": lambda t: ops.cat([]),
    "is empty, so has no index": lambda t: ops.argmax(t.x[:0], 0),
    "'ij,jk': it names 2 operands, but was given 1": lambda t: ops.einsum("ij,jk", t.x),
    "'i' does not fit x's 2 dimensions": lambda t: ops.einsum("i", t.x),
    "each must be an operand's": lambda t: ops.einsum("ij->k", t.x),
    "i in einsum of x: the extents 4 and 6 differ": lambda t: ops.einsum("ii", t.x),
    "counter of uniform must be integers": lambda t: ops.uniform(1, t.x),
    "window of x must be int32, with 2 dimensions": lambda t: window(t.x, 0, t.index, t.index, 4),
    "approximate is 'none' or 'tanh', not 'fast'": lambda t: ops.gelu(t.x, "fast"),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusal(t, words):
    with pytest.raises(fuser.DefinitionError, match=re.escape(words)):
        REFUSALS[words](t)


def test_a_fusion_has_a_greatest_size(t):
    with pytest.raises(fuser.DefinitionError, match="may have 20000 tensors. Cut it in parts"):  # noqa: RUF043
        for _ in range(records.MAX_TENSORS):
            ops.neg(t.x)


def test_a_refused_operation_ties_no_extents():
    fusion = fuser.Fusion()
    a, b = fusion.input([None, 3], torch.float32), fusion.input([5, 4], torch.float32)
    before = str(fusion)
    with pytest.raises(fuser.DefinitionError):
        a + b
    assert str(fusion) == before
