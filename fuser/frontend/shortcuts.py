"""A frontend's call that differs from an earlier one only in its addresses goes straight to launch.

The first call is watched. If it ran one program on views of its tensors and gave back views of the
results, then later ones need no checks, and no views either: a view has the same address.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled

from fuser.runtime.lowering import remember
from fuser.runtime.program import PLAIN_TENSORS, Run, diversion, watched_runs
from fuser.runtime.stages import Prepared
from fuser.runtime.training import as_tuple, requires_gradient

_REMEMBERED_CALLS = 1024


class _Shortcut(NamedTuple):
    prepared: Prepared  # whose results have the shapes that the caller sees
    numbers: Sequence[Any]  # the program's inputs that follow the tensors
    spans: list[int]  # in bytes, of the tensors and then of those of `out`


_known: dict[Hashable, _Shortcut] = {}
_lock = threading.Lock()


def repeated(call: Callable[[], Any], facts: list[Any], tensors: list[Any], out: Any) -> Any:
    """`call()`. The `facts` say all that it depends on besides the tensors, and nothing traces."""
    count, addresses = len(tensors), []
    outs: Sequence[Any] = ()
    if out is not None:
        outs = out if type(out) in (tuple, list) else (out,)
        tensors += outs
        facts.append(count)
    try:
        for x in tensors:
            if type(x) not in PLAIN_TENSORS or (address := x.data_ptr()) == 0:  # as on "meta"
                raise TypeError
            addresses.append(address)
            facts += (
                x.shape, x.stride(), x.dtype, x.get_device(), x.requires_grad, x.is_neg(),
                address % 16, addresses.index(address),
            )  # fmt: skip
        facts.append(is_grad_enabled())
        known = _known.get(key := tuple(facts))
    except (TypeError, RuntimeError):  # no dense tensor, or a setting without a hash
        key, known = (), None
    if known and not diversion.get():
        prepared, numbers, spans = known
        is_stale = prepared.assumptions and prepared.is_stale()
        if not (is_stale or (outs and _may_overlap(addresses, spans, count))):
            if outs:
                torch.autograd.graph.increment_version(outs)
            addresses[count:] = numbers
            return prepared.run(addresses, outs)
    runs: list[Run] = []
    token = watched_runs.set(runs)
    try:
        results = call()
    finally:
        watched_runs.reset(token)
    is_one_launch = key and len(runs) == 1 and not requires_gradient(tensors)
    if is_one_launch and (found := _shortcut(runs[0], tensors, count, as_tuple(results))):
        with _lock:
            remember(_known, key, found, _REMEMBERED_CALLS)
    return results


def _shortcut(
    run: Run, tensors: list[torch.Tensor], count: int, results: Sequence[torch.Tensor]
) -> _Shortcut | None:
    viewed, numbers = run.inputs[:count], run.inputs[count:]
    own, given = [*viewed, *as_tuple(run.results)], [*tensors[:count], *results]
    if any(isinstance(x, torch.Tensor) for x in numbers) or _addresses(own) != _addresses(given):
        return None  # as with dropout's seed, or a tensor that is passed by value
    prepared = run.prepared.returning([x.shape for x in results])
    return _Shortcut(prepared, numbers, list(map(_span, tensors)))


def _addresses(values: list[Any]) -> list[int | None]:
    return [x.data_ptr() if isinstance(x, torch.Tensor) else None for x in values]


def _span(x: torch.Tensor) -> int:
    steps = zip(x.shape, x.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * x.itemsize


def _may_overlap(addresses: list[int], spans: list[int], count: int) -> bool:
    for out in range(count, len(addresses)):
        for other in range(out):
            if -spans[other] < addresses[other] - addresses[out] < spans[out]:
                return True
    return False
