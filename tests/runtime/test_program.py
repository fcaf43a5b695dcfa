"""Compiling, remembering and launching."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import by_hand, matmul, run_python, scaled_sum
from support import assert_exact, device_for, integers, meta

import fuser
from fuser.runtime import nvrtc


def test_kernel_describes_itself():
    (kernel,) = fuser.compile(scaled_sum(), arch="sm_86").kernels(meta(8, 8), meta(8, 8), 1.0)
    assert kernel.arch == kernel.built_for == "sm_86" and ".target sm_86" in kernel.ptx
    assert kernel.name in kernel.cuda and kernel.cubin.startswith(b"\x7fELF")
    assert 0 < kernel.registers < 64 and kernel.spill_bytes == kernel.shared_bytes == 0
    assert "def schedule(fusion):" in kernel.schedule


def test_program_is_a_snapshot_and_leaves_the_fusion_alone():
    fusion, x = scaled_sum(), integers(3, 8)
    before, program = str(fusion), fuser.compile(fusion)
    program(x, x, 1.0)
    assert str(fusion) == before
    fusion.output(fusion["x"] * 5)
    assert_exact(program(x[:2], x[:2], 1.0), 2 * x[:2])


def test_records_nest_and_end():
    program, x = fuser.compile(scaled_sum()), integers(3, 8)
    with fuser.record() as outer:
        program(x, x, 1.0)
        with fuser.record() as inner:
            program(x, x, 2.0)
    program(x, x, 3.0)
    assert len(inner) == 1 and outer == inner * 2


def test_cpu_tensors_follow_the_environment(monkeypatch):
    program, x = fuser.compile(scaled_sum()), integers(3, 8, device="cpu")
    with fuser.record() as launched:
        for arch in ("", "sm_75"):
            monkeypatch.setenv("FUSER_ARCH", arch)
            program(x, x, 1.0)
    assert [kernel.arch for kernel in launched] == ["sm_90a", "sm_75"]


def test_volta_runs_without_its_cubin():
    program, x = fuser.compile(scaled_sum(), arch="sm_70"), integers(3, 8)
    assert_exact(program(x, x, 1.0), 2 * x)
    (kernel,) = program.kernels(x, x, 1.0)
    if nvrtc.can_build("sm_70"):
        assert ".target sm_70" in kernel.ptx
    else:
        with pytest.raises(fuser.CompileError, match=r"sm_70.*tensor-fuser\[cu12\]"):
            _ = kernel.cubin


def test_threads_bound_to_a_symbolic_extent_compile_for_its_value():
    program = fuser.compile(by_hand())
    with fuser.record() as launched:
        for shape in [(3, 20), (5, 20), (3, 24)]:
            x = integers(*shape, dtype=torch.float32)
            assert_exact(program(x), x + 1)
    assert launched[0] is launched[1] is not launched[2]


def test_2000_lengths_compile_a_handful_of_times_and_memory_levels_off():
    program = fuser.compile(matmul())
    kernels = {k for m in range(1, 2001, 23) for k in program.kernels(meta(m, 256), meta(256, 512))}
    assert len(kernels) <= 6
    program, empty = fuser.compile(scaled_sum()), integers(400, 0)
    for rows in range(400):
        program(empty[:rows], empty[:rows], rows / 3)
    assert len(program._prepared) <= 256


def test_inputs_and_outputs_are_freed_without_the_collector():
    program = fuser.compile(matmul())
    gc.disable()
    try:
        for _ in ("cold", "warm"):
            a, b = integers(16, 16), integers(16, 16)
            references = [weakref.ref(tensor) for tensor in (a, b, program(a, b))]
            del a, b
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_threads_share_a_cold_program():
    program, right = fuser.compile(matmul()), integers(32, 16)
    lefts = [integers(24, 32) for _ in range(8)]
    repeats = 200 if right.is_cuda else 1
    with fuser.record() as launched, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda a: [program(a, right) for _ in range(repeats)], lefts))
    for left, each in zip(lefts, results, strict=True):
        assert_exact(torch.stack(each), (left.float() @ right.float()).expand(repeats, -1, -1))
    assert len(launched) == 8 * repeats and len(set(launched)) == 1


def test_first_use_in_a_forked_child():
    run_python(f"""
import os, torch, fuser, programs
program = fuser.compile(programs.scaled_sum())
meta = torch.empty(5, 5, dtype=torch.float16, device="meta")
program.kernels(meta, meta, 1.0)
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    x = torch.ones(3, 8, dtype=torch.float16, device={device_for()!r})
    os._exit(program(x, x, 2.0).sum().item() != 72)
assert os.wait()[1] == 0
""")


def test_schedule_that_no_arguments_could_save_is_refused_at_compile():
    fusion = by_hand()
    fusion["out"].axis(0).parallelize(fuser.ParallelType.TIDx)
    with pytest.raises(fuser.ScheduleError, match="two axes that are TIDx"):
        fuser.compile(fusion)


def test_autotuning_leaves_inputs_and_random_state_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    a, b = integers(72, 64), integers(64, 64)
    state = torch.cuda.get_rng_state if a.is_cuda else torch.get_rng_state
    before = a.clone(), b.clone(), state()
    assert_exact(fuser.compile(matmul(), autotune=True)(a, b), a.float() @ b.float())
    assert all(map(torch.equal, before, (a, b, state())))


@pytest.mark.gpu
def test_side_stream():
    program, a, b = fuser.compile(matmul()), integers(256, 256), integers(256, 256)
    program(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake this
        a.neg_()
        result = program(a, b)
    torch.cuda.synchronize()
    assert_exact(result, a.float() @ b.float())


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(300, 256), (64, 16384)], ids=["plain", "split_k"])
def test_graph_replays_see_new_inputs(m, k):
    fusion = matmul()
    fusion.output(fuser.ops.sum(fuser.ops.cast(fusion["a"], torch.float32), [0, 1]))
    program, a, b = fuser.compile(fusion), integers(m, k), integers(k, 128)
    program(a.clone(), b.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        product, total = program(a, b)
    for _ in range(100):
        a.random_(-2, 3)
        graph.replay()
        assert_exact(product, a.double() @ b.double())
        assert_exact(total, a.double().sum())


@pytest.mark.gpu
def test_launch_builds_for_the_gpu_at_hand():
    x = integers(3, 8)
    with fuser.record() as launched:
        fuser.compile(scaled_sum(), arch="sm_70")(x, x, 1.0)
    major, minor = torch.cuda.get_device_capability()
    assert launched[0].arch == "sm_70" and launched[0].built_for.startswith(f"sm_{major}{minor}")
    absent = "sm_100a" if device_for("sm_100a") == "cpu" else "sm_90a"
    with pytest.raises(fuser.InputError, match=f"lacks instructions of arch='{absent}'"):
        fuser.compile(scaled_sum(), arch=absent)(x, x, 1.0)
    with pytest.raises(fuser.InputError, match="y is on cpu, but x is on cuda"):
        fuser.compile(scaled_sum())(x, x.cpu(), 1.0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_a_gpu_that_is_not_current():
    a = integers(64, 64, device="cuda:1")
    assert_exact(fuser.compile(matmul())(a, a), a.float() @ a.float())
    assert torch.cuda.current_device() == 0


def test_an_extent_is_passed_as_a_number():
    fusion = fuser.Fusion()
    x, parts = fusion.input([None], torch.float32), fusion.extent("parts")
    fusion.output(fuser.ops.sum(fuser.ops.view(x, [parts, -1]), 1))
    program, values = fuser.compile(fusion), integers(24, dtype=torch.float32)
    for count in (2, 3):
        assert torch.equal(program(values, count), values.view(count, -1).sum(1))
    with pytest.raises(fuser.InputError, match="parts is an extent: pass a Python int"):
        program(values, 2.0)
