"""How attention's operands line up: checked, then viewed in the rank that the fusion has."""

from __future__ import annotations

from typing import NamedTuple

from fuser.errors import InputError
from fuser.frontend.batches import (
    Pattern,
    Shape,
    View,
    broadcast_shape,
    fold,
    pattern_of,
    with_rank,
)

MAX_HEAD_SIZE = 1024
SCALES = ("key_scale", "value_scale")
_SINGLE = View((1,), (0,))
FACTORS = ("query", "key", "value")
_MEANINGS = {
    "attn_mask": "[..., heads, queries, keys]",
    "alibi_slopes": "[batch, heads]",
    "sink_logits": "[heads]",
    "kv_lengths": "[batch]",
    **dict.fromkeys(SCALES, "[batch, key heads]"),
}


class Arrangement(NamedTuple):
    views: dict[str, View]
    patterns: dict[str, Pattern]
    is_grouped: bool
    scores: Shape  # [..., H, Sq, Sk], as the caller sees them


def arrange(operands: dict[str, View], enable_gqa: bool, is_packed: bool) -> Arrangement:
    query, key, value = (operands[name].shape for name in FACTORS)
    scores, groups = _scores_shape(query, key, value, enable_gqa)
    with_batch = with_rank(scores, 4)
    whole = {name: _whole(name, view, with_batch, groups) for name, view in operands.items()}
    batches = fold([view.part(0, -3) for view in whole.values()])

    views, patterns = {}, {}
    for (name, view), batch in zip(whole.items(), batches, strict=True):
        batch = View((), ()) if is_packed else batch if batch.shape else _SINGLE
        front = batch.followed_by(_heads(view.part(-3, -2), name, groups))
        views[name], patterns[name] = _as_input(name, front, view.part(-2, None))
    return Arrangement(views, patterns, bool(groups > 1), scores)


def _as_input(name: str, front: View, matrix: View) -> tuple[View, Pattern]:
    """An operand has extent 1 wherever it repeats, but for the query, which sets the extents."""
    if name in FACTORS:
        own = front if name == "query" else front.collapsed()
        _, head_size = matrix.shape
        return own.followed_by(matrix), (*own.pattern(front.shape), None, head_size)
    own = front.followed_by(matrix).collapsed()
    if name == "sink_logits":  # a value of each row
        own = own.part(0, -1)
    return own, pattern_of(own.shape)


def set_apart_sequences(views: dict[str, View]) -> dict[str, View]:
    """View the packed operands as [H, total, D], and take out those with an entry per sequence."""
    offsets: list[str] = ["cu_seqlens_q", "cu_seqlens_k"]
    apart = {name: views.pop(name) for name in offsets if name in views}
    first, second = apart["cu_seqlens_q"].shape, [*apart.values()][-1].shape
    if first != second or len(first) != 1 or first == (0,):
        raise InputError(
            f"cu_seqlens_q has shape {first} and cu_seqlens_k {second}, but for B sequences each "
            "must hold B + 1 offsets."
        )
    for name in FACTORS:
        if len(views[name].shape) != 3:
            raise InputError(
                f"With cu_seqlens, {name} must be [total length, heads, head size], not "
                f"{views[name].shape}."
            )
        views[name] = views[name].permuted(1, 0, 2)
    heads, *shared = (views[name].shape[0] for name in FACTORS)
    heads, key_heads = max(heads, *shared), max(shared) if max(shared) > 1 else heads
    rows: dict[str, Shape] = {"kv_lengths": (), "alibi_slopes": (heads,)}
    rows |= {x: (key_heads,) for x in SCALES if x in views and len(views[x].shape) == 2}
    for name in (name for name in rows if name in views):
        view, shape = views.pop(name), (first[0] - 1, *rows[name])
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
    heads, key_heads, groups = with_rank(query, 3)[-3], with_rank(shared, 1)[-1], 1
    if heads != key_heads and 1 not in (heads, key_heads):
        if not enable_gqa:
            raise refuse("the numbers of heads differ. Pass enable_gqa=True to share key heads.")
        if not 0 < key_heads < heads or heads % key_heads:
            raise refuse("the query's heads must be a multiple of the key's and the value's.")
        groups, shared = heads // key_heads, (*shared[:-1], heads)
    leading = broadcast_shape(query[:-2], shared)
    if leading is None:
        raise refuse("their batch dimensions do not broadcast.")
    return (*leading, query[-2], key[-2]), groups


def _whole(name: str, view: View, scores: Shape, groups: int) -> View:
    """The operand broadcast over the batch and the heads, with two dimensions after them."""
    if name in FACTORS:
        return view.part(0, -2).expanded(scores[:-2]).followed_by(view.part(-2, None))
    shape, lacking = {  # what it broadcasts to, and how many dimensions of the scores follow that
        "attn_mask": (scores, 0),
        "alibi_slopes": (scores[:-2], 2),
        "sink_logits": (scores[-3:-2], 2),
        "kv_lengths": (scores[:-3], 3),
        **dict.fromkeys(SCALES, ((*scores[:-3], scores[-3] // groups), 2)),
    }[name]
    _check_broadcast(name, view.shape, shape)
    whole = (*scores[:-2], 1, 1) if lacking else scores  # even if there are no queries or keys
    return view.followed_by(View((1,) * lacking, (0,) * lacking)).expanded(whole)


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
    strides = (stride, 0) if name in ("key", "value", *SCALES) else (stride * groups, stride)
    return View((count // groups, groups), strides)
