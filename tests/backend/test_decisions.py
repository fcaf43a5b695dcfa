"""What the backend takes at real sizes. The graphs are traced on fake tensors, and nothing runs."""

import math
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fuser.benchmark import layer
from fuser.frontend import backend
from fuser.frontend.backend import pricing, selection
from fuser.frontend.backend.options import checked_options


def decided(function, *shapes):
    """The graph and the report, as on an H100, except that no kernel is built."""
    with FakeTensorMode():
        inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    trace = partial(make_fx, decomposition_table=backend._decompositions(), tracing_mode="fake")
    graph = trace(torch.func.functionalize(trace(function)(*inputs)))(*inputs).graph
    graph.eliminate_dead_code()
    report = []
    with mock.patch.multiple(selection, refusal=lambda *_: None, _rehearse=lambda *_: None):
        selection.take_segments(graph, checked_options(None, {"report": report.append}))
    return graph, report


def report_of(function, *shapes):
    return decided(function, *shapes)[1]


def taken(function, *shapes):
    """The operations of each region."""
    lines = report_of(function, *shapes)
    return [line.partition(" as ")[2] for line in lines if line.startswith("took")]


def kinds(function, *shapes):
    return [line.partition(":")[0] for line in taken(function, *shapes)]


def bias_gelu(x, w, bias):
    return functional.gelu(functional.linear(x, w, bias), approximate="tanh")


def swiglu(x, gate, up):
    return functional.silu(x @ gate.T) * (x @ up.T)


def mlp(x, up, down):
    return (x @ up.T).relu() @ down.T


def repeated(x):
    return x.repeat_interleave(4, 1)


def written(q, k, v):
    return (q @ repeated(k).mT / math.sqrt(128)).softmax(-1) @ repeated(v)


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("function", "shapes", "kind"),
    [
        (bias_gelu, [(8192, 1024), (4096, 1024), (4096,)], "a product with an epilogue"),
        (swiglu, [(8192, 1024), (4096, 1024), (4096, 1024)], "two products with one epilogue"),
        (mlp, [(262144, 128), (256, 128), (128, 256)], "two products in a row"),
        (mlp, [(8192, 1024), (4096, 1024), (1024, 4096)], "a product with an epilogue"),
        (causal, [(4, 16, 4096, 128)] * 3, "attention"),
        (sdpa, [(16, 32, 1024, 64)] * 3, "attention"),
    ],
)
def test_what_wins_is_taken(function, shapes, kind):
    assert kinds(function, *shapes) == [kind]


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("function", [written, lambda q, *kv: sdpa(q, *map(repeated, kv))])
def test_a_decoding_step_is_taken_with_the_copies_of_its_keys(function, queries):
    assert kinds(function, (2, 32, queries, 128), *[(2, 8, 16384, 128)] * 2) == ["attention"]


@pytest.mark.parametrize("attend", [layer._causal, layer._soft_capped])
def test_a_llama_layer_has_four_regions_and_its_norms_and_rotations_stay(attend):
    width, shared, hidden = 4096, 1024, 14336
    shapes = [(1, 8192, width), (8192, 128), (8192, 128), (width,), (width,)]
    shapes += [(width, width), (shared, width), (shared, width), (width, width)]
    shapes += [(hidden, width), (hidden, width), (width, hidden)]
    attention, gated, *residuals = taken(lambda *inputs: layer._layer(attend, *inputs), *shapes)
    assert attention.startswith("attention") and gated.startswith("two products with one")
    assert residuals == ["a product with an epilogue: mm, add"] * 2


def test_the_report_has_both_figures_for_a_region_that_does_not_win():
    (line,) = report_of(lambda a, b: (a @ b).relu(), (8192, 2**17), (2**17, 8192))
    figures = re.fullmatch(r"left mm .* fuser would take about (.*) µs and Inductor (.*) µs", line)
    ours, theirs = (float(figure.replace(",", "")) for figure in figures.groups())
    assert ours == pytest.approx(theirs, rel=0.03) and ours > 10_000


def test_a_copy_that_inductor_drops_is_no_gain():
    def project(x, w, bias):
        return functional.dropout(functional.linear(x, w, bias), training=False)

    assert not taken(project, (8192, 256), (4096, 256), (4096,))


def test_equal_layers_are_planned_once():
    def plans(layers, width):
        def model(x, *weights):
            for w in weights:
                x = x + (x @ w).tanh()
            return x

        before = pricing._planned.cache_info().misses
        assert len(taken(model, (4096, width), *[(width, width)] * layers)) == layers
        return pricing._planned.cache_info().misses - before

    assert plans(12, 1088) == plans(3, 1152)


def test_an_activation_s_slope_joins_the_product_that_it_multiplies():
    def backward(grad, down, gate, up):
        silu, hidden = functional.silu(gate), grad @ down
        return hidden * silu, torch.ops.aten.silu_backward(hidden * up, gate)

    graph, _ = decided(backward, (8192, 2048), (2048, 8192), *[(8192, 8192)] * 2)
    calls = {str(node.target) for node in graph.nodes if node.op == "call_function"}
    assert calls == {"fuser.segment.default", "<built-in function getitem>"}
