"""The backend takes products of every format, and fuser.matmul's scales can be traced."""

import torch
from backend.compiling import Compiled
from support import assert_exact, integers

import fuser

E4M3 = torch.float8_e4m3fn


def powers_of_two(*shape):
    return 2.0 ** integers(*shape, dtype=torch.float32, limit=1)


def test_scaled_mm_by_rows_with_its_epilogue():
    def layer(x, w, of_x, of_w):
        return torch._scaled_mm(x, w.T, of_x, of_w, out_dtype=torch.bfloat16).relu()

    x, w = integers(48, 64, dtype=E4M3), integers(32, 64, dtype=E4M3)
    of_x, of_w, compiled = powers_of_two(48, 1), powers_of_two(1, 32), Compiled(layer)
    assert_exact(compiled(x, w, of_x, of_w), (x.float() @ w.float().T * of_x * of_w).relu())
    (kernel,) = compiled.launched
    assert "e4m3_ss" in kernel.cuda


def test_int_mm_and_a_cast_to_fp8_that_rounds():
    def layer(x, w):
        return (torch._int_mm(x, w.T) * 0.3).to(E4M3).float()

    x, w = integers(48, 64, dtype=torch.int8), integers(32, 64, dtype=torch.int8)
    compiled = Compiled(layer)
    assert_exact(compiled(x, w), layer(x, w))
    assert len(compiled.launched) == 1


def test_a_scaled_matmul_is_part_of_one_graph():
    def layer(x, w, of_x):
        return fuser.matmul(x, w.T, scale_a=of_x) + 1

    x, w, of_x = integers(16, 256, dtype=E4M3), integers(16, 256, dtype=E4M3), powers_of_two(16, 2)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    of_x.requires_grad_()
    found, expected = (
        (y := each(x, w, of_x), *torch.autograd.grad(y.sum(), of_x)) for each in (compiled, layer)
    )
    torch.testing.assert_close(found, expected)
