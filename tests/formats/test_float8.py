"""The FP8 types, apart from products."""

import pytest
import torch
from support import assert_exact, device_for

import fuser
from fuser import ops

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", FLOAT8)
def test_casts_round_to_even_saturate_and_keep_nan(dtype, arch):
    values = every_value(dtype).float()
    ties = (values[1:] + values[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    x = torch.cat([values, ties, *near, torch.tensor([1e9, -torch.inf, 1e-20])])
    fusion = fuser.Fusion()
    fusion.output(ops.cast(fusion.input([None], torch.float32), dtype))
    fusion.output(ops.cast(fusion.input([None], dtype), torch.float32))
    inputs = (t.to(device_for(arch)) for t in (x, every_value(dtype)))
    narrowed, widened = fuser.compile(fusion, arch=arch)(*inputs)
    greatest = torch.finfo(dtype).max
    assert_exact(narrowed.float(), x.clamp(-greatest, greatest).to(dtype).float())
    assert_exact(widened, values)


def test_arithmetic_widens_and_choices_keep_the_type():
    fusion = fuser.Fusion()
    x, scale = fusion.input([4, 16], FLOAT8[0]), fusion.input([4, 1], torch.bfloat16)
    for result in (x * 64, x * scale, ops.sum(x, 1), ops.where(x > 1, x, 0), ops.cat([x, x])):
        fusion.output(result)
    x = every_value(FLOAT8[0])[32:96].view(4, 16).to(device_for())
    results = fuser.compile(fusion)(x, torch.full((4, 1), 2.0).to(x.device, torch.bfloat16))
    wide = x.float()
    expected = wide * 64, (wide * 2).bfloat16(), wide.sum(1), wide.where(wide > 1, 0).to(x.dtype)
    for result, wanted in zip(results, (*expected, torch.cat([x, x])), strict=True):
        assert result.dtype is wanted.dtype
        assert_exact(result.float(), wanted.float())
