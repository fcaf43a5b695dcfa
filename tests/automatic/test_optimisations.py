"""Each optimisation of the tiled schedule is a primitive of its own, and can be left out."""

import math
from dataclasses import replace

import pytest
import support
import torch

import fuser
from fuser import ParallelType, ops
from fuser.arch.targets import TARGETS
from fuser.language.handles import graph_of
from fuser.scheduler import tiled
from fuser.scheduler.call import Call, layout_of

HALF = torch.float16


def with_loads(**changes):
    return lambda plan: replace(plan, loads=tuple(replace(x, **changes) for x in plan.loads))


def without(**changes):
    return lambda plan: replace(plan, **changes)


def by_cp_async(plan):
    plan = replace(plan, specializes=False, overlaps=False, teams=1, takes_turns=False)
    return with_loads(instruction=fuser.LoadStoreOp.CpAsync)(plan)


COMMON = {
    "nothing": without(),
    "overlap": without(overlaps=False),
    "turns": without(takes_turns=False, teams=1),
    "specialisation": without(specializes=False, teams=1),
    "persistence": without(blocks=ParallelType.BIDx, teams=1),
    "tile order": without(band=1, last_rows_first=False),
    "TMA stores": without(stores_by_tma=(False,)),
    "TMA loads": by_cp_async,
    "stages": with_loads(stages=1),
}


def run(fusion, inputs, everything, leave_out):
    layouts = tuple(layout_of(t.shape, t.stride(), 0, t.dtype) for t in inputs)
    plan = tiled.choose(graph_of(fusion), Call(layouts, TARGETS["sm_90a"], 132))
    tiled.apply(leave_out(with_loads(stages=2)(replace(plan, **everything))), graph_of(fusion))
    device = support.device_for("sm_90a")
    with fuser.record() as launched:
        result = fuser.compile(fusion, arch="sm_90a")(*(t.to(device) for t in inputs))
    assert launched[0].spill_bytes == 0 and "C75" not in launched[0].log
    return result.cpu()


MATMUL = COMMON | {"multicast": without(cluster=None)}


@pytest.mark.parametrize("left_out", MATMUL)
def test_matmul_is_right_without(left_out):
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], HALF) for _ in "ab")
    fusion.output(ops.cast(ops.linear(a, b), HALF))
    a, b = (support.integers(n, 200, device="cpu") for n in (300, 136))
    everything = dict(rows=64, columns=64, groups=(1, 1), overlaps=True, band=2)
    everything |= dict(takes_turns=True, teams=2, cluster="row")
    c = run(fusion, (a, b), everything, MATMUL[left_out])
    support.assert_exact(c, (a.float() @ b.float().T).half())


ATTENTION = COMMON | {
    "the queue": without(blocks=ParallelType.Persistent),
    "lazy rescaling": without(slack=0.0),
    "queries in registers": without(rows_in_registers=False),
}


@pytest.mark.parametrize("left_out", ATTENTION)
def test_causal_attention_is_right_without(left_out):
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, None, 32], HALF) for _ in "qkv")
    s = ops.linear(q, k) * 0.25
    s = ops.where(ops.iota(s, 2) <= ops.iota(s, 1), s, -math.inf)
    fusion.output(ops.cast(ops.matmul(ops.cast(ops.softmax(s, -1), HALF), v), HALF))
    q, k, v = (support.random(3, 170, 32, device="cpu") for _ in "qkv")
    q *= 8  # so that a lazy maximum has to move
    everything = dict(rows=128, columns=32, groups=(2, 1), rows_in_registers=True, band=2)
    out = run(fusion, (q, k, v), everything, ATTENTION[left_out])
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, scale=0.25
    )
    torch.testing.assert_close(out.double(), expected, atol=4e-3, rtol=0)
