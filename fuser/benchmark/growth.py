"""How the time to compile grows, from a usual graph of 100 operations to ten times that.

Each family defines about so many operations. Constants differ from one to the next, so that no
kernel can be reused. Nothing is launched.
"""

from __future__ import annotations

import math
import os
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import torch

import fuser
from fuser import ParallelType, ops
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting
from fuser.language.handles import Tensor

USUAL = 100
_ROWS, _WIDTH = 4096, 1024


def _matrix(fusion: fuser.Fusion, rows: int | None = None, width: int = _WIDTH) -> Tensor:
    return fusion.input([rows, width], torch.float16)


def _residuals(x: Tensor, operations: int) -> Tensor:
    """Every third tensor has two readers, so there are exponentially many paths."""
    for step in range(operations // 3):
        x = ops.relu(x * (1 + step / operations)) + x
    return x


def _pointwise(fusion: fuser.Fusion, operations: int) -> None:
    fusion.output(_residuals(_matrix(fusion), operations))


def _inputs(fusion: fuser.Fusion, operations: int) -> None:
    first, *others = (_matrix(fusion) * (step + 0.5) for step in range(operations // 2))
    fusion.output(sum(others, first))


def _outputs(fusion: fuser.Fusion, operations: int) -> None:
    x = _matrix(fusion)
    for step in range(operations // 2):
        fusion.output(ops.relu(x - step))


def _norms(fusion: fuser.Fusion, operations: int) -> None:
    x = _matrix(fusion)
    for step in range(operations // 20):
        x = ops.softmax(ops.rms_norm(x + step), -1)
    fusion.output(x)


def _layers(fusion: fuser.Fusion, operations: int) -> None:
    x = _matrix(fusion, width=64)
    for step in range(operations // 33):
        weights = ops.cast(ops.softmax(ops.linear(x, x) / (step + 1), -1), x.dtype)
        x = ops.cast(ops.matmul(weights, x), x.dtype)
        hidden = ops.relu(ops.linear(x, _matrix(fusion, _WIDTH, 64)) + step)
        x = ops.cast(ops.linear(ops.cast(hidden, x.dtype), _matrix(fusion, 64)) + x, x.dtype)
    fusion.output(x)


def _epilogue(fusion: fuser.Fusion, operations: int) -> None:
    product = ops.linear(_matrix(fusion), _matrix(fusion))
    fusion.output(ops.cast(_residuals(product, operations), torch.float16))


def _prologue(fusion: fuser.Fusion, operations: int) -> None:
    fusion.output(ops.linear(_residuals(_matrix(fusion), operations), _matrix(fusion)))


def _scores(fusion: fuser.Fusion, operations: int) -> None:
    q, k, v = (_matrix(fusion, width=64) for _ in "qkv")
    scores = _residuals(ops.linear(q, k), operations)
    scores = ops.where(ops.iota(scores, 1) <= ops.iota(scores, 0), scores, -math.inf)
    fusion.output(ops.matmul(ops.cast(ops.softmax(scores, -1), v.dtype), v))


def _views(fusion: fuser.Fusion, operations: int) -> None:
    """Each index is a quotient and a remainder of the one before. An addition ends each run."""
    x = _matrix(fusion, 6 * 35, 11 * 13)
    for step in range(operations // 2):
        rows = (6, 35, 11, 13, 10, 21, 33)[step % 7]
        x = ops.permute(ops.view(x, [rows, -1]), [1, 0])
        x = x + step if step % 40 == 39 else x
    fusion.output(x * 2)


def _gathers(fusion: fuser.Fusion, operations: int) -> None:
    """Pointer jumping, where each round reads the last one twice."""
    parents = fusion.input([None], torch.int32)
    for step in range(operations // 2):
        parents = ops.gather(parents, [parents]) + step
    fusion.output(parents)


def _tables(fusion: fuser.Fusion, operations: int) -> None:
    """Lookups in lookups, with torch's negative indices."""
    table = fusion.input([None], torch.int32)
    index = ops.iota(table, 0)
    for _ in range(operations // 5):
        index = ops.gather(table, [ops.where(index < 0, index + ops.size(table, 0), index)])
    fusion.output(index)


def _divisions(fusion: fuser.Fusion, operations: int) -> None:
    x = _matrix(fusion)
    index = ops.iota(x, 0) + ops.iota(x, 1)
    for step in range(operations // 4):
        index = index // (step + 3) + index % (step + 5) * 1009
    fusion.output(ops.where(index < 1000, x, 0.0))


def _by_hand(fusion: fuser.Fusion, operations: int) -> None:
    """One kernel, with a primitive or two for every tensor."""
    x = _matrix(fusion)
    for _ in range(operations // 10):
        x = _residuals(x * _matrix(fusion), 9)
    fusion.output(total := ops.sum(x, 1))
    for source in fusion.inputs:
        source.cache_after()
    total.split(1, 128)
    total.axis(0).parallelize(ParallelType.BIDx)
    total.axis(2).parallelize(ParallelType.TIDx)
    total.propagate(parallel=True)
    for tensor in reversed(fusion.tensors):
        if tensor.consumers:
            tensor.compute_at(tensor.consumers[-1], -1)


FAMILIES: dict[str, Callable[[fuser.Fusion, int], None]] = {
    "pointwise": _pointwise,
    "inputs": _inputs,
    "outputs": _outputs,
    "norms": _norms,
    "layers": _layers,
    "epilogue": _epilogue,
    "prologue": _prologue,
    "scores": _scores,
    "views": _views,
    "gathers": _gathers,
    "tables": _tables,
    "divisions": _divisions,
    "by-hand": _by_hand,
}


def _example(x: Tensor) -> torch.Tensor:
    shape = [n if isinstance(n, int) else _ROWS for n in x.shape]
    return torch.empty(shape, dtype=x.dtype, device="meta")


def compile_family(name: str, operations: int, arch: str) -> list[fuser.Kernel]:
    FAMILIES[name](fusion := fuser.Fusion(), operations)
    return fuser.compile(fusion, arch=arch).kernels(*map(_example, fusion.inputs))


def compile_times(setting: Setting, name: str) -> Result:
    """CPU seconds from the first operation's definition to the last cubin, with an empty cache."""
    seconds, arch = [], setting.arch or "sm_90a"
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FUSER_CACHE_DIR=cache):
        compile_family("pointwise", 3, arch)  # which loads NVRTC
        for operations in (USUAL, 10 * USUAL):
            start = time.process_time()
            compile_family(name, operations, arch)
            seconds.append(time.process_time() - start)
    usual, large = seconds
    return Result(f"{usual:.1f} s, then {large:.1f} s: {large / usual:.1f} times as long")
