"""Results that go to the caller's own tensors."""

import pytest
import torch
from programs import by_hand, matmul, scaled_sum
from support import assert_exact, integers
from torch.fx.experimental.proxy_tensor import make_fx

import fuser
from fuser import ops

VIEWS = {
    "dense": (lambda room: room.flatten()[: 72 * 40].view(72, 40), 1),
    "rows apart": (lambda room: room[:72, 8:48], 1),
    "unaligned": (lambda room: room[1:73, 3:43], None),
    "transposed": (lambda room: room[:40, :72].T, 2),
    "every other": (lambda room: room[:72, :80:2], 2),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_out_of_any_strides_gets_the_result_and_nothing_else_changes(kind):
    view, launches = VIEWS[kind]
    a, b = integers(72, 64), integers(64, 40)
    room = integers(80, 96, dtype=torch.float32)
    expected, out = room.clone(), view(room)
    view(expected).copy_(a.float() @ b.float())
    with fuser.record() as launched:
        assert fuser.compile(matmul())(a, b, out=out) is out
    assert_exact(room, expected)
    assert launches in (None, len(launched))


def test_several_outputs_and_a_hand_schedule():
    fusion = fuser.Fusion()
    x = fusion.input([None, 24], torch.float32)
    fusion.output(x * 2)
    fusion.output(ops.sum(x, 0))
    x, room = integers(9, 24, dtype=torch.float32), integers(10, 24, dtype=torch.float32)
    fuser.compile(fusion)(x, out=(room[:9], room[9]))
    assert_exact(room, torch.cat([x * 2, x.sum(0, keepdim=True)]))
    fuser.compile(by_hand())(x[:, :9], out=room[:9, 1:10].T)
    assert_exact(room[:9, 1:10].T, x[:, :9] + 1)


def test_out_may_lie_between_an_inputs_rows_but_not_in_them():
    program, room = fuser.compile(scaled_sum()), integers(6, 32)
    x, y = room[:, :16], integers(6, 16)
    program(x, y, 2.0, out=room[:, 16:])
    assert_exact(room[:, 16:], x * 2 + y)
    for out in (x, room[:, 8:24]):
        with pytest.raises(fuser.InputError, match="out overlaps the argument x"):
            program(x, y, 2.0, out=out)


REFUSED = {
    "out is sparse": lambda: integers(6, 16).to_sparse(),
    "overlaps itself": lambda: integers(1, 16).expand(6, 16),
    r"float16 of shape \[6, 16\]": lambda: integers(6, 15),
    "not torch.float32": lambda: integers(6, 16, dtype=torch.float32),
    "must be a tensor": lambda: [integers(6, 16)] * 2,
    "has no gradient": lambda: integers(6, 16).requires_grad_(),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_out_is_refused(words):
    with pytest.raises(fuser.InputError, match=words):
        fuser.compile(scaled_sum())(integers(6, 16), integers(6, 16), 2.0, out=REFUSED[words]())


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    weight, saved = integers(6, 16).requires_grad_(), integers(6, 16)
    loss = (weight * saved).sum()
    fuser.compile(scaled_sum())(integers(6, 16), integers(6, 16), 2.0, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_torch_compile():
    program, x, out = fuser.compile(scaled_sum()), integers(6, 16), integers(6, 16)
    torch.compile(lambda: program(x, x, 2.0, out=out), backend="aot_eager", fullgraph=True)()
    assert_exact(out, 3 * x)
    with pytest.raises(fuser.InputError, match="out must be a tensor"):
        make_fx(lambda: program(x, x, 2.0, out=(out, out)))()


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)], ids=str)
def test_matmul_writes_into_out(order):
    a, b = integers(3, 20, 32), integers(32, 24)
    out = integers(*[(3, 20, 24)[dim] for dim in order]).permute(order)
    assert fuser.matmul(a, b, out=out) is out
    assert_exact(out, a.float() @ b.float())
    with pytest.raises(fuser.InputError, match=r"of shape \[3, 20, 24\], not .* \[20, 3, 24\]"):
        fuser.matmul(a, b, out=out.transpose(0, 1))
    with pytest.raises(fuser.InputError, match="out overlaps the argument a"):
        fuser.matmul(a, integers(32, 32), out=a)


def test_attention_writes_heads_between_tokens():
    q, out = integers(2, 2, 40, 32) / 4, integers(2, 40, 2, 32).transpose(1, 2)
    lse = integers(2, 2, 40, dtype=torch.float32)
    fuser.attention(q, q, q, return_lse=True, out=(out, lse))
    for given, expected in zip((out, lse), fuser.attention(q, q, q, return_lse=True), strict=True):
        assert_exact(given, expected)
