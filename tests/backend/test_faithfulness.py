"""The backend keeps torch's promises: its settings, its masks, and a result for every graph."""

import math

import pytest
import support
import torch
from compiling import ROWS, Compiled, assert_as_close_as_eager, widened
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import fuser

EMULATED = {"emulate": True}
FUSED_KERNELS = ["EFFICIENT", "CUDNN"] if support.HAS_GPU else ["FLASH"]


def heads(count, length=ROWS, size=32, **options):
    return support.random(1, count, length, size, **options)


def without_overflow(a, b):
    y = a @ b
    return torch.where(y == math.inf, 0, y)


def forties():
    return torch.full((2, ROWS, 64), 40.0, dtype=torch.float16, device=support.device_for())


# ---- Settings ----


@pytest.mark.parametrize("is_global", [False, True])
def test_precision_casts_are_emulated_when_asked_for(is_global):
    setting, (a, b) = {"emulate_precision_casts": True}, forties()
    with torch._inductor.config.patch(setting if is_global else {}):
        compiled = Compiled(without_overflow, options={} if is_global else setting)
        assert not compiled(a, b.T).any()
    assert "emulate_precision_casts=True asks for numerics" in compiled.report[0]


NUMERICS = [name for name in torch._inductor.list_options() if name.startswith("eager_numerics.")]
NUMERICS += sorted({"batch_invariant", "fallback_by_default"} & {*torch._inductor.list_options()})


@pytest.mark.parametrize("name", NUMERICS)
def test_nothing_is_taken_under_a_setting_for_numerics(name):
    compiled = Compiled(lambda x: sdpa(x, x, x) / 3, options={name: True, **EMULATED})
    compiled(heads(1, device="cpu").requires_grad_())
    assert not compiled.launched


def test_nothing_is_taken_where_torch_may_not_split_a_sum():
    matmul, (a, b) = torch.backends.cuda.matmul, forties()
    matmul.allow_fp16_reduced_precision_reduction = False, False
    try:
        compiled = Compiled(without_overflow, options=EMULATED)
        compiled(a.cpu(), b.T.cpu())  # on a GPU, torch's own product would ask for cuBLASLt
    finally:
        matmul.allow_fp16_reduced_precision_reduction = False
    assert not compiled.launched and "split_k=False asks for numerics" in compiled.report[0]


@pytest.mark.skipif(
    "emulate_precision_casts_on_saved_tensors" not in torch._inductor.list_options(),
    reason="this torch has no such setting",
)
def test_the_forward_pass_reads_a_saved_tensor_as_the_backward_pass_will():
    a, b = forties() / 8
    a[:, 0] += 2**-5  # each sum is then 1600.156, which rounds to 1600
    compiled = Compiled(lambda a, b: (a @ b - 1600).sin())
    assert not compiled(a.requires_grad_(), b.T).any()
    assert compiled.took("a product with an epilogue") == 1


def test_the_user_s_own_passes_still_run():
    seen, (a, b) = [], forties()
    with torch._inductor.config.patch(joint_custom_pre_pass=lambda graph: seen.append("joint")):
        options = {"post_grad_custom_pre_pass": lambda graph: seen.append("post")}
        compiled = Compiled(lambda a, b: (a @ b).tanh(), with_inductor=True, options=options)
        compiled(a, b.T)
    assert seen == ["joint", "post"] and len(compiled.launched) == 1


def test_the_math_kernel_is_kept_where_it_is_asked_for():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(x, x, x)

    compiled = Compiled(attend)
    compiled(heads(1).requires_grad_())
    assert not compiled.took("attention")
    assert "only SDPBackend.MATH is enabled" in compiled.report[0]


# ---- Inference and training ----


@pytest.mark.parametrize("rows", [ROWS, 1] if support.HAS_GPU else [ROWS])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("name", FUSED_KERNELS)
def test_a_row_that_sees_no_key_gives_zero(name, is_trained, rows):
    q, k, v = heads(2, rows).requires_grad_(is_trained), heads(2, 48), heads(2, 48)
    visible = support.random(1, 1, rows, 48) > 0
    visible[:, :, 0] = False
    compiled = Compiled(lambda *inputs: sdpa(*inputs, scale=0.3))
    with sdpa_kernel([getattr(SDPBackend, f"{name}_ATTENTION"), SDPBackend.MATH]):
        out = compiled(q, k, v, visible)
    assert not out[:, :, 0].any()
    exact = sdpa(*widened((q, k, v)), visible, scale=0.3)
    torch.testing.assert_close(out.double(), exact, atol=3e-3, rtol=3e-3)
    assert (compiled.took("attention"), len(compiled.launched)) == (1, 1)


@pytest.mark.parametrize("is_trained", [False, True])
def test_autocast_casts_the_mask_too(is_trained):
    def attend(x, bias):
        with torch.autocast(x.device.type, torch.float16):
            return sdpa(x, x, x, bias)

    x = heads(1, dtype=torch.float32).requires_grad_(is_trained)
    bias = torch.zeros(ROWS, ROWS, device=x.device)
    bias[0] = torch.finfo(torch.float32).min  # -inf in float16
    compiled = Compiled(attend, options=EMULATED)  # so small a call is a tie
    out = compiled(x, bias)
    assert out[:, :, 1].any() and not out[:, :, 0].any()
    assert compiled.took("attention") == 1


def test_a_rehearsal_saves_nothing_in_the_caller_s_checkpoint():
    compiled, x = Compiled(lambda x: sdpa(x, x, x)), heads(1).requires_grad_()
    checkpoint(compiled.compiled, x, use_reentrant=False).sum().backward()
    assert compiled.took("attention, with its backward") == 1 and x.grad.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0) | True,
        lambda x: torch.where(x > 0, 2.0, 2.0) @ x.float().T,
        lambda x: x.to(torch.uint8) < x.shape[0] + 250,
    ],
    ids=["a stored constant", "a constant factor", "a size beside bytes"],
)
def test_constants_and_sizes_mean_what_they_do_in_eager(function):
    x = support.integers(7, 16, dtype=torch.float32).abs()
    compiled = Compiled(function, dynamic=True, options=EMULATED)
    support.assert_exact(compiled(x), compiled.function(x))


# ---- What fuser would refuse ----


def assert_left_and_right(compiled, inputs, words):
    out = compiled(*inputs)
    assert not compiled.took("attention")
    assert any(line.startswith("left") and words in line for line in compiled.report)
    assert_as_close_as_eager(out, compiled.function(*inputs), compiled.function(*widened(inputs)))
    if out.requires_grad:
        out.sum().backward()


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("function", [lambda x: sdpa(x, x, x), lambda x: (x @ x.mT).tanh()])
def test_bfloat16_is_left_on_turing(function, is_trained, monkeypatch):
    monkeypatch.setenv("FUSER_ARCH", "sm_75")
    x = heads(1, dtype=torch.bfloat16, device="cpu").requires_grad_(is_trained)
    assert_left_and_right(compiled := Compiled(function, options=EMULATED), [x], "needs sm_80")
    assert not compiled.took("a product with an epilogue")


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(1, 8, ROWS, 8), (1, 2, 16, 8), (1, 4, 16, 8)], "do not broadcast"),
        ([(1, 1, ROWS, 1032)] * 3, "head sizes must be from 1 to 1024"),
    ],
)
def test_training_that_attention_refuses_is_left(shapes, words):
    inputs = [support.random(*shape).requires_grad_() for shape in shapes]
    compiled = Compiled(lambda *inputs: sdpa(*inputs, enable_gqa=True))
    assert_left_and_right(compiled, inputs, words)


def test_a_head_size_that_grows_past_the_limit_is_left():
    compiled = Compiled(lambda x: sdpa(x, x, x, scale=0.1), dynamic=True)
    for size in (32, 1032):
        x = heads(2, size=size).requires_grad_()
        out = compiled(x)
    assert compiled.took("attention, with its backward") == 1
    assert_as_close_as_eager(out, compiled.function(x), compiled.function(*widened([x])))


def test_too_many_dimensions_are_left():
    x = support.integers(*[2] * 11, 4, 2).permute(*range(10, -1, -1), 11, 12)
    compiled = Compiled(lambda x: (x + x.flip(0)).abs(), options=EMULATED)
    support.assert_exact(compiled(x), compiled.function(x))


def test_too_much_work_for_the_emulator_is_left(monkeypatch):
    monkeypatch.setattr(fuser.runtime.emulation, "MAX_WORK", 10)
    compiled = Compiled(lambda x: (x @ x.mT).tanh(), options=EMULATED)
    assert_left_and_right(compiled, [heads(1, device="cpu")], "run on the emulator")
