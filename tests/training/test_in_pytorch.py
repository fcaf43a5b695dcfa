"""Both functions under torch's tracers, autocast and activation checkpointing."""

import pytest
import support
import torch
from torch.utils.checkpoint import checkpoint

import fuser


def leaves(dtype=torch.float16):
    shapes = (1, 2, 24, 32), (32, 32)
    return [(support.random(*shape, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def layer(x, weight, **options):
    return fuser.attention(fuser.matmul(x, weight), x, x, **options)


def with_gradients(function, *operands, **options):
    torch.manual_seed(0)
    out = function(*operands, **options)
    return [out, *torch.autograd.grad(out, operands, out.detach())]


def assert_same(found, expected):
    for pair in zip(found, expected, strict=True):
        support.assert_exact(*pair)


def test_one_graph_serves_every_length():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    _, weight = leaves()
    for length in (24, 40):
        x = support.random(1, 2, length, 32).requires_grad_()
        torch._dynamo.mark_dynamic(x, 2)
        assert_same(*(with_gradients(f, x, weight, dropout_p=0.5) for f in (compiled, layer)))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", support.tracers())
def test_tracers_record_the_call_and_not_an_empty_result(trace):
    def model(x, weight):
        return layer(x, weight)

    examples, operands = ([x.detach() for x in leaves()] for _ in range(2))
    model(*examples)  # so that the calls below are warm
    support.assert_exact(trace(model, examples)(*operands), model(*operands))


def test_meta_tensors_give_shapes():
    query = fuser.matmul(support.meta(3, 4, 24, 16), support.meta(16, 32))
    key, value = support.meta(3, 2, 9, 32), support.meta(3, 2, 9, 8)
    out, lse = fuser.attention(query, key, value, enable_gqa=True, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((3, 4, 24, 8), (3, 4, 24), True)


def test_mods_are_traced_without_a_graph_break():
    x, _ = leaves()
    slopes = support.random(1, 2, dtype=torch.float32)
    documents = torch.arange(24, device=x.device) // 10

    def attend(x):
        return fuser.attention(
            *(x, x, x),
            score_mod=lambda s, b, h, i, j: torch.where(
                i - j > 9, -float("inf"), torch.tanh(s).to(torch.float32) + slopes[b, h] * (j - i)
            ),
            mask_mod=lambda b, h, i, j: ~(documents[i] != documents[j]),
            window=(None, 4),
            return_lse=True,
        )

    with torch.no_grad():
        assert_same(torch.compile(attend, backend="aot_eager", fullgraph=True)(x), attend(x))


def test_python_s_abs_is_right_or_refused():
    def attend(x):
        return fuser.attention(x, x, x, mask_mod=lambda b, h, i, j: abs(i - j) < 3)

    x = leaves()[0].detach()
    try:
        found = torch.compile(attend, backend="eager", fullgraph=True)(x)
    except torch._dynamo.exc.Unsupported as refusal:  # only where Dynamo hides it from modes
        assert "Use torch.abs" in str(refusal)
    else:
        support.assert_exact(found, attend(x))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_and_checkpointing(is_compiled):
    def attend(x, weight, value):
        return fuser.attention(fuser.matmul(x, weight), x, value, dropout_p=0.5)

    def model(*operands):
        with torch.autocast(support.device_for(), torch.float16):
            return checkpoint(attend, *operands, use_reentrant=False)

    model = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    value = leaves(torch.float32)[0]
    out, *gradients = with_gradients(model, *leaves(torch.float32), value)
    assert [x.dtype for x in (out, *gradients)] == [torch.float16, *[torch.float32] * 3]
    # The output is linear in the value, so these agree if the same scores were dropped both ways.
    expected = out.float().square().sum()
    torch.testing.assert_close((gradients[2] * value).sum(), expected, rtol=2e-3, atol=0)


def test_the_operators_pass_opcheck():
    x, weight = leaves()
    torch.library.opcheck(torch.ops.fuser.matmul, (x, weight, x.dtype, None))
    operands = [x, *(x.detach().clone().requires_grad_() for _ in range(2))]
    operands.append(torch.tensor(7, device=x.device))
    options = ("query key value seed", "", "", "", None, None, 0.5, None, None, 0, None)
    torch.library.opcheck(torch.ops.fuser.attention, (operands, *options))


@pytest.mark.gpu
def test_inductor_gives_eager_s_bits():
    def model(x, weight, key, value):  # each is used once, so no sum is rounded differently
        return fuser.attention(fuser.matmul(x, weight), key, value, is_causal=True)

    operands = *leaves(), leaves()[0], leaves()[0]
    compiled = torch.compile(model, fullgraph=True)
    assert_same(*(with_gradients(f, *operands) for f in (compiled, model)))


@pytest.mark.gpu
def test_a_training_step_replays_in_a_cuda_graph():
    def step(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = gated(layer(x, weight, is_causal=True))
        return [out.detach(), *torch.autograd.grad(out, (x, weight), out.detach())]

    gated, operands, graph = fuser.fuse(torch.nn.functional.silu), leaves(), torch.cuda.CUDAGraph()
    step(*operands)
    with torch.cuda.graph(graph):
        found = step(*operands)
    operands[0].detach().neg_()
    graph.replay()
    assert_same(found, step(*operands))
