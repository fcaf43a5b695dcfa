"""A graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser.ir.graph.axes import dimension_of
from fuser.ir.graph.dtypes import check_dtype
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.operations import Copy, Input, Passed
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import MAX_EXTENT, Expr, Var, expr, variable


def add_input(
    graph: Graph,
    shape: Sequence[Expr | int | None],
    dtype: torch.dtype,
    name: str | None = None,
    passed: Passed = Passed.Tensor,
) -> Node:
    """Each None is a new symbol. A symbol takes its value from the first input that has it."""
    check_dtype(dtype)
    if name is not None:
        graph.claim(name)
    number = len(graph.inputs)
    extents = [
        variable(f"size{number}_{dim}", MAX_EXTENT + 1).expr if size is None else expr(size)
        for dim, size in enumerate(shape)
    ]
    tensor = graph.add(Input((), passed), map(dimension_of, extents), dtype, name or f"in{number}")
    tensor.is_input, tensor.memory, tensor.is_named = True, MemoryType.Global, name is not None
    graph.inputs.append(tensor)
    for dim, extent in enumerate(extents):
        if isinstance(extent.atom, Var):
            graph.symbols.setdefault(extent.atom, (number, dim))
    return tensor


def add_extent(graph: Graph, name: str | None = None, symbol: Expr | None = None) -> Expr:
    """An input that is only a number, which gives a symbol its value."""
    (dimension,) = add_input(graph, [symbol], torch.uint8, name, Passed.Extent).visible()
    return dimension.extent


def add_output(graph: Graph, tensor: Node) -> None:
    if tensor.is_input or tensor.is_output:  # results are always new tensors
        tensor = graph.add(Copy((tensor.as_operand(),)), tensor.visible(), tensor.dtype, "copy")
    graph.set_outputs([*graph.outputs, tensor])
