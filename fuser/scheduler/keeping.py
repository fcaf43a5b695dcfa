"""What the forward pass keeps for the backward pass, and what that computes again.

It is a minimum cut between the inputs and the tensors that the gradients read. A kept tensor costs
the bytes that it moves, and a recomputed one the bytes that could move in the time that it takes.
So a product of depth 128, such as attention's scores, is computed again, and one of depth 4096 is
kept, as is one that is small beside its operands. Nothing that is far larger than all the arguments
is kept, whatever that would save.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import networkx
import torch

from fuser.arch.costs import Costs
from fuser.ir.algebra.gradients.joints import Joint
from fuser.ir.algebra.gradients.passes import Saved, rounds_to, saved_extents, unpadded
from fuser.ir.graph.dtypes import HALF_TYPES
from fuser.ir.graph.operations import Pointwise, Segment, Span, function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Node, Use
from fuser.ir.graph.sameness import varying_dims
from fuser.ir.graph.segments import padded_dims, usual_extents
from fuser.scheduler.kinds import is_alias, is_product, is_reduction, root_of
from fuser.scheduler.segmentation.segments import is_rounded

_BYTES_FOR_A_MULTIPLY_ADD = 1.2 * Costs.multiply_add / 132 / Costs.memory_byte  # on an H100
_BYTES_FOR_AN_OPERATION = 0.01
_MOST_GROWTH = 8  # of a kept tensor, over all the inputs and outputs
_MOST_FOR_A_LOSS = 2**30  # bytes
_WIDEST_FUSED = 512  # beside a wider result, a product's computed factor passes through memory
_LAUNCH_BYTES = 64  # so that of two small cuts, the one of fewer tensors wins

# A relative error in an operand gives about that error in the result, as a rounding in torch does.
_SMOOTH = {"mul", "div", "add", "neg", "cast", "where", "sigmoid", "tanh", "coarse_tanh", "erf"}
_SMOOTH |= {"rounded_mul", "rounded_div", "reciprocal", "sqrt", "rsqrt", "exp", "multiply_add"}
_OF_THE_SIGN = {"relu", "abs", "gt", "ge", "lt", "le"}


def values_to_keep(joint: Joint, sizes: Mapping[str, int]) -> Saved:
    """In the forward graph's order. `sizes` has the value of each symbol."""
    cut = _Cut(joint, sizes)
    most = _MOST_GROWTH * sum(map(cut.elements, cut.given))
    return cut.cheapest(min(most, _MOST_FOR_A_LOSS // 2) if joint.is_of_a_loss else most)


def joint_to_cut(joint: Joint, early: Sequence[Joint], sizes: Mapping[str, int]) -> Joint:
    """The usual one, unless it would keep more than the gradients in float32 or than it should."""
    if not early:
        return joint
    cut = _Cut(joint, sizes)
    most = min(4 * sum(map(cut.elements, joint.gradients.values())), _MOST_FOR_A_LOSS)
    if cut.kept_bytes() <= most:
        return joint
    return min(early, key=lambda each: _Cut(each, sizes).kept_bytes())


class _Cut:
    def __init__(self, joint: Joint, sizes: Mapping[str, int]) -> None:
        self.joint, self.sizes, graph = joint, sizes, joint.graph
        self.live = live = Order(joint.gradients.values())
        self.padded, self.flat = padded_dims(graph.tensors), unpadded(joint)
        self.given = {*graph.inputs, *graph.outputs}.difference(joint.seeds.values())
        self.seeded = live.reached_from(joint.seeds.values())
        self.backward = self.seeded | live.reached_from(joint.recomputed)
        self.coarse = set[Node]()  # bfloat16 products and what follows, up to a row's statistics
        for tensor in (x for x in live.order if x not in self.backward):
            follows = not self.coarse.isdisjoint(tensor.producers)
            begins = is_product(tensor) and _multiplies(tensor, torch.bfloat16)
            if begins or (follows and (is_product(tensor) or not is_reduction(tensor))):
                self.coarse.add(tensor)
        products = filter(is_product, graph.live.order)
        self.factors = Counter(root_of(x) for product in products for x in product.producers)
        self.late = self._after_statistics()  # which a product's kernel cannot store in passing
        # A norm's gradient passes over its operand twice, so that would be stored again.
        largest = max(map(self.elements, self.given))  # which scores exceed
        normed = (x for x in self.late if not self.seeded.isdisjoint(live.readers[x]))
        normed = (x for x in normed if self.elements(x) <= largest)
        self.normalised = set[Node]().union(*map(self.late.__getitem__, normed))
        self.smooth = set[Node]()
        for tensor in reversed(live.order):
            if all(map(self._bears_errors, live.readers[tensor])):
                self.smooth.add(tensor)

    def cheapest(self, most_elements: float) -> Saved:
        network = networkx.DiGraph()
        forward = [tensor for tensor in self.live.order if tensor not in self.backward]
        network.add_nodes_from(["inputs", "gradients"])

        def connect(start: object, end: object, cost: float = math.inf) -> None:
            network.add_edge(start, end, **{"capacity": round(cost)} if cost < math.inf else {})

        for tensor in forward:
            if tensor in self.given:
                continue
            connect("inputs", ("computed", tensor), self._cost_to_compute(tensor))
            connect(("computed", tensor), tensor, self._cost_to_keep(tensor, most_elements))
            for reader in self.live.readers[tensor]:
                connect(tensor, "gradients" if reader in self.backward else ("computed", reader))
        _, (before, after) = networkx.minimum_cut(network, "inputs", "gradients")
        kept = {t for t in forward if ("computed", t) in before and t in after}
        needed = self._needed(kept | self.given)
        types = {x: self._type_to_keep(x) for x in forward if x in kept & needed}
        return {x: to for x, to in types.items() if not rounds_to(x, types.get(x.producers[0]))}

    def kept_bytes(self) -> int:
        """By the quickest cut."""
        return sum(self.elements(x) * to.itemsize for x, to in self.cheapest(math.inf).items())

    def _after_statistics(self) -> dict[Node, set[Node]]:
        """What is pointwise in products and waits for a reduction of theirs, with those."""
        products, waiting = dict[Node, set[Node]](), set[Node]()
        for tensor in (x for x in self.live.order if x not in self.backward):
            own = set[Node]().union(*(products[source] for source in tensor.producers))
            waits = not waiting.isdisjoint(tensor.producers) or (is_reduction(tensor) and own)
            if waits and not is_product(tensor):
                waiting.add(tensor)
            products[tensor] = {tensor} if is_product(tensor) else set() if tensor.reduces else own
        return {tensor: products[tensor] for tensor in waiting if products[tensor]}

    def _needed(self, stops: set[Node]) -> set[Node]:
        found = set(self.joint.gradients.values())
        for tensor in reversed(self.live.order):
            if tensor in found and tensor not in stops:
                found.update(tensor.producers)
        return found

    def elements(self, tensor: Node) -> int:
        extents = saved_extents(tensor, self.flat.get(tensor))
        return math.prod(max(extent.evaluate(self.sizes), 1) for extent in extents)

    def _extents(self, tensor: Node) -> list[int]:
        extents = usual_extents(tensor, self.padded.get(tensor, {}))
        return [max(extent.evaluate(self.sizes), 1) for extent in extents]

    def _cost_to_keep(self, tensor: Node, most_elements: float) -> float:
        is_free = is_alias(tensor) or isinstance(tensor.operation, Segment | Span)
        is_unfit = is_free or not tensor.producers or self.elements(tensor) > most_elements
        if is_unfit and tensor not in self.joint.saved:
            return math.inf
        size = self.elements(tensor) * self._type_to_keep(tensor).itemsize
        if self._passes_through_memory(tensor):
            return _LAUNCH_BYTES + size
        return _LAUNCH_BYTES + size * (3 if tensor in self.late else 2)

    def _cost_to_compute(self, tensor: Node) -> float:
        if tensor in self.joint.saved:
            return math.inf
        terms = math.prod(self._extents(tensor))
        if is_product(tensor):
            read = sum(self._share_of(root_of(x)) for x in tensor.producers)
            stored = 8 * self.elements(tensor) if tensor in self.normalised else 0
            return 4 * _LAUNCH_BYTES + math.hypot(terms * _BYTES_FOR_A_MULTIPLY_ADD, read) + stored
        if is_reduction(tensor):
            return 4 * _LAUNCH_BYTES + 2 * terms
        terms = min(terms, self.elements(tensor))  # a mask of segments is needed only inside them
        is_stored = self._passes_through_memory(tensor) and not self._is_unpacked(tensor)
        moved = 2 * tensor.dtype.itemsize if is_stored else 0
        return 0 if is_alias(tensor) else 1 + terms * (_BYTES_FOR_AN_OPERATION + moved)

    def _share_of(self, factor: Node) -> float:
        """Of its bytes, for each of the products that one kernel may compute from it."""
        return self.elements(factor) * factor.dtype.itemsize / max(self.factors[factor], 1)

    def _is_unpacked(self, tensor: Node) -> bool:
        """From smaller inputs, as a quantised weight is. To keep it would undo that saving."""
        sources = Order([tensor]).order
        given = sum(self.elements(x) * x.dtype.itemsize for x in sources if x.is_input)
        is_larger = given < self.elements(tensor) * tensor.dtype.itemsize
        return is_larger and not any(map(is_reduction, sources))

    def _passes_through_memory(self, tensor: Node) -> bool:
        """In the forward pass, whether or not it is kept."""
        readers = self.joint.graph.live.readers
        pending = [] if is_product(tensor) else list(readers.get(tensor, ()))
        while pending:
            if is_alias(reader := pending.pop()):
                pending += readers[reader]
            elif is_product(reader):
                mine, other = sorted(
                    reader.operation.uses[:2], key=lambda x: root_of(x.tensor) is not tensor
                )
                extents = self._extents(reader)
                width = math.prod(extents[d] for d in varying_dims(other) - varying_dims(mine))
                if width > _WIDEST_FUSED:
                    return True
        return False

    # ---- Rounding ----

    def _type_to_keep(self, tensor: Node) -> torch.dtype:
        """What follows a bfloat16 product is kept in bfloat16, unless that would cost accuracy."""
        dtype = tensor.dtype if is_rounded(tensor) else torch.float32
        if dtype is not torch.float32 or tensor in self.joint.saved:
            return dtype
        readers = [x for reader in self.live.readers[tensor] for x in self._past_aliases(reader)]
        if tensor.dtype in HALF_TYPES and all(map(is_product, readers)):
            return tensor.dtype
        is_large = tensor in self.coarse and len(varying_dims(tensor.as_operand())) > 1
        bears = all(self._bears_errors(x) or self._reads_only_the_sign(x) for x in readers)
        return torch.bfloat16 if is_large and bears else dtype

    def _past_aliases(self, reader: Node) -> list[Node]:
        if not is_alias(reader):
            return [reader]
        return [x for further in self.live.readers[reader] for x in self._past_aliases(further)]

    def _bears_errors(self, reader: Node) -> bool:
        function, operands = function_of(reader), reader.operation.operands
        is_complement = function == "sub" and not isinstance(operands[0], Use)  # as in 1 - y
        is_plain = function in _SMOOTH or is_complement or is_alias(reader)
        if function == "product" or (function == "mul" and reader in self.seeded):
            return True
        is_square = function == "mul" and len(reader.producers) < len(reader.operation.uses)
        if is_square and all(function_of(x) == "sum" for x in self.live.readers[reader]):
            return True  # as nothing cancels
        return is_plain and reader.dtype.is_floating_point and reader in self.smooth

    def _reads_only_the_sign(self, reader: Node) -> bool:
        operation = reader.operation
        if not isinstance(operation, Pointwise) or operation.function not in _OF_THE_SIGN:
            return False
        is_test = not reader.dtype.is_floating_point
        return operation.operands[1:] in ((0,), ()) and (is_test or reader in self.smooth)


def _multiplies(product: Node, dtype: torch.dtype) -> bool:
    return all(use.tensor.dtype is dtype for use in product.operation.uses[:2])
