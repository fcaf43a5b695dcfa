"""The two choices that change a value's last bits, and where they must not be left open.

NVRTC may merge a product or a quotient into the sum that reads it, which then sees it unrounded.
And the lowering may take the hardware's tanh, which has 11 good bits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.ir.algebra.exponents import log2_of_base
from fuser.ir.algebra.linearity import ROUNDED, SCALINGS
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Alias, Copy, Pointwise, function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Graph, Node

# An operand's relative error is about that of the result, or of the greatest of its terms.
_KEEPS_ERRORS_SMALL = {*SCALINGS, "neg", "abs", "relu", "cast", "where"}
_KEEPS_ERRORS_SMALL |= {"maximum", "minimum", "max", "add", "sum", "tanh"}


def make_repeatable(result: Node) -> None:
    """Round each product and quotient that the tensor is computed from."""
    _replace_function(Order([result]).order, ROUNDED)


def make_tanh_coarse(result: Node) -> None:
    _replace_function(Order([result]).order, {"tanh": "coarse_tanh"})


def _replace_function(tensors: Iterable[Node], new: dict[str, str]) -> None:
    for tensor in tensors:
        operation = tensor.operation
        is_old = function_of(tensor) in new and tensor.dtype.is_floating_point
        if is_old and isinstance(operation, Pointwise):
            tensor.graph.redefine(tensor, replace(operation, function=new[operation.function]))


def round_before_shifts(graph: Graph) -> None:
    """Round the products from which an exponent takes a maximum away.

    Merged into one instruction, x * c - max(x * c) is not 0 at the top but the product's rounding
    error, and from scores of 2 ** 30 on, the exponential of that is 0 or inf.
    """
    order, maxima, in_exponents = graph.live.order, dict[Node, int](), set[Node]()
    for place, tensor in enumerate(order):  # a bit for each maximum that it depends on
        maxima[tensor] = 1 << place if function_of(tensor) == "max" else 0
        for source in tensor.producers:
            maxima[tensor] |= maxima[source]
    shifted, products = set[Node](), []
    for tensor in reversed(order):
        function, sources = function_of(tensor), tensor.producers
        if log2_of_base(tensor) or (tensor in in_exponents and not tensor.reduces):
            in_exponents.update(sources)
        is_sum = function in ("add", "sub")
        if is_sum and tensor in in_exponents and len({maxima[x] for x in sources}) > 1:
            shifted.update(sources)
        elif tensor in shifted:
            if _moves(tensor) or function in ("neg", "cast", "where"):
                shifted.update(sources)
            elif is_sum and all(function_of(x) in ROUNDED for x in sources):
                products += sources[1:]  # or else either could be the one that is merged
            else:
                products.append(tensor)
    _replace_function(products, ROUNDED)


def tolerating_coarse_tanh(order: list[Node]) -> set[Node]:
    """The tensors that only 16-bit results depend on, with no gain for an error on the way."""
    tolerant, exact = set[Node](), set[Node]()
    for tensor in reversed(order):
        readers = tensor.consumers
        if (tensor.is_output and tensor.dtype not in HALF_TYPES) or not exact.isdisjoint(readers):
            exact.add(tensor)
        elif _rounds(tensor) or all(x in tolerant and _passes_errors(x) for x in readers):
            tolerant.add(tensor)
    return tolerant


def _moves(tensor: Node) -> bool:
    return isinstance(tensor.operation, Alias | Copy)


def _rounds(tensor: Node) -> bool:
    function = function_of(tensor)
    if function == "product":
        return tensor.producers[0].dtype in HALF_TYPES
    return function == "cast" and tensor.dtype in HALF_TYPES


def _passes_errors(reader: Node) -> bool:
    function = function_of(reader)
    is_harmless = _moves(reader) or _rounds(reader) or function in _KEEPS_ERRORS_SMALL
    return is_harmless and reader.dtype.is_floating_point
