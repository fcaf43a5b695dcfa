"""A product's result whose batch is its last dimension, as in `ikc,jkc->ijc`.

No two elements of a tile would be neighbours in memory. So the kernel stores whole matrices, and a
copy interleaves them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fuser.arch.costs import costs_of
from fuser.ir.algebra.rearranging import arranged
from fuser.ir.graph.operations import Copy
from fuser.ir.graph.records import Graph
from fuser.ir.graph.sameness import Axes, varying_dims
from fuser.scheduler.call import Call, layout_of
from fuser.scheduler.cost import least_time
from fuser.scheduler.kinds import is_product
from fuser.scheduler.plan import Argument, Plan, buffer_for

_LEAST_ELEMENTS = 2**19  # below this, scattered stores cost less than a launch
_REASON = "a tile's elements would lie far apart in the result"


@dataclass(frozen=True, eq=False)
class Restacking:
    graph: Graph  # whose one output has the batch first
    order: tuple[int, ...]  # the result's dimension for each of that output's

    def pays(self, call: Call) -> bool:
        return call.elements(self.graph.outputs[0]) >= _LEAST_ELEMENTS

    def copying_us(self, call: Call) -> float:
        (output,) = self.graph.outputs
        size = 2 * call.elements(output) * output.dtype.itemsize
        return least_time(0, size, costs_of(call.target), call.processors)

    def after(self, stacking: Plan, call: Call, copying: Callable[[Call], Plan]) -> Plan:
        """The plan of `graph`, and then the copy."""
        (number,), stacked = stacking.results, buffer_for(self.graph.outputs[0], call)
        places = [self.order.index(dim) for dim in range(len(self.order))]
        shape = [stacked.shape[place] for place in places]
        source = layout_of(shape, [stacked.layout.strides[x] for x in places], 0, stacked.dtype)
        copy = copying(replace(call, inputs=(source,)))
        buffers = [*stacking.buffers, *copy.buffers]
        buffers[number - stacking.inputs] = replace(stacked, name="stacked", reason=_REASON)
        result = stacking.inputs + len(stacking.buffers)
        arguments = Argument(number, source), Argument(result, buffers[-1].layout)
        steps = (*stacking.steps, replace(copy.steps[0], arguments=arguments))
        return Plan(stacking.inputs, tuple(buffers), steps, (result,))


def restacking_of(graph: Graph) -> Restacking | None:
    products = list(filter(is_product, graph.live.order))
    if not products or len(graph.outputs) != 1:
        return None
    (output,), product = graph.outputs, products[-1]
    after = graph.live.reached_from([product])
    axes = Axes(tensor for tensor in graph.live.order if tensor in after)
    if output not in axes.of:
        return None
    a, b = map(varying_dims, product.operation.uses[:2])
    batch = {axes.of[product][dim] for dim in a & b}
    own = [axes.of[output][dim] for dim in output.visible_dims()]
    real = [axis for axis in own if axis is not None]
    if len(set(real) - batch) < 2 or real[-1] not in batch:
        return None
    order = sorted(range(output.ndim), key=lambda dim: own[dim] not in batch)
    twin = graph.copy()
    (result,) = twin.outputs
    stacked = arranged(result.as_operand(), order)
    copy = twin.add(Copy((stacked.as_operand(),)), stacked.visible(), stacked.dtype, "stacked")
    twin.set_outputs([copy])
    return Restacking(twin, tuple(order))
