"""Norms and softmaxes of a product's rows, which the blocks of a cluster hold between them."""

import pytest
import support
import torch
from torch.nn import functional

import fuser
from fuser import ParallelType, ops


def post_norm(space, x, w, r, g):
    z = space.linear(x, w, g) + r
    return space.layer_norm(z) * g


def norm_and_its_input(space, x, w, r, g):
    z = space.linear(x, w) + r
    mean = space.mean(z * z, -1, keepdim=True)
    return z, z * space.rsqrt(mean + 1e-6) * g, mean


def softmax(space, x, w, r, g):
    return space.softmax(space.linear(x, w, g), -1)


def log_softmax(space, x, w, r, g):
    z = space.linear(x, w) - r
    return z - space.logsumexp(z, -1, keepdim=True)


def above_the_mean(space, x, w, r, g):
    z = space.linear(x, w)
    return space.where(space.sum(space.cast(z > 1, torch.int64), -1, keepdim=True) > 60, r, z)


def norms_gradient(space, x, w, r, g):
    z = space.linear(x, w) * g
    return z - space.mean(z, -1, keepdim=True) - r * space.mean(z * r, -1, keepdim=True)


class InTorch:
    linear, cast = staticmethod(functional.linear), staticmethod(torch.Tensor.to)
    layer_norm = staticmethod(lambda x: functional.layer_norm(x, x.shape[-1:]))

    def __getattr__(self, name):
        return getattr(torch, name)


def program_of(layer, shapes, arch="sm_90a"):
    fusion = fuser.Fusion()
    results = layer(ops, *(fusion.input(shape, torch.float16) for shape in shapes))
    for result in results if isinstance(results, tuple) else [results]:
        fusion.output(ops.cast(result, torch.float16))
    return fuser.compile(fusion, arch=arch)


def shapes_of(rows, columns, depth):
    return [[*rows, depth], [columns, depth], [*rows, columns], [columns]]


@pytest.mark.parametrize(
    ("layer", "rows", "columns", "is_symbolic"),
    [
        (post_norm, [300], 384, False),
        (post_norm, [2, 70], 328, True),
        (norm_and_its_input, [130], 520, False),
        (softmax, [200], 1001, False),
        (log_softmax, [65], 640, True),
        (norms_gradient, [140], 512, False),
        (above_the_mean, [40], 400, False),
    ],
)
def test_a_row_in_several_blocks_is_right(layer, rows, columns, is_symbolic):
    shapes = shapes_of(rows, columns, 136)
    program = program_of(layer, [[None] * len(x) for x in shapes] if is_symbolic else shapes)
    x, w, r, g = (support.integers(*shape, device=support.device_for("sm_90a")) for shape in shapes)
    with fuser.record() as launched:
        actual = program(x, w / 32, r, g)
    assert len(launched) == 1 and "st.async" in launched[0].ptx
    expected = layer(InTorch(), *(each.double() for each in (x, w / 32, r, g)))
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("layer", [post_norm, norm_and_its_input, log_softmax, norms_gradient])
@pytest.mark.parametrize("columns", [512, 768, 1024])
def test_a_shallow_product_and_its_norm_are_one_kernel_that_spills_nothing(layer, columns):
    shapes = shapes_of([32768], columns, columns)
    program, inputs = program_of(layer, shapes), [support.meta(*shape) for shape in shapes]
    (kernel,) = program.kernels(*inputs)
    assert kernel.spill_bytes == 0 and program.plan(*inputs).scratch_bytes == 0


@pytest.mark.parametrize("columns", [384, 768, 1280])
def test_symbolic_columns_leave_no_block_idle(columns):
    shapes = shapes_of([32768], columns, 256)
    program = program_of(softmax, [[None] * len(shape) for shape in shapes])
    (kernel,) = program.plan(*(support.meta(*shape) for shape in shapes)).kernels
    assert kernel.config.tile[1] * (kernel.config.cluster - 1) < columns


def test_past_a_cluster_only_the_rounded_product_is_stored_beside_both_results():
    def norm_then_input(space, x, w, r, g):
        z = space.cast(space.linear(x, w), torch.float16) + r
        return space.layer_norm(z), z

    shapes = shapes_of([8192], 4096, 1024)
    plan = program_of(norm_then_input, shapes).plan(*(support.meta(*shape) for shape in shapes))
    assert plan.scratch_bytes <= 2 * 8192 * 4096


@pytest.mark.parametrize("blocks", [2, 5])
def test_by_hand_every_block_of_a_cluster_gets_the_sum(blocks):
    fusion = fuser.Fusion()
    x = fusion.input([None, 64 * blocks], torch.float32)
    total = ops.sum(x, 1, keepdim=True)
    fusion.output(y := x - total)
    y.split(1, 64)
    y.propagate(parallel=False)
    for tensor in fusion.tensors:
        if not tensor.is_input and len(tensor.axes) == 3:
            for number, kind in enumerate(["Persistent", "Cluster", "TIDx"]):
                tensor.axis(number).parallelize(ParallelType[kind])
    x.compute_at(y, 1)
    values = support.integers(
        9, 64 * blocks, dtype=torch.float32, device=support.device_for("sm_90a")
    )
    actual = fuser.compile(fusion, arch="sm_90a")(values)
    support.assert_exact(actual, values - values.sum(1, keepdim=True))
