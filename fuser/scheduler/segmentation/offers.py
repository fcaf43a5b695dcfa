"""The kernels that could store the latest value that is still needed.

An offer is only a set of nodes. Whether a schedule can hold it, and how long that takes, is asked
later, and only of those that could win.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fuser.ir.algebra.rearranging import alias_for
from fuser.ir.graph.records import Node
from fuser.scheduler.call import Call
from fuser.scheduler.kinds import (
    is_index,
    is_product,
    is_reduction,
    only_rearranges,
    rank_of,
    root_of,
)
from fuser.scheduler.segmentation.fans import fans_of
from fuser.scheduler.segmentation.nodes import MOST_MEMBERS, Nodes, sides_of
from fuser.scheduler.segmentation.segments import Value, is_rounded
from fuser.scheduler.threaded.frames import frame_of
from fuser.scheduler.tiled.problem import WIDEST_SHARED

_MOST_SIBLINGS = 3  # products side by side in one kernel
_MOST_MISFITS = 3  # other needed values that a kernel tries in vain to store too
_CACHED_ELEMENTS = 2**25  # a normalised factor of no more passes through the cache at little cost
_THIN = 4  # a product with no more rows than this may be quicker without tensor cores

Members = dict[Node, None]


class Offer(NamedTuple):
    members: frozenset[Node]
    is_tiled: bool


class Offers:
    def __init__(self, nodes: Nodes, call: Call, needed: Collection[Value]) -> None:
        self.nodes, self.call = nodes, call
        latest_first = sorted({x.tensor for x in needed}, key=nodes.place.__getitem__, reverse=True)
        self.needed, self.root = dict.fromkeys(latest_first), latest_first[0]
        self.live = nodes.all_above(self.needed)

    def __iter__(self) -> Iterator[Offer]:
        found = [Offer(frozenset(members), True) for members in self._tiled()]
        found += [Offer(frozenset(members), False) for members in self._threaded()]
        return iter(dict.fromkeys(found))

    def fans(self) -> Iterator[tuple[list[Offer], list[Offer]]]:
        """Kernels that finish some sums, and the offers for the one that runs before them."""
        for last in self._lasts()[:1]:
            for fan in fans_of(self.nodes, self.needed, last):
                core = self._core(fan.stored, fan.products, stops=())
                finishing = [Offer(members, False) for members in fan.finishing]
                if self.root in set(core).union(*fan.finishing):
                    each = dict.fromkeys(map(frozenset, self._with_what_it_repeats(core)))
                    yield finishing, [Offer(members, True) for members in each]

    def _lasts(self) -> list[Node]:
        return [self.root] if is_product(self.root) else self.nodes.nearest_products([self.root])

    def _row_values(self, members: Collection[Node]) -> set[Node]:
        """Results of reductions that go back along their rows, as a softmax's do.

        A kernel can take them from another, and then needs no second pass of its own.
        """
        late, found = set[Node](), set[Node]()
        for node in sorted(members, key=self.nodes.place.__getitem__):
            sources = late.intersection(self.nodes.reads[node])
            if not is_reduction(node):
                found |= {source for source in sources if rank_of(source) < rank_of(node)}
            if sources or (is_reduction(node) and not is_product(node)):
                late.add(node)
        return found

    # ---- Around products ----

    def _tiled(self) -> Iterator[Members]:
        for products in self._product_sets():
            followers = [n for n in self.needed if self._follows(n, products)]
            for roots in dict.fromkeys([tuple(followers), (self.root,)]):
                core = self._core(roots, products, stops=())
                cores = [core]
                if stops := self._row_values(core):
                    cores.append(self._core([r for r in roots if r not in stops], products, stops))
                for each in cores:
                    if self.root in each and all(product in each for product in products):
                        yield from self._with_what_it_repeats(each)

    def _product_sets(self) -> Iterator[list[Node]]:
        """The nearest products, alone or with their like, and then with those that feed them."""
        for lasts in _groups(self._lasts()):
            yield lasts
            firsts = next(_groups(self.nodes.nearest_products(lasts)), None)
            if firsts and all(
                min(sides_of(product, self.call)) <= WIDEST_SHARED for product in lasts
            ):
                yield [*lasts, *firsts]

    def _follows(self, node: Node, products: list[Node]) -> bool:
        is_after = self.nodes.above[node] & self.nodes.bits(products)
        is_other = is_product(node) and node not in products
        return bool(is_after) and not is_other and node in self._core([node], products, stops=())

    def _core(
        self, roots: Collection[Node], products: list[Node], stops: Collection[Node]
    ) -> Members:
        """All that lies between the products and the roots."""
        nodes, bits = self.nodes, self.nodes.bits(products)

        def admits(node: Node, _: Members) -> bool:
            if is_product(node):
                return node in products
            return node not in stops and bool(nodes.above[node] & bits)

        core: Members = {}
        for node in reversed(nodes.upstream(roots, admits)):
            if node in products or any(source in core for source in nodes.reads[node]):
                core[node] = None
        return core

    def _with_what_it_repeats(self, core: Members) -> Iterator[Members]:
        """Work on the inputs is repeated for each tile that reads it, or left to another kernel."""
        nodes = self.nodes

        def cones(readers: list[Node]) -> list[Node]:
            sources = (s for node in readers for s in nodes.reads[node] if s not in core)
            return [source for source in dict.fromkeys(sources) if source in nodes.cones]

        def joined(ends: list[Node]) -> Members:
            repeated = (node for end in ends for node in nodes.cones[end] if node in nodes.reads)
            return core | dict.fromkeys(repeated)

        sides = cones([node for node in core if not is_product(node)])
        prologues = cones([node for node in core if is_product(node)])
        yield joined([*sides, *prologues])
        if expansions := self._expansions(core):
            yield joined([*sides, *prologues]) | expansions
            yield joined(sides) | expansions
        if scaled := self._expansions(core, of_factors=True):
            yield joined(sides) | scaled
        for prologue in prologues[:_MOST_SIBLINGS]:
            yield joined([*sides, prologue])
        yield joined(sides)
        yield joined([side for side in sides if side in nodes.formulas])  # as a mask skips tiles

    def _expansions(self, core: Members, of_factors: bool = False) -> Members:
        """Pointwise work that spreads smaller results over the product, as |x|² + |y|² does.

        Or else over one of its factors, as a normalisation does.
        """
        nodes = self.nodes
        readers = [node for node in core if is_product(node) is of_factors]
        ends = [x for x in nodes.sources(readers) if x not in core and x not in nodes.cones]
        ends = [x for x in ends if not of_factors or self.call.elements(x) > _CACHED_ELEMENTS]
        rank = max(map(rank_of, ends if of_factors else core), default=0)

        def is_spread(node: Node, _: object = None) -> bool:
            is_large = rank_of(node) >= rank and not nodes.reshapes[node]
            return is_large and not is_reduction(node) and node not in core

        found = nodes.upstream(filter(is_spread, ends), is_spread)
        large = [source for source in nodes.sources(found) if rank_of(source) >= rank]
        return found if len(large) <= (0 if of_factors else len(found.keys() & ends)) else {}

    # ---- Without tensor cores ----

    def _threaded(self) -> Iterator[Members]:
        members = self._with_siblings(takes_products=False)
        grown = [members, *self._with_sums_along_rows(members), *self._after_tables(members)]
        if any(map(self._is_thin, self.nodes.sources(members))):
            grown.append(self._with_siblings(takes_products=True))
        if self.nodes.nearest_products(list(members)) and not self._lasts():
            grown.append(self._grown([self.root], takes_products=False))  # the rest may follow them
        if stops := self._row_values(self.nodes.upstream([self.root], self._is_no_product)):
            grown.append(self._grown([self.root], takes_products=False, stops=stops))
        for members in grown:
            yield self._without_epilogues(members)
            yield members  # as the products' kernels may not be able to take those

    def _with_sums_along_rows(self, members: Members) -> Iterator[Members]:
        """Those that the root's siblings read. They share no frame with its sum down the rows."""
        siblings = [node for node in self.needed if node in members and node is not self.root]
        if siblings and any(map(is_reduction, members)):
            both = members | self._grown(siblings, takes_products=False)
            yield dict.fromkeys(sorted(both, key=self.nodes.place.__getitem__, reverse=True))

    def _after_tables(self, members: Members) -> Iterator[Members]:
        """Without the reductions of what it gathers from, which that one's kernel may take."""
        nodes = self.nodes
        tables = {x for node in members for x in nodes.reshapes[node] if x in nodes.reads}
        stops = {
            node
            for node in filter(is_reduction, members)
            for x in tables
            if nodes.above[node] & nodes.bits([x]) and node.producers[0].shape == x.shape
        }
        if stops and self.root not in stops:
            roots = [node for node in members if node in self.needed and node not in stops]
            yield nodes.upstream(roots, lambda node, _: node in members and node not in stops)

    @staticmethod
    def _is_no_product(node: Node, _: Members) -> bool:
        return not is_product(node)

    def _is_thin(self, node: Node) -> bool:
        return is_product(node) and min(sides_of(node, self.call)) <= _THIN

    def _with_siblings(self, takes_products: bool) -> Members:
        """Values that are computed from the same tensors can be stored by one kernel."""
        nodes, roots = self.nodes, [self.root]
        members, count, misfits = self._grown(roots, takes_products), 1, set[Node]()
        while len(misfits) < _MOST_MISFITS and len(members) < MOST_MEMBERS:
            related = (n for n in self.needed if nodes.above[n] & nodes.above[self.root])
            others = [n for n in related if n not in members and n not in misfits][:count]
            if not others:
                break
            if larger := self._together([*roots, *others], takes_products):
                roots, members, count = [*roots, *others], larger, 2 * count
            elif count > 1:
                count = 1
            else:
                misfits.update(others)
        return members

    def _together(self, roots: list[Node], takes_products: bool) -> Members | None:
        if any(is_product(root) and not self._is_thin(root) for root in roots):
            return None
        members = self._grown(roots, takes_products)
        waits_for_itself = self.nodes.all_above(self.nodes.sources(members)) & self.nodes.bits(
            roots
        )
        is_one = len(members) <= MOST_MEMBERS and self._has_frame(members)
        return members if is_one and not waits_for_itself else None

    def _grown(
        self, roots: list[Node], takes_products: bool, stops: Collection[Node] = ()
    ) -> Members:
        """As far up as the loops can be shared. With `stops`, it repeats what others need too."""
        nodes = self.nodes
        unserved, counted = self.live, 0  # those that may yet read a node, and are no members

        def admits(node: Node, members: Members) -> bool:
            nonlocal unserved, counted
            unserved &= ~nodes.bits(list(members)[counted:])
            counted = len(members)
            if node in stops or (is_product(node) and not (takes_products and self._is_thin(node))):
                return False
            if nodes.readers[node] & unserved and not stops and node not in nodes.cones:
                return False
            if node not in self.needed and self._plainly_fits(node, members):
                return True
            return self._has_frame(members | with_own_operands(node), is_whole=False)

        def with_own_operands(node: Node) -> Members:
            """Only they show that a reduction's row is the one that the others go along."""

            def is_own(other: Node, found: Members) -> bool:
                others = nodes.readers[other] & unserved & ~nodes.bits(found)
                return (
                    not (is_reduction(other) or _is_read_both_ways(other))
                    and other not in stops
                    and (other in nodes.cones or bool(stops) or not others)
                )

            return nodes.upstream([node], is_own) if is_reduction(node) else {node: None}

        return nodes.upstream(roots, admits)

    def _plainly_fits(self, node: Node, members: Members) -> bool:
        """The usual case, which needs no search through all the members for a frame."""
        readers = [reader for reader in node.consumers if reader in members]
        is_direct = len(readers) == (self.nodes.readers[node] & self.live).bit_count()
        is_alike = all(x.shape == node.shape or is_reduction(x) for x in readers[:1])
        return not (is_reduction(node) or _is_read_both_ways(node)) and is_direct and is_alike

    def _has_frame(self, members: Collection[Node], is_whole: bool = True) -> bool:
        addresses = set().union(*(self.nodes.addresses[node] for node in members))
        computed = [
            tensor
            for tensor in self.nodes.contents(members)
            if not is_index(root_of(tensor)) and root_of(tensor) not in addresses
        ]
        stored = [node for node in members if node in self.needed]
        if not set(stored) <= set(computed):
            return False
        return frame_of(computed, stored, must_be_connected=is_whole) is not None

    def _without_epilogues(self, members: Members) -> Members:
        """Leave to the products' kernels what follows them, up to where the fewest bytes cross."""
        nodes, sources = self.nodes, self.nodes.sources(members)
        given = dict.fromkeys(filter(is_product, sources))
        count, products = len(given), nodes.bits(given)
        earlier = {source for source in sources if not nodes.above[source] & products}
        # Beside a reduction, the root is stored here even if the products' kernel could do that.
        own = self.root if any(map(is_reduction, members)) else None
        for node in (x for x in reversed(members) if given and x is not own):
            reads = nodes.reads[node]
            is_after = any(source in given and source.shape == node.shape for source in reads)
            is_ready = all(s in given or s in nodes.cones or s in earlier for s in reads)
            if is_after and is_ready and not is_reduction(node) and not nodes.reshapes[node]:
                given[node] = None
        epilogue = list(given)[count:]
        if not epilogue or self.root in given:
            return members
        crossing, staying = dict.fromkeys(list(given)[:count]), nodes.bits(members)
        least, stops = self._bytes(crossing), set[Node]()
        for number, node in enumerate(epilogue, 1):
            staying &= ~nodes.bits([node])
            crossing = {x: None for x in (*crossing, node) if nodes.readers[x] & staying}
            if (size := self._bytes(crossing)) <= least:
                least, stops = size, set(epilogue[:number])
        roots = [node for node in members if node in self.needed and node not in stops]
        return nodes.upstream(roots, lambda node, _: node in members and node not in stops)

    def _bytes(self, stored: Collection[Node]) -> int:
        return sum(
            self.call.elements(x) * (x.dtype.itemsize if is_rounded(x) else 4) for x in stored
        )


def _is_read_both_ways(node: Node) -> bool:
    """As y is in y + y.T."""
    return len(node.consumers) > 1 and any(map(_permutes, node.consumers))


def _permutes(tensor: Node) -> bool:
    return only_rearranges(tensor) and alias_for(tensor.operation.uses[0]).label == "permute"


def _groups(products: list[Node]) -> Iterator[list[Node]]:
    """The latest with those of its shape, and then the latest two each alone."""
    alike = [product for product in products if product.shape == products[0].shape]
    if len(alike) > 1:
        yield alike[:2]
    if len(alike) > 2:
        yield alike[:_MOST_SIBLINGS]
    yield from ([product] for product in products[:2])
