"""A repeated call skips its checks, but not what its addresses decide."""

import pytest
import support
import torch

import fuser


def test_only_the_addresses_of_a_repeated_call_may_differ():
    memory = torch.randn(16 * 64 + 8, device=support.device_for("sm_80")).half()
    for offset in (0, 8, 1, 0, 1):
        x = memory[offset : offset + 16 * 64].view(1, 1, 16, 64)
        expected = torch.nn.functional.scaled_dot_product_attention(*[x.float()] * 3)
        found = fuser.attention(x, x, x, arch="sm_80")
        torch.testing.assert_close(found.float(), expected, atol=5e-3, rtol=5e-3)
    with pytest.raises(fuser.InputError, match="negated"):
        fuser.attention(torch._neg_view(x), x, x, arch="sm_80")


def test_a_repeated_call_launches_at_once_on_its_own_tensors(monkeypatch):
    def check():
        a, b, out = (support.integers(*shape) for shape in [(2, 8, 16), (16, 16), (2, 8, 16)])
        support.assert_exact(fuser.matmul(a, b), a.float() @ b.float())
        assert fuser.matmul(a, b, out=out) is out
        support.assert_exact(out, a.float() @ b.float())

    check()
    monkeypatch.setattr("fuser.frontend.matmul.multiply", None)
    check()


def test_a_repeated_call_still_refuses_an_out_that_overlaps():
    room, b = support.integers(24, 16), support.integers(16, 16)
    fuser.matmul(room[:8], b, out=room[8:16])
    with pytest.raises(fuser.InputError, match="overlaps the argument a"):
        fuser.matmul(room[:8], b, out=room[4:12])


def test_a_repeated_call_follows_the_precision_and_scales_passed_by_value():
    a = support.integers(64, 64, dtype=torch.float32)
    with fuser.record() as launched:
        for precision in ("high", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            fuser.matmul(a, a)
    assert launched[0] is launched[1] is not launched[2]
    q = support.integers(1, 1, 16, 64)
    once, twice = (fuser.attention(q, q, q, value_scale=scale) for scale in (1.0, 2.0))
    torch.testing.assert_close(twice, 2 * once)


@pytest.mark.parametrize("batch", [1, 16])
def test_keys_that_grow_are_not_priced_at_each_step(batch, monkeypatch):
    def plan(length):
        q, keys = support.meta(batch, 32, 1, 128), support.meta(batch, 8, length, 128)
        return fuser.attention.plan(q, keys, keys, enable_gqa=True)

    first = plan(4097)
    monkeypatch.setattr("fuser.scheduler.planning.tiled_choices", None)
    assert plan(4150).kernels[0].config == first.kernels[0].config
