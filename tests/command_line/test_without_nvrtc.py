"""Without NVRTC, fuser says how to install it."""

import re

import pytest
import support
import torch
from cuda import pathfinder

import fuser
from fuser.__main__ import main
from fuser.runtime import nvrtc

REMEDY = r"was not found.*\n +\S+ -m pip install 'nvidia-cuda-nvrtc>=13,<14'"


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(nvrtc, "libraries", nvrtc.libraries.__wrapped__)
    monkeypatch.setattr(nvrtc, "build", nvrtc.build.__wrapped__)


def test_info_still_shows_the_rest(capsys):
    assert main(["info"]) == 1
    printed = capsys.readouterr().out
    assert re.search(REMEDY, printed)
    assert "Cache" in printed and printed.count("  sm_") == 10


@pytest.mark.parametrize("command", ["demo", "check"])
def test_commands(command, capsys):
    assert main([command]) == 1
    assert re.search(REMEDY, capsys.readouterr().err)


def test_a_program():
    fusion = fuser.Fusion()
    fusion.output(fusion.input([None], torch.float16) + 1)
    for call in (fuser.compile(fusion), fuser.compile(fusion).kernels):
        with pytest.raises(fuser.CompileError, match=REMEDY):
            call(support.random(3))
