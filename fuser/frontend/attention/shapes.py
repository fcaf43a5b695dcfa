"""How attention's operands line up: checked, then viewed in the rank that the fusion has."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fuser.errors import InputError
from fuser.frontend.batches import Shape, View, broadcast_shape, fold

MAX_HEAD_SIZE = 256
_MAIN = ("query", "key", "value")
_LIKE_QUERY = ("query", "out", "grad_out")  # the last two only in the backward pass
_MATRICES = (*_LIKE_QUERY, "key", "value")
_MEANINGS = {
    "attn_mask": "[..., heads, queries, keys]",
    "alibi_slopes": "[batch, heads]",
    "sink_logits": "[heads]",
    "kv_lengths": "[batch]",
}


class Arrangement(NamedTuple):
    views: tuple[View, ...]  # of each operand
    patterns: tuple[tuple[int | None, ...], ...]  # each one's shape as a fusion's input
    is_grouped: bool
    shared_by: int  # how many query heads read each key head
    scores: Shape  # [..., H, Sq, Sk], as the caller sees them


@functools.lru_cache(maxsize=1024)
def arrange(operands: tuple[tuple[str, View], ...], enable_gqa: bool) -> Arrangement:
    given = dict(operands)
    query, key, value = (given[name].shape for name in _MAIN)
    scores, groups = _scores_shape(query, key, value, enable_gqa)
    *batch, heads, queries, keys = (1, 1, *scores)[-max(4, len(scores)) :]
    whole = {
        name: _whole(name, view, (*batch, heads, queries, keys)) for name, view in given.items()
    }
    batches = fold([view.part(0, len(batch)) for view in whole.values()])

    views, patterns = [], []
    for (name, view), folded in zip(whole.items(), batches, strict=True):
        front = folded if folded.shape else View((1,), (0,))
        front = front.followed_by(_heads(view.part(-3, -2), name, groups))
        matrix = view.part(-2, None)
        if name in _MATRICES:
            own = front if name in _LIKE_QUERY else front.collapsed()  # the query sets the extents
            pattern = (*own.pattern(front.shape), None, matrix.shape[1])
            own = own.followed_by(matrix)
        else:
            own = front.followed_by(matrix).collapsed()
            own = own.part(0, -1) if name == "sink_logits" else own
            pattern = tuple(1 if size == 1 else None for size in own.shape)
        views.append(own)
        patterns.append(pattern)
    shared_by = heads if whole["key"].strides[-3] == 0 else groups
    return Arrangement(tuple(views), tuple(patterns), groups > 1, shared_by, scores)


def set_apart_sequences(views: dict[str, View]) -> dict[str, View]:
    """View the packed operands as [H, total, D], and take out those with an entry per sequence."""
    apart = {name: views.pop(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    first, second = (offsets.shape for offsets in apart.values())
    if first != second or len(first) != 1 or first == (0,):
        raise InputError(
            f"cu_seqlens_q has shape {first} and cu_seqlens_k {second}, but for B sequences each "
            "must hold B + 1 offsets."
        )
    for name in filter(views.__contains__, _MATRICES):
        if len(views[name].shape) != 3:
            raise InputError(
                f"With cu_seqlens, {name} must be [total length, heads, head size], not "
                f"{views[name].shape}."
            )
        views[name] = View(*((heads, rows, columns) for rows, heads, columns in views[name]))
    sequences, heads = first[0] - 1, max(views[name].shape[0] for name in _MAIN)
    for name, shape in (("kv_lengths", (sequences,)), ("alibi_slopes", (sequences, heads))):
        if (view := views.pop(name, None)) is not None:
            _check_broadcast(name, view.shape, shape)
            apart[name] = view.expanded(shape)
    return apart


def _scores_shape(query: Shape, key: Shape, value: Shape, enable_gqa: bool) -> tuple[Shape, int]:
    """The shape of the scores, and how many query heads share a key head that is not the only."""

    def refuse(reason: str) -> InputError:
        return InputError(f"query is {query}, key {key} and value {value}: {reason}")

    if min(map(len, (query, key, value))) < 2:
        raise refuse("each must be [..., heads, length, head size].")
    if query[-1] != key[-1]:
        raise refuse("query and key must have the same head size.")
    if not (0 < query[-1] <= MAX_HEAD_SIZE and 0 < value[-1] <= MAX_HEAD_SIZE):
        raise refuse(f"head sizes must be from 1 to {MAX_HEAD_SIZE}.")
    if key[-2] != value[-2]:
        raise refuse("key and value must have the same length.")
    shared = broadcast_shape(key[:-2], value[:-2])
    if shared is None:
        raise refuse("the batches and heads of key and value do not broadcast.")
    groups = 1
    if len(query) > 2 and shared and 1 not in (query[-3], shared[-1]) and query[-3] != shared[-1]:
        if not enable_gqa:
            raise refuse("the numbers of heads differ. Pass enable_gqa=True to share key heads.")
        if not 0 < shared[-1] < query[-3] or query[-3] % shared[-1]:
            raise refuse("the query's heads must be a multiple of the key's and the value's.")
        groups, shared = query[-3] // shared[-1], (*shared[:-1], query[-3])
    leading = broadcast_shape(query[:-2], shared)
    if leading is None:
        raise refuse("their batch dimensions do not broadcast.")
    return (*leading, query[-2], key[-2]), groups


def _whole(name: str, view: View, scores: Shape) -> View:
    """The operand broadcast over the batch and the heads, with two dimensions after them."""
    if name in _MATRICES:
        return view.part(0, -2).expanded(scores[:-2]).followed_by(view.part(-2, None))
    shapes = {"alibi_slopes": scores[:-2], "sink_logits": scores[-3:-2], "kv_lengths": scores[:-3]}
    _check_broadcast(name, view.shape, shapes.get(name, scores))
    missing = {"attn_mask": 0, "kv_lengths": 3}.get(name, 2)
    return view.followed_by(View((1,) * missing, (0,) * missing)).expanded(scores)


def _check_broadcast(name: str, shape: Shape, whole: Shape) -> None:
    if broadcast_shape(shape, whole) != whole:
        raise InputError(
            f"{name} has shape {shape}, but must broadcast to {_MEANINGS[name]}, {whole}."
        )


def _heads(heads: View, name: str, groups: int) -> View:
    """Head h as (h // groups, h % groups). Keys and values do not change within a group."""
    if groups == 1:
        return heads
    (count,), (stride,) = heads
    strides = (stride, 0) if name in ("key", "value") else (stride * groups, stride)
    return View((count // groups, groups), strides)
