"""NVRTC and the disk cache."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from programs import matmul, run_python
from support import assert_exact, integers, meta

import fuser
from fuser import ops
from fuser.runtime import nvrtc

SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'
build = nvrtc.build.__wrapped__  # without the cache in memory


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_second_build_comes_from_disk(folder, monkeypatch):
    first = build(SOURCE, "one", "sm_80")
    assert build(SOURCE, "one", "sm_86") != first
    monkeypatch.setattr(nvrtc.Release, "compile", None)
    assert build(SOURCE, "one", "sm_80") == first


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:99] + data[100:]],
    ids=["truncated", "empty", "changed"],
)
def test_damaged_entry_is_built_again(folder, damage):
    first = build(SOURCE, "one", "sm_80")
    (entry,) = folder.iterdir()
    entry.write_bytes(broken := damage(entry.read_bytes()))
    assert build(SOURCE, "one", "sm_80").cubin == first.cubin
    assert entry.read_bytes() != broken


@pytest.mark.parametrize("make", ["mkdir", "touch"], ids=["read_only", "a_file"])
def test_unusable_folder_only_costs_time(folder, make):
    getattr(folder, make)(mode=0o555)
    assert ".entry one" in build(SOURCE, "one", "sm_80").ptx


def test_16_processes_write_one_entry(folder):
    run_python("""
import multiprocessing
from fuser.runtime import cache
def write():
    for _ in range(30):
        cache.store("key", bytes(range(256)) * 999)
        assert cache.load("key") == bytes(range(256)) * 999
writers = [multiprocessing.get_context("fork").Process(target=write) for _ in range(16)]
for step in ("start", "join"):
    for writer in writers:
        getattr(writer, step)()
assert [writer.exitcode for writer in writers] == [0] * 16
""")
    assert len(os.listdir(folder)) == 1


def test_refused_source_is_reported(folder):
    with pytest.raises(
        fuser.CompileError, match=r"(?s)refused the kernel one.*undefined"
    ) as caught:
        build(broken := SOURCE.replace("1", "nothing"), "one", "sm_80")
    assert caught.value.cuda == broken and not folder.exists()


@pytest.mark.parametrize(
    "pins",
    [
        "cuda-toolkit 12.6.3 cuda-bindings 12.9.4 nvidia-cuda-nvrtc-cu12 12.6.85",
        "cuda-toolkit 12.8.1 cuda-bindings 12.9.4 nvidia-cuda-nvrtc-cu12 12.8.93",
        "cuda-toolkit 13.0.2 cuda-bindings 13.0.3 nvidia-cuda-nvrtc 13.0.88",
        "cuda-toolkit 13.2.1 cuda-bindings 13.2.0 nvidia-cuda-nvrtc 13.2.78",
    ],
)
def test_every_extra_admits_what_a_cuda_build_of_torch_pins(pins):
    pinned = dict(zip(pins.split()[::2], pins.split()[1::2], strict=True))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    shared = [x for each in lists for x in map(Requirement, each) if x.name in pinned]
    assert len(shared) >= 2 and all(pinned[x.name] in x.specifier for x in shared)


def test_without_nvrtc_12_volta_is_still_emulated(monkeypatch):
    if nvrtc.version() < (13, 0):
        pytest.skip("the main NVRTC builds sm_70")
    first = nvrtc.libraries()[:1]
    monkeypatch.setattr(nvrtc, "libraries", lambda: first)
    monkeypatch.setattr(nvrtc, "build", build)
    program = fuser.compile(matmul(), arch="sm_70")
    a, b = integers(16, 8, device="cpu"), integers(8, 16, device="cpu")
    assert_exact(program(a, b), a.float() @ b.float())
    with pytest.raises(fuser.CompileError, match=r"cannot build a cubin for sm_70.*\[cu12\]"):
        _ = program.kernels(a, b)[0].cubin


SERIALISED = """
extern "C" __global__ void slow(float* d, unsigned long long tile) {
  float a = 0, b = 0, c = 0, e = 0;
  asm volatile("wgmma.fence.sync.aligned;");
  for (int step = 0; step < 2; ++step, a *= 3)
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4,"
                 "1, 1, 1, 0, 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(e) : "l"(tile));
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  *d = a + b + c + e;
}"""


def test_serialised_mmas_are_reported_from_the_cache_too(folder):
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="slow is right, but .* one at a time, due to"):
            build(SERIALISED, "slow", "sm_90a")


def test_the_oldest_nvrtc_keeps_wgmmas_in_flight(monkeypatch):
    old = [release for release in nvrtc.releases() if release.version < (12, 9)]
    if not old:
        pytest.skip("needs NVRTC 12.6 or 12.8")
    monkeypatch.setattr(nvrtc, "releases", lambda: iter(old))
    monkeypatch.setattr(nvrtc, "build", build)
    program = fuser.compile(matmul(), arch="sm_90a")
    (kernel,) = program.kernels(meta(4096, 4096), meta(4096, 4096))
    assert "release 12." in kernel.ptx and "wgmma" in kernel.ptx and "C75" not in kernel.log
    a, b = integers(72, 136, device="cpu"), integers(136, 80, device="cpu")
    assert_exact(program(a, b), a.float() @ b.float())


@pytest.mark.parametrize("blocks", [1, 2])
def test_sm_120_loads_by_tma_without_a_call_into_the_driver(blocks):
    fusion = fuser.Fusion()
    row = fusion.input([None, 64], torch.float32)
    offsets = fusion.input([blocks, 1, 1], torch.float32)
    fusion.output(out := ops.broadcast(row, [True, False, False]) + offsets)
    tile = row.cache_after(fuser.LoadStoreOp.Tma)
    tile.set_memory_type(fuser.MemoryType.Shared)
    out.split(1, 16)
    out.reorder({0: 1, 1: 0})
    out.propagate(-1)
    out.axis(0).parallelize(fuser.ParallelType.BIDx)
    out.axis(1).parallelize(fuser.ParallelType.Cluster)
    out.axis(-1).parallelize(fuser.ParallelType.TIDx)
    for axis in (-2, -1):
        tile.axis(axis).parallelize(fuser.ParallelType.Bulk)
    tile.consumers[0].inline_at(2)
    tile.inline_at(1)
    x, y = (integers(*s, dtype=torch.float32, device="cpu") for s in [(40, 64), (blocks, 1, 1)])
    program = fuser.compile(fusion, arch="sm_120")
    assert_exact(program(x, y), x + y)
    (kernel,) = program.kernels(x, y)
    assert "tensor.2d.shared::cta.global" in kernel.ptx and b"__cuda_syscall" not in kernel.cubin
    (on_hopper,) = fuser.compile(fusion, arch="sm_90a").kernels(x, y)
    assert ("multicast" in on_hopper.ptx) == (blocks == 2)


def test_a_torch_without_torchscripts_tracer_will_do():
    script = """
import torch
vars(torch._C).pop("_is_tracing", None)
import fuser
ones = torch.ones(8, 8, dtype=torch.float16)
assert fuser.matmul(ones, ones).eq(8).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
