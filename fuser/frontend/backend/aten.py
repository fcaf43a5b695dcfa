"""ATen's operations on the builder's values, for those that Inductor's decompositions leave.

What an operation computes is in the table of fuser/language/torchlike. Here is what becomes of its
dimensions, which a graph merges and splits all the time and a fusion keeps apart.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fuser.frontend.backend.factors import Untranslatable, Varying, dim_of, leaves
from fuser.frontend.backend.joining import joined, piece
from fuser.frontend.backend.values import SHORT, Builder, Value
from fuser.frontend.matmul.scaled import NO_BLOCK, block_of
from fuser.language import ops
from fuser.language.handles import Tensor
from fuser.language.torchlike import ENTRIES
from fuser.language.torchlike.pointwise import scaled, times

_PRIMS = ("convert_element_type", "iota", "fma")  # those that ATen lacks
# With their entries. Of max and min along a dimension, only the values are translated.
_REDUCTIONS = {name: name for name in ("amax", "amin", "sum", "mean", "any")}
_REDUCTIONS |= {"max": "amax", "min": "amin"}


class Kind(enum.Enum):
    Source = enum.auto()  # made from nothing
    View = enum.auto()
    Copy = enum.auto()
    Piece = enum.auto()  # a cat, or a slice that undoes one
    Pointwise = enum.auto()
    Reduction = enum.auto()
    Product = enum.auto()
    Attention = enum.auto()


def name_of(target: Any) -> str:
    """Empty for an operation that only shares a name with the one that is translated."""
    if target is operator.getitem:
        return "getitem"
    if not isinstance(target, torch._ops.OpOverload) or target is torch.ops.aten.view.dtype:
        return ""
    name = target.overloadpacket.__name__
    is_known = name in _PRIMS if target.namespace == "prims" else target.namespace == "aten"
    return name if is_known else ""


def by_name(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call, in the order of its schema."""
    if target is operator.getitem:
        return {"self": args[0]}
    return {
        each.name: args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
        for place, each in enumerate(target._schema.arguments)
    }


def kind_of(target: Any) -> Kind | None:
    """None if it has no translation."""
    return Kind.Pointwise if _pointwise(target) else _OTHERS.get(name_of(target), (None,))[0]


def translate(builder: Builder, target: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> Value:
    name, arguments = name_of(target), by_name(target, args, kwargs)
    if (function := _pointwise(target)) is None:
        return _OTHERS[name][1](builder, dtype, arguments)
    operands = [builder.scalar(x) if isinstance(x, Varying) else x for x in arguments.values()]
    if folded := _folded(builder, target, dict(zip(arguments, operands, strict=True)), dtype):
        return folded
    if not dtype.is_floating_point:
        operands = _wrapped_beside_bytes(builder, operands)
    if dtype is torch.int64 and name in ("add", "sub", "neg", "convert_element_type"):
        terms = operands[: 2 if name in ("add", "sub") else 1]
        reaches = [x.reach if isinstance(x, Value) else int(abs(x) <= SHORT) for x in terms]
        if all(reaches) and sum(reaches) * SHORT <= 2**30 and arguments.get("alpha", 1) == 1:
            return builder.short_sum(function, sum(reaches), *operands)
    if name == "add" and arguments.get("alpha", 1) == 1:
        return _sum_of(builder, dtype, *operands[:2])
    return builder.pointwise(function, dtype, *operands)


# ---- Pointwise ----


def _pointwise(target: Any) -> Callable[..., Any] | None:
    name = name_of(target)
    if name == "convert_element_type":  # the builder knows when to round
        return lambda x, dtype: x
    if name == "clone":  # torch tags it as pointwise
        return None
    is_pointwise = name in _PRIMS or (name in ENTRIES and torch.Tag.pointwise in target.tags)
    entry = ENTRIES.get(name) if is_pointwise else None
    return entry if entry and entry.is_pointwise and not entry.has_own_type else None


def _wrapped_beside_bytes(builder: Builder, operands: list[Any]) -> list[Any]:
    """A size takes the type of an 8-bit tensor. In the fusion it has dimensions, and would not."""
    values = [x for x in operands if isinstance(x, Value) and x.dtype is not torch.bool]
    types = {x.dtype for x in values if x.dims}
    if types not in ({torch.int8}, {torch.uint8}):
        return operands
    sizes = [x for x in values if not (x.dims or x.is_constant or x.dtype.is_floating_point)]
    (dtype,) = types
    return [builder.pointwise(lambda n: n, dtype, x) if x in sizes else x for x in operands]


def _folded(
    builder: Builder, target: Any, operands: dict[str, Any], dtype: torch.dtype
) -> Value | None:
    """An operation on constants and at most one condition, which picks one of two numbers."""
    values = [x for x in operands.values() if isinstance(x, Value)]
    source, *others = [x for x in values if not x.is_constant] or values[:1]
    if others or not (source.choices or source.dtype is torch.bool):
        return None

    def result(side: int) -> Any:
        given = {
            name: torch.tensor((x.choices or (True, False))[side], dtype=x.dtype, device="cpu")
            if isinstance(x, Value)
            else x
            for name, x in operands.items()
        }
        return target(**given).to(dtype).item()

    with _disable_current_modes():
        return builder.choice(source, (result(0), result(1)), dtype, values)


def _sum_of(builder: Builder, dtype: torch.dtype, a: Any, b: Any) -> Value:
    """An added mask of 0 and -inf becomes a `where`, whose hidden tiles can be skipped."""
    for x, mask in ((a, b), (b, a)):
        if isinstance(mask, Value) and mask.choices and set(mask.choices) == {0, -math.inf}:
            choices = tuple(choice == 0 for choice in mask.choices)
            visible = builder.choice(mask, choices, torch.bool, ())
            return builder.pointwise(ops.where, dtype, visible, x, -math.inf)
    return builder.pointwise(operator.add, dtype, a, b)


# ---- The others, which take their arguments by name ----

Arguments = dict[str, Any]


def _full(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    shape, number = given.get("size", ()), given["s" if "s" in given else "fill_value"]
    if isinstance(number, Varying):
        scalar = builder.pointwise(lambda x: x, dtype, builder.scalar(number))
        return builder.expand(scalar, shape)
    kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
    return builder.constant(shape, kind(number), dtype)


def _iota(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    index = builder.iota(dim_of(given["length"]))
    convert = torch.ops.prims.convert_element_type.default
    index = translate(builder, convert, (index, dtype), {}, dtype)
    for target, name, idle in ((torch.ops.aten.mul, "step", 1), (torch.ops.aten.add, "start", 0)):
        if isinstance(given[name], Varying) or given[name] != idle:
            index = translate(builder, target.Tensor, (index, given[name]), {}, dtype)
    return index


def _unsqueeze(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    shape = given["self"].shape
    shape.insert(given["dim"] % (len(shape) + 1), 1)
    return builder.reshape(given["self"], shape)


def _squeeze(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    shape = given["self"].shape
    dims = given.get("dim", range(len(shape)))
    dims = {dim % max(len(shape), 1) for dim in ([dims] if isinstance(dims, int) else dims)}
    return builder.reshape(
        given["self"], [n for d, n in enumerate(shape) if n > 1 or d not in dims]
    )


def _slice(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    x, dim = given["self"], given["dim"]
    taken = range(x.shape[dim])[given["start"] : given["end"] : given["step"]]
    return x if len(taken) == x.shape[dim] else piece(builder, x, dim % len(x.dims), taken)


def _cat(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    pieces = given["tensors"]
    return joined(builder, pieces, given["dim"] % len(pieces[0].dims), dtype)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Value]:
    def apply(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
        x, dims = builder.pointwise(lambda x: x, dtype, given["self"]), given.get("dim")
        if not x.dims or not (dtype.is_floating_point or dtype is torch.bool):
            raise Untranslatable("it reduces integers or a single number")
        if dims == [] and dtype is torch.bool:  # for `any` that means none, and for the others all
            raise Untranslatable("it reduces over an empty list of dimensions")
        dims = [dims] if isinstance(dims, int) else dims or range(len(x.dims))
        axes = [axis % len(x.dims) for axis in dims]
        result = builder.reduce(function, x, axes)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return result if given.get("keepdim") else builder.reshape(result, kept)

    return apply


def _product(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    if "beta" not in given:
        return builder.product(given["self"], given["mat2"], dtype)
    bias, a, b, *_ = given.values()
    alpha, beta = given["alpha"], given["beta"]
    product = builder.pointwise(scaled, dtype, builder.product(a, b), alpha)
    if beta == 0:  # the bias is then ignored, even its NaNs
        return product
    return builder.pointwise(lambda x, bias: x + scaled(bias, beta), dtype, product, bias)


def _scaled_product(builder: Builder, dtype: torch.dtype, given: Arguments) -> Value:
    def scaled_operand(x: Value, scale: Value) -> Value:
        blocks = [block_of(*pair) for pair in zip(x.shape, scale.shape, strict=False)]
        if scale.dtype is not torch.float32 or (
            max(scale.shape, default=1) > 1 and (len(blocks) < 2 or NO_BLOCK in blocks)
        ):
            raise Untranslatable("its scales are not float32, by tensor, row or block")
        if max(blocks, default=0) > 1:
            scale = builder.in_blocks(scale, x, [n or 2**30 for n in blocks])
        return builder.pointwise(operator.mul, torch.float32, x, scale)

    if given["scale_result"] is not None:
        raise Untranslatable("it has a scale_result")
    a, b = (
        scaled_operand(given[x], given[s]) for x, s in (("self", "scale_a"), ("mat2", "scale_b"))
    )
    product, bias = builder.product(a, b), given["bias"]
    return builder.pointwise(lambda x, y: x if y is None else x + y, dtype, product, bias)


def _attention(
    builder: Builder, dtype: torch.dtype, given: Arguments, is_bottom_right: bool = False
) -> Value:
    query = given["query"]
    _, heads, queries, depth = query.shape
    for factor in leaves(query.dims[-1]):
        factor.varies = False  # the default scale depends on it
    key, value = (_repeated(builder, given[name], heads) for name in ("key", "value"))
    scale = depth**-0.5 if given["scale"] is None else given["scale"]
    s = builder.named(builder.product(query, builder.permute(key, [0, 1, 3, 2])), "scores")
    s = builder.pointwise(times, dtype, s, scale)
    if (bias := given.get("attn_bias", given.get("attn_mask"))) is not None:
        s = _sum_of(builder, dtype, s, bias)
    if given["is_causal"]:
        i = builder.reshape(builder.iota(s.dims[2]), [queries, 1])
        shift = builder.scalar(s.shape[3] - queries, torch.int32) if is_bottom_right else 0
        visible = builder.pointwise(
            lambda i, j, shift: j <= i + shift, torch.bool, i, builder.iota(s.dims[3]), shift
        )
        s = builder.pointwise(ops.where, dtype, visible, s, -math.inf)
    attended = builder.product(_softmax(builder, dtype, s), value)
    return builder.named(attended, "attended")


def _softmax(builder: Builder, dtype: torch.dtype, s: Value) -> Value:
    """A row that sees nothing gives 0."""

    def step(name: str, function: Callable[..., Any], *operands: Value) -> Value:
        return builder.named(builder.pointwise(function, dtype, *operands), name)

    top = builder.named(builder.reduce(ops.max, s, [-1]), "row_max")
    shift = step("row_shift", lambda top: ops.where(ops.eq(top, -math.inf), 0.0, top), top)
    weights = step("weights", lambda s, shift: ops.exp(s - shift), s, shift)
    total = builder.named(builder.reduce(ops.sum, weights, [-1]), "row_sum")
    inverse = step("inverse_sum", lambda x: ops.where(ops.eq(x, 0.0), 0.0, 1 / x), total)
    return step("probabilities", operator.mul, weights, inverse)


def _repeated(builder: Builder, x: Value, heads: int) -> Value:
    batch, own, *matrix = x.shape
    grouped = builder.reshape(x, [batch, own, 1, *matrix])
    repeated = builder.expand(grouped, [-1, -1, heads // own, -1, -1])
    return builder.reshape(repeated, [batch, heads, *matrix])


_SAME = Kind.Copy, lambda builder, dtype, given: given["self"]
_RESHAPE = Kind.View, lambda builder, dtype, given: builder.reshape(*given.values())
_OTHERS: dict[str, tuple[Kind, Callable[..., Value]]] = {
    "full": (Kind.Source, _full),
    "scalar_tensor": (Kind.Source, _full),
    "iota": (Kind.Source, _iota),
    "view": _RESHAPE,
    "reshape": _RESHAPE,
    "_unsafe_view": _RESHAPE,
    "alias": (Kind.View, _SAME[1]),
    "slice": (Kind.Piece, _slice),
    "cat": (Kind.Piece, _cat),
    "unsqueeze": (Kind.View, _unsqueeze),
    "squeeze": (Kind.View, _squeeze),
    "permute": (Kind.View, lambda builder, _, given: builder.permute(*given.values())),
    "expand": (Kind.View, lambda builder, _, given: builder.expand(given["self"], given["size"])),
    "clone": _SAME,
    "getitem": _SAME,  # the first of several results
    **{name: (Kind.Reduction, _reduction(ENTRIES[x])) for name, x in _REDUCTIONS.items()},
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "_int_mm"), (Kind.Product, _product)),
    "_scaled_mm": (Kind.Product, _scaled_product),
    "_scaled_dot_product_cudnn_attention": (Kind.Attention, _attention),
    "_scaled_dot_product_efficient_attention": (Kind.Attention, _attention),
    "_scaled_dot_product_flash_attention_for_cpu": (Kind.Attention, _attention),
    "_scaled_dot_product_flash_attention": (
        Kind.Attention,
        lambda builder, dtype, given: _attention(builder, dtype, given, is_bottom_right=True),
    ),
}
