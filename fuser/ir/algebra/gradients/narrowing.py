"""Which gradients are rounded to 16 bits, besides those that enter a product.

torch rounds that of every 16-bit tensor. Here that is done only where the gradient has to pass
through memory, which then takes half as long.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch

from fuser.ir.algebra.gradients.indexing import is_of_scores
from fuser.ir.algebra.gradients.responses import real_dims
from fuser.ir.algebra.rearranging import looked_through
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Pointwise, Slice, function_of
from fuser.ir.graph.records import Node, Use

_DEEPEST = 12  # operations between a tensor and the product or the sum that it follows


class Roundings:
    def __init__(
        self,
        readers: Mapping[Node, Sequence[tuple[Node, Use]]],
        varying: Collection[Node],
        weights: Collection[Node],
    ) -> None:
        """The `weights` are what is pointwise in a softmax's exponentials."""
        self.readers, self.varying, self.weights = readers, varying, weights

    def type_for(self, tensor: Node) -> torch.dtype | None:
        """That of the tensor's whole gradient, unless it stays as it is."""
        if function_of(tensor) in ("add", "sub") and (dtype := self._shared_by_terms(tensor)):
            return None if is_of_scores(tensor) else dtype
        if function_of(tensor) == "cast" and (dtype := self._taken_in(tensor, _DEEPEST)):
            return dtype  # so that a softmax's sum(dO * O) reads the dO that the products do
        # What a gradient still lacks of its scalar factors could take it out of float16's range.
        is_factor = any(function_of(x) == "product" for x, _ in self.readers.get(tensor, ()))
        if tensor.dtype is not torch.bfloat16 or not is_factor or tensor in self.weights:
            return None
        if isinstance(part := tensor.operation, Slice) and tensor.shape[part.dim] == 1:
            return tensor.dtype  # one of a stack, as queries, keys and values are
        return tensor.dtype if self._is_normalised(tensor) and not is_of_scores(tensor) else None

    def _operands(self, tensor: Node) -> list[Node]:
        roots = (looked_through(use).tensor for use in tensor.operation.uses)
        return [root for root in roots if root in self.varying]

    def _shared_by_terms(self, total: Node) -> torch.dtype | None:
        """A bias or a residual takes the gradient as its product does, or that is stored twice."""
        if len(terms := self._operands(total)) < 2:
            return None
        if terms[0] is terms[1]:  # as in y + y.T, whose gradient is read both ways
            return torch.bfloat16 if has_type_in_torch(total, torch.bfloat16) else None
        for term, other in (terms, terms[::-1]):
            rank = len(real_dims(other))
            dtype = self._taken_in(term, _DEEPEST)
            is_residual = rank == len(real_dims(total)) and other.dtype is dtype
            if dtype and (rank == 1 or is_residual):
                return dtype
        return None

    def _taken_in(self, tensor: Node, depth: int) -> torch.dtype | None:
        """The 16-bit type of a product that gets the tensor's gradient unchanged."""
        if len(self.readers.get(tensor, ())) > 1 or not depth:
            return None
        if function_of(tensor) == "product":
            return dtype if (dtype := tensor.producers[0].dtype) in HALF_TYPES else None
        terms = self._operands(tensor) if function_of(tensor) in ("add", "sub", "cast") else []
        whole = (term for term in terms if len(real_dims(term)) == len(real_dims(tensor)))
        return next(filter(None, (self._taken_in(term, depth - 1) for term in whole)), None)

    def _is_normalised(self, tensor: Node) -> bool:
        """Then its gradient is read once for a sum, and again when that is known."""
        sums = (x for x in _sources(tensor) if function_of(x) == "sum" and x in self.varying)
        return any(len(real_dims(x)) < len(real_dims(tensor)) for x in sums)


def has_type_in_torch(tensor: Node, dtype: torch.dtype) -> bool:
    """Where what follows a 16-bit product has that type, though here it is float32."""
    products = (x for x in _sources(tensor) if function_of(x) == "product")
    return tensor.dtype is dtype or any(x.producers[0].dtype is dtype for x in products)


def _sources(tensor: Node) -> set[Node]:
    """All that it is pointwise in, within a few operations."""
    found, latest = {tensor}, {tensor}
    for _ in range(_DEEPEST):
        uses = (u for x in latest if isinstance(x.operation, Pointwise) for u in x.operation.uses)
        found |= (latest := {looked_through(use).tensor for use in uses} - found)
    return found
