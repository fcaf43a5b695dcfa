"""A number, or a tensor of another type, meets a 16-bit tensor as it does in torch."""

import pytest
import support
import torch

import fuser
from fuser import ops
from fuser.ir.graph.numbers import nearest

HALF_TYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
VALUES = [0.1, -0.1, 0.3, 0.0, 1e-8, 2049.0, 257.0, 70001.0, 1e9, torch.inf]


def meetings(m, x, other):
    """Written once, for `m` as torch or as fuser.ops."""
    bound = other if m is ops or isinstance(other, torch.Tensor) else torch.tensor(other)
    results = [getattr(m, name)(x, other) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
    results += [m.minimum(x, bound) <= other, m.eq(m.maximum(x, bound), x)]
    return [*results, m.eq(m.where(x < 0, x, bound), x), m.eq(x % other, 0)]


def compiled(dtype, declare, *arguments):
    fusion = fuser.Fusion()
    x = fusion.input([None], dtype)
    for other in declare(fusion):
        for result in meetings(ops, x, other):
            fusion.output(result)
    device = support.device_for()
    given = (x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments)
    return [result.tolist() for result in fuser.compile(fusion)(*given)]


def in_torch(x, others):
    return [result.tolist() for other in others for result in meetings(torch, x, other)]


@HALF_TYPES
def test_numbers(dtype):
    x, numbers = torch.tensor(VALUES).to(dtype), [0.1, 1e-8, 2049, 1e9]
    assert compiled(dtype, lambda fusion: numbers, x) == in_torch(x, numbers)


@HALF_TYPES
def test_scalars_and_tensors_of_other_types(dtype):
    x = torch.tensor(VALUES).to(dtype)
    whole = torch.tensor([1, 1, 1, 1, 1, 2049, 257, 70001, 10**9, 2**40])

    def declare(fusion):
        scalars = [fusion.scalar(kind) for kind in (torch.float32, dtype, torch.int32)]
        return [*scalars, fusion.input([], torch.float32), fusion.input([None], torch.int64)]

    others = [0.1, 0.3, 2049, torch.tensor(0.1), whole]
    assert compiled(dtype, declare, x, *others) == in_torch(x, others)


def test_a_cut_between_kernels_changes_nothing():
    fusion = fuser.Fusion()
    x, limit = fusion.input([None, None], torch.float16), fusion.scalar(torch.float32)
    rows, columns = (ops.max(ops.clamp(x, max=0.1), dim, keepdim=True) for dim in (1, 0))
    fusion.output(ops.eq(rows, 0.1) & ops.eq(columns, limit) & ops.eq(rows, columns))
    program, x = fuser.compile(fusion), torch.eye(40).half().to(support.device_for())
    assert len(program.kernels(x, 0.1)) > 1
    assert program(x, 0.1).all()


def test_arithmetic_stays_in_float32():
    fusion = fuser.Fusion()
    x = fusion.input([None], torch.float16)
    fusion.output(x * 1e-8 * 1e8 + x / fusion.scalar(torch.int32) * 70000)
    x = support.integers(8)
    support.assert_exact(fuser.compile(fusion)(x, 70000), 2 * x)


@HALF_TYPES
def test_numbers_are_rounded_as_torch_rounds(dtype):
    numbers = torch.randn(2000) * 2.0 ** torch.randint(-140, 127, [2000])
    numbers = torch.cat(
        [numbers, torch.tensor([65519.0, 65520.0, 2049.0, 2051.0, 2.0**-25, 3.4e38])]
    )
    assert [nearest(x, dtype) for x in numbers.tolist()] == numbers.to(dtype).tolist()
