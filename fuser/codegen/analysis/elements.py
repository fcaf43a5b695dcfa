"""The value of one element of a tensor, read from its buffer or worked out on the spot."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from fuser.arch.targets import Target
from fuser.codegen.analysis import functions
from fuser.codegen.analysis.arguments import Arguments
from fuser.codegen.analysis.nests import Nests, data_index, dealt_index, operand_index
from fuser.codegen.analysis.raw_tiles import RawHome
from fuser.codegen.analysis.residence import Residence, is_tma
from fuser.codegen.analysis.storage import (
    GlobalHome,
    Home,
    Place,
    TileHome,
    equalise_stages,
    in_range,
    within,
)
from fuser.codegen.analysis.tensor_storage import TensorHome
from fuser.codegen.kernel_ir import (
    Address,
    Apply,
    Buffer,
    Constant,
    Index,
    Load,
    Shortcut,
    Value,
    condition,
    select,
)
from fuser.errors import ScheduleError
from fuser.ir.algebra.rounding import tolerating_coarse_tanh
from fuser.ir.graph.arithmetic import promoted
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.functions import COARSE
from fuser.ir.graph.numbers import range_of
from fuser.ir.graph.operations import (
    Alias,
    Dealt,
    Extent,
    Gather,
    Hiding,
    Iota,
    Pointwise,
    Segment,
    Slice,
    Span,
    View,
    Window,
    function_of,
    hiding_of,
)
from fuser.ir.graph.records import Node, Number, Use
from fuser.ir.graph.segments import Spans, is_joined, ragged_of
from fuser.ir.index.bounds import ROOMY
from fuser.ir.index.conditions import TRUE, all_of, conjuncts, negation
from fuser.ir.index.data import Fetch, Given, chosen, fits, is_data, reach, sealed
from fuser.ir.index.expr import ONE, ZERO, Atom, Expr, expr, less, map_atoms, maximum, variable
from fuser.ir.index.segments import Cuts

Element = tuple[Node, tuple[Expr, ...]]


def _as_position(value: Expr) -> Expr:
    """Large terms that cancel would overflow one by one, once a stride is multiplied into them."""
    may_be_large = is_data(value) or not fits(value, ROOMY)
    return sealed(value) if may_be_large and reach(value)[0] < 0 else value


def _only_if(valid: Expr, value: Expr) -> Expr:
    if isinstance(fetch := value.atom, Fetch):
        return replace(fetch, valid=all_of([valid, fetch.valid])).expr
    return chosen(valid, value, ZERO)


def _is_only_sliced_further(alias: Node) -> bool:
    """The test of the last slice in a chain implies those of the others."""
    chain = [tensor.operation for tensor in (alias, *alias.consumers)]
    dims = {each.dim if isinstance(each, Slice) else None for each in chain}
    return len(dims) == 1 and None not in dims and not alias.is_output


def _is_rolled(tensor: Node) -> bool:
    """Whether a rolling maximum reads it, past any masks, and the exponentials only after that."""
    readers = tensor.consumers
    while len(readers) == 1 and function_of(readers[0]) == "where":
        readers = readers[0].consumers
    return len(readers) > 1 and any(function_of(x) == "max" and x.step for x in readers)


def without_ends(whole: Expr, index: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """A formula that is the same for the elements which exist.

    A gather gives 0 past its own end. Without that test, `table[j // 128]` is one load for a tile.
    """
    ends = set(map(less, index, extents))

    def loosened(atom: Atom, arguments: list[Expr]) -> Expr:
        if isinstance(atom, Fetch):
            offset, valid = arguments
            idle = {x for x in ends if any(v.depth for v in x.variables - offset.variables)}
            arguments = [offset, all_of(x for x in conjuncts(valid) if x not in idle)]
        return atom.rebuild(arguments)

    return map_atoms(whole, lambda atom: Fetch in atom.kinds, loosened)


class Elements:
    def __init__(self, residence: Residence, nests: Nests, target: Target) -> None:
        self.residence, self.nests, self.target = residence, nests, target
        self.arguments: Arguments = nests.arguments
        self.homes: dict[Node, Home] = {}
        self.fills: dict[Node, dict[int, float]] = {}  # padding other than 0, by dimension
        self.hides_nothing: dict[Node, Expr] = {}  # in this step, of each mask that has lists
        self.overwrites: dict[Node, Expr] = {}  # where a piece starts its accumulated output
        self.in_partial_tiles: set[Node] = set()  # the tests in such masks' conditions
        self.scale_columns: dict[Buffer, Buffer] = {}  # in tensor memory, by their shared tiles
        self._formulas: dict[Element, Expr] = {}
        for tensor in residence.order:
            if tensor.dtype is torch.bfloat16 and not target.has_bfloat16:
                raise ScheduleError(
                    f"{tensor.name} is bfloat16, which needs sm_80, not {target.name}. Use float16."
                )
            if tensor in self.arguments.globals:
                self.homes[tensor] = GlobalHome(tensor, self.arguments)
            elif tensor.storage.box:
                self.homes[tensor] = RawHome(tensor, nests, self.resolve)
            elif tensor.memory is MemoryType.Tensor:
                self.homes[tensor] = TensorHome(tensor, residence.dtypes[tensor], nests)
            elif tensor not in residence.free and not tensor.is_input:
                self.homes[tensor] = TileHome(tensor, residence.dtypes[tensor], nests)
        equalise_stages([home.buffer for tensor, home in self.homes.items() if is_tma(tensor)])

    def operand_index(self, tensor: Node, use: Use, index: Sequence[Expr]) -> tuple[Expr, ...]:
        return operand_index(self.arguments, tensor, use, index)

    def through(self, alias: Node, index: Sequence[Expr]) -> tuple[Node, tuple[Expr, ...], Expr]:
        """One step from an alias or a copy to its operand: which element, and whether any."""
        operation, (use, *others) = alias.operation, alias.operation.uses
        found = list(self.operand_index(alias, use, index))
        can_end = isinstance(operation, View | Slice | Gather) and not isinstance(operation, Dealt)
        if not can_end or _is_only_sliced_further(alias):
            return use.tensor, tuple(found), TRUE
        space = self.arguments.space(alias)
        made = [d for d in range(alias.ndim) if d not in use.dims and alias.shape[d] != 1]
        if not isinstance(operation, Gather):
            return use.tensor, tuple(found), in_range(space, index, made)
        positions = [self._position(alias, other, index) for other in others]
        if isinstance(operation, Window):
            # The other dimensions end where the operand's or the start's do.
            along, (start, length) = use.dims.index(None), positions
            index = data_index(space, index)
            positions = [start + index[along]]
            tests = [in_range(space, index, [along]), less(index[along], length)]
            if isinstance(operation, Segment) and ragged_of(alias).is_like(
                self.residence.unseen.get(alias)
            ):
                tests = []  # the next segment's rows do no harm
        else:
            tests = [in_range(space, index, made)]
        dims = [d for d, to in zip(use.tensor.visible_dims(), use.dims, strict=True) if to is None]
        for dim, position in zip(dims, positions, strict=True):
            found[dim] = position
            tests.append(less(-1, position))
        tests.append(in_range(self.arguments.space(use.tensor), found, dims))
        return use.tensor, tuple(found), all_of(tests)

    def _position(self, gather: Node, use: Use, index: Sequence[Expr]) -> Expr:
        if use.tensor not in self.residence.formulas:
            raise ScheduleError(
                f"The index {use.tensor.name} of {gather.name} is computed from floats or "
                "on chip, or is too long. Gather at integer arithmetic on iota and inputs."
            )
        return _as_position(self.formula(use.tensor, self.operand_index(gather, use, index)))

    def resolve(self, tensor: Node, index: Sequence[Expr]) -> tuple[Node, tuple[Expr, ...], Expr]:
        """Look through free aliases to the tensor that holds the element."""
        return self._look_through(tensor, index, self.residence.free)

    def _look_through(
        self, tensor: Node, index: Sequence[Expr], among: Collection[Node]
    ) -> tuple[Node, tuple[Expr, ...], Expr]:
        index, tests = tuple(index), []
        while tensor in among and isinstance(tensor.operation, Alias):
            tensor, index, exists = self.through(tensor, index)
            tests.append(exists)
        return tensor, index, all_of(tests)

    def locate(self, tensor: Node, index: Sequence[Expr], reader: Node) -> Place | None:
        """Where the reader finds the element; None if it is in no buffer."""
        tensor, index, valid = self.resolve(tensor, index)
        if (home := self.homes.get(tensor)) is None:
            return None
        if isinstance(home, TileHome):
            home.check_read(index, reader)
        return within(home.place(index, home.buffer.read_slot), valid)

    def source(self, copy: Node, index: Sequence[Expr]) -> Place | None:
        """Where a copy, or an alias with a buffer of its own, finds its element."""
        operand, index, valid = self.through(copy, index)
        place = self.locate(operand, index, copy)
        return place and within(place, valid)

    def destination(self, tensor: Node, index: Sequence[Expr]) -> Place:
        home = self.homes[tensor]
        if not is_joined(tensor):
            return home.place(index, home.buffer.write_slot)
        flat, rows_left = self.joined_at(tensor, index)
        return within(home.place(flat), less(0, rows_left))

    def joined_at(self, tensor: Node, index: Sequence[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        """Where an element of a segment goes, and how many from there on the segment has."""
        spans, segment, along = ragged_of(tensor)
        start, length = (self.formula(span, [index[segment]]) for span in spans)
        flat = (*index[:along], start + index[along], *index[along + 1 :])
        return flat, length - index[along]

    def cuts(self, span: Node) -> Cuts:
        vector, total = span.producers
        each = variable("cut#", self.arguments.space(vector).extent(Dim(0)))
        holder, index, _ = self.resolve(vector, [each.expr])
        offset = self.homes[holder].place(index).offset
        first, second = (offset.substitute({each: place}) for place in (ZERO, ONE))
        name = self.homes[holder].buffer.name
        return Cuts(name, first, second - first, each.limit, self.formula(total, []))

    def _span(self, tensor: Node, is_length: bool, segment: Expr) -> Expr:
        space, tile = self.nests.tile_space, self.nests.tile
        is_drawn = space and segment == space.drawn("segment", tile)
        if space and is_drawn and space.spans.key == Spans(tensor, tensor).key:
            return space.drawn("length" if is_length else "start", tile)
        cuts = self.cuts(tensor)
        return cuts.length(segment) if is_length else cuts.start(segment)

    def read(self, tensor: Node, index: Sequence[Expr], reader: Node) -> Value:
        """The element, or 0 where there is none."""
        holder, found, valid = self.resolve(tensor, index)
        if holder in self.residence.formulas and holder not in self.homes:
            return Index(_only_if(valid, self.formula(holder, found)), tensor.dtype)
        if holder in self.arguments.scalars:
            value = self._scalar(holder)
        else:
            place = self.locate(holder, found, reader)
            assert place is not None
            inside = all_of([valid, place.valid])
            if holder.is_input and valid.value is None and inside != ZERO:  # as through a gather
                offset = Index(place.offset, torch.int64 if self.arguments.is_wide else torch.int32)
                parts = condition(inside), Address(place.buffer, ZERO), offset
                return Apply("load_if({}, {}, {})", parts, place.buffer.dtype)
            value = select(place.valid, Load(place.buffer, place.offset), self._fill(holder, found))
        return select(valid, value, Constant(0, value.dtype))

    def _scalar(self, tensor: Node) -> Value:
        """A floating one, which arrives as float32. The others are formulas."""
        given = Apply(self.arguments.scalars[tensor], (), torch.float32)
        return functions.convert(given, tensor.dtype)

    def _fill(self, tensor: Node, index: Sequence[Expr]) -> Value:
        """What stands for an element beyond the buffer: what the buffer would have held."""
        dtype, space = self.residence.dtypes[tensor], self.arguments.space(tensor)
        fill: Value = Constant(0, dtype)
        for dim, value in self.fills.get(tensor, {}).items():
            padding = functions.convert(Constant(value, torch.float32), dtype)
            fill = select(in_range(space, index, [dim]), fill, padding)
        return fill

    def operand(self, tensor: Node, operand: Use | Number, index: Sequence[Expr]) -> Value:
        if not isinstance(operand, Use):
            return Constant(operand, promoted([operand]))
        if tensor in self.in_partial_tiles and operand.tensor in self.residence.formulas:
            # Not as a condition, which a full tile would have to pass too.
            value = Index(self._within_ends(tensor, operand, index), operand.tensor.dtype)
            return (
                Apply("bool({})", (Index(value.value),), torch.bool)
                if value.dtype is torch.bool
                else value
            )
        return self.read(operand.tensor, self.operand_index(tensor, operand, index), tensor)

    def _within_ends(self, tensor: Node, formula: Use, index: Sequence[Expr]) -> Expr:
        extents = [self.arguments.space(tensor).extent(Dim(dim)) for dim in range(tensor.ndim)]
        value = self.formula(formula.tensor, self.operand_index(tensor, formula, index))
        return without_ends(value, index, extents)

    def compute(self, tensor: Node, index: Sequence[Expr]) -> Value:
        """The element of a tensor that is no reduction, from its operands."""
        operation = tensor.operation
        if isinstance(operation, Iota | Extent | Span):
            return Index(self.formula(tensor, index))
        if not isinstance(operation, Pointwise):
            operand, found, valid = self.through(tensor, index)
            value = self.read(operand, found, tensor)
            return select(valid, value, Constant(0, value.dtype))
        operands = [self.operand(tensor, operand, index) for operand in operation.operands]
        function = operation.function
        if tensor in self.hides_nothing and (hiding := hiding_of(tensor)):
            shows, choices = self._shows(tensor, hiding, index), operands[1:]
            operands = [shows, *(choices[::-1] if hiding.where_true else choices)]
        if function == "cast":
            return functions.convert(operands[0], tensor.dtype)
        if function == "neg" and tensor.dtype.is_floating_point and _is_rolled(tensor):
            function = "opaque_neg"
        if function in COARSE and tensor in self._coarse:
            function = COARSE[function]
        return functions.apply(function, operands, functions.common_type(tensor), tensor.dtype)

    def _shows(self, mask: Node, hiding: Hiding, index: Sequence[Expr]) -> Value:
        """Whether a mask with lists leaves this element."""
        test, is_full = hiding.test, self.hides_nothing[mask]
        if test.tensor not in self.residence.formulas:
            template = "({} | !{})" if hiding.where_true else "({} | {})"
            operands = Shortcut(is_full, torch.bool), self.operand(mask, test, index)
            return Apply(template, operands, torch.bool)
        holds = self._within_ends(mask, test, index)
        holds = negation(holds) if hiding.where_true else holds
        return Shortcut(maximum(is_full, holds), torch.bool)

    @cached_property
    def _coarse(self) -> set[Node]:
        has_tanh = self.target.capability >= 75
        return tolerating_coarse_tanh(self.residence.order) if has_tanh else set()

    def formula(self, tensor: Node, index: Sequence[Expr]) -> Expr:
        wanted, known = (tensor, tuple(index)), self._formulas
        pending = [wanted]  # a chain of operations may be deeper than Python's stack
        while pending:
            if (element := pending[-1]) in known:
                pending.pop()
            elif missing := [x for x in self._operand_elements(*element) if x not in known]:
                pending += missing
            else:
                known[element] = self._work_out(*element)
        return known[wanted]

    def _operand_elements(self, tensor: Node, index: Sequence[Expr]) -> list[Element]:
        uses = tensor.operation.uses if isinstance(tensor.operation, Pointwise) else []
        return [(use.tensor, self.operand_index(tensor, use, index)) for use in uses]

    def _work_out(self, tensor: Node, index: Sequence[Expr]) -> Expr:
        operation = tensor.operation
        if tensor in self.arguments.scalars:
            low, high = range_of(tensor.dtype)
            return Given(self.arguments.scalars[tensor], expr(high + 1), low).expr
        if tensor.is_input:
            return self._fetch(tensor, index)
        if isinstance(operation, Span):
            return self._span(tensor, operation.is_length, index[0])
        if isinstance(operation, Iota) and operation.run:
            return dealt_index(self.arguments, tensor, index, operation.dim, operation.run)
        if isinstance(operation, Iota):
            return ZERO if tensor.shape[operation.dim] == 1 else index[operation.dim]
        if isinstance(operation, Extent):
            return operation.extent.substitute(self.arguments.known)
        if isinstance(operation, Alias):
            holder, found, valid = self._look_through(tensor, index, self.residence.formulas)
            return _only_if(valid, self.formula(holder, found))
        operands = [
            self._formulas[x.tensor, self.operand_index(tensor, x, index)]
            if isinstance(x, Use)
            else expr(int(x))
            for x in operation.operands
        ]
        return functions.apply_to_formulas(tensor, operands)

    def _fetch(self, tensor: Node, index: Sequence[Expr]) -> Expr:
        place = self.homes[tensor].place(index)
        if place.valid == ZERO:
            return ZERO
        used = (i for i, size in zip(index, tensor.shape, strict=True) if size != 1)
        inside = all_of([place.valid, *(less(-1, i) for i in used)])
        return Fetch(place.buffer.name, place.offset, inside, range_of(tensor.dtype)).expr
