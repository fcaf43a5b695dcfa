"""The checks bite on fuser's own kernels: delete each kind of barrier, wait and fence in turn."""

import functools
import re

import pytest
import support
import torch
from formats import microscaling

import fuser
from emulator.harness import compile_ptx
from fuser import emulator, ops

RACE, WAIT, STUCK = "Shared-memory race", "Missing wait", "Deadlock"
MISUSE = "Barrier misuse"

# What to delete, and the faults that may come first.
BLOCK_BARRIER = {r"__syncthreads\(\)": f"{RACE}|{WAIT}|{MISUSE}"}
CP_ASYNC = BLOCK_BARRIER | {r"cp_async_commit\(\)": WAIT, r"cp_async_wait<.*": WAIT}
RINGS = BLOCK_BARRIER | {
    r"barrier_wait\(.*taken.*": f"{WAIT}|{RACE}|{MISUSE}|{STUCK}",
    r"barrier_wait\(.*filled.*": f"{WAIT}|{RACE}|{MISUSE}",
    r"barrier_expect\(.*": STUCK,
    r"barrier_release.*": STUCK,
}
TMA_STORE = {
    r"__syncwarp\(\)": RACE,
    r"fence_async_proxy\(\)": "Missing proxy fence",
    r"tma_store_commit\(\)": WAIT,
    r"tma_store_wait<.*": WAIT,
}
WGMMA = {
    r"wgmma_fence\(\)": "Missing wgmma fence",
    r"wgmma_commit\(\)": WAIT,
    r"wgmma_wait<.*": WAIT,
}
TCGEN05 = {
    r"tcgen05_fence_before\(\)": "no fence::before_thread_sync",
    r"tcgen05_fence_after\(\)": "no fence::after_thread_sync",
    r"tcgen05\.wait::ld[.\w]*": "Missing wait: a tcgen05.ld",
    r"tcgen05_arrive\(.*": STUCK,
    r"tcgen05_free<.*": "without freeing its columns",
}
TCGEN05_FROM_MAIN = {
    r"__syncthreads\(\)": f"{WAIT}|race|Missing tcgen05 fence",
    r"tcgen05_commit<.*": WAIT,
    r"tcgen05_wait<.*": WAIT,
}
HANDED_OVER = f"{WAIT}|race|{MISUSE}|{STUCK}|Missing tcgen05 fence"
TO_THE_ISSUERS = {
    r"tcgen05\.wait::st[.\w]*": "Missing wait: a tcgen05.st",
    **{
        rf"barrier_wait\({ring}_at.*": HANDED_OVER
        for ring in ("scores_full", "scores_empty", "p_rolled_tile_full", "p_rolled_tile_empty")
    },
    r"barrier_wait\(sums_rolled_full_at.*": HANDED_OVER,
}
IN_PAIRS = {
    r"sync_cluster\(\)": f"{RACE}|{MISUSE}",
    r"leave_cluster\(\)": f"{WAIT}|race|Missing tcgen05 fence|exited",
    r"barrier_release_in_first_of_pair\(.*": STUCK,
    r"barrier_release_in_cluster<.*": STUCK,
    r"tcgen05_arrive_for_pair<.*": STUCK,
    **{
        rf"barrier_wait\({ring}_at.*": HANDED_OVER
        for ring in ("a_tile_full", "a_tile_empty", "c_full", "c_empty")
    },
}
WITH_SCALES = {
    r"barrier_arrive_when_copied\(.*": STUCK,
    r"fence_async_proxy\(\)": "Missing proxy fence",
    r"tcgen05_fence_after\(\)": "no fence::after_thread_sync",
    **{rf"barrier_wait\(a_tile_{state}_at.*": HANDED_OVER for state in ("full", "empty")},
}
DELETIONS = {
    ("matmul", "sm_70"): BLOCK_BARRIER,
    ("matmul", "sm_75"): BLOCK_BARRIER,
    ("matmul", "sm_80"): CP_ASYNC,
    ("matmul", "sm_90a"): RINGS | TMA_STORE | WGMMA,
    ("prologue", "sm_90a"): {r"fence_async_proxy\(\)": "a bulk load overwrites"},
    ("matmul", "sm_100a"): RINGS | TMA_STORE | TCGEN05,
    ("two_pairs", "sm_100a"): IN_PAIRS,
    ("block_scales", "sm_100a"): WITH_SCALES,
    ("attention", "sm_70"): BLOCK_BARRIER,
    ("attention", "sm_75"): BLOCK_BARRIER,
    ("attention", "sm_80"): CP_ASYNC,
    ("attention", "sm_90a"): RINGS | WGMMA,
    ("unaligned_attention", "sm_100a"): TCGEN05_FROM_MAIN,
    ("two_tiles_of_queries", "sm_100a"): TO_THE_ISSUERS,
}


def matmul(arch):
    """Deep enough, and with enough tiles, for every ring to come round."""
    tiles, depth = (7, 576) if arch.endswith("a") else (1, 192)
    a, b = (support.integers(tiles, *shape, device="cpu") for shape in ((40, depth), (depth, 64)))
    support.assert_exact(fuser.matmul(a, b, arch=arch), a.float() @ b.float())


def prologue(arch):
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16, name) for name in "ab")
    fusion.output(ops.linear(ops.relu(a), b))
    a, b = (support.integers(rows, 192, device="cpu") for rows in (128, 64))
    plan = fuser.compile(fusion, arch=arch).plan(a, b).with_kernel(0, stages=2)
    support.assert_exact(fuser.compile(fusion, plan=plan)(a, b), a.relu().float() @ b.float().T)


def two_pairs(arch):
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16, name) for name in "ab")
    fusion.output(ops.cast(ops.linear(a, b).named("c"), torch.float16))
    a, b = (support.integers(rows, 72, device="cpu") for rows in (136, 264))
    plan = fuser.compile(fusion, arch=arch).plan(a, b)
    plan = plan.with_kernel(0, tile=(128, 32, 64), cluster=4, stages=2)
    support.assert_exact(fuser.compile(fusion, plan=plan)(a, b), a.float() @ b.float().T)


def block_scales(arch):
    (*a, x), (*b, y) = (microscaling.quantised("mxfp8", size, 384) for size in (136, 32))
    fusion, inputs = fuser.Fusion(), dict(zip(("a", "of_a", "b", "of_b"), a + b, strict=True))
    named = (fusion.input(list(each.shape), each.dtype, name) for name, each in inputs.items())
    fusion.output(microscaling.linear(*named))
    plan = fuser.compile(fusion, arch=arch).plan(*a, *b)
    plan = plan.with_kernel(0, tile=(128, 32, 128), stages=2, cluster=2)
    support.assert_exact(fuser.compile(fusion, plan=plan)(*a, *b), x @ y.T)


def attention(arch, size=64):
    keys = 776 if arch == "sm_90a" else 264
    q, k, v = (support.random(1, 1, length, size, device="cpu") for length in (8, keys, keys))
    expected = torch.softmax(q.double() @ k.double().mT / size**0.5, -1) @ v.double()
    actual = fuser.attention(q, k, v, arch=arch).double()
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def unaligned_attention(arch):
    attention(arch, size=36)


def two_tiles_of_queries(arch):
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, 32], torch.float16, name) for name in "qkv")
    p = ops.cast(ops.softmax(ops.linear(q, k).named("scores"), -1), torch.float16).named("p")
    fusion.output(ops.cast((p @ v).named("sums"), torch.float16))
    inputs = q, k, v = [support.random(length, 32, device="cpu") for length in (136, 104, 104)]
    plan = fuser.compile(fusion, arch=arch).plan(*inputs)
    plan = plan.with_kernel(0, tile=(256, 32, 32), groups=2, stages=2)
    actual = fuser.compile(fusion, arch=arch, plan=plan)(*inputs).double()
    expected = torch.softmax(q.double() @ k.double().T, -1) @ v.double()
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)


def without(statement, source):
    """Delete a call from the kernel's body, or an instruction from the asm that holds it."""
    if r"\." in statement:
        joined = re.sub(r'"\n\s+"', "", source)
        return re.subn(f"{statement};", "", joined)
    helpers, start, body = source.partition('extern "C" __global__')
    call = statement.replace(".*", "[^;]*")  # which may run over several lines
    body, count = re.subn(rf"\b{call};", ";", body)
    return helpers + start + body, count


@functools.cache
def passes_whole(work, arch):
    work(arch)


@pytest.mark.parametrize(
    ("work", "arch", "statement", "fault"),
    [
        pytest.param(globals()[work], arch, *deletion, id=f"{work}-{arch}-{name}")
        for (work, arch), deletions in DELETIONS.items()
        for deletion in deletions.items()
        for name in ["_".join(re.findall(r"[a-z0-9]{2,}", deletion[0]))]
    ],
)
def test_each_deletion_is_caught(work, arch, statement, fault, monkeypatch):
    passes_whole(work, arch)
    launch = emulator.launch

    def launch_damaged(ptx, *, source, **options):
        source, count = without(statement, source)
        assert count, f"the kernel has no {statement}"
        target = re.search(r"\.target sm_(\w+)", ptx)[1]
        launch(compile_ptx(source, f"compute_{target}"), source=source, **options)

    monkeypatch.setattr(emulator, "launch", launch_damaged)
    with pytest.raises(fuser.EmulationError, match=fault):
        work(arch)
