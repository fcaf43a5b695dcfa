"""A folded graph gives the same results from the same memory, in better tiles."""

import pytest
import torch
from graphs import TORCH, as_tuple, define
from support import assert_exact, integers, meta

import fuser
from fuser.ir.graph.operations import function_of
from fuser.language.handles import fusion_of, graph_of
from fuser.scheduler.call import layout_of
from fuser.scheduler.folding import Folding

HALF = torch.float16


def layouts_of(inputs):
    return [layout_of(x.shape, x.stride(), 0, x.dtype) for x in inputs]


def folded_shapes(function, *inputs, symbolic=True):
    """Of the inputs and the outputs, or None."""
    found = Folding(graph_of(define(function, inputs, symbolic))).fold(layouts_of(inputs))
    return found and [layout.shape for layout in found[1]]


def run(function, *inputs, symbolic=True):
    """Compare with torch. Returns the arguments' shapes; one kernel must do it on tensor cores."""
    graph, layouts = Folding(graph_of(define(function, inputs, symbolic))).fold(layouts_of(inputs))
    views = [x.as_strided(y.shape, y.strides) for x, y in zip(inputs, layouts, strict=False)]
    program = fuser.compile(fusion_of(graph))
    (kernel,) = program.kernels(*views)
    assert "mma" in kernel.ptx
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    results, references = as_tuple(program(*views)), as_tuple(function(TORCH, *wide))
    for result, reference in zip(results, references, strict=True):
        assert_exact(result.view(reference.shape), reference)
    assert layouts[len(inputs) :] == layouts_of(results)
    return [layout.shape for layout in layouts]


def linear(o, x, w):
    return o.linear(x, w)


def attention(o, q, k, v):
    scores = o.matmul(q, o.permute(k, [*range(k.ndim - 2), -1, -2]))
    return o.matmul(o.cast(o.relu(scores), HALF), v)


@pytest.mark.parametrize("symbolic", [False, True])
def test_batches_of_rows_become_one_matrix(symbolic):
    def layer(o, x, w, bias, residual):
        y = o.linear(x, w, bias) + residual
        return y, o.max(y, -1)

    inputs = integers(3, 5, 16), integers(24, 16), integers(24), integers(3, 5, 48)[..., :24]
    shapes = run(layer, *inputs, symbolic=symbolic)
    assert shapes == [(15, 16), (24, 16), (24,), (15, 24), (15, 24), (15,)]


def test_two_summed_dimensions_become_one_in_the_order_of_memory():
    def gradient(o, a, b):
        a, b = (o.permute(t, [2, 1, 0]) for t in (a, b))
        return o.fused_multiply_sum(o.broadcast(a, [False, True, False, False]), b, [2, 3])

    a, b = integers(4, 8, 16).transpose(0, 1), integers(4, 8, 24).transpose(0, 1)
    assert run(gradient, a, b) == [(32, 16), (32, 24), (16, 24)]
    assert folded_shapes(gradient, a, b.contiguous()) is None


def test_grouped_queries_become_rows_and_batches_stay():
    q, k, v = integers(2, 2, 4, 3, 16), integers(2, 2, 1, 9, 16), integers(2, 2, 1, 9, 16)
    assert run(attention, q, k, v)[::3] == [(2, 2, 12, 16), (2, 2, 12, 16)]


@pytest.mark.parametrize(
    ("function", "shapes", "rows"),
    [
        (linear, [(16,), (24, 16)], (1, 16)),
        (attention, [(3, 1, 16), (3, 9, 16), (3, 9, 16)], (1, 3, 1, 16)),
    ],
)
def test_a_vector_gets_rows(function, shapes, rows):
    assert run(function, *(integers(*shape) for shape in shapes))[0] == rows


@pytest.mark.parametrize(
    "layer",
    [
        lambda o, x, w: o.linear(x, w) + o.iota(x, 1),
        lambda o, x, w: o.linear(x, w) / o.size(x, 1),
        lambda o, x, w: o.sum(o.linear(x, w), 1),
        lambda o, x, w: o.linear(o.slice(x, 1, 1, None), w),
        lambda o, x, w: o.permute(o.linear(x, w), [0, 2, 1]) + 1,
        lambda o, x, w: o.matmul(x, o.permute(x, [0, 2, 1])),
    ],
)
def test_axes_that_something_tells_apart_stay(layer):
    assert folded_shapes(layer, meta(3, 5, 16), meta(24, 16)) is None


def test_the_strides_of_each_call_decide():
    w = meta(24, 16)
    folding = Folding(graph_of(define(linear, [meta(3, 5, 16), w])))
    rows = [meta(3, 5, 16), meta(1, 7, 16), meta(9, 4, 16)[:, :1], meta(16).expand(3, 5, 16)]
    found = [folding.fold(layouts_of([x, w])) for x in rows]
    (graph,) = {graph for graph, _ in found}
    assert [function_of(output) for output in graph.outputs] == ["product"]
    assert [layouts[0].strides[0] for _, layouts in found] == [16, 16, 64, 0]
    for x in meta(3, 9, 16)[:, :5], meta(3, 0, 16), meta(2**16, 2**16, 16):
        assert folding.fold(layouts_of([x, w])) is None
