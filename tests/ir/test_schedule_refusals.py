"""A wrong primitive is refused at its call, says why, and leaves the fusion as it was."""

import re
from types import SimpleNamespace

import pytest
import torch

import fuser
from fuser import MemoryType, MmaMacro, MmaOptions, Operand, ParallelType, Swizzle, ops
from fuser.ir.primitives.script import schedule_text
from fuser.language.handles import graph_of

AMPERE = MmaOptions(MmaMacro.Ampere_16_8_16)


@pytest.fixture
def t():
    """out = softmax(a b^T) without its sum, for a[16, 16] and b[8, 16]; `free` is symbolic."""
    f = fuser.Fusion()
    a, b = f.input([16, 16], torch.float16, "a"), f.input([8, 16], torch.float16, "b")
    c = ops.linear(a, b).named("c")
    top = ops.max(c, [1]).named("top")
    centred = (c - ops.broadcast(top, [False, True])).named("centred")
    f.output(ops.exp(centred).named("out"))
    f.output(ops.neg(f.input([None], torch.float32, "free")).named("other"))
    stranger = fuser.Fusion().input([4], torch.float32, "stranger")
    return SimpleNamespace(**{tensor.name: tensor for tensor in f.tensors}, stranger=stranger)


def inline_rows(t):
    t.centred.inline_at(1)


def split_depth(t):
    t.c.split(2, 4)


def rfactor(t):
    split_depth(t)
    t.partial = t.c.rfactor([-1])


def stale_axis(t):
    t.axis = t.c.axis(0)
    t.c.split(0, 2)


def vectorize(tensor):
    tensor.axis(-1).parallelize(ParallelType.Vectorize)


def nothing(t):
    pass


# The words, what comes before, and the refused call.
REFUSALS = [
    ("has 3 axes, so no axis 3", nothing, lambda t: t.c.split(3, 2)),
    ("has positions 0 to 2, so none at -4", nothing, lambda t: t.centred.inline_at(-4)),
    ("factor must be an integer from 1 to", nothing, lambda t: t.c.split(0, 0)),
    ("band must be an integer from 1 to", nothing, lambda t: t.c.merge(0, band=1.5)),
    ("no axis follows it", nothing, lambda t: t.c.merge(-1)),
    ("only one is a reduction", nothing, lambda t: t.c.merge(1)),
    ("reorder takes a dict of old to new axes", nothing, lambda t: t.c.reorder([1, 0])),
    ("names an axis or a place twice", nothing, lambda t: t.c.reorder({0: 1, 2: 1})),
    ("loop shared with another tensor. Transform", inline_rows, lambda t: t.centred.split(0, 2)),
    ("Cannot reorder axis 0 of out", inline_rows, lambda t: t.out.reorder({0: 1})),
    ("it is already parallel", lambda t: vectorize(t.out), lambda t: t.out.split(1, 2)),
    ("has since been transformed", stale_axis, lambda t: t.axis.parallelize(ParallelType.BIDx)),
    ("takes a ParallelType, not 'TIDx'", nothing, lambda t: t.c.axis(0).parallelize("TIDx")),
    ("Inline further out", lambda t: t.centred.inline_at(2), lambda t: vectorize(t.centred)),
    ("only an input's own symbolic extent", nothing, lambda t: t.c.bound(0, 8)),
    # Inlining
    ("stranger is not a tensor of this fusion", nothing, lambda t: t.c.compute_at(t.stranger, 1)),
    ("takes a tensor to compute at, not 'out'", nothing, lambda t: t.c.compute_at("out", 1)),
    ("compute out at c, which does not depend", nothing, lambda t: t.out.compute_at(t.c, 1)),
    ("top is still being reduced there", nothing, lambda t: t.top.inline_at(2)),
    (
        "kept whole until top has reduced it. Choose a position from 0 to 1",
        nothing,
        lambda t: t.c.inline_at(2),
    ),
    ("has other loops", lambda t: t.out.split(0, 2), inline_rows),
    (
        "that axis is inside one instruction (Vectorize)",
        lambda t: vectorize(t.centred),
        lambda t: t.centred.inline_at(2),
    ),
    (
        "in its consumer out that axis is inside one instruction",
        lambda t: vectorize(t.out),
        lambda t: t.centred.inline_at(2),
    ),
    (
        "would change axes that are inlined",
        lambda t: (inline_rows(t), t.c.split(0, 2)),
        lambda t: t.c.propagate(),
    ),
    ("List the tensors in between too", nothing, lambda t: t.c.propagate(to=[t.out])),
    ("`to` must be a list of tensors", nothing, lambda t: t.c.propagate(to=t.top)),
    # New tensors
    ("Call cache_after before inlining", inline_rows, lambda t: t.centred.cache_after()),
    ("Call cache_before before inlining", inline_rows, lambda t: t.out.cache_before()),
    ("Call duplicate before inlining", inline_rows, lambda t: t.centred.duplicate([t.out])),
    ("op is a LoadStoreOp or None, not 'tma'", nothing, lambda t: t.a.cache_after("tma")),
    ("name is a non-empty string or None", nothing, lambda t: t.a.cache_after(name=3)),
    ("For an output, use cache_before", nothing, lambda t: t.out.cache_after()),
    ("a is an input, so nothing computes it", nothing, lambda t: t.a.cache_before()),
    ("a is an input. Use cache_after(uses=...)", nothing, lambda t: t.a.duplicate([t.a_b])),
    ("out does not read c", nothing, lambda t: t.c.cache_after(uses=[t.out])),
    ("uses must be a list of tensors", nothing, lambda t: t.c.cache_after(uses=["top"])),
    ("c_partial: it holds partial results", rfactor, lambda t: t.partial.cache_after()),
    ("c_partial: it holds partial results", rfactor, lambda t: t.partial.cache_before()),
    ("rfactor out: it is not a plain reduction", nothing, lambda t: t.out.rfactor([0])),
    ("of c: it is not a reduction axis", split_depth, lambda t: t.c.rfactor([0])),
    ("leave some, before any MMA swizzle", split_depth, lambda t: t.c.rfactor([2, 3])),
    ("axes must be a list of integers, not -1", split_depth, lambda t: t.c.rfactor(-1)),
    ("out of top: it is not a plain sum", nothing, lambda t: t.top.hoist_scale()),
    ("before rfactor and inlining", inline_rows, lambda t: t.c.hoist_scale()),
    ("no operand is multiplied or divided by", nothing, lambda t: t.c.hoist_scale()),
    ("roll takes a max over one dimension", nothing, lambda t: t.c.roll(8)),
    ("The slack is from 0 to 8", nothing, lambda t: t.top.roll(8, slack=20)),
    ("and before inlining", inline_rows, lambda t: t.top.roll(8)),
    ("needed for more than sums along the row", nothing, lambda t: t.top.roll(8)),
    ("nothing computes exp(c - top)", lambda t: t.centred.cache_after(), lambda t: t.top.roll(8)),
    # Memory
    ("takes a MemoryType, not 'shared'", nothing, lambda t: t.c.set_memory_type("shared")),
    ("Cannot put out in Shared", nothing, lambda t: t.out.set_memory_type(MemoryType.Shared)),
    ("Cannot put c in Global", nothing, lambda t: t.c.set_memory_type(MemoryType.Global)),
    ("must list each of its 2 dimensions once", nothing, lambda t: t.c.set_storage([0, 0])),
    ("0, 16, 32, 64 or 128 bytes, not 8", nothing, lambda t: t.c.set_storage(swizzle=8)),
    ("swizzle takes Swizzle.XOR", nothing, lambda t: t.a.swizzle("xor", 0, 1)),
    ("two axes of one power-of-two extent", nothing, lambda t: t.c.swizzle(Swizzle.XOR, 0, 1)),
    ("a broadcast or reduction axis", nothing, lambda t: t.c.swizzle(Swizzle.XOR, 0, 2)),
    ("stages must be an integer from 1 to 32", nothing, lambda t: t.c.circular_buffer(33)),
    ("Buffer a cache of it instead", nothing, lambda t: t.a.double_buffer()),
    # Instructions
    ("top is not a fused_multiply_sum", nothing, lambda t: t.top.configure_mma(AMPERE.macro)),
    ("takes an MmaMacro and an MmaLayout", nothing, lambda t: t.c.configure_mma("Ampere")),
    ("takes MmaBuilder.build()'s result", nothing, lambda t: t.c.apply_mma_swizzle(Operand.A)),
    ("must end in the axes [M=16 N=8 K=16]", split_depth, lambda t: t.c.apply_mma_swizzle(AMPERE)),
    ("laid out for an MMA", lambda t: t.c.apply_mma_swizzle(AMPERE), lambda t: t.c.split(0, 2)),
    (
        "A Hopper MMA reads B from shared memory",
        nothing,
        lambda t: t.b.apply_mma_swizzle(MmaOptions(MmaMacro.Hopper_64_8_16, operand=Operand.B)),
    ),
    (
        "A Blackwell MMA reads A from shared or tensor memory, not from registers",
        nothing,
        lambda t: t.a.apply_mma_swizzle(MmaOptions(MmaMacro.Blackwell_64_8_16, operand=Operand.A)),
    ),
    ("needs a copy and a LoadStoreOp", nothing, lambda t: t.c.copy_with(fuser.LoadStoreOp.Tma)),
    ("Only MMAs take turns", nothing, lambda t: t.c.take_turns()),
    ("teams must be an integer from 1 to 3", nothing, lambda t: t.c.take_turns(4)),
    ("A role is a non-empty string", nothing, lambda t: t.c.specialize("")),
    ("Only an MMA can be overlapped", nothing, lambda t: t.c.overlap()),
]


@pytest.mark.parametrize(("words", "prepare", "call"), REFUSALS, ids=[row[0] for row in REFUSALS])
def test_refusal(t, words, prepare, call):
    prepare(t)
    fusion = t.c.fusion
    before = str(fusion), schedule_text(graph_of(fusion))
    with pytest.raises(fuser.ScheduleError, match=re.escape(words)):
        call(t)
    assert (str(fusion), schedule_text(graph_of(fusion))) == before


def test_a_rolling_value_stays_at_its_step():
    fusion = fuser.Fusion()
    x = ops.neg(fusion.input([4, 64], torch.float32))
    top = ops.max(x, [1], keepdim=True)
    fusion.output(ops.sum(ops.exp(x - top), [1]))
    (total,) = top.producers[0].roll(16)
    total.split(1, 16)
    total.reorder({1: 0})
    total.propagate()
    with pytest.raises(fuser.ScheduleError, match="is computed once per step of a rolling loop"):
        fusion["rescale"].inline_at(2)
