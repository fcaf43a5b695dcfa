"""Small programs for the runtime's tests."""

import subprocess
import sys
from pathlib import Path

import torch

import fuser
from fuser import ParallelType, ops


def run_python(source: str) -> None:
    folders = list(map(str, [Path(fuser.__file__).parents[1], *Path(__file__).parents[:2]]))
    script = f"import sys; sys.path += {folders}\n{source}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def scaled_sum() -> fuser.Fusion:
    """x * scale + y."""
    fusion = fuser.Fusion()
    x, y = (fusion.input([None, None], torch.float16, name) for name in "xy")
    fusion.output((x * fusion.scalar(torch.float32, "scale") + y).named("out"))
    return fusion


def by_hand(rows: ParallelType = ParallelType.BIDx) -> fuser.Fusion:
    """x + 1, with a block for each row and a thread for each column."""
    fusion = fuser.Fusion()
    out = (fusion.input([None, None], torch.float32, "x") + 1).named("out")
    fusion.output(out)
    out.axis(0).parallelize(rows)
    out.axis(1).parallelize(ParallelType.TIDx)
    return fusion


def matmul() -> fuser.Fusion:
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16, name) for name in "ab")
    fusion.output(ops.matmul(a, b))
    return fusion
