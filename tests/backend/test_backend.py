import importlib.metadata
import math
import subprocess
import sys
from pathlib import Path

import pytest
import support
import torch
from compiling import ROWS, Compiled, assert_as_close_as_eager, weights, widened
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fuser
from fuser.benchmark import layer
from fuser.benchmark.setting import Setting
from fuser.frontend.backend.regions import Region
from fuser.frontend.backend.segment import Names, Place, Segment, Step


def gated_mlp(x, gate, up, down):
    h = functional.linear(functional.silu(x @ gate.T) * (x @ up.T), down)
    return x + functional.dropout(h, 0.1, training=False)


def bias_gelu(x, w, bias):
    return functional.gelu(functional.linear(x, w, bias), approximate="tanh")


def heads(count, length=ROWS):
    return support.random(2, length, count, 32).transpose(1, 2)


def test_soft_capped_grouped_attention_written_out_is_one_kernel():
    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        s = 5 * torch.tanh(torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(32) / 5)
        hidden = torch.full((ROWS, ROWS), -math.inf, dtype=s.dtype, device=s.device).triu(1)
        return ((s + hidden).softmax(-1) @ v).transpose(1, 2).flatten(2)

    compiled = Compiled(attend)
    compiled.check(heads(4), heads(2), heads(2))
    assert (compiled.took("attention"), len(compiled.launched)) == (1, 1)


def test_new_lengths_share_a_kernel_when_shapes_are_dynamic():
    def attend(q, k, v):
        i = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)
        j = torch.arange(k.shape[2], device=q.device)
        return (q @ k.mT * 0.2).masked_fill(j > i[:, None], -math.inf).softmax(-1) @ v

    compiled, kernels = Compiled(attend, dynamic=True), []
    for queries, keys in ((ROWS, 88), (ROWS + 3, 104)):
        compiled.check(heads(3, queries), heads(3, keys), heads(3, keys))
        kernels += compiled.launched
    assert compiled.took("attention") == 1
    assert len(kernels) == 2 and kernels[0] is kernels[1]


def test_a_mask_made_of_indices_skips_the_tiles_that_it_hides():
    def attend(q, k, v):
        visible = torch.ones(ROWS, 512, dtype=torch.bool, device=q.device).tril()
        return (q @ k.mT).masked_fill(~visible, -math.inf).softmax(-1) @ v

    q, k, v = (support.random(1, length, 32) for length in (ROWS, 512, 512))
    expected = attend(*widened((q, k, v)))
    v[:, 256:] = math.nan  # a weight of 0 would not stop it
    torch.testing.assert_close(Compiled(attend)(q, k, v).double(), expected, atol=5e-3, rtol=5e-3)


def with_sinks(q, k, v, sinks):
    scores = q @ k.repeat_interleave(2, 1).mT * 0.2
    joined = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    joined = joined - joined.max(-1, keepdim=True).values
    return joined.softmax(-1, dtype=joined.dtype)[..., :-1] @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize(("queries", "dynamic"), [(ROWS, True), (1, False)])
def test_attention_with_sinks_joined_by_cat_is_one_region(queries, dynamic):
    compiled = Compiled(with_sinks, dynamic=dynamic)
    compiled.check(heads(4, queries), heads(2, 40), heads(2, 40), 2 + support.random(4))
    assert compiled.took("attention") == 1 and len(compiled.report) == 1
    assert len(compiled.launched) == 1 or queries == 1


def test_a_slice_that_is_no_piece_of_a_cat_equals_eager():
    def attend(q, k, v):
        s = q @ k.mT * 0.2
        return torch.cat([s, s.amax(-1, True)], -1).softmax(-1)[..., 1:] @ v

    compiled = Compiled(attend)
    compiled.check(heads(1), heads(1, 24), heads(1, 24))
    assert not compiled.took("attention")


def test_the_safe_softmax_gives_zero_for_a_row_that_sees_nothing():
    def attend(q, k, v):
        visible = torch.ones(ROWS, ROWS, dtype=torch.bool, device=q.device).tril(-3)
        s = (q @ k.mT * 0.2).masked_fill(~visible, -math.inf)
        return torch.ops.aten._safe_softmax(s, -1) @ v

    compiled = Compiled(attend)
    compiled.check(heads(1), heads(1), heads(1))
    assert (compiled.took("attention"), len(compiled.launched)) == (1, 1)


def test_a_decoding_step_of_grouped_heads_equals_eager():
    def attend(q, k, v, bias):
        k, v = k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        return ((q @ k.mT * 0.2 + bias).softmax(-1) @ v).transpose(1, 2).flatten(2)

    compiled = Compiled(attend)
    compiled.check(heads(8, 1), heads(2, 700), heads(2, 700), support.random(2, 1, 1, 700))
    assert compiled.took("attention") == 1


def test_what_only_looks_like_attention_equals_eager():
    def attend(q, k, v):
        p = (q @ k.mT * 0.25).softmax(-2)
        return p @ v, p

    compiled = Compiled(attend)
    compiled.check(*(support.random(1, 64, 64) for _ in range(3)))
    assert not compiled.took("attention")


def test_swiglu_and_a_residual_are_a_kernel_each():
    compiled = Compiled(gated_mlp)
    compiled.check(support.random(2, 37, 64), weights(96, 64), weights(96, 64), weights(64, 96))
    assert compiled.took("two products with one epilogue") == 1
    assert compiled.took("a product with an epilogue") == 1
    swiglu, residual = compiled.launched
    assert (swiglu.name, residual.name) == ("fuser_matmul_silu_mul", "fuser_matmul_add")


def test_a_kernel_has_the_names_of_the_model_s_arguments_parameters_and_variables():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(32, 40, dtype=torch.float16, device=support.device_for())

        def forward(self, tokens):
            hidden = self.up(tokens).tanh()
            return hidden * 3

    compiled = Compiled(Layer().requires_grad_(False))
    compiled(support.random(ROWS, 32))
    (kernel,) = compiled.launched
    assert kernel.name == "fuser_matmul_tanh_mul"
    assert all(name in kernel.cuda for name in ("tokens", "up_weight", "up_bias", "hidden"))


def gradients_match(compiled, *inputs):
    """Also returns the kernels of the backward pass."""
    inputs = [x.requires_grad_() for x in inputs]
    out, exact = compiled(*inputs), widened(inputs)
    seed = support.random(*out.shape)
    with fuser.record() as launched:
        ours = torch.autograd.grad(out, inputs, seed)
    eager = torch.autograd.grad(compiled.function(*inputs), inputs, seed)
    assert_as_close_as_eager(
        ours, eager, torch.autograd.grad(compiled.function(*exact), exact, seed.double())
    )
    return launched


def test_epilogues_are_taken_forward_and_backward_in_front_of_inductor():
    def mlp(x, w1, bias, w2):
        return bias_gelu(x, w1, bias) @ w2.T

    compiled = Compiled(mlp, with_inductor=True, options={"emulate": True})  # whatever its price
    inputs = support.random(ROWS, 64), weights(96, 64), support.random(96), weights(64, 96)
    backward = gradients_match(compiled, *inputs)
    assert compiled.took("a product with an epilogue") == 2
    assert compiled.launched and backward


def test_sdpa_is_trained_through_our_backward():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    compiled = Compiled(attend)
    assert gradients_match(compiled, heads(1), heads(1), heads(1))
    assert compiled.took("attention, with its backward") == 1


def test_inductor_runs_the_rest_around_a_segment_and_an_update_in_place():
    def step(x, w, bias, total):
        h = bias_gelu(x.flip(0), w, bias)
        total.add_(h.amax(0))
        return h.roll(1, 1)

    inputs = support.random(ROWS, 64), weights(96, 64), support.random(96)
    totals = [torch.zeros_like(inputs[2]) for _ in range(2)]
    compiled = Compiled(step, with_inductor=True)
    for _ in range(2):
        ours, eager = compiled(*inputs, totals[0]), step(*inputs, totals[1])
    torch.testing.assert_close((ours, totals[0]), (eager, totals[1]), atol=5e-3, rtol=5e-3)
    assert compiled.took("a product with an epilogue") == 1


@pytest.mark.gpu
def test_a_soft_capped_llama_layer_runs_its_attention_and_its_gate_in_fuser():
    torch._dynamo.reset()
    contest = layer.llama(Setting(), 520, True, layer.Sizes(8, 2, 128, 2048))
    with fuser.record() as launched:
        assert not contest.check().has_failed
    names = " ".join(kernel.name for kernel in launched)  # whether a residual pays is a near tie
    assert "attention" in names and "silu" in names


def test_cpu_tensors_are_left_unless_emulated():
    torch._dynamo.reset()
    report, a = [], support.integers(ROWS, 32, device="cpu")
    options = {"report": report.append, "cpp.vec_isa_ok": False}
    compiled = torch.compile(lambda a: a @ a.T, backend="fuser", options=options)
    with fuser.record() as launched:
        support.assert_exact(compiled(a), a @ a.T)
    assert not launched
    assert report == ['left mm [72, 72]: it is on cpu; options={"emulate": True} takes CPU tensors']


def test_a_float64_product_is_left_and_the_report_says_why():
    compiled = Compiled(lambda a: a @ a.T)
    compiled.check(support.integers(ROWS, 32, dtype=torch.float64))
    assert not compiled.launched
    assert "an operand is torch.float64" in compiled.report[0]


def test_a_reshape_across_factors_ends_the_epilogue():
    compiled = Compiled(lambda a, w, bias: (a @ w.T).view(16, -1) + bias)
    compiled.check(support.integers(ROWS, 16), support.integers(24, 16), support.integers(108))
    assert not compiled.took("a product with an epilogue")


def test_a_view_as_another_type_is_no_reshape():
    compiled = Compiled(lambda a: ((a @ a.T) * 2).view(torch.int16))
    a = support.integers(ROWS, 16)
    support.assert_exact(compiled(a), compiled.function(a))


def test_sizes_that_a_segment_cannot_be_translated_for_run_in_torch_with_a_warning():
    steps = [Step(torch.ops.aten.reshape.default, (Place(0), [Place(1), -1]), {}, torch.float16)]
    names = Names("reshape", {Place(0): "x"})
    segment = Segment([(torch.float16, (True, True))], steps, [(Place(2), (0, 1))], names)
    x = support.integers(4, 6)
    with pytest.warns(UserWarning, match="to eager PyTorch: a reshape cuts 6 elements into runs"):
        support.assert_exact(*segment.run([x], [6]), x.view(6, 4))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"emulated": True}, r"Unknown options \['emulated'\]. fuser takes \"emulate\""),
        ({"emulate": "yes"}, "is True or False, not 'yes'"),
        ({"report": True}, "a function of each line, such as print"),
    ],
)
def test_a_wrong_option_is_refused(options, words):
    torch._dynamo.reset()
    with pytest.raises(Exception, match=f"InputError: .*{words}"):
        torch.compile(lambda x: x + 1, backend="fuser", options=options)(torch.ones(2))


def test_the_entry_point_finds_the_backend_which_fuser_alone_does_not_import():
    if "fuser" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package is not installed")
    script = (
        "import sys, fuser, torch; assert 'torch._dynamo' not in sys.modules; "
        "print(torch._dynamo.lookup_backend('fuser').__module__)"
    )
    root = Path(fuser.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=root)
    assert output.strip() == "fuser.frontend.backend"


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_each_of_torchs_gpu_attentions_is_translated(name):
    """They can be traced without a GPU. Flash alone aligns its mask at the bottom right."""
    operation = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
    no_bias = () if name == "flash" else (None, False)
    q, k, v = heads(1, 24), heads(1, 40), heads(1, 40)
    trace = make_fx(lambda *x: operation(*x, *no_bias, 0.0, True)[0], tracing_mode="fake")
    graph = trace(*(x.to("meta") for x in (q, k, v))).graph
    graph.eliminate_dead_code()
    region = Region([n for n in graph.nodes if n.op == "call_function"])
    (out,) = region.segment(rounds_saved=False).run(
        [dict(zip(graph.nodes, (q, k, v), strict=False))[n] for n in region.tensors], []
    )
    visible = torch.ones(24, 40, dtype=torch.bool, device=q.device).tril(16 * (name == "flash"))
    expected = functional.scaled_dot_product_attention(*widened((q, k, v)), visible)
    torch.testing.assert_close(out.double(), expected, atol=3e-3, rtol=3e-3)
