"""Every tensor's statements, placed in their loops in an order that respects dependences."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import networkx

from fuser.arch.mma import Issuer
from fuser.codegen.analysis import functions
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Loop
from fuser.codegen.analysis.padding import Padding
from fuser.codegen.analysis.residence import is_tma
from fuser.codegen.analysis.storage import in_range
from fuser.codegen.instructions import reductions, tcgen05, tensor_copies, warp_mma, wgmma
from fuser.codegen.instructions.accumulation import addition, find_chains
from fuser.codegen.instructions.cluster_reductions import Exchange, exchange_of, stays_in_cluster
from fuser.codegen.instructions.copies import copy_statement
from fuser.codegen.instructions.grid_reductions import Arrival, find_arrivals
from fuser.codegen.instructions.listing import list_tiles
from fuser.codegen.instructions.mma_tile import Tile
from fuser.codegen.instructions.scatters import scatter_statement
from fuser.codegen.kernel_ir import (
    BLOCK,
    BLOCKS,
    Apply,
    Body,
    Constant,
    Declare,
    For,
    If,
    Queue,
    Store,
    Work,
    guard,
    select,
)
from fuser.codegen.traversal import queues, repeat, substitute, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.axes import Dim
from fuser.ir.graph.enums import (
    GRID_TYPES,
    INSTRUCTION_TYPES,
    PERSISTENT_TYPES,
    THREAD_TYPES,
    MemoryType,
    ParallelType,
)
from fuser.ir.graph.operations import (
    Accumulated,
    Carried,
    Final,
    Listing,
    Pointwise,
    Reduce,
    Scatter,
    macro_of,
)
from fuser.ir.graph.records import Node
from fuser.ir.index.conditions import TRUE, all_of
from fuser.ir.index.expr import ZERO, Expr, Guarded, Var, less, rewrite

_MMA_STATEMENTS = {
    Issuer.Warp: warp_mma.mma_statement,
    Issuer.Warpgroup: wgmma.mma_statement,
    Issuer.Thread: tcgen05.mma_statement,
}


@dataclass(eq=False)
class _Item:
    tensor: Node
    loops: list[Loop]
    body: Body
    after: list[_Item] = field(default_factory=list)


def build_statements(elements: Elements, idle: set[Node]) -> tuple[Body, list[Exchange]]:
    builder = _Builder(elements, idle)
    return builder.build(), builder.exchanges


class _Builder:
    def __init__(self, elements: Elements, idle: set[Node]) -> None:
        self.elements, self.nests, self.idle = elements, elements.nests, idle
        self.padding = Padding(elements)
        self.items: list[_Item] = []
        self.last: dict[Node, _Item] = {}  # the item after which a tensor can be read
        self.updates: dict[Node, _Item] = {}  # of each Carried tensor
        self.arrivals = find_arrivals(elements)
        self.chains = find_chains(elements, idle)
        self.arrived: dict[Arrival, _Item] = {}
        self.exchanges: list[Exchange] = []
        self.terms: dict[Node, _Item] = {}  # where each reduction takes in its terms

    def build(self) -> Body:
        residence = self.elements.residence
        tensors = [t for t in residence.order if t not in residence.free and not t.is_input]
        for tensor in tensors:
            self._add_tensor(tensor)
        for tensor in tensors:
            earlier = (tensor.graph.by_name[name] for name in tensor.runs_after)
            self.last[tensor].after += [item for x in earlier for item in self._sources(x)]
        for carried, update in self.updates.items():
            assert carried.successor is not None
            update.after += self._sources(carried.successor)
            readers = [item for item in self.items if self.last[carried] in item.after]
            update.after += [item for item in readers if item is not update]
        self._sum_rows_first()
        return self._nest(self.items, 0)

    def _sum_rows_first(self) -> None:
        """A step's weights end before a run that is waited for, which takes their registers."""
        rolled = {x: item for x, item in self.terms.items() if _is_rolled(x)}
        sums = [item for x, item in rolled.items() if not macro_of(x)]
        for tensor, item in rolled.items():
            is_in_a_run = self.elements.homes[tensor].buffer not in writes(item.body)
            if Queue.Wgmma in queues(item.body) and not tensor.lags and is_in_a_run:
                item.after += sums

    def _add(self, tensor: Node, loops: list[Loop], body: Body, *after: _Item) -> _Item:
        """An item that follows those given and the tensor's own earlier ones."""
        earlier = [self.last[tensor]] if tensor in self.last else []
        item = _Item(tensor, [x for x in loops if x.is_printed], body, [*after, *earlier])
        self.items.append(item)
        self.last[tensor] = item
        return item

    def _sources(self, tensor: Node) -> list[_Item]:
        """The items that complete a tensor, or the tensors that it is a view of."""
        if tensor in self.last:
            return [self.last[tensor]]
        if tensor in self.elements.residence.outside_loops:
            return []
        return self._operands(tensor)

    def _operands(self, tensor: Node) -> list[_Item]:
        if isinstance(tensor.operation, Final):
            return [self.updates[tensor.producers[0]]]
        return [item for producer in tensor.producers for item in self._sources(producer)]

    def _step_loops(self, tensor: Node) -> list[Loop]:
        """The loops down to the one in whose every step the tensor has a new value."""
        nest = self.nests.of[tensor]
        if tensor.step not in tensor.axes[: tensor.position]:
            raise ScheduleError(
                f"{tensor} takes a new value in each step of a rolling reduction, so it must be "
                "inlined into that loop: the outer part of the row, split by the rolling tile."
            )
        place = nest.places[tensor.axes.index(tensor.step)]
        if place is None or nest.loops[place].kind not in (
            ParallelType.Serial,
            ParallelType.Unroll,
        ):
            raise ScheduleError(f"The rolling loop of {tensor} must be serial.")
        return nest.loops[: place + 1]

    def _add_tensor(self, tensor: Node) -> None:
        elements, nest, operation = self.elements, self.nests.of[tensor], tensor.operation
        scope = nest.loops[: nest.scope]
        if tensor.step:
            steps = self._step_loops(tensor)
            scope = steps[:-1] if isinstance(operation, Carried) else scope
        if (buffer := elements.homes[tensor].buffer).memory is not MemoryType.Global:
            declare: Body = (Declare(buffer),)
            is_private = buffer.memory is MemoryType.Local and tensor.role
            self._add(tensor, scope, self._work(tensor, declare) if is_private else declare)
        if isinstance(operation, Carried):
            start = self._add(tensor, scope, reductions.fill(elements, tensor, operation.initial))
            self.updates[tensor] = self._add(
                tensor, steps, reductions.carry(elements, tensor, steps)
            )
            self.last[tensor] = start
        elif isinstance(operation, Listing):
            listed = list_tiles(elements, tensor, operation)
            self._add(tensor, scope, listed.before)
            self._add(tensor, nest.loops, listed.in_each_round)
            self._add(tensor, scope, listed.after)
        elif tensor in self.idle and self.idle >= {*tensor.consumers}:
            self._add(tensor, scope, ())
        elif isinstance(operation, Reduce):
            self._add_reduction(tensor, operation, scope)
        elif isinstance(operation, Scatter):
            runs = all_of([nest.guard, self._is_chosen_writer(tensor)])
            self._add(tensor, *scatter_statement(elements, tensor, runs), *self._operands(tensor))
        elif chain := self.chains.get(tensor):
            for loops, body, after in (
                (chain.tile_loops, chain.join(), []),
                (chain.step_loops, chain.await_turn(), []),
                (nest.loops, self._plain_statement(tensor), self._operands(tensor)),
                (chain.step_loops, chain.pass_turn(), []),
                (chain.tile_loops, chain.leave(), []),
            ):
                self._add(tensor, loops, self._work(tensor, body), *after)
        else:
            body = () if tensor in self.idle else self._work(tensor, self._plain_statement(tensor))
            self._add(tensor, nest.loops, body, *self._operands(tensor))

    def _work(self, tensor: Node, body: Body) -> Body:
        return (Work(body, tensor.role, tensor.lags),) if tensor.role or tensor.lags else body

    def _add_reduction(self, tensor: Node, operation: Reduce, scope: list[Loop]) -> None:
        elements, nest = self.elements, self.nests.of[tensor]
        sums = tensor_copies if tensor.memory is MemoryType.Tensor else reductions
        body: Body
        run = None
        if tensor in self.idle:
            body, starts_itself = (), False
        elif operation.macro:
            tile = Tile(elements, tensor)
            (body, starts_itself), run = _MMA_STATEMENTS[tile.mma.issuer](tile), tile.run
        else:
            body, starts_itself = reductions.accumulate(elements, self.padding, tensor), False
            body = self._inside_instruction(tensor, body)
        if use := operation.start:
            start = reductions.start(elements, tensor, use, scope)
            self._add(tensor, scope, start, *self._sources(use.tensor))
        elif not starts_itself:
            self._add(tensor, scope, sums.fill(elements, tensor, operation.identity))
        with_run, is_first = None, TRUE  # a rescale may be part of adding a step's first run
        if (use := operation.rescale) and tensor not in self.idle:
            steps = self._step_loops(use.tensor)
            if run and (found := run.first_in(steps)) is not None:
                with_run, is_first = use, found
            else:
                rescale = sums.rescale(elements, tensor, use, steps)
                self._add(tensor, steps, rescale, *self._sources(use.tensor))
        if run:
            scales = [item for use in operation.scales for item in self._sources(use.tensor)]
            self._add(tensor, run.steps, tuple(run.in_each_step), *scales)
            # Scales are loaded in their own step, so their product cannot be late.
            work = tuple if operation.scales else partial(self._work, tensor)
            self._add(tensor, run.outer, work(run.begin()))
            self.terms[tensor] = self._add(tensor, nest.loops, work(body), *self._operands(tensor))
            self._add(tensor, run.outer, work(run.end(with_run, is_first)))
        else:
            body = self._work(tensor, body)
            self.terms[tensor] = self._add(tensor, nest.loops, body, *self._operands(tensor))
        if combine := reductions.across_threads(elements, tensor):
            self._add(tensor, scope, combine)
        if stays_in_cluster(elements, tensor):
            self.exchanges.append(exchange_of(elements, tensor))
            self._add(tensor, scope, self.exchanges[-1].body)
        elif arrival := self.arrivals.get(tensor):
            publish, gather = arrival.exchange(tensor)
            published = self._add(tensor, scope, publish)
            if arrival not in self.arrived:
                self.arrived[arrival] = self._add(tensor, scope, arrival.arrive())
            self.arrived[arrival].after.append(published)
            self._add(tensor, scope, gather, self.arrived[arrival])

    def _inside_instruction(self, tensor: Node, body: Body) -> Body:
        """Where no instruction takes the axes that were meant for one, they are unrolled loops."""
        for loop in reversed(self.nests.of[tensor].loops):
            if loop.variable and loop.kind in INSTRUCTION_TYPES:
                body = repeat(loop.variable, *body, unroll=loop.extent.value is not None)
        return body

    def _plain_statement(self, tensor: Node) -> Body:
        elements, nest = self.elements, self.nests.of[tensor]
        masked = sorted(self.padding.masked.get(tensor, ()))
        runs = all_of([nest.guard, self._is_chosen_writer(tensor)])
        body = None
        rounds = tensor in elements.residence.tf32 and not is_tma(tensor)
        if not (masked or rounds or isinstance(tensor.operation, Pointwise)):
            body = copy_statement(elements, tensor, runs)
        if body is None:
            place = elements.destination(tensor, nest.index)
            value = elements.compute(tensor, nest.index)
            inside = in_range(elements.arguments.space(tensor), nest.index, masked)
            value = functions.convert(
                select(inside, value, Constant(0, value.dtype)), place.buffer.dtype
            )
            value = Apply("to_tf32({})", (value,), value.dtype) if rounds else value
            store: Body = (Store(place.buffer, place.offset, value),)
            if isinstance(tensor.operation, Accumulated):
                store = addition(elements, tensor, place, value)
            body = self._inside_instruction(tensor, guard(all_of([runs, place.valid]), *store))
        return (If(self.arrivals[tensor].is_last, body),) if tensor in self.arrivals else body

    def _is_chosen_writer(self, tensor: Node) -> Expr:
        """Of the threads and blocks that would write the same memory, only the first does."""
        nest, nests, space = self.nests.of[tensor], self.nests, tensor.space
        if tensor.memory not in (MemoryType.Shared, MemoryType.Global):
            return TRUE
        kinds = THREAD_TYPES[: 0 if tensor.is_output else 2] if tensor.role else THREAD_TYPES
        indices = [nests.hardware[kind] for kind in kinds]
        firsts = []
        if tensor.is_output:
            summed = self.arrivals[tensor].kinds if tensor in self.arrivals else ()
            indices += [nests.hardware[kind] for kind in GRID_TYPES if kind not in summed]
            indices += [BLOCK] if nests.persistent and nests.persistent not in nest.loops else []
            as_first = dict.fromkeys(nests.variables_of(*summed), ZERO)  # whichever block was last
            firsts = [
                i.substitute(as_first)
                for d, i in enumerate(nest.index)
                if space.is_broadcast(Dim(d))
            ]
        used = [i for d, i in enumerate(nest.index) if tensor.is_output or space.holds_data(Dim(d))]
        firsts += [i for i in indices if all(i.variables.isdisjoint(x.variables) for x in used)]
        return all_of(less(rewrite(index, Guarded), 1) for index in firsts)

    def _nest(self, items: list[_Item], level: int) -> Body:
        """Order the statements and loops of one body."""
        groups: dict[_Item | Loop, list[_Item]] = {}
        group_of: dict[_Item, _Item | Loop] = {}
        for item in items:
            group_of[item] = item.loops[level] if len(item.loops) > level else item
            groups.setdefault(group_of[item], []).append(item)
        network = networkx.DiGraph()
        network.add_nodes_from(groups)
        network.add_edges_from(
            (group_of[earlier], group_of[item])
            for item in items
            for earlier in item.after
            if earlier in group_of and group_of[earlier] is not group_of[item]
        )
        if not networkx.is_directed_acyclic_graph(network):
            cycle = [groups[group][-1].tensor.name for group, _ in networkx.find_cycle(network)]
            raise ScheduleError(
                f"{' and '.join(cycle)} each need the other's loop to have finished. Inline the "
                "producer that they share further out."
            )
        turn = {item: number for number, item in enumerate(items)}
        place = {group: turn[members[-1]] for group, members in groups.items()}
        # MMAs that run in the background and need no other's result start one after the other.
        mmas = [g for g in groups if all(Queue.Wgmma in queues(x.body) for x in groups[g])]
        ready = [g for g in mmas if not networkx.ancestors(network, g).intersection(mmas)]
        first = min((place[group] for group in ready), default=0)
        early = {x for group in ready for x in (group, *networkx.ancestors(network, group))}
        body: Body = ()
        for group in networkx.lexicographical_topological_sort(
            network, lambda g: (min(place[g], first) if g in early else place[g], place[g])
        ):
            is_loop = isinstance(group, Loop)
            body += _loop(group, self._nest(groups[group], level + 1)) if is_loop else group.body
        return body


def _is_rolled(tensor: Node) -> bool:
    return isinstance(tensor.operation, Reduce) and tensor.operation.rescale is not None


def _with_value(body: Body, variable: Var, value: Expr) -> Body:
    """Also in what its buffers say of the elements that they lack."""
    for buffer in writes(body):
        if overhang := buffer.overhang:
            buffer.overhang = replace(
                overhang, exists=overhang.exists.substitute({variable: value})
            )
    return substitute(body, {variable: value})


def _loop(loop: Loop, body: Body) -> Body:
    variable = loop.variable
    assert variable is not None
    if loop.extent == ZERO or not body:
        return ()
    if loop.kind in PERSISTENT_TYPES:
        return (For(variable, BLOCK, loop.extent, body, BLOCKS),)
    if loop.trips is not None:
        trip, body = loop.trip or variable, _with_value(body, variable, loop.visited)
        return (For(trip, ZERO, loop.trips, _with_value(body, trip, loop.trip_in_order)),)
    unroll = loop.kind is ParallelType.Unroll and loop.extent.value is not None
    return (For(variable, ZERO, loop.extent, body, unroll=unroll),)
