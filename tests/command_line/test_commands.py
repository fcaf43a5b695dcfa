"""python -m fuser demo and info."""

import re
from pathlib import Path

import support

from fuser.__main__ import main
from fuser.runtime import cache


def test_demo_shows_the_schedule_the_cuda_and_the_error(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "Kernel 1 of 1 was scheduled by" in printed
    assert ("PTX emulator" in printed) != support.HAS_GPU
    assert "Greatest error against torch" in printed
    assert "__global__" in Path(re.search(r"The CUDA: +(.*)", printed)[1]).read_text()


def test_info_names_nvrtc_every_target_and_the_cache(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    cache.store("key", "value")
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"NVRTC +1\d\.\d", printed)
    assert printed.count("  sm_") == 10
    assert printed.count("the default") == 1
    assert f"{tmp_path}: 1 entries" in printed


def test_info_says_when_the_cache_cannot_be_used(capsys, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", __file__)
    assert main(["info"]) == 0
    assert "not usable (File exists); set FUSER_CACHE_DIR" in capsys.readouterr().out
