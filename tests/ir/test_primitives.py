"""How each primitive numbers the axes. A schedule written for nvFuser relies on all of it."""

import pytest
import torch
from architectures.steps import matmul_fusion, pick
from ir.notation import loops

import fuser
from fuser import MemoryType, MmaLayout, MmaMacro, MmaOptions, Operand, ParallelType, ops
from fuser.ir.index.expr import expr
from fuser.ir.primitives.script import schedule_text
from fuser.language.handles import graph_of, node_of


def product(m=200, n=96, k=64):
    return pick(matmul_fusion(MmaLayout.TN, m, n, k), "a a_wide b b_wide c")


def pointwise(*shape):
    fusion = fuser.Fusion()
    x = fusion.input(shape, torch.float32)
    middle = ops.exp(x)
    fusion.output(middle + 1)
    return x, middle, fusion.outputs[0]


def test_only_a_reduction_itself_has_its_axes():
    *_, c = product()
    assert (loops(c), loops(c * 2), c.shape) == ("200 96 r64", "200 96", (200, 96))


def test_split_rounds_up_and_keeps_the_kind():
    _, a_wide, *_, c = product()
    c.split(0, 64)
    c.split(-1, 3, inner=False)
    a_wide.split(1, 128)
    assert (loops(c), loops(a_wide)) == ("4 64 96 r3 r22", "200 b1 b128 64")


def test_a_broadcast_merges_into_an_iteration():
    _, a_wide, *_ = product()
    a_wide.split(1, 4)
    a_wide.merge(-2)
    assert loops(a_wide) == "200 b1 256"


@pytest.mark.parametrize(
    ("moves", "expected"),
    [({0: -1}, "3 4 5 2"), ({-3: -2, -2: -1, -1: -4}, "5 2 3 4"), ({1: 2, 2: 1}, "2 4 3 5")],
)
def test_reorder_fills_the_free_places_in_order(moves, expected):
    *_, out = pointwise(2, 3, 4, 5)
    out.reorder(moves)
    assert loops(out) == expected


def test_swizzle_changes_no_loop():
    _, middle, _ = pointwise(4, 3, 4)
    middle.swizzle(fuser.Swizzle.XOR, 0, 2)
    assert loops(middle) == "4 3 4"


def test_cache_after_is_unscheduled_and_takes_every_use():
    fusion = fuser.Fusion()
    total = ops.sum(fusion.input([6, 8], torch.float32), [1])
    fusion.output(total * total + total)
    readers = total.consumers
    total.split(0, 2)
    cache = total.cache_after()
    assert (loops(cache), total.consumers, cache.consumers) == ("6", [cache], readers)


def test_cache_before_takes_the_definition_and_the_reduction():
    _, a_wide, _, b_wide, c = product()
    c.split(0, 8)
    cache = c.cache_before()
    assert (loops(cache), loops(c)) == ("25 8 96 r64", "25 8 96")
    assert (cache.producers, c.producers) == ([a_wide, b_wide], [cache])
    assert (node_of(cache).memory, node_of(c).memory) == (MemoryType.Local, MemoryType.Global)


def test_rfactor_takes_the_mma_and_starts_at_position_0():
    *_, c = product()
    c.configure_mma(MmaMacro.Ampere_16_8_16)
    total = c.cache_before()
    total.compute_at(c, 1)
    total.split(-1, 16)
    partial = total.rfactor([-1])
    assert (loops(partial), loops(total)) == ("200 96 4 r16", "200 / 96 r4")
    assert (node_of(partial).operation.macro, node_of(total).operation.macro) == (
        MmaMacro.Ampere_16_8_16,
        None,
    )


@pytest.mark.parametrize(
    ("position", "expected"), [(-1, "2 3 4 5 /"), (-4, "2 / 3 4 5"), (2, "2 3 / 4 5")]
)
def test_negative_positions_count_the_places_between_axes(position, expected):
    _, middle, _ = pointwise(2, 3, 4, 5)
    middle.inline_at(position)
    assert loops(middle) == expected


def test_a_position_never_decreases():
    _, middle, out = pointwise(2, 3, 4)
    middle.compute_at(out, 2)
    middle.compute_at(out, 1)
    assert loops(middle) == "2 3 / 4"


def test_compute_at_from_an_input_tiles_all_between_and_no_side_operand():
    a, a_wide, _, b_wide, c = product()
    accumulator = c.cache_before()
    c.split(0, 64)
    c.split(-1, 32)
    c.reorder({1: 2})
    a.compute_at(c, 2)
    assert loops(accumulator) == "4 3 / 64 32 r64"
    assert loops(a_wide) == "4 / b1 64 b32 64"  # it steps left over the trailing broadcast
    assert (node_of(a).position, loops(b_wide)) == (0, "b1 96 64")


def test_compute_at_copies_only_what_the_prefix_needs_and_no_parallel_type():
    _, middle, out = pointwise(64, 48, 10)
    middle.split(2, 5)
    out.split(0, 8)
    out.split(2, 16)
    out.axis(0).parallelize(ParallelType.BIDx)
    middle.compute_at(out, 1)
    assert loops(middle) == "8 / 8 48 2 5"


def test_compute_at_reaches_other_consumers_up_to_their_join():
    fusion = fuser.Fusion()
    x = ops.exp(fusion.input([12, 5], torch.float32))
    left, right = x + 1, x * 2
    join = left - right
    last = ops.neg(join)
    fusion.output(last)
    left.split(0, 4)
    x.compute_at(left, 1)
    assert [loops(t) for t in (x, left, right)] == ["3 / 4 5"] * 3
    assert (loops(join), loops(last)) == ("3 4 5", "12 5")


@pytest.mark.parametrize("rows", [5, None])
def test_compute_at_replays_through_a_view(rows):
    fusion = fuser.Fusion()
    x = ops.exp(fusion.input([rows, 11, 8], torch.float32))
    out = ops.view(x, [5, 88]) + 1
    fusion.output(out)
    out.split(1, 32)
    x.compute_at(out, 2)
    assert loops(x) == "5 3 / 32"


def test_a_primitive_that_raises_changes_nothing():
    a, a_wide, *_, c = product()
    accumulator = c.cache_before()
    accumulator.split(0, 8)
    a_wide.compute_at(accumulator, 1)
    c.split(0, 64)
    before = str(c.fusion), schedule_text(graph_of(c.fusion))
    with pytest.raises(fuser.ScheduleError):
        a.compute_at(c, 2)
    assert (str(c.fusion), schedule_text(graph_of(c.fusion))) == before


def test_a_copy_is_scheduled_apart_from_its_original():
    *_, c = product()
    c.fusion.copy()["c"].split(0, 8)
    assert loops(c) == "200 96 r64"


A8, A16, V = MmaMacro.Ampere_16_8_16, MmaMacro.Ampere_16_16_16, MmaMacro.Volta_16_16_4
TN, NT = MmaLayout.TN, MmaLayout.NT


def lane_bits(tensor, names):
    """Which bit of which dimension each bit of the lane number is, highest first."""
    (lane,) = (axis for axis, kind in node_of(tensor).parallel.items() if kind is ParallelType.TIDx)
    found = {}
    for dim, name in enumerate(names):
        for bit in range(node_of(tensor).space.dimensions[dim].extent.value.bit_length() - 1):
            index = [expr(2**bit * (other == dim)) for other in range(len(names))]
            found[node_of(tensor).space.value(lane, index).value] = f"{name}{bit}"
    return " ".join(found.get(2**bit, "_") for bit in reversed(range(5)))


@pytest.mark.parametrize(
    ("macro", "layout", "operand", "expected", "lanes"),
    [
        (V, TN, Operand.A, "32:x b16 4", "m2 m3 _ m1 m0"),
        (V, NT, Operand.A, "32:x b16 4", "m2 m3 _ k1 k0"),
        (V, TN, Operand.B, "b2 b8 32:x 4", "n2 _ n3 n1 n0"),
        (V, NT, Operand.B, "b2 b8 32:x 4", "n2 _ n3 k1 k0"),
        (V, TN, Operand.Accumulator, "32:x 2:m 2:m 2:m r4:m", "m2 m3 n3 n1 m0"),
        (A8, TN, Operand.A, "b8 32:x 8", "m2 m1 m0 k2 k1"),
        (A8, TN, Operand.B, "b16 32:x 4", "n2 n1 n0 k2 k1"),
        (A16, TN, Operand.B, "b16 32:x 8", "n2 n1 n0 k2 k1"),
        (A8, TN, Operand.Accumulator, "2:m 32:x 2:m r16:m", "m2 m1 m0 n2 n1"),
        (A16, TN, Operand.Accumulator, "2:m 2:m 32:x 2:m r16:m", "m2 m1 m0 n2 n1"),
    ],
)
def test_an_mma_swizzle_leaves_these_axes(macro, layout, operand, expected, lanes):
    _, a_wide, _, b_wide, c = product(*macro.shape)
    tensor = {Operand.A: a_wide, Operand.B: b_wide, Operand.Accumulator: c}[operand]
    if operand is not Operand.Accumulator:  # as after inlining into the product's tile
        unused = 1 if operand is Operand.A else 0
        tensor.split(unused, macro.shape[unused])
        tensor.reorder({unused: 0})
        if macro is not V and operand is Operand.A:
            tensor.reorder({-2: -3})
    tensor.apply_mma_swizzle(MmaOptions(macro, layout, operand))
    assert loops(tensor).removeprefix("b1 ") == expected
    assert lane_bits(tensor, "mnk") == lanes
