"""Split-KV: a few queries against many keys, in enough parts to occupy every processor.

The scores get one more dimension in front, the part, and each part sees a window of the keys. It
leaves a float32 result with its maximum and its sum, and a second fusion weighs the parts by those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fuser.arch.targets import target_named
from fuser.frontend.attention.arguments import LinedUp
from fuser.frontend.attention.definition import (
    LINED_UP,
    Attention,
    Parameter,
    Softmax,
    as_column,
    counting,
    program_of,
)
from fuser.frontend.batches import View
from fuser.ir.graph.enums import ParallelType
from fuser.language import ops
from fuser.language.handles import Fusion, Tensor
from fuser.runtime.program import Program, compile, executor_for

_MOST_QUERIES = 8
_FEWEST_KEYS = 4096  # below this, the second kernel costs about what the split saves
_FEWEST_KEYS_IN_A_PART = 512
_TILE = 128  # parts start at multiples of this, so that no tile of keys is shared
_WHOLE = 4096  # the device shares out the keys in use, by a fraction of this, with no division
_MOST_KEYS = 2**26  # so that tiles times the fraction stay within int32


def parts_for(call: LinedUp) -> int:
    *_, queries, keys = scores = call.scores
    is_long = queries <= _MOST_QUERIES and _FEWEST_KEYS <= keys < _MOST_KEYS
    if not is_long or 0 in scores or call.variant.is_trained:
        return 1
    executor, arch = executor_for(call.device), call.variant.arch
    processors = executor.processors(target_named(arch) if arch else executor.default_target())
    blocks = math.prod(scores[:-1]) // max(queries, call.shared_by)  # the longer is a tile's rows
    return max(1, min(processors // blocks, keys // _FEWEST_KEYS_IN_A_PART))


def in_parts(call: LinedUp, parts: int) -> tuple[Callable[..., Any], LinedUp]:
    """What to call, and with what. Its results have all batches and heads in one dimension."""
    lined_up = [name for name in call.views if name in LINED_UP]
    views = {name: View((1,), (0,)).followed_by(call.views[name]) for name in lined_up}
    parameters = [
        x._replace(shape=(1, *x.shape)) if x.shape and x.name in LINED_UP else x
        for x in call.variant.parameters
    ]
    parameters.append(Parameter("fraction", torch.int32))
    fraction = -(-_WHOLE // parts)
    longest = _share(call.scores[-1], fraction)
    variant = call.variant._replace(parameters=tuple(parameters), returns_lse=False)
    attend = program_of(_Part, variant)
    join = _joining(parameters[0].dtype, call.variant.returns_lse, variant.arch)
    rows = math.prod(call.scores[:-1])

    def run(arguments: list[Any]) -> Any:
        results = attend(*arguments, fraction, parts, longest)
        return join(*[x.view(parts, rows, -1) for x in results])

    restrided = tuple({*call.restrided, *lined_up})
    return run, replace(call, views=call.views | views, restrided=restrided)


def _share(keys: Any, fraction: Any) -> Any:
    """The keys of one part, in whole tiles: of a number, or of a fusion's tensor."""
    tiles = (keys + (_TILE - 1)) // _TILE
    return (tiles * fraction + (_WHOLE - 1)) // _WHOLE * _TILE


class _Part(Attention):
    layout = "split"

    def place(self) -> None:
        given = self.given
        self.count_rows()
        others = [True] * (given["query"].ndim - 2)
        part = ops.broadcast(counting(self.fusion, "parts"), [False, *others]).named("part")
        longest = self.fusion.extent("longest")
        share = _share(self.keys, given["fraction"]).named("share")
        start = (as_column(part) * share).named("start")
        rest = (self.keys - start).named("rest")
        for name, axis in (("key", -2), ("value", -2), ("attn_mask", -1)):
            self.take(name, axis, start, rest, longest)
        self.multiply()
        self.conditions += [self.j < share, self.j < rest]
        self.b, self.j = self.flat_index(range(1, self.head_axes.start)), self.j + start
        if "sink_logits" in given:  # the first part counts it
            given["sink_logits"] = ops.where(ops.eq(part, 0), given["sink_logits"], -math.inf)

    def finish(self, out: Tensor, row: Softmax) -> None:
        for result in (out, row.top, row.total):
            self.fusion.output(result)


@functools.cache
def _joining(dtype: torch.dtype, returns_lse: bool, arch: str | None) -> Program:
    """It has little to do and is bound by latency, so every part of every element gets a thread."""
    fusion = Fusion("attention_join")
    parts, tops, totals = (
        ops.permute(fusion.input([None, None, width], torch.float32, name), [1, 2, 0])
        for name, width in (("parts", None), ("tops", 1), ("totals", 1))
    )
    row = Softmax(tops, counts=totals)
    weighted = ops.sum(row.weights * parts, -1).named("weighted")
    fusion.output(ops.cast(weighted * row.inverse, dtype).named("out"))
    if returns_lse:
        fusion.output(row.lse)
    weighted.split(2, 16)
    weighted.split(1, 32)
    for axis, kind in ((0, "BIDx"), (1, "BIDy"), (2, "TIDx"), (4, "TIDy")):
        weighted.axis(axis).parallelize(ParallelType[kind])
    weighted.propagate(parallel=True)
    for tensor in reversed(fusion.tensors):
        tensor.inline_at(-1, best_effort=True)
    return compile(fusion, arch=arch)
