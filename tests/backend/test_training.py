"""What the backend takes before autograd: its gradients, and its choices at real sizes."""

import math
from unittest import mock

import pytest
import support
import torch
from compiling import ROWS, Compiled, assert_as_close_as_eager, weights, widened
from torch.nn import functional

from fuser.frontend.backend import training
from fuser.frontend.backend.options import checked_options
from fuser.runtime.escapes import Escapes


def attend(q, k, v):
    s = 30 * torch.tanh(q @ k.transpose(-1, -2) / 240)
    hidden = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1)
    p = s.masked_fill(hidden, -math.inf).softmax(-1, dtype=torch.float32)
    return p.to(v.dtype) @ v


def loss_of(x, w, target):
    logits = functional.linear(x, w)
    logits = logits if logits.dtype is torch.float64 else logits.float()
    return functional.cross_entropy(logits.view(-1, w.shape[0]), target.view(-1))


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.square().sum(), [x for x in inputs if x.requires_grad])


def check(compiled, *inputs):
    ours, eager = (with_gradients(f, inputs) for f in (compiled, compiled.function))
    assert_as_close_as_eager(ours, eager, with_gradients(compiled.function, widened(inputs)))


def test_written_out_attention_trains_without_its_scores_at_any_length():
    compiled, saved = Compiled(attend, dynamic=True, options={"emulate": True}), []
    for length in (ROWS, 40):
        inputs = [support.random(1, 2, length, 16).requires_grad_() for _ in range(3)]
        check(compiled, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        compiled(*inputs)
    assert max(x.numel() for x in saved) <= inputs[0].numel()
    assert compiled.took("attention, with its backward") == 1


def test_a_linear_layer_trains_with_its_loss():
    x, w = support.random(2, 12, 32).requires_grad_(), weights(ROWS, 32).requires_grad_()
    target = torch.randint(ROWS, (2, 12), device=x.device)
    target[0, :3] = -100
    compiled = Compiled(loss_of, options={"emulate": True})
    check(compiled, x, w, target)
    assert compiled.took("cross_entropy, with its backward") == 1


def bias_by_out(x, bias):
    torch.add(x[0, 0].detach(), 1, out=bias)


def bias_through_an_alias(x, bias):
    bias.type_as(x).add_(x[0, 0].detach())


@pytest.mark.parametrize("fill", [bias_by_out, bias_through_an_alias])
def test_a_tensor_that_was_filled_in_place_is_no_formula(fill):
    def biased(x):
        fill(x, bias := torch.zeros(16, 16, dtype=x.dtype, device=x.device))
        return (x @ x.mT / 16 + bias).softmax(-1) @ x

    compiled = Compiled(biased, options={"emulate": True})
    check(compiled, support.random(1, 1, 16, 16).requires_grad_())
    assert compiled.took("attention, with its backward") == 1


@pytest.mark.parametrize("is_inside", [True, False], ids=["by the function", "by its caller"])
def test_the_result_of_written_out_attention_may_be_changed_in_place(is_inside):
    def attend(x):
        out = (x @ x.mT / 16).softmax(-1) @ x
        return out.mul_(4) + 1 if is_inside else out.flatten(2)

    compiled = Compiled(attend, with_inductor=not is_inside, options={"emulate": True})
    x = support.random(1, 1, 16, 16).requires_grad_()
    cases = (compiled, [x]), (attend, [x]), (attend, widened([x]))
    results = (with_gradients(lambda x, f=f: f(x).mul_(2), inputs) for f, inputs in cases)
    assert_as_close_as_eager(*results)
    assert compiled.took("attention, with its backward") == 1


def test_the_result_of_sdpa_has_the_strides_on_which_a_view_relies():
    def merged_heads(x):
        heads = x.transpose(1, 2)
        out = functional.scaled_dot_product_attention(heads, heads, heads)
        return out.transpose(1, 2).view(1, 16, -1)

    compiled = Compiled(merged_heads, options={"emulate": True})
    x = support.random(1, 16, 2, 16).requires_grad_()
    torch.testing.assert_close(compiled(x), merged_heads(x), atol=5e-3, rtol=5e-3)
    assert compiled.took("attention, with its backward") == 1


@pytest.mark.parametrize(
    "dropping",
    [
        lambda x: functional.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.5),
        lambda x: functional.dropout((x * 0 @ x.mT).softmax(-1), 0.5) @ x,
    ],
    ids=["sdpa", "written out"],
)
def test_both_passes_drop_the_same_scores(dropping):
    compiled = Compiled(dropping, options={"emulate": True})
    ones = torch.ones_like(support.random(1, 1, 64, 16)).requires_grad_()
    out = compiled(ones)
    out.sum().backward()
    assert 0.05 < out.std() < 0.25 and compiled.took("attention, with its backward") == 1
    torch.testing.assert_close(ones.grad.float().sum(), out.float().sum(), atol=0, rtol=2e-3)


def choices_for(function, *inputs):
    """As on an H100."""
    report = []

    def decide(module, examples):
        with mock.patch.multiple(training, refusal=lambda *_: None, run_directly=lambda *_: None):
            options = checked_options(None, {"report": report.append})
            training.rewrite_spans(module.graph, Escapes(module), options)
        return lambda *inputs: [None] * 2

    torch._dynamo.reset()
    torch.compile(function, backend=decide)(*inputs)
    return [line.split()[0] for line in report]


def large(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def test_large_layers_are_taken():
    assert choices_for(attend, *[large(4, 16, 4096, 128)] * 3) == ["took"]
    tokens = torch.empty(2, 4096, dtype=torch.int64)
    assert choices_for(loss_of, large(2, 4096, 2048), large(128256, 2048), tokens) == ["took"]


def returns_probabilities(q, k, v):
    return (p := (q @ k.mT).softmax(-1)) @ v, p


def changes_the_keys_meanwhile(q, k, v):
    p = (q @ (k := k.detach().clone()).mT).softmax(-1)
    k.zero_()
    return p @ (v + k)


def changes_the_keys_by_an_operator(q, k, v):
    p = (q @ (k := k.detach().clone()).mT).softmax(-1)
    torch.ops.aten.mul_.Scalar(k, 2)
    return p @ v


def adds_the_scores_to_a_bias(q, k, v):
    first_head = (bias := q[..., :1] * k[..., :1].mT)[:, 0]
    bias += q @ k.mT
    return bias.softmax(-1) @ v, first_head.sum()


@pytest.mark.parametrize(
    "function",
    [
        returns_probabilities,
        changes_the_keys_meanwhile,
        changes_the_keys_by_an_operator,
        adds_the_scores_to_a_bias,
    ],
)
def test_what_cannot_become_one_call_is_not_offered(function):
    assert not choices_for(function, *[large(1, 8, 1024, 64)] * 3)


def test_a_span_that_changes_another_tensor_is_left():
    def attend_and_note(q, k, v, seen):
        p = (q @ k.mT).softmax(-1)
        seen.add_(p.detach())
        return p @ v

    seen = torch.empty(1, 8, 1024, 1024, dtype=torch.bfloat16)
    assert "took" not in choices_for(attend_and_note, *[large(1, 8, 1024, 64)] * 3, seen)


def test_a_span_that_calls_what_needs_true_tensors_is_left():
    def attend(q, k, v):
        return (s := q @ k.mT).data.softmax(-1) * s @ v

    assert choices_for(attend, *[large(1, 8, 1024, 64)] * 3) == ["left"]
