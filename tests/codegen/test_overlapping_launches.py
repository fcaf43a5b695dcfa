"""A kernel that may start before earlier ones end touches no memory until they have."""

import re

import pytest
import torch

import fuser
from fuser import ops


def rows_by_index(x, w, index):
    return ops.gather(x, [index, ops.iota(x, 1)])


def masked_product(x, w, index):
    product = ops.linear(x, w)
    return ops.where(ops.iota(product, 1) < index, product, 0.0)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("define", [rows_by_index, masked_product])
def test_the_wait_comes_before_every_access(define, arch):
    inputs = [torch.empty(512, 512, dtype=torch.float16, device="meta") for _ in "xw"]
    inputs.append(torch.empty(1, 1, dtype=torch.int32, device="meta"))
    fusion = fuser.Fusion()
    fusion.output(define(*(fusion.input(x.shape, x.dtype) for x in inputs)))
    for kernel in fuser.compile(fusion, arch=arch).kernels(*inputs):
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom|red|cp)\.\S*global", kernel.ptx)
        assert first[0] == "griddepcontrol.wait"
