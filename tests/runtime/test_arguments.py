"""What a program takes, and how it refuses the rest."""

import pytest
import torch
from programs import by_hand, matmul, scaled_sum
from support import assert_exact, device_for, integers, meta

import fuser
from fuser import InputError, ParallelType, ops

x = torch.ones(4, 8, dtype=torch.float16)
unaligned = torch.frombuffer(bytearray(80), dtype=torch.float16, offset=1, count=32).view(4, 8)

REFUSALS = {
    "count": ((x, x), r"takes 3 arguments \(x, y, scale\), but got 2"),
    "array": ((x, x.numpy(), 1.0), "y must be a torch.Tensor, not ndarray"),
    "number": ((2.0, x, 1.0), "x must be a torch.Tensor, not float"),
    "scalar": ((x, x, torch.tensor(1.0)), "scale is a torch.float32 scalar: pass a Python number"),
    "dtype": ((x, x.float(), 1.0), "y must be torch.float16, not torch.float32"),
    "rank": ((x[0], x, 1.0), r"x must have 2 dimensions, but its shape is \[8\]"),
    "extent": ((x, x[:3], 1.0), r"y has shape \[3, 8\].* dimension 0 must be x.shape\[0\] = 4"),
    "devices": ((x, x.to("meta"), 1.0), "y is on meta, but x is on cpu"),
    "sparse": ((x.to_sparse(), x, 1.0), "x is sparse or nested"),
    "negated": ((x, torch._neg_view(x), 1.0), "y is a lazily negated view"),
    "split_element": ((unaligned, x, 1.0), "x starts in the middle of an element"),
    "too_long": ((x[:1, :1].expand(2**31, 1), x, 1.0), "x has shape .* at most 2147418112"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_names_the_argument(name):
    inputs, words = REFUSALS[name]
    program = fuser.compile(scaled_sum())
    program(x, x, 1.0)  # a warm program is no less strict
    with pytest.raises(InputError, match=words):
        program(*inputs)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensor_without_memory():
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    with pytest.raises(InputError, match="x is a FakeTensor with no memory"):
        fuser.compile(scaled_sum())(fake, x, 1.0)


def test_integer_scalar_must_fit_at_every_call():
    fusion = fuser.Fusion()
    fusion.output(fusion.input([None], torch.int32) + fusion.scalar(torch.int32, "shift"))
    program, values = fuser.compile(fusion), integers(5, dtype=torch.int32)
    assert_exact(program(values, -7), values - 7)
    with pytest.raises(InputError, match=r"shift is 2147483648, but torch\.int32 holds"):
        program(values, 2**31)
    with pytest.raises(InputError, match="pass a Python int, not float"):
        program(values, 1.5)


def test_extents_of_a_view_are_checked():
    fusion = fuser.Fusion()
    t = fusion.input([None, None], torch.float16, "t")
    fusion.output(ops.view(t, [-1, 3]) + 1)
    program = fuser.compile(fusion)
    with pytest.raises(InputError, match=r"elements in a view of t: the extents .* = 32 and"):
        program(x)
    with pytest.raises(InputError, match=r"at most 2147418112, but a view has"):
        program.kernels(meta(3 * 2**16, 2**16))


def test_view_cannot_infer_from_an_empty_dimension():
    fusion = fuser.Fusion()
    t, u = fusion.input([None], torch.float16), fusion.input([None], torch.float16)
    fusion.output(ops.view(t, [-1, u.shape[0]]) + u)
    with pytest.raises(InputError, match="divides by an empty dimension"):
        fuser.compile(fusion)(x[0, :0], x[0, :0])


def test_bound_of_a_schedule_is_checked():
    fusion = by_hand()
    fusion["out"].bound(0, 3)
    with pytest.raises(InputError, match=r"at most 3 elements, but x.shape\[0\] = 4"):
        fuser.compile(fusion)(x.float())


def test_grid_limit():
    program = fuser.compile(by_hand(ParallelType.BIDy))
    with pytest.raises(InputError, match=r"70000 blocks along BIDy .* at most 65535"):
        program(integers(70_000, 1, dtype=torch.float32))


def test_emulator_refuses_large_work_at_once():
    large = torch.ones(1, 1, dtype=torch.float16).expand(2**18, 2**18)
    with pytest.raises(fuser.EmulationError, match=r"limit is [\d,]+ warp instructions.*GPU"):
        fuser.compile(scaled_sum())(large, large, 1.0)


def test_emulator_refuses_a_long_serial_loop_at_once():
    fusion = fuser.Fusion()
    fusion.output(doubled := fusion.input([None, None], torch.float32) * 2)
    doubled.split(1, 4)  # scheduled, and so left on one thread
    with pytest.raises(fuser.EmulationError, match=r"steps for a block.*more threads"):
        fuser.compile(fusion)(torch.ones(1000, 1000))


def test_compile_refusals(monkeypatch):
    with pytest.raises(fuser.DefinitionError, match="takes a Fusion, not function"):
        fuser.compile(scaled_sum)
    with pytest.raises(fuser.DefinitionError, match="no outputs"):
        fuser.compile(fuser.Fusion())
    with pytest.raises(InputError, match=r"arch='sm_91' is not a target.*sm_90a"):
        fuser.compile(scaled_sum(), arch="sm_91")
    monkeypatch.setenv("FUSER_ARCH", "hopper")
    with pytest.raises(InputError, match="FUSER_ARCH='hopper' is not a target"):
        fuser.compile(scaled_sum())(x, x, 1.0)


def test_an_argument_given_twice_gets_both_gradients():
    weight = integers(4, 8).requires_grad_()
    program = fuser.compile(scaled_sum())
    program(weight, weight, 2.0).sum().backward()
    assert_exact(weight.grad, torch.full_like(weight, 3))
    with torch.no_grad():
        assert not program(weight, weight, 2.0).requires_grad


LAYOUTS = {
    "transposed": lambda: integers(72, 40).T,
    "sliced": lambda: integers(80, 150)[::2, 3:147:2],
    "expanded": lambda: integers(1, 72).expand(40, 72),
    "unaligned": lambda: integers(40 * 72 + 1)[1:].view(40, 72),
    "overlapping": lambda: integers(111).unfold(0, 72, 1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_dense_result(name):
    odd, dense, right = LAYOUTS[name](), integers(40, 72), integers(72, 24)
    add, multiply = fuser.compile(scaled_sum()), fuser.compile(matmul())
    for left in (dense, odd):
        assert_exact(add(left, dense, 2.0), 2 * left + dense)
        assert_exact(multiply(left, right), left.float() @ right.float())


def test_size_zero():
    program = fuser.compile(matmul())
    assert_exact(program(integers(4, 0), integers(0, 5)), torch.zeros(4, 5))
    with fuser.record() as launched:
        assert program(integers(0, 8), integers(8, 5)).shape == (0, 5)
    assert launched == []


def test_sum_of_more_than_32_bits_of_elements_counts_in_64():
    fusion = fuser.Fusion()
    fusion.output(ops.sum(fusion.input([None, None], torch.int32), [0, 1]))
    program, one = fuser.compile(fusion), torch.ones(1, 1, dtype=torch.int32, device=device_for())
    ones = one.expand(2**18, 2**17)
    assert "u64(" in program.kernels(ones)[0].cuda
    assert not ones.is_cuda or program(ones).item() == 2**35


def test_offsets_past_32_bits():
    # Only the pages that are touched take memory.
    room = torch.empty(2**31 + 64, dtype=torch.float16, device=device_for())
    rows = room.as_strided((3, 64), (2**30, 1))
    rows.copy_(torch.arange(1, 4).view(3, 1))
    ones = torch.ones(64, 8, dtype=torch.float16, device=rows.device)
    assert fuser.compile(matmul())(rows, ones)[:, 0].tolist() == [64, 128, 192]
    assert fuser.compile(scaled_sum())(rows, rows, 1.0)[:, -1].tolist() == [2, 4, 6]
