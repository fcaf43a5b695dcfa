"""Preparing the operands of large products for TMA, which needs rows aligned to 16 bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from fuser.arch import tma
from fuser.ir.graph.records import Graph
from fuser.scheduler.call import (
    Call,
    Layout,
    dense_strides,
    distinct_elements,
    distinct_shape,
    layout_of,
)
from fuser.scheduler.kinds import is_alias, is_product, reindexes

LARGE_PRODUCT = 2**27  # multiply-adds; past this, a copy of an operand pays for its launch
_LEAST_REUSE = 64  # if each of its elements is used this often
_LINE_BYTES = 128


def _operands(graph: Graph, call: Call) -> Iterator[tuple[int, int, bool]]:
    """Each input of a large product: its place, the product's work, and whether it is reshaped."""
    for product in filter(is_product, graph.live.order if call.target.has_tma else ()):
        work = math.prod(call.size(graph, d.extent) for d in product.space.dimensions)
        for operand in product.producers if work > LARGE_PRODUCT else ():
            is_reshaped = False
            while is_alias(operand):
                operand, is_reshaped = operand.producers[0], is_reshaped or reindexes(operand)
            if operand.is_input and operand.ndim:
                yield graph.inputs.index(operand), work, is_reshaped


def has_reshaped(graph: Graph, call: Call) -> bool:
    """Whether a large product reads an input through a view or a slice."""
    return any(is_reshaped for _, _, is_reshaped in _operands(graph, call))


def misaligned(graph: Graph, call: Call) -> set[int]:
    """The inputs that are worth copying so that TMA can load them."""
    return {
        place
        for place, work, _ in _operands(graph, call)
        if not tma.is_aligned(
            call.inputs[place].strides,
            call.inputs[place].alignment,
            graph.inputs[place].dtype.itemsize,
        )
        and work >= _LEAST_REUSE * distinct_elements(call.inputs[place])
    }


def _memory_order(layout: Layout) -> list[int]:
    shape = distinct_shape(layout)
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] > 1, -layout.strides[dim]))


def padded(layout: Layout, dtype: torch.dtype) -> tuple[int, Layout]:
    """The elements and the layout of a copy in the same order, whose rows start cache lines."""
    order, line = _memory_order(layout), _LINE_BYTES // dtype.itemsize
    sizes = [distinct_shape(layout)[dim] for dim in order]
    sizes[-1] = -(-sizes[-1] // line) * line
    dense = dict(zip(order, dense_strides(sizes), strict=True))
    strides = [dense[dim] if stride else 0 for dim, stride in enumerate(layout.strides)]
    return math.prod(sizes), layout_of(layout.shape, strides, 0, dtype)


def as_copied(layout: Layout, source: Layout) -> Layout:
    """One side of the copy as its kernel sees it: each element once, in the source's order."""
    order, shape = _memory_order(source), distinct_shape(source)
    strides = tuple(layout.strides[dim] for dim in order)
    return replace(layout, shape=tuple(shape[dim] for dim in order), strides=strides)
