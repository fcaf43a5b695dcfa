"""A kernel's `schedule`, run on the unscheduled fusion, gives the same CUDA."""

import math

import pytest
import support
import torch
from architectures import ampere_schedules, volta_schedules
from architectures.steps import by_schedule_matmul, matmul_fusion

import fuser
from fuser import MmaLayout, MmaMacro, ops
from fuser.ir.primitives.script import schedule_text
from fuser.language.handles import graph_of
from fuser.scheduler import schedule_attention


def assert_replays(scheduled, unscheduled, arch, shapes):
    inputs = [support.meta(*shape) for shape in shapes]
    (kernel,) = fuser.compile(scheduled, arch=arch).kernels(*inputs)
    names = {}
    exec(kernel.schedule, names)
    names["schedule"](unscheduled)
    assert graph_of(unscheduled).calls, "it must be lowered as scheduled, not scheduled afresh"
    (replayed,) = fuser.compile(unscheduled, arch=arch).kernels(*inputs)
    assert (replayed.cuda, replayed.schedule) == (kernel.cuda, kernel.schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda: by_schedule_matmul(MmaMacro.Turing_16_16_16, MmaLayout.TN),
        ampere_schedules.swizzled_and_double_buffered,
        volta_schedules.split_k_across_blocks,
    ],
    ids=["schedule_matmul", "swizzled", "split-K"],
)
def test_a_hand_schedule_replays(schedule):
    assert_replays(schedule(), matmul_fusion(), "sm_80", [(256, 128), (256, 128)])


def gelu_of_a_product():
    fusion = fuser.Fusion()
    x, w = (fusion.input([None, None], torch.float16) for _ in range(2))
    fusion.output(ops.cast(ops.gelu(x @ w), torch.float16))
    return fusion, [(4096, 1024), (1024, 2048)]


def causal_attention():
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, None, 64], torch.float16) for _ in range(3))
    scores = q @ ops.permute(k, [0, 2, 1]) * 0.125
    scores = ops.where(ops.iota(scores, 2) <= ops.iota(scores, 1), scores, -math.inf)
    fusion.output(ops.cast(ops.cast(ops.softmax(scores, -1), torch.float16) @ v, torch.float16))
    return fusion, [(16, 1024, 64)] * 3


def test_schedule_attention_applies_the_automatic_schedule():
    fusion, shapes = causal_attention()
    inputs = [support.meta(*shape) for shape in shapes]
    (automatic,) = fuser.compile(fusion, arch="sm_80").kernels(*inputs)
    schedule_attention(fusion, *inputs, arch="sm_80")
    assert schedule_text(graph_of(fusion)) == automatic.schedule


def test_schedule_attention_says_what_it_cannot_take():
    fusion, shapes = layer_norm()
    with pytest.raises(fuser.InputError, match=r"an example of each input, of ranks \[2\]"):
        schedule_attention(fusion, arch="sm_80")
    with pytest.raises(fuser.ScheduleError, match="does not fit one tensor-core kernel on sm_80"):
        schedule_attention(fusion, support.meta(*shapes[0]), arch="sm_80")
    with pytest.raises(fuser.ScheduleError, match="takes an unscheduled Fusion"):
        schedule_attention(ampere_schedules.with_cp_async(), arch="sm_80")


def layer_norm():
    fusion = fuser.Fusion()
    fusion.output(ops.layer_norm(fusion.input([None, None], torch.float16)))
    return fusion, [(512, 1024)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("define", [gelu_of_a_product, causal_attention, layer_norm])
def test_an_automatic_schedule_replays(define, arch):
    fusion, shapes = define()
    assert_replays(fusion, fusion.copy(), arch, shapes)


def test_a_schedule_names_each_size_once_so_that_it_can_be_edited():
    fusion, shapes = gelu_of_a_product()
    program, large = fuser.compile(fusion, arch="sm_90a"), [support.meta(*x) for x in shapes]
    plan = program.plan(*large).with_kernel(0, tile=(128, 256, 64), stages=4, groups=2, cluster=1)
    pinned = fuser.compile(fusion, arch="sm_90a", plan=plan)
    text = pinned.kernels(*large)[0].schedule
    assert text.count("256") == 2 and max(map(len, text.splitlines())) <= 100
    edits = {"256": "128", "tile_k = 64": "tile_k = 128", "stages = 4": "stages = 2"}
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    exec(text, names := {})
    names["schedule"](fusion)
    x, w = (
        support.integers(*s, device=support.device_for("sm_90a")) for s in [(136, 200), (200, 136)]
    )
    with fuser.record() as launched:
        actual = fuser.compile(fusion, arch="sm_90a")(x, w)
    assert "2 stages of half[128][128]" in launched[0].cuda
    torch.testing.assert_close(actual, torch.nn.functional.gelu(x.float() @ w.float()).half())


@pytest.mark.parametrize("name", ["fusion", "for", "tile_m", "macro", "MemoryType", "a'\n) # é"])
def test_a_tensor_of_any_name_replays(name):
    fusion = fuser.Fusion()
    x = fusion.input([None, None], torch.float16, name)
    fusion.output(ops.linear(x, fusion.input([None, None], torch.float16)).named(f"{name} "))
    assert_replays(fusion, fusion.copy(), "sm_80", [(64, 32), (64, 32)])
