"""How an entry is called. It gets torch's arguments, less those that mean nothing in a fusion.

An entry need not mind 16-bit types. While tracing, its float32 result is shown in the type that
torch's promotion gives its operands, so `(x @ w).exp()` is float16 without having been rounded.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuser.errors import DefinitionError
from fuser.ir.graph.dtypes import promote_types
from fuser.ir.graph.operations import is_scalar
from fuser.ir.index.expr import Expr
from fuser.language import ops
from fuser.language.detaching import loses_gradient
from fuser.language.handles import Tensor, node_of, shown_as, tensor_of
from fuser.language.operators import operands_of
from fuser.language.overwriting import check_not_overwritten, overwrite
from fuser.language.sizes import Size, extent_of
from fuser.language.translations import (
    ENTRIES,
    TRACINGS,
    Tracing,
    refuse_outside_tensor,
    users_line,
)

F = TypeVar("F", bound=Callable[..., Any])

_IGNORED = frozenset(
    {"device", "layout", "memory_format", "non_blocking", "copy", "pin_memory", "requires_grad"}
    | {"inplace", "sparse", "sparse_grad", "_stacklevel"}
)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "input": "x"}
_SYNONYMS |= {"axis0": "dim0", "axis1": "dim1", "batch1": "mat1", "batch2": "mat2"}
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
# What autocast does on each kind of device: all round a product's operands, and these are float32.
_LOSSES = {"cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"}
_LOSSES |= {"mse_loss", "l1_loss", "kl_div"}
_FLOAT32_UNDER_AUTOCAST = {
    "cpu": _LOSSES,
    "cuda": _LOSSES
    | {"exp", "expm1", "log", "log2", "log10", "log1p", "pow", "reciprocal", "rsqrt", "softplus"}
    | {"sinh", "cosh", "tan", "sum", "norm", "logsumexp", "softmax", "log_softmax", "normalize"}
    | {"layer_norm", "group_norm", "cosine_similarity"},
}


@dataclass(frozen=True)
class Entry:
    name: str
    function: Callable[..., Any]
    has_own_type: bool = False  # which does not follow from promotion, as a cast's does not
    is_pointwise: bool = False
    is_product: bool = False
    is_factory: bool = False  # it has no tensor operand, and takes the graph first

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords.pop("out", None) is not None:
            raise DefinitionError(f"{users_line()}: {self.name} cannot write to `out` in a fusion.")
        if {keywords.pop("size_average", None), keywords.pop("reduce", None)} != {None}:
            raise DefinitionError(
                f"{users_line()}: Give a loss its `reduction`, not size_average or reduce."
            )
        is_in_place = keywords.get("inplace")
        keywords = {_SYNONYMS.get(k, k): x for k, x in keywords.items() if k not in _IGNORED}
        given = tree_leaves((arguments, keywords))
        nodes = [node_of(x) for x in given if isinstance(x, Tensor)]
        graphs = arguments[:1] if self.is_factory else [node.graph for node in nodes]
        tracing = TRACINGS.get(graphs[0]) if graphs else None
        try:
            for node in nodes:
                check_not_overwritten(node)
            arguments, keywords = tree_map(
                functools.partial(self._operand, tracing), (arguments, keywords)
            )
            result = self.function(*arguments, **keywords)
        except (TypeError, AttributeError, DefinitionError) as error:
            line, cause = users_line(), str(error)
            if cause.startswith(line):  # an entry within this one has said where
                raise
            if not isinstance(error, DefinitionError):  # it may start with a name of ours
                cause = f"{self.name} cannot take these arguments: {cause.rpartition('() ')[2]}"
            raise DefinitionError(f"{line}: {cause}") from error
        if tracing is None or self.has_own_type:
            return result
        if is_in_place and self.name != "dropout":  # which drops nothing here
            overwrite(nodes[0])
        dtype = _floating_type(tree_leaves((arguments, keywords))) or tracing.default_dtype
        return tree_map_only(Tensor, lambda t: shown(t, dtype), result)

    def _operand(self, tracing: Tracing | None, x: Any) -> Any:
        if isinstance(x, numbers.Real) and not isinstance(x, int):  # such as numpy's
            return int(x) if isinstance(x, numbers.Integral) else float(x)
        if isinstance(x, type):
            return _PYTHON_TYPES.get(x, x)
        if isinstance(x, slice):
            return slice(*(self._operand(tracing, n) for n in (x.start, x.stop, x.step)))
        if isinstance(x, torch.Tensor):
            if tracing:
                refuse_outside_tensor(x)
            operands_of([x], self.name)  # which refuses it
        if isinstance(x, Tensor) and loses_gradient(node_of(x)):
            x = shown(ops.detach(x), x.dtype)
        if tracing and tracing.autocast and isinstance(x, Tensor) and x.dtype.is_floating_point:
            if self.is_product and not is_scalar(node_of(x)):
                return shown(x, tracing.autocast)
            if self.name in _FLOAT32_UNDER_AUTOCAST.get(getattr(tracing.device, "type", ""), ()):
                return converted(x, torch.float32)
        return x


def translates(*names: str, **facts: bool) -> Callable[[F], F]:
    def enter(function: F) -> F:
        for name in names:
            ENTRIES[name] = Entry(name, function, **facts)
        return function

    return enter


def translate_all(functions: Mapping[str, Any], **facts: bool) -> None:
    """A key may hold several names, apart by spaces."""
    for names, function in functions.items():
        translates(*names.split(), **facts)(function)


# ---- Types ----


def _floating_type(operands: Sequence[Any]) -> torch.dtype | None:
    """That of a floating result: the one asked for, or else by torch's promotion."""
    if asked := [x for x in operands if isinstance(x, torch.dtype)]:
        return asked[0]
    floats = [x for x in operands if isinstance(x, Tensor) and x.dtype.is_floating_point]
    tensors = [x for x in floats if not is_scalar(node_of(x))]  # a scalar was a Python number
    types = [x.dtype for x in tensors if x.ndim] or [x.dtype for x in tensors]
    return functools.reduce(promote_types, types) if types else None


def shown(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A floating tensor as one of this type, if possible without rounding it."""
    node = node_of(x)
    if node.dtype is dtype or not (node.dtype.is_floating_point and dtype.is_floating_point):
        return tensor_of(node)
    if dtype.itemsize == 1:  # which only a cast gives
        return tensor_of(node)
    if node.dtype.itemsize < 4:
        return ops.cast(x, dtype)
    return shown_as(node, dtype) if node.graph in TRACINGS else tensor_of(node)


def converted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast, unless the tensor is held in this type already."""
    if dtype is None:
        return x
    return tensor_of(node_of(x)) if node_of(x).dtype is dtype else ops.cast(x, dtype)


# ---- Dimensions ----


def extents_of(x: Tensor) -> list[Expr]:
    if not isinstance(x, Tensor):
        raise TypeError(f"it needs a tensor, not {type(x).__name__}")
    return [dimension.extent for dimension in node_of(x).visible()]


def listed(values: tuple[Any, ...], keyword: Any = None) -> list[Any]:
    """Of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if keyword is not None:
        return list(keyword)
    return list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)


def checked_extent(x: Any, least: int = 0) -> Expr:
    if not (isinstance(x, Size | Expr) or (type(x) is int and x >= least)):
        raise DefinitionError(f"An extent is an integer from {least} on, not {x!r}.")
    return extent_of(x)
