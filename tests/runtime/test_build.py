"""NVRTC and the disk cache."""

import os
import subprocess
import sys

import pytest

import fuser
from fuser.runtime import cache, nvrtc

SOURCE = 'extern "C" __global__ void one(int* out) { *out = 1; }'
build = nvrtc.build.__wrapped__  # without the cache in memory


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_second_build_comes_from_disk(folder, monkeypatch):
    first = build(SOURCE, "one", "sm_80")
    assert build(SOURCE, "one", "sm_86") != first
    monkeypatch.setattr(nvrtc, "_compile", None)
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
    script = f"""
import runpy
cache = runpy.run_path({cache.__file__!r})
for _ in range(30):
    cache["store"]("key", bytes(range(256)) * 999)
    assert cache["load"]("key") == bytes(range(256)) * 999
"""
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(16)]
    assert [writer.wait() for writer in writers] == [0] * 16
    assert len(os.listdir(folder)) == 1


def test_refused_source_is_reported(folder):
    with pytest.raises(
        fuser.CompileError, match=r"(?s)refused the kernel one.*undefined"
    ) as caught:
        build(broken := SOURCE.replace("1", "nothing"), "one", "sm_80")
    assert caught.value.cuda == broken and not folder.exists()
