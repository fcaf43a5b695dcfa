import re

import pytest
import torch
from support import assert_exact, integers, meta

import fuser
from fuser import ParallelType, ops
from fuser.codegen.header import helpers


def kernel_of(fusion, *shapes):
    (kernel,) = fuser.compile(fusion).kernels(*(meta(*shape) for shape in shapes))
    return kernel


def layer(name=None):
    fusion = fuser.Fusion(name)
    x = fusion.input([None, 64], torch.float16, "tokens")
    w = fusion.input([64, 64], torch.float16, "W1")
    hidden = ops.gelu(ops.linear(x, w)).named("hidden")
    fusion.output((hidden * 2).named("doubled"))
    return fusion


def test_a_kernel_is_named_after_its_fusion_or_its_main_operations():
    assert kernel_of(layer(), (8, 64), (64, 64)).name == "fuser_linear_gelu"
    assert kernel_of(layer("up.proj [3]"), (8, 64), (64, 64)).name == "fuser_up_proj_3"
    fusion = fuser.Fusion()
    fusion.output(fusion.input([None], torch.float16) * 2 + 1)
    assert kernel_of(fusion, (8,)).name == "fuser_mul_add"


def test_the_kernels_of_one_fusion_have_different_names():
    fusion = fuser.Fusion("block")
    x = fusion.input([None, None], torch.float16)
    fusion.output(ops.layer_norm(ops.softmax(x, 0)))
    names = [kernel.name for kernel in fuser.compile(fusion).kernels(meta(4096, 4096))]
    assert len(set(names)) == len(names) > 1
    assert all(name.startswith("fuser_block_") for name in names)


def test_tensors_keep_the_names_that_the_user_gave():
    cuda = kernel_of(layer(), (8, 64), (64, 64)).cuda
    assert "// Computes doubled from tokens, W1." in cuda
    assert re.search(r"float hidden\b", cuda)


def test_the_users_name_displaces_an_automatic_one():
    fusion = fuser.Fusion()
    inner = ops.softmax(fusion.input([4], torch.float32), 0)
    assert inner.name == "softmax"
    outer = ops.cast(inner, torch.float16).named("softmax")
    assert (fusion["softmax"], inner.name) == (outer, "softmax2")
    with pytest.raises(fuser.DefinitionError, match="already has a tensor named 'softmax'"):
        inner.named("softmax")


@pytest.mark.parametrize("name", [3, ""])
def test_a_fusions_name_is_text(name):
    with pytest.raises(fuser.DefinitionError, match="A fusion's name is a non-empty string"):
        fuser.Fusion(name)


def test_no_name_can_clash_with_c_or_with_ours():
    names = [*helpers(), "class", "float", "NULL", "threadIdx", "cudaStreamDefault", "assert"]
    names += ["thread", "tx", "shared", "shared_at", "blocks", "i", "j", "peer", "step", "uint4"]
    names += ["fabsf", "logf", "x", "x_", "x_2", "x y", "x_y", "x_size0", "total_parts", "9", "π"]
    names += ["*/ #error", "a\\\nb", "__global__"]
    fusion = fuser.Fusion("\n#error */")
    value = fusion.input([None, 64], torch.float32, "first")
    for name in names:
        value = ops.abs(value - 1).named(name)
    total = ops.sum(value, 1).named("total")
    fusion.output(total)
    total.axis(1).parallelize(ParallelType.TIDx)
    fusion["first"].compute_at(total, 2)
    x = integers(3, 64, dtype=torch.float32) + len(names) + 3
    assert_exact(fuser.compile(fusion)(x), (x - len(names)).sum(1))


def test_kernels_with_the_same_names_do_not_share_what_is_known_of_them():
    for dtype in (torch.uint8, torch.int32):  # no uint8 is negative
        fusion = fuser.Fusion()
        fusion.output(ops.where(fusion.input([4], dtype, "x") < 0, 1.0, 2.0))
        fusion.outputs[0].split(0, 2)
        x = (integers(4, dtype=torch.int32) - 4).to(dtype)
        assert_exact(fuser.compile(fusion)(x), torch.where(x < 0, 1.0, 2.0))
