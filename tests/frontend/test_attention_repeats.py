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
