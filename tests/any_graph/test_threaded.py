"""Pointwise operations, reductions and normalisations, each as one kernel."""

import pytest
import support
import torch
from graphs import check, define
from support import HAS_GPU, assert_exact, integers, meta, random

import fuser
from fuser import ops

f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
both_extents = pytest.mark.parametrize("symbolic", [True, False], ids=["symbolic", "fixed"])

POINTWISE = {
    "broadcast": (lambda o, x, b, c: o.relu(x + b) * c, [(37, 72), (72,), (37, 1)]),
    "odd": (lambda o, x, b: x * b - x, [(5, 3, 67), (3, 1)]),
    "narrow": (lambda o, x, b: x + b, [(700, 3), (3,)]),
    "narrow_with_reuse": (lambda o, x, b: (x * (c := b + 1) + c, x - b), [(700, 9), (9,)]),
    "no_dimensions": (lambda o, x, y: x * y + 1, [(), ()]),
    "only_ones": (lambda o, x, y: x * y, [(1, 1), (1,)]),
    "outer_product": (lambda o, a, b: (a + 1) * (b - 1), [(19, 1), (1, 40)]),
    "several_outputs": (lambda o, x, y: (t := x + y, t * x, x), [(9, 24), (9, 24)]),
    "own_transpose": (lambda o, x: x + 2 * o.permute(x, [1, 0]), [(70, 70)]),
    "permuted_result": (lambda o, x: o.permute(x * 2, [2, 0, 1]), [(3, 66, 72)]),
    "view_of_input": (lambda o, x: o.view(x, [-1, 6]) + 1, [(10, 18)]),
    "view_of_result": (lambda o, x, b: o.view(x * b, [-1, 6]), [(10, 18), (18,)]),
    "slices": (lambda o, x: o.slice(x, 1, 0, 24, 2) * o.slice(x, 1, 5, 17), [(10, 24)]),
    "slice_that_broadcasts": (lambda o, x: x - o.slice(o.view(x, [6, 8]), 1, 2, 3), [(6, 8)]),
    "just_a_slice": (lambda o, x: o.slice(x, 0, 1, None, 3), [(10, 24)]),
    "iota": (lambda o, x: o.where(o.iota(x, 0) >= o.iota(x, 1), x, o.size(x, 0)), [(21, 30)]),
}


@both_extents
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, symbolic):
    function, shapes = POINTWISE[name]
    inputs = [integers(*shape) for shape in shapes]
    assert len(check(function, *inputs, symbolic=symbolic, exact=True)) == 1


def test_mixed_types_and_scalars():
    def function(o, x, q, mask, scale, shift):
        return o.cast(o.where(mask, x * scale, q + shift), bf16), q * 2

    x, q = integers(9, 40, dtype=f32), integers(9, 40, dtype=torch.int8)
    assert len(check(function, x, q, integers(40) > 0, 0.5, 3, exact=True)) == 1


def test_gather_at_index_arithmetic():
    def function(o, table, rows):
        return o.gather(table, [rows + 3, o.iota(table, 1)]) * 2

    rows = integers(11, 1, dtype=torch.int32)
    assert len(check(function, integers(7, 20), rows, exact=True)) == 1


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((33, 200), [1]),
        ((3, 2056), [1]),
        ((130, 5), [1]),
        ((200, 33), [0]),
        ((4, 300), [0]),
        ((900, 3), [0]),
        ((5, 40, 24), [1]),
        ((6, 5, 24), [0, 2]),
        ((37, 41), [0, 1]),
        ((5, 1), [1]),
    ],
    ids=str,
)
@both_extents
def test_reductions(shape, axes, symbolic):
    def function(o, x):
        return o.sum(o.cast(x, f32), axes), o.max(x - 4, axes)

    assert len(check(function, integers(*shape), symbolic=symbolic, exact=True)) == 1


@pytest.mark.parametrize(("shape", "axis"), [((140_000,), 0), ((3000, 16), 0)], ids=str)
def test_few_long_rows_are_shared_among_blocks(shape, axis):
    (kernel,) = check(lambda o, x: o.sum(x, axis) * 2, integers(*shape, dtype=f32), exact=True)
    assert "BIDy" in kernel.schedule


def test_reduction_of_a_transposed_input_and_of_integers():
    check(lambda o, x: o.sum(x, 1), integers(50, 70, dtype=torch.int32).T, exact=True)
    check(lambda o, x: o.sum(x > 0, 0, keepdim=True), integers(50, 70).T, exact=True)


def test_sum_of_nothing_is_zero():
    check(lambda o, x: o.sum(x, 1) + 1, integers(4, 0), exact=True)


def test_product_that_is_no_matmul():
    def function(o, a, b):
        return o.fused_multiply_sum(a, b, [1])

    assert len(check(function, integers(20, 75), integers(20, 75), exact=True)) == 1


NORMALISATIONS = {
    "softmax": lambda o, x, w: o.softmax(x * w, -1),
    "layer_norm": lambda o, x, w: o.layer_norm(x, w, w),
    "residual_rms_norm": lambda o, x, w: (h := x + w, o.rms_norm(h, w), o.mean(h, -1)),
    "down_the_columns": lambda o, x, w: o.softmax(x + w, 0),
    "logsumexp": lambda o, x, w: o.logsumexp(x, 1),
}


@pytest.mark.parametrize("name", NORMALISATIONS)
@pytest.mark.parametrize(
    ("shape", "symbolic"), [((9, 25), True), ((5, 1160), True), ((6, 768), False)], ids=str
)
def test_normalisations(name, shape, symbolic):
    x, w = random(*shape), random(shape[1])
    assert len(check(NORMALISATIONS[name], x, w, symbolic=symbolic)) == 1


def test_normalisation_over_two_dimensions():
    def function(o, x, w):
        return (x * w - o.max(x * w, [1, 2], keepdim=True)) * w

    assert len(check(function, integers(3, 5, 40), integers(5, 1), exact=True)) == 1


def test_row_too_long_for_registers_is_read_again(monkeypatch):
    monkeypatch.setattr("fuser.scheduler.dividing.MOST_PARTS", 0)
    (kernel,) = check(lambda o, x: o.softmax(x, 1), random(2, 33_000, dtype=f32))
    assert "duplicate" in kernel.schedule and kernel.spill_bytes == 0


@pytest.mark.parametrize("length", [1024, 4096, 16384, 32768])
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_rows_stay_in_registers_and_move_in_16_bytes(name, length):
    inputs = meta(4096, length, dtype=bf16), meta(length, dtype=bf16)
    (kernel,) = fuser.compile(define(NORMALISATIONS[name], inputs)).kernels(*inputs)
    accesses = [x for x in kernel.ptx.split() if x.startswith(("ld.global", "st.global"))]
    assert accesses and all(".v4." in x or ".v2.b64" in x or ".v2.u64" in x for x in accesses)
    assert kernel.spill_bytes == 0 and ".local" not in kernel.ptx


def test_lengths_compile_a_handful_of_times():
    fusion = define(lambda o, x: o.softmax(x, 1), [meta(8, 8)])
    program = fuser.compile(fusion)
    lengths = [1, 2, 3, 8, 31, 100, 129, 256, 777, 1000, 1500, 1999, 2000]
    assert len({program.kernels(meta(rows, 64))[0].cuda for rows in lengths}) == 1
    assert len({program.kernels(meta(64, 8 * -(-n // 8)))[0].cuda for n in lengths}) == 5


def test_schedule_replays_on_the_users_fusion():
    x, w = integers(6, 100), integers(100)
    fusion = define(lambda o, x, w: x * w - ops.max(x, 1, keepdim=True), [x, w])
    (automatic,) = fuser.compile(fusion).kernels(x, w)
    script = {}
    exec(automatic.schedule, script)
    script["schedule"](fusion)
    program = fuser.compile(fusion)
    assert program.kernels(x, w)[0].cuda == automatic.cuda
    assert_exact(program(x, w), x * w - x.amax(1, keepdim=True))


def test_reductions_across_blocks_that_meet_are_finished_by_one_block():
    """With a count of arrivals for each, a GPU may have no block that is last at both."""
    fusion = fuser.Fusion()
    x = fusion.input([None, 8], f32)
    fusion.output(ops.sum(x * x, 0) - ops.max(x, 0) * ops.sum(x, 0))
    program, values = fuser.compile(fusion), integers(1 << (20 if HAS_GPU else 14), 8, dtype=f32)
    expected = (values * values).sum(0) - values.amax(0) * values.sum(0)
    with fuser.record() as launched:
        for sign in [1, -1] * (100 if HAS_GPU else 1):  # so that a stale result is a wrong one
            assert_exact(program(values * sign), expected + (1 - sign) * 3 * values.sum(0))
    assert launched[0].cuda.count("= arrives_last_of(") == 1


def test_a_row_read_both_inside_and_after_a_reduction_across_blocks():
    def function(o, x, row):
        return o.maximum(o.sum(x * row, 0, keepdim=True), -row)

    x, row = integers(300000 if HAS_GPU else 40000, 8, dtype=f32), integers(1, 8, dtype=f32)
    (kernel,) = check(function, x, row, exact=True)
    assert "arrives_last" in kernel.cuda


@both_extents
@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0)], ids=str)
def test_rows_that_lie_across_memory_are_normalised(order, symbolic):
    def function(o, x):
        return o.layer_norm(o.permute(x, order))

    assert len(check(function, random(72, 2, 70, dtype=f32), symbolic=symbolic)) == 1


def test_two_long_rows_are_not_both_kept_in_registers():
    def function(o, x, y):
        return o.sum(o.softmax(x, -1) * o.softmax(y, -1), -1)

    inputs = meta(2048, 32000, dtype=f32), meta(2048, 32000, dtype=f32)
    program = fuser.compile(define(function, inputs, symbolic=False), arch="sm_90a")
    assert not any(kernel.spill_bytes for kernel in program.kernels(*inputs))


@pytest.mark.parametrize("length", [17, 150, 257, 516])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y[0] * x[:, :1],
        lambda x, y: x + y,
        lambda x, y: x - x.amax(-1, keepdim=True),
        lambda x, y: (x * y).sum(0),
    ],
)
def test_rows_that_no_vector_divides_are_dealt_out_to_neighbouring_lanes(function, length):
    x, y = support.integers(67, length), support.integers(length, 67).T
    fused = fuser.fuse(function)
    support.assert_exact(fused(x, y), function(x, y))
    assert length % fused.plan(x, y).kernels[0].config.vector == 0


def accesses_of(function, *inputs):
    program = fuser.compile(define(function, inputs, symbolic=False), arch="sm_90a")
    (kernel,) = program.kernels(*inputs)
    return [x for x in kernel.ptx.split() if x.startswith(("ld.global", "st.global"))]


def test_a_thread_stores_several_vectors_of_an_outer_product():
    accesses = accesses_of(lambda o, a, b: a * b, meta(14336, 1), meta(4096))
    assert sum(x.startswith("st.global.v4") for x in accesses) == 4


def test_a_kept_dimension_of_length_one_does_not_narrow_the_stores():
    def function(o, x):
        return o.broadcast(o.sum(x, 1), [False, True, False, True])

    assert all(".v4." in x for x in accesses_of(function, meta(8192, 8, 1024)))
    check(function, integers(3, 8, 24), exact=True)


def test_neighbouring_lanes_add_to_neighbouring_elements_of_a_table():
    table, rows = meta(50000, 768).requires_grad_(), meta(16384, dtype=torch.int64)
    plan = fuser.fuse(lambda table, rows: table[rows], arch="sm_90a").backward_plan(table, rows)
    assert plan.kernels[0].config.vector == 1


def test_narrow_vectors_that_are_summed_down_share_their_rows_address():
    x = meta(8, 250, 60, 1032)[..., :1025]
    program = fuser.compile(define(lambda o, x: o.sum(x, [0, 1, 2]), [x], False), arch="sm_90a")
    (kernel,) = program.kernels(x)
    assert kernel.ptx.count("mul.hi") + kernel.ptx.count("mul.wide") < kernel.ptx.count("ld.global")
    assert "_partial[8]" in kernel.cuda and kernel.spill_bytes == 0


@both_extents
@pytest.mark.parametrize(("shape", "axes"), [((5, 21, 301), [0, 1]), ((2, 70, 258), [1])], ids=str)
def test_sums_down_rows_of_odd_length(shape, axes, symbolic):
    def function(o, x, row, column):
        return (y := x * row + column), o.sum(o.cast(y, f32), axes)

    inputs = integers(*shape), integers(shape[-1]), integers(*shape[:-1], 1)
    program = fuser.compile(fusion := define(function, inputs, symbolic))
    y, total = fuser.compile(fusion, plan=program.plan(*inputs).with_kernel(0, split=2))(*inputs)
    assert_exact(y, inputs[0] * inputs[1] + inputs[2])
    assert_exact(total, y.double().sum(axes).float())


def test_elements_that_lie_a_little_apart_go_to_neighbouring_lanes():
    x, fused = meta(8192, 2048), fuser.fuse(lambda a, b: a * b, arch="sm_90a")
    assert fused.plan(x[:, ::2], x[:, 1::2]).kernels[0].config.vector == 1
    assert fused.plan(x[:, :1024], x[:, 1024:]).kernels[0].config.vector == 8


def two_views_of_a_column(o, x, y, column):
    shared = column + 1
    return o.view(x * shared, [6, 3]) + y * o.view(shared, [6, 1])


WITH_UNITS = {
    "kept": (lambda o, x: o.view(o.sum(x, 1), [4]) * 2, [(1, 17, 4)]),
    "only_kept": (lambda o, x, y: (x * 2, o.sum(o.view(x * y, [16, 1]), 0)), [(16,), (16,)]),
    "standing_for_others": (two_views_of_a_column, [(6, 1, 3), (6, 3), (6, 1, 1)]),
}


@pytest.mark.parametrize("name", WITH_UNITS)
def test_dimensions_of_length_1_cost_no_second_kernel(name, monkeypatch):
    monkeypatch.setattr("fuser.scheduler.planning.Refusal.__init__", pytest.fail)
    function, shapes = WITH_UNITS[name]
    inputs = [integers(*shape, dtype=f32) for shape in shapes]
    assert len(check(function, *inputs, symbolic=False, exact=True)) == 1
