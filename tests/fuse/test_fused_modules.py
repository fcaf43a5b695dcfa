"""Fused functions and methods in modules: their state, torch's tracers, autocast and copies."""

import copy
import math
import pickle

import pytest
import support
import torch
from support import assert_exact, integers, meta
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fuser
from fuser import DefinitionError, ops

SHIFT = 1


def plain(x, bias, gain):
    return x * gain + bias + SHIFT, {"rows": x.sum(1) / x.shape[0]}


fused = fuser.fuse(plain)


class Calling(nn.Module):
    def __init__(self, function=fused):
        super().__init__()
        self.function, self.bias = function, nn.Parameter(integers(8, dtype=torch.float32))

    def forward(self, x):
        return self.function(x, self.bias, gain=2.0)

    def expected(self, x):
        return plain(x, self.bias, 2.0)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(integers(8, dtype=torch.float32))

    def forward(self, x):
        return x * self.weight


class WithMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.gain, self.calls = nn.Sequential(Scale(), nn.ReLU()), 2.0, 0
        self.register_buffer("bias", None)

    def expected(self, x):
        y = self.steps(x) * self.gain
        y = y if self.bias is None else y + self.bias
        return y + getattr(self, "shift", SHIFT) if self.training else y

    work = fuser.fuse(expected)

    def forward(self, x):
        return self.work(x)


class WithForward(WithMethod):
    @fuser.fuse
    def forward(self, x):
        return self.expected(x)


LAYERS = [Calling, WithMethod, WithForward]


def check(layer, function=None, rows=4):
    x = integers(rows, 8, dtype=torch.float32)
    torch.testing.assert_close((layer if function is None else function)(x), layer.expected(x))


def our_nodes(graph):
    return [node for node in graph.nodes if "fuser" in str(node.target)]


def compiled(function, graphs=None, **options):
    def backend(module, inputs):
        function = torch._dynamo.lookup_backend("aot_eager")(module, inputs)  # which may restart
        graphs.append(module.graph)
        return function

    torch._dynamo.reset()
    chosen = "eager" if graphs is None else backend
    return torch.compile(function, backend=chosen, fullgraph=True, **options)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_method_sees_its_module_as_it_is_now(is_compiled, monkeypatch):
    layer = WithMethod()
    function = compiled(layer) if is_compiled else layer
    changes = [
        lambda: layer.steps[0].weight.data.add_(1),
        lambda: setattr(layer.steps[0], "weight", nn.Parameter(layer.steps[0].weight * 2)),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 2),
        lambda: vars(layer).update(gain=3.0, shift=4),
        lambda: setattr(layer, "bias", integers(8, dtype=torch.float32)),
        lambda: layer.steps.__setitem__(1, nn.Identity()),
        lambda: layer.eval().half(),
    ]
    check(layer, function)
    for change in changes:
        change()
        check(layer, function)


def test_modules_share_a_method_s_kernel_but_not_their_state():
    layers = WithMethod(), WithMethod()
    layers[1].gain, layers[1].calls = 5.0, 1
    with fuser.record() as launched:
        for layer in layers:
            check(layer)
    assert launched[0] is launched[1]
    (kernel,) = layers[0].to("meta").work.kernels(meta(4, 8, dtype=torch.float32))
    assert "steps" in kernel.cuda and "weight" in kernel.cuda


def test_a_module_or_a_bound_method_can_be_fused():
    layer = WithMethod()
    for function in (fuser.fuse(layer), fuser.fuse(layer.expected)):
        check(layer, function)
        layer.steps[0].weight = nn.Parameter(layer.steps[0].weight + 1)
        check(layer, function)


def test_what_would_run_only_once_is_refused():
    def count(self, x):
        self.calls += 1
        return x

    layer, x = WithMethod(), integers(4, 8, dtype=torch.float32)
    with pytest.raises(DefinitionError, match=r"cannot change WithMethod\.calls"):
        fuser.fuse(count)(layer, x)
    layer(x)
    for hook in (layer.steps[0].register_forward_hook, layer.steps[0].register_full_backward_hook):
        with hook(lambda *_: None), pytest.raises(DefinitionError, match="a Scale that has hooks"):
            layer(x)


@pytest.mark.parametrize("kind", [Calling, WithForward])
def test_one_node_serves_every_length_under_torch_compile(kind):
    layer, graphs = kind(), []
    function = compiled(layer, graphs, dynamic=True)
    for rows in (3, 5):
        check(layer, function, rows)
    assert [len(our_nodes(graph)) for graph in graphs] == [1]
    x = integers(3, 8).float().requires_grad_()
    results = (torch.utils._pytree.tree_leaves(f(x))[0] for f in (function, layer))
    assert_exact(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_torch_compile_guards_what_the_function_takes_of_an_extent():
    def layer(x):
        return (x + 1 if x.shape[0] > 8 else x) / math.sqrt(x.shape[1])

    graphs = []
    function = compiled(fuser.fuse(layer), graphs, dynamic=True)
    for shape in [(3, 4), (5, 4), (9, 4), (10, 4), (10, 16)]:
        assert_exact(function(x := integers(*shape, dtype=torch.float32)), layer(x))
    assert len(graphs) == 3


def test_torch_compile_sees_a_captured_module_change():
    softmax, x = nn.Softmax(0), integers(4, 8, dtype=torch.float32)
    function = compiled(fuser.fuse(lambda x: softmax(x)))
    for softmax.dim in (0, 1):
        torch.testing.assert_close(function(x), softmax(x))


def test_torch_compile_tells_closures_apart_and_sees_them_change():
    def adding(shift):
        return lambda x: x + shift

    gain, x = 2, integers(4, dtype=torch.float32)
    apply = fuser.fuse(lambda x, act: act(x) * gain)
    function = compiled(lambda x, act: apply(x, act))
    one, two = adding(1), adding(2)
    assert_exact(function(x, one), (x + 1) * 2)
    assert_exact(function(x, two), (x + 2) * 2)
    gain = 3
    assert_exact(function(x, two), (x + 2) * 3)
    for act in (torch.relu, nn.functional.relu, nn.ReLU()):
        assert_exact(function(x, act), x.relu() * 3)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_export_with_a_dynamic_length(kind, strict):
    layer, rows = kind(), [{0: torch.export.Dim("rows")}]
    x = integers(4, 8, dtype=torch.float32)
    exported = torch.export.export(layer, (x,), dynamic_shapes=rows, strict=strict)
    assert len(our_nodes(exported.graph)) == 1
    check(layer, exported.module(), rows=7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace", [*support.tracers(), lambda f, x: make_fx(f, tracing_mode="symbolic")(*x)]
)
def test_tracers_record_the_call(trace):
    x, y = integers(2, 4, 8, dtype=torch.float32)
    traced = trace(lambda x: fused(x, x, 2.0)[0], [x])
    assert_exact(traced(y), 3 * y + 1)


def test_meta_tensors_give_shapes():
    y, more = fused(meta(5, 8), meta(8), 1.0)
    assert (y.shape, more["rows"].shape, y.is_meta) == ((5, 8), (5,), True)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_gives_the_types_that_torch_would(is_compiled):
    def layer(x, w):
        return nn.functional.linear(x, w).relu(), x * 2

    x, w = (integers(16, 32, dtype=torch.float32) for _ in range(2))
    function = compiled(fuser.fuse(layer)) if is_compiled else fuser.fuse(layer)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(x.device.type, dtype):
            torch.testing.assert_close(function(x, w), layer(x, w), rtol=0, atol=0)


def test_autocast_reaches_the_products_of_ops_and_may_be_turned_off():
    @fuser.fuse
    def layer(x, w):
        with torch.autocast(x.device.type, enabled=False):
            kept = x.half() @ w.half().T
        return ops.linear(x, w), kept

    x, w = (integers(16, 32, dtype=torch.float32) for _ in range(2))
    with torch.autocast(x.device.type, torch.bfloat16):
        product, kept = layer(x, w)
    assert (product.dtype, kept.dtype) == (torch.float32, torch.float16)
    assert_exact(product, x @ w.T)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_state(copied):
    forward = WithForward()
    forward.kept = forward.forward
    bound = WithMethod()
    bound.work = fuser.fuse(bound.expected, arch="sm_80")
    for layer in (Calling(), Calling(fuser.fuse(plain)), forward, bound):
        check(layer)
        twin = copied(layer)
        next(twin.parameters()).data.add_(1)
        check(twin, getattr(twin, "kept", twin))
        check(layer)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LAYERS)
def test_inductor_runs_a_fused_function(kind):
    torch._dynamo.reset()
    layer = kind()
    function = torch.compile(layer, fullgraph=True)
    for rows in (3, 5, 6):
        check(layer, function, rows)
