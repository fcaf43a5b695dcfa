"""A schedule that runs at some lengths also runs where any of them is 0."""

import pytest
import support
import torch
from architectures.group_schedules import tiled_matmul

import fuser
from fuser import LoadStoreOp, MmaMacro, ParallelType, ops
from fuser.scheduler import schedule_attention

HALF = torch.float16
HOPPER, BLACKWELL = MmaMacro.Hopper_64_64_16, MmaMacro.Blackwell_128_64_16
BY_HAND = {
    "TMA": ("sm_90a", HOPPER, {}),
    "cp.async": ("sm_90a", HOPPER, {"op": LoadStoreOp.CpAsync}),
    "a queue": ("sm_90a", HOPPER, {"loader": "loader", "blocks": ParallelType.Queue}),
    "an issuer": ("sm_100a", BLACKWELL, {"loader": "loader", "issuer": "mma", "accumulators": 2}),
}


def run(fusion, arch, *shapes):
    inputs = [support.integers(*shape, device=support.device_for(arch)) for shape in shapes]
    return fuser.compile(fusion, arch=arch)(*inputs), [x.float() for x in inputs]


@pytest.mark.parametrize("schedule", BY_HAND)
@pytest.mark.parametrize(("m", "n", "k"), [(72, 80, 0), (0, 80, 64), (72, 0, 64)])
def test_a_matmul_by_hand(schedule, m, n, k):
    arch, macro, options = BY_HAND[schedule]
    result, (a, b) = run(tiled_matmul(macro, **options), arch, (m, k), (n, k))
    support.assert_exact(result, a @ b.T)


def scheduled(define, arch, *shapes):
    """The automatic schedule for these shapes, which is then the fusion's own."""
    fusion = fuser.Fusion()
    fusion.output(define(*(fusion.input([None, None], HALF) for _ in shapes)))
    schedule_attention(fusion, *(support.meta(*shape) for shape in shapes), arch=arch)
    return fusion


@pytest.mark.parametrize("shape", [(4096, 4096), (8192, 256)], ids=["clusters", "teams"])
def test_the_epilogue_of_an_empty_product_still_runs(shape):
    fusion = scheduled(lambda a, b: ops.cast(ops.linear(a, b) + 1, HALF), "sm_90a", shape, shape)
    support.assert_exact(run(fusion, "sm_90a", (300, 0), (264, 0))[0], torch.ones(300, 264))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize(("keys", "depth"), [(0, 64), (72, 0)])
def test_attention_without_keys_or_without_depth(arch, keys, depth):
    def attend(q, k, v):
        return ops.cast(ops.softmax(ops.linear(q, k), -1), HALF) @ v

    fusion = scheduled(attend, arch, *[(256, 64)] * 3)
    result, (q, k, v) = run(fusion, arch, (40, depth), (keys, depth), (keys, 64))
    torch.testing.assert_close(result, (q @ k.T).softmax(-1) @ v, atol=3 * 2**-11, rtol=0)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_one_output_is_empty_and_another_is_not(arch):
    def attend(q, k, v):
        scores = ops.linear(q, k)
        q.fusion.output(ops.logsumexp(scores, -1))
        return ops.cast(ops.softmax(scores, -1), HALF) @ v

    fusion = scheduled(attend, arch, *[(256, 64)] * 3)
    (lse, result), (q, k, _) = run(fusion, arch, (40, 64), (72, 64), (72, 0))
    assert result.shape == (40, 0)
    torch.testing.assert_close(lse, (q @ k.T).logsumexp(-1))
