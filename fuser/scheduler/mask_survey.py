"""Skipping the tiles of a mask that is read from tensors, such as a document mask.

The lowering skips and unmasks tiles by bounding a condition, and can say nothing of one that loads
its values. So we first reduce the mask, on the device, to two intervals for each tile of rows: the
columns that any row sees, and those that every row sees. The mask then becomes

    (j in the first interval) and (j in the second, or the mask as it was)

which has the same values and can be bounded. The intervals take memory linear in the rows.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import torch

from fuser.ir.graph.axes import Dimension, Kind
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Iota, function_of
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.index.expr import ONE, Expr, ceil_divide, expr
from fuser.language import ops
from fuser.language.handles import Tensor, graph_of, node_of, tensor_of
from fuser.scheduler.call import Call, layout_of
from fuser.scheduler.plan import Argument, Buffer, Plan, Step
from fuser.scheduler.tiled import Tiled
from fuser.scheduler.tiled.structure import first_products

BOUNDS = 4
_LEAST_COLUMN_TILES = 8
_LEAST_SCORES = 2**24  # below this, the survey's launches cost more than skipping can save


def _loaded_masks(graph: Graph, column: int) -> list[Node]:
    """Each `where` over all scores whose condition reads a tensor along the columns."""
    live, formulas, scores = graph.live, formulas_of(graph), first_products(graph)[0]
    from_end = scores.visible_dims().index(column) - scores.ndim
    after_scores = live.descendants(scores)
    loaded = live.reached_from(tensor for tensor in graph.inputs if tensor.ndim)

    def varies(tensor: Node) -> bool:
        return tensor.ndim >= -from_end and tensor.shape[from_end] != 1

    @cache
    def is_loaded(test: Node) -> bool:
        if not varies(test) or test.is_input:
            return varies(test)
        return any(map(is_loaded, test.producers)) or (not function_of(test) and test in loaded)

    return [
        tensor
        for tensor in live.order
        if function_of(tensor) == "where"
        and tensor.shape == scores.shape
        and tensor in after_scores
        and not isinstance(tensor.operation.operands[2], Use)
        and (test := tensor.producers[0]) in formulas
        and is_loaded(test)
    ]


def pays(graph: Graph, recipe: Tiled, call: Call) -> bool:
    if not recipe.width:
        return False
    scores = first_products(graph)[0]
    count = call.elements(scores)
    columns = call.size(graph, scores.space.dimensions[recipe.dims[1]].extent)
    is_large = count >= _LEAST_SCORES and columns >= _LEAST_COLUMN_TILES * recipe.columns
    return is_large and bool(_loaded_masks(graph, recipe.dims[1]))


class Survey:
    """`fusion` gives a table of four bounds, and `bounded` is the maths with them as inputs."""

    def __init__(self, original: Graph, recipe: Tiled) -> None:
        self.tile_rows, self.dims = recipe.rows, recipe.dims
        self.row, self.column = map(first_products(original)[0].visible_dims().index, recipe.dims)
        self.graph, self.bounded = original.copy(), original.copy()
        self._measure(self._mask(self.graph)[1])
        self._bound(*self._mask(self.bounded))

    def _mask(self, graph: Graph) -> tuple[Node, Tensor]:
        masked = _loaded_masks(graph, self.dims[1])[-1]
        test = masked.producers[0]
        missing = masked.ndim - test.ndim
        return masked, ops.broadcast(tensor_of(test), [dim < missing for dim in range(masked.ndim)])

    def _measure(self, mask: Tensor) -> None:
        graph, row, column = graph_of(mask.fusion), self.row, self.column
        j, length = ops.iota(mask, column), ops.size(mask, column)

        def counting(dim: int, extent: Expr) -> Tensor:
            dimensions = [Dimension(ONE, Kind.Broadcast)] * (mask.ndim + 1)
            dimensions[dim] = Dimension(extent)
            return tensor_of(graph.add(Iota((), dim), dimensions, torch.int32, "count"))

        first = ops.min(ops.where(mask, j, length), column, keepdim=True)
        stop = ops.max(ops.where(mask, j + 1, 0), column, keepdim=True)
        is_solid = ops.eq(ops.sum(ops.cast(mask, torch.int32), column, keepdim=True), stop - first)
        # A tile takes the maximum over its rows, and rows past the end read as 0. So a bound of
        # which it wants the least is counted from the far end.
        bounds = length - first, stop, first, ops.where(is_solid, length - stop, length)
        table, which = bounds[-1], counting(0, ONE * BOUNDS)
        for number, bound in enumerate(bounds[:-1]):
            table = ops.where(ops.eq(which, number), bound, table)
        if mask.shape[row] != 1:  # the tiles take the place of the columns
            tile = counting(column + 1, ceil_divide(expr(mask.shape[row]), self.tile_rows))
            start, size = tile * self.tile_rows, tile * 0 + self.tile_rows
            table = ops.max(ops.window(table, row + 1, start, size, self.tile_rows), row + 1, True)
        graph.set_outputs([])
        mask.fusion.output(table.named("mask_bounds"))

    def _bound(self, masked: Node, mask: Tensor) -> None:
        graph, column = masked.graph, self.column
        shape = [1 if size == 1 else None for size in mask.shape]
        shape[self.row], shape[column] = 1, shape[self.row]
        bounds = [mask.fusion.input(shape, torch.int32) for _ in range(BOUNDS)]
        if shape[column] != 1:
            own = ops.iota(mask, self.row) // self.tile_rows
            bounds = [ops.window(bound, column, own, own * 0 + 1, 1) for bound in bounds]
        after_start, stop, full_start, after_full = bounds
        j, length = ops.iota(mask, column), ops.size(mask, column)
        is_clear = (j >= full_start) & (j < length - after_full)
        test = (j >= length - after_start) & (j < stop) & (is_clear | mask)
        operands = (node_of(test).as_operand(), *masked.operation.operands[1:])
        graph.redefine(masked, replace(masked.operation, operands=operands))

    def ahead_of(self, step: Step, measuring: Plan) -> Plan:
        """The plan that measures, then takes the step. Its inputs are the step's."""
        count = len(step.graph.inputs)
        (number,) = measuring.results
        whole = measuring.buffers[number - count].layout
        size = whole.strides[0] * torch.int32.itemsize
        bounds = [
            Argument(number, layout_of(whole.shape[1:], whole.strides[1:], at, torch.int32), at)
            for at in range(0, BOUNDS * size, size)
        ]
        inputs = [Argument(n, x.layout) for n, x in enumerate(step.arguments[:count])]
        first = count + len(measuring.buffers)
        outputs = [Argument(n, x.layout) for n, x in enumerate(step.arguments[count:], first)]
        pairs = zip(outputs, step.graph.outputs, strict=True)
        buffers = [Buffer(argument.layout.shape, output.dtype) for argument, output in pairs]
        last = replace(step, graph=self.bounded, arguments=(*inputs, *bounds, *outputs))
        results = tuple(argument.buffer for argument in outputs)
        reason = "the mask is surveyed first, so that the tiles that it hides are skipped"
        tables = [replace(each, name="mask_bounds", reason=reason) for each in measuring.buffers]
        return Plan(count, (*tables, *buffers), (*measuring.steps, last), results)
