"""Seconds a kernel for a first call in a new process: with an empty disk cache, then a full one."""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch

import fuser
from fuser.benchmark import attention, products, training
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting


def first_calls(setting: Setting) -> Result:
    dtype = str(setting.dtype).removeprefix("torch.")
    command = [sys.executable, "-m", __name__, dtype, setting.arch or ""]
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"FUSER_CACHE_DIR": folder}
        for state in ("cold", "warm"):
            printed = subprocess.check_output(command, env=environment, text=True)
            seconds |= {f"{name} {state}": value for name, value in json.loads(printed).items()}
    return Result("; ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))


def _seconds(setting: Setting) -> dict[str, float]:
    contests = {
        "matmul": products.matmul(setting, 4096, 4096, 4096),
        "attention": attention.plain(setting, (4, 16, 4096, 128), is_causal=True),
        "forward and backward": training.forward_and_backward(setting, (4, 16, 4096, 128)),
    }
    # The first gradient in any process has torch import sympy, which is not a kernel's cost.
    leaf = torch.ones(1, device=setting.device, requires_grad=True)
    torch.autograd.grad(leaf * 2, leaf, leaf.detach())
    seconds = {}
    for name, contest in contests.items():
        torch.cuda.synchronize()
        start = time.perf_counter()
        with fuser.record() as launched:
            contest.ours["fuser"]()
        torch.cuda.synchronize()
        seconds[name] = (time.perf_counter() - start) / len(launched)
    return seconds


if __name__ == "__main__":
    print(json.dumps(_seconds(Setting("cuda", getattr(torch, sys.argv[1]), sys.argv[2] or None))))
