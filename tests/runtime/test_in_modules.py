"""A program in an nn.Module: under torch's tracers and autocast, copied and saved."""

import copy
import pickle

import pytest
import support
import torch
from programs import by_hand, matmul, run_python, scaled_sum
from support import assert_exact, integers, meta
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import fuser
from fuser import DefinitionError, InputError, ops
from fuser.ir.graph.saving import graph_to_text
from fuser.language.handles import graph_of
from fuser.runtime.pickling import load_fusion


class Layer(torch.nn.Module):
    def __init__(self, dtype=torch.float16):
        super().__init__()
        fusion = fuser.Fusion("layer")
        x, bias = fusion.input([None, 8], torch.float16), fusion.input([8], torch.float16)
        y = x * fusion.scalar(torch.float32) + bias + fusion.scalar(torch.int32)
        fusion.output(y)
        fusion.output(ops.view(ops.slice(x, 0, 1), [-1]) > 0)
        self.program = fuser.compile(fusion)
        self.bias = torch.nn.Parameter(integers(8, dtype=dtype))

    def forward(self, x):
        y, is_positive = self.program(x, self.bias, 2.0, x.shape[0])
        return y + 1, is_positive

    def check(self, function, rows):
        x = integers(rows, 8)
        y, is_positive = function(x)
        assert_exact(y.detach(), 2 * x + self.bias.detach() + rows + 1)
        assert_exact(is_positive, x[1:].flatten() > 0)


def our_nodes(graph):
    return [node for node in graph.nodes if "fuser" in str(node.target)]


def test_one_node_serves_every_length_and_every_copy_under_torch_compile():
    graphs = []

    def backend(module, inputs):
        graphs.append(module.graph)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    torch._dynamo.reset()
    for layer, rows in ((Layer(), 3), (Layer(), 5), (copy.deepcopy(Layer()), 6)):
        layer.check(torch.compile(layer, backend=backend, fullgraph=True, dynamic=True), rows)
    assert [len(our_nodes(graph)) for graph in graphs] == [1]


def test_torch_compile_tells_programs_apart():
    torch._dynamo.reset()
    call = torch.compile(lambda program, x: program(x), backend="eager", fullgraph=True)
    fusion, x = fuser.Fusion(), integers(3, 8, dtype=torch.float32)
    fusion.output(fusion.input([None, None], torch.float32) * 2)
    assert_exact(call(fuser.compile(by_hand()), x), x + 1)
    assert_exact(call(fuser.compile(fusion), x), x * 2)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict):
    layer, rows = Layer(), {"x": {0: torch.export.Dim("rows", min=3)}}
    exported = torch.export.export(layer, (integers(4, 8),), dynamic_shapes=rows, strict=strict)
    assert len(our_nodes(exported.graph)) == 1
    layer.check(exported.module(), 7)


def test_a_saved_export_and_a_pickle_run_in_another_process(tmp_path):
    layer, x = Layer(), integers(4, 8)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    torch.save((layer.program, x, layer.bias, layer(x)[0]), tmp_path / "values.pt")
    run_python(f"""
import torch
program, x, bias, y = torch.load({str(tmp_path / "values.pt")!r}, weights_only=False)
assert torch.equal(program(x, bias, 2.0, 5)[0], y)
assert torch.equal(torch.export.load({str(tmp_path / "layer.pt2")!r}).module()(x)[0], y)
""")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", support.tracers())
def test_tracers_record_the_call(trace):
    program = fuser.compile(scaled_sum())
    x, y = integers(3, 8), integers(3, 8)
    program(x, x, 2.0)  # so that the traced call is warm
    assert_exact(trace(lambda x: program(x, x, 2.0), [x])(y), 3 * y)


@pytest.mark.filterwarnings("error")
def test_meta_and_fake_tensors_give_shapes_and_refusals():
    program = fuser.compile(matmul())
    out = program(meta(5, 8), meta(8, 3))
    assert (out.shape, out.dtype, out.is_meta) == ((5, 3), torch.float32, True)
    with FakeTensorMode():
        a = torch.empty(5, 8, dtype=torch.float16)
        inside = program(a, a.T)
    assert inside.shape == program(a, a.T).shape == (5, 5) and inside.device == a.device
    with pytest.raises(InputError, match=r"b has shape \[7, 3\]"):
        program(meta(5, 8), meta(7, 3))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_casts_to_the_declared_types(is_compiled):
    layer = Layer(torch.float32)
    with pytest.raises(InputError, match=r"must be torch\.float16, not torch\.float32"):
        layer(integers(3, 8))
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.autocast(support.device_for(), torch.float16):
        layer.check(compiled if is_compiled else layer, 3)


def check_gradients(layer, compiled):
    x, weights = integers(3, 8), list(layer.parameters())
    found = (torch.autograd.grad(f(x)[0].sum(), weights) for f in (compiled, layer))
    for pair in zip(*found, strict=True):
        assert_exact(*pair)


def test_gradients_pass_through_torch_compile():
    torch._dynamo.reset()
    layer = Layer()
    check_gradients(layer, torch.compile(layer, backend="aot_eager", fullgraph=True))


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_not_dropped():
    x = integers(3, 8)
    with forward_ad.dual_level(), pytest.raises(InputError, match="no forward-mode"):
        fuser.compile(scaled_sum())(forward_ad.make_dual(x, x), x, 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}, {"backend": "fuser"}])
def test_inductor_runs_a_program_and_its_gradient(options):
    torch._dynamo.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, **options)
    with torch.no_grad():
        for rows in (3, 5, 5, 5):
            layer.check(compiled, rows)
    check_gradients(layer, compiled)


COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_keeps_the_definition_and_no_kernel(copied):
    layer = Layer()
    cold = pickle.dumps(layer.program)
    layer.check(layer, 3)
    assert pickle.dumps(layer.program) == cold
    layer.check(copied(layer), 3)


def test_a_copy_of_a_schedule_gives_the_same_kernel():
    fusion, arch = fuser.Fusion(), "sm_90a"
    q, k, v = (fusion.input([None, 64], torch.float16) for _ in "qkv")
    fusion.output(ops.cast(ops.softmax(ops.linear(q, k), -1), torch.float16) @ v)
    inputs = [meta(256, 64)] * 3
    scope = {}
    exec(fuser.compile(fusion, arch=arch).kernels(*inputs)[0].schedule, scope)
    scope["schedule"](fusion)
    program = fuser.compile(fusion, arch=arch)
    twins = program, copy.deepcopy(program), fuser.compile(copy.deepcopy(fusion), arch=arch)
    assert len({each.kernels(*inputs)[0].cuda for each in twins}) == 1


@pytest.mark.parametrize("copied", COPIES)
def test_tensors_axes_and_extents_are_copied_with_their_fusion(copied):
    fusion = by_hand()
    out = fusion["out"]
    twin, tensor, axis, rows = copied((fusion, out, out.axis(1), out.shape[0]))
    assert tensor is twin["out"] and twin is not fusion and str(twin) == str(fusion)
    assert (axis.tensor is tensor, axis.number, rows == tensor.shape[0]) == (True, 1, True)
    tensor.bound(0, 3)
    x = integers(4, 8, dtype=torch.float32)
    assert_exact(fuser.compile(fusion)(x), x + 1)
    with pytest.raises(InputError, match="at most 3 elements"):
        fuser.compile(twin)(x)


def test_a_deep_graph_needs_no_deep_recursion():
    fusion = fuser.Fusion()
    x = fusion.input([None], torch.float32)
    for number in [float("nan"), float("-inf"), True, 2**62, *range(2000)]:
        x = x + number
    fusion.output(x)
    assert str(pickle.loads(pickle.dumps(x)).fusion) == str(fusion)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"format": ', '"format": 9'),
        ('"is_named"', '"has_name"'),
        ("operations.Pointwise", "operations.Elementwise"),
        ("}", ""),
    ],
)
def test_a_damaged_or_foreign_definition_is_refused(old, new):
    text = graph_to_text(graph_of(scaled_sum()))
    with pytest.raises(DefinitionError, match="damaged, or comes from another version"):
        load_fusion(text.replace(old, new))
