"""The walk back from the outputs, which adds each gradient to the graph.

A use sums over the dimensions that its operand lacks, a sum broadcasts, a product gives two
products, and a maximum shares among ties. One identity saves a pass. If z is linear in y, then

    sum(y * dy) = sum(z * dz)

over all but the dimensions that they share. A factor of a whole row has a gradient of that form, so
it is taken after the row's reductions, where tensors are small. For a softmax between two products
that gives ds = p * (dO V' - sum(dO * O)), the backward pass of flash attention.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from fuser.errors import DefinitionError
from fuser.ir.algebra.exponents import log2_of_base
from fuser.ir.algebra.gradients.indexing import INVERSES, filled, is_of_scores, of_gather, summed
from fuser.ir.algebra.gradients.narrowing import Roundings, has_type_in_torch
from fuser.ir.algebra.gradients.normalising import Normalised
from fuser.ir.algebra.gradients.products import as_multiplied, in_type, masks_of_batch, of_factor
from fuser.ir.algebra.gradients.responses import cancelling_shifts, real_dims
from fuser.ir.algebra.gradients.terms import Term, applied, as_factor, tensor
from fuser.ir.algebra.linearity import DIVISIONS, SCALINGS, is_linear_in
from fuser.ir.algebra.rearranging import arranged, composed, looked_through, rearranges
from fuser.ir.algebra.reindexing.positions import extents_of
from fuser.ir.graph.arguments import add_input
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.functions import FUNCTIONS
from fuser.ir.graph.operations import Gather, Joined, Pointwise, Reduce, View, function_of
from fuser.ir.graph.order import Order
from fuser.ir.graph.records import Graph, Node, Use
from fuser.ir.graph.reductions import reduction
from fuser.ir.graph.reshaping import broadcast_of, view_of
from fuser.ir.graph.segments import is_joined, ragged_of, segments_of
from fuser.ir.index.expr import ONE, Expr, product_of

Frame = tuple[Expr, ...]  # the extents of a reader


def _rounded(term: Term, dtype: torch.dtype) -> Term:
    return term.with_core(in_type(term.masked_core().as_operand(), dtype, term.core.ndim))


def _may_outgrow_its_factors(core: Node) -> bool:
    """The batch of such products becomes their depth, unless a rounding comes before its sum."""
    product = looked_through(core.as_operand()).tensor
    if function_of(product) != "product":
        return False
    sizes = [product_of(extents_of(x)) * x.dtype.itemsize for x in (product, *product.producers)]
    own, *factors = (size.value for size in sizes)
    return own is None or own > sum(size or 0 for size in factors)


class Walk:
    def __init__(self, graph: Graph, wanted: Collection[int]) -> None:
        self.graph, self.wanted = graph, {place: graph.inputs[place] for place in wanted}
        self.constants = cancelling_shifts(graph)
        self.forward = Normalised(graph, self._varying())
        self.order, self.varying = list(graph.live.order), self._varying()
        self.readers: dict[Node, list[tuple[Node, Use]]] = {}  # from behind rearrangements
        for reader in (each for each in self.order if not rearranges(each)):
            for use in reader.operation.uses:
                self.readers.setdefault(looked_through(use).tensor, []).append((reader, use))
        self.given = {looked_through(x.as_operand()).tensor for x in graph.outputs}
        self.terms: dict[Node, Term] = {}  # whole, once the walk has reached the tensor
        self.unsummed: dict[Node, dict[Frame, Term]] = {}  # of biases, still over a batch
        self.after_reductions = graph.live.reached_from(t for t in self.order if t.reduces)
        self.has_float16 = any(each.dtype is torch.float16 for each in self.order)
        self.roundings = Roundings(self.readers, self.varying, self.forward.wide)
        self.saved: set[Node] = set()

    def _varying(self) -> set[Node]:
        found = set(self.wanted.values())
        for each in self.graph.live.order:
            passes = each not in self.constants and function_of(each) != "detach"
            if passes and each.dtype.is_floating_point and not found.isdisjoint(each.producers):
                found.add(each)
        return found

    def run(self) -> tuple[dict[int, Node], dict[int, Node]]:
        """Gives the new inputs by their outputs' places, and the gradients by their inputs'."""
        graph, seeds = self.graph, {}
        for place, output in enumerate(graph.outputs):
            if output.dtype.is_floating_point:
                name = graph.free_name(f"grad_{output.name}")
                seeds[place] = add_input(graph, extents_of(output), output.dtype, name)
                self._read_from_output(output)
                self._give(output.as_operand(), Term(seeds[place]), extents_of(output))
        for each in reversed(self.order):
            if each in self.terms and not each.is_input:
                is_early = self.terms[each].masks and function_of(each) == "cast"  # for those
                if not is_early and (dtype := self.roundings.type_for(each)):
                    self.terms[each] = _rounded(self.terms[each], dtype)
                self._pass_on(each, self.terms[each])
            for frame, term in self.unsummed.get(each, {}).items():
                self._pass_on_unsummed(each, term, frame)
        return seeds, {p: self._result(x) for p, x in self.wanted.items() if x in self.terms}

    def _read_from_output(self, output: Node) -> None:
        """What an output only reshapes need not be saved a second time."""
        source = value = output
        while rearranges(source) or isinstance(source.operation, View | Joined):
            use = source.operation.uses[0]
            if is_joined(source):
                value = segments_of(value, ragged_of(source))
            elif isinstance(source.operation, View):
                value = view_of(value, extents_of(use.tensor))
            else:
                value = arranged(value.as_operand(), use.dims)
            source = use.tensor
        unrounded = next(iter(source.producers if function_of(source) == "cast" else ()), source)
        is_last = all(reader is source for reader, _ in self.readers.get(unrounded, ()))
        if is_last and has_type_in_torch(unrounded, source.dtype):
            self.forward.take_weights_from(unrounded, value)
        if not (source.is_input or source in self.forward.degrees):
            self.forward.values.setdefault(source, value)

    def _result(self, source: Node) -> Node:
        whole = filled(self.terms[source].whole(), extents_of(source))
        result = pointwise("cast", whole, dtype=source.dtype)
        self.graph.rename(result, self.graph.free_name(f"grad_{source.name}"))
        result.is_named = True
        return result

    # ---- From a reader to its operand ----

    def _give(
        self, use: Use, term: Term | None, extents: Sequence[Expr], reader: Node | None = None
    ) -> None:
        """The term has the reader's dimensions, of these extents."""
        root, dims = (use := looked_through(use)).tensor, use.dims
        if term is None or root not in self.varying:
            return
        forward = self.forward
        given, own = forward.degree_in(reader, root) if reader else 0, forward.degree(root)
        is_foreign = reader is not None and forward.is_addition(reader) and not (
            own and forward.degrees[root].source is forward.degrees[reader].source
        )  # fmt: skip
        if reader is not None and given and (given != own or is_foreign):
            term, given = term / forward.power_of_sum(reader, given), 0
        lacking = [dim for dim, extent in enumerate(extents) if dim not in dims and extent != ONE]
        if lacking and self._is_bias(use, len(extents)) and is_of_scores(term.core):
            terms, frame = self.unsummed.setdefault(root, {}), tuple(extents)
            terms[frame] = terms[frame] + term if frame in terms else term
            return
        is_matrix = dims[-2:] == (len(extents) - 2, len(extents) - 1)
        may_join = root.ndim == 2 and _may_outgrow_its_factors(term.core)
        can_round = is_matrix and root.dtype is torch.bfloat16 and not may_join
        if lacking and can_round and is_of_scores(term.core):
            term = _rounded(term, root.dtype)  # it is stored for each entry of the batch
        if lacking:
            term = self._summed(term, extents, lacking)
        if len(extents) != root.ndim or any(dim not in (n, None) for n, dim in enumerate(dims)):
            term = term.with_core(arranged(term.masked_core().as_operand(), dims))
        if own != given:
            term = term * forward.power_of_sum(root, own)
        if self.has_float16 and len(real_dims(term.core)) < len(real_dims(root)):
            # A scaled loss needs its mean's divisor to stay in range, and here that is cheap.
            term = Term(replace(term, masks=()).whole(), masks=term.masks)
        self.terms[root] = self.terms[root] + term if root in self.terms else term

    def _is_bias(self, use: Use, rank: int) -> bool:
        """A matrix made from inputs. Summing its gradient over a batch would store the scores."""
        root, places = use.tensor, range(rank - use.tensor.ndim, rank)
        is_lined_up = all(dim in (place, None) for dim, place in zip(use.dims, places, strict=True))
        is_made = type(root.operation) in (Pointwise, Gather) and root not in self.after_reductions
        is_matrix = use.dims[-2:] == (rank - 2, rank - 1)
        return is_lined_up and is_made and is_matrix and root not in self.forward.degrees

    def _summed(self, term: Term, extents: Sequence[Expr], dims: Sequence[int]) -> Term:
        kept = [dim for dim, extent in enumerate(extents) if dim not in dims and extent != ONE]
        source, number = term.inner or (None, 0.0)
        is_small = source is not None and not (source in self.forward.wide or log2_of_base(source))
        if not (ends := source and self._linear_ends(source, kept, is_small)):
            return term.with_core(summed(term.masked_core(), extents, dims))
        parts = []
        for end, places in ends:
            part, own = self.terms[end] * self.forward.value(end), extents_of(end)
            total = summed(part.masked_core(), own, set(range(end.ndim)).difference(places))
            order = [places[kept.index(d)] if d in kept else None for d in range(len(extents))]
            parts.append(part.with_core(arranged(total.as_operand(), order)))
        return sum(parts[1:], parts[0]) * number

    def _linear_ends(
        self, source: Node, kept: Sequence[int], is_small: bool
    ) -> list[tuple[Node, Sequence[int]]] | None:
        """The last tensors that take up all of it linearly, each with where `kept` lies in it.

        None if that would still be a pass over the exponentials.
        """
        here = [(source, kept)] if is_small else None
        readers = [(x, use) for x, use in self.readers.get(source, ()) if x in self.terms]
        if source in self.given or not readers or (is_small and len(readers) > 1):
            return here
        ends = []
        for reader, use in readers:
            visible, dims = reader.visible_dims(), looked_through(use).dims
            grows = reader.reduces or len(real_dims(reader)) > len(real_dims(source))
            is_kept = all(dims[dim] in visible for dim in kept)
            if not (is_kept and is_linear_in(reader, use)) or (is_small and grows):
                return here
            places = [visible.index(dims[dim] or 0) for dim in kept]
            if (found := self._linear_ends(reader, places, is_small or reader.reduces)) is None:
                return here
            ends += found
        return ends

    # ---- The rules ----

    def _pass_on(self, each: Node, term: Term) -> None:
        operation = each.operation
        if isinstance(operation, Pointwise):
            self._of_function(each, term, extents_of(each))
        elif isinstance(operation, Reduce):
            self._of_reduction(each, operation, term)
        elif inverse := INVERSES.get(type(operation)):
            source = operation.uses[0].tensor
            part = term.with_core(inverse(each, term.masked_core()))
            self._give(source.as_operand(), part, extents_of(source), each)
        else:
            raise DefinitionError(f"{each.name} has no derivative. Pass it through ops.detach.")

    def _pass_on_unsummed(self, each: Node, term: Term, frame: Frame) -> None:
        if isinstance(each.operation, Pointwise):
            self._of_function(each, term, frame)
        else:
            table = each.producers[0]
            part = term.with_core(of_gather(each, term.masked_core(), frame))
            self._give(table.as_operand(), part, extents_of(table), each)

    def _of_function(self, each: Node, term: Term, frame: Sequence[Expr]) -> None:
        operation, function, forward = each.operation, function_of(each), self.forward
        values = [forward.operand(each, x) for x in operation.operands]
        result, derivatives = as_factor(forward.value(each)), FUNCTIONS[function].derivatives
        if not derivatives:
            raise DefinitionError(f"{each.name} has no derivative. Pass it through ops.detach.")
        for place, (use, value) in enumerate(zip(operation.operands, values, strict=True)):
            if not isinstance(use, Use) or use.tensor not in self.varying:
                continue
            part = derivatives[place](applied, term, result, *map(as_factor, values))
            if part and (base := log2_of_base(each)):
                met = forward.hidden.get(each, ())
                part = replace(part, inner=(each, base * math.log(2)), met=met)
            elif part and function in SCALINGS and value == 1.0:
                part = replace(part, inner=(each, -1.0 if function in DIVISIONS and place else 1.0))
            self._give(composed(use, range(len(frame) - each.ndim, len(frame))), part, frame, each)

    def _of_reduction(self, each: Node, operation: Reduce, term: Term) -> None:
        extents = [dimension.extent for dimension in each.space.dimensions]
        flags = [dim not in each.visible_dims() for dim in range(len(extents))]
        late = masks_of_batch(each, term)
        term = replace(term, masks=tuple(mask for mask in term.masks if mask not in late))
        core, first = broadcast_of(term.masked_core(), flags), operation.uses[0]
        if operation.function == "sum":
            self._give(first, term.with_core(core), extents, each)
        elif operation.function == "max":
            self._give(first, self._among_ties(each, term.with_core(core), flags), extents, each)
        else:
            for use, other in (operation.uses, operation.uses[::-1]):
                if use.tensor in self.varying:
                    whole = replace(term.with_core(core), masks=tuple(late.values()))
                    partner = as_multiplied(each, other, self.forward.operand(each, other))
                    self._give(use, *of_factor(each, whole, looked_through(use), partner), each)

    def _among_ties(self, top: Node, term: Term, flags: Sequence[bool]) -> Term:
        """The maximum is taken again, from the very values that are compared with it."""
        values = self.forward.operand(top, top.operation.uses[0])
        assert isinstance(values, Node)
        if not values.ndim:  # the maximum of one number
            return term
        root = looked_through(values.as_operand()).tensor
        self.forward.repeated.append(root)
        if any(each.reduces for each in Order([root]).order):
            self.saved.add(root)
        dims = [dim for dim, flag in enumerate(flags) if flag]
        again = reduction("max", [values], dims, top.dtype)
        self.forward.recomputed.add(again)
        is_top = tensor("eq", values, broadcast_of(again, flags))
        count = summed(tensor("where", is_top, 1.0, 0.0), extents_of(values), dims)
        return (term / count).masked(is_top, True)
