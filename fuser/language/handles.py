"""`Fusion` and `Tensor`: what users hold of a graph and of its nodes.

A handle has no state of its own, and there is at most one for each record at a time, but see
`shown_as`. Operations count a tensor's logical dimensions, without reduced ones. Primitives count
its current loop axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

from fuser import pictures
from fuser.arch.mma import Macro, MmaLayout
from fuser.errors import DefinitionError
from fuser.ir import primitives
from fuser.ir.graph.arguments import add_extent, add_input, add_output
from fuser.ir.graph.arithmetic import pointwise
from fuser.ir.graph.axes import Axis
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType, Swizzle
from fuser.ir.graph.operations import Passed
from fuser.ir.graph.printing import describe_fusion
from fuser.ir.graph.records import Graph, Node
from fuser.ir.index.expr import MAX_EXTENT, Expr
from fuser.ir.primitives.fragments import MmaOptions
from fuser.ir.primitives.recording import axis_of
from fuser.language.operators import Operators
from fuser.language.overwriting import check_not_overwritten
from fuser.language.translations import TRACINGS, translation_of

_handles: WeakValueDictionary[Graph | Node, Any] = WeakValueDictionary()


def _handle(kind: type, record: Graph | Node) -> Any:
    if (handle := _handles.get(record)) is None:
        handle = object.__new__(kind)
        setattr(handle, "_graph" if kind is Fusion else "_node", record)
        _handles[record] = handle
    return handle


def fusion_of(graph: Graph) -> Fusion:
    return _handle(Fusion, graph)


def tensor_of(node: Node) -> Tensor:
    return _handle(Tensor, node)


def shown_as(node: Node, dtype: torch.dtype) -> Tensor:
    """A float32 tensor of a traced function, where eager torch would have this 16-bit type.

    It is rounded only at a cast, an output or a product, like every 16-bit value.
    """
    handle = object.__new__(Tensor)
    handle._node, handle._shown_dtype = node, dtype
    return handle


def graph_of(fusion: Fusion) -> Graph:
    return fusion._graph


def node_of(tensor: Tensor) -> Node:
    return tensor._node


def _unwrapped(argument: Any) -> Any:
    """Nodes in the place of tensors. The primitive refuses whatever else a user passed."""
    if isinstance(argument, list | tuple):
        return [_unwrapped(each) for each in argument]
    return argument._node if isinstance(argument, Tensor) else argument


def _torchs_while_tracing(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """For a primitive that has the name of one of torch's methods."""

    @functools.wraps(primitive)
    def either(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        method = translation_of(primitive.__name__) if self._is_traced else primitive
        return method(self, *arguments, **keywords)

    return either


class Fusion:
    """A graph of tensor operations, compiled as a whole. The `with` is optional.

    A profiler shows its kernels under its name, or else under those of its main operations.
    """

    def __init__(self, name: str | None = None) -> None:
        if not (name is None or (isinstance(name, str) and name)):
            raise DefinitionError(f"A fusion's name is a non-empty string, not {name!r}.")
        self._graph = Graph(name)
        _handles[self._graph] = self

    def __enter__(self) -> Fusion:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def input(
        self, shape: Sequence[int | None], dtype: torch.dtype, name: str | None = None
    ) -> Tensor:
        """A tensor argument. An extent of None takes any value; an extent of 1 broadcasts."""
        if not isinstance(shape, Sequence) or not all(
            size is None or (type(size) is int and 0 <= size <= MAX_EXTENT) for size in shape
        ):
            raise DefinitionError(
                f"An input's shape is a list of None and integers from 0 to {MAX_EXTENT}, "
                f"not {shape!r}."
            )
        return tensor_of(add_input(self._graph, shape, dtype, name))

    def scalar(self, dtype: torch.dtype, name: str | None = None) -> Tensor:
        """An argument given as a Python number. A new value compiles nothing."""
        return tensor_of(add_input(self._graph, [], dtype, name, Passed.Scalar))

    def extent(self, name: str | None = None) -> Expr:
        """An argument given as a Python int, for shapes that no tensor argument has."""
        return add_extent(self._graph, name)

    def output(self, tensor: Tensor) -> None:
        """Make a tensor a result of the call."""
        if not isinstance(tensor, Tensor) or tensor._node.graph is not self._graph:
            raise DefinitionError(f"An output must be a tensor of this fusion, not {tensor!r}.")
        check_not_overwritten(node := tensor._node)
        if tensor.dtype is not node.dtype:
            node = pointwise("cast", node, dtype=tensor.dtype)
        add_output(self._graph, node)

    @property
    def name(self) -> str | None:
        return self._graph.name

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor_of(node) for node in self._graph.inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor_of(node) for node in self._graph.outputs]

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor, producers first."""
        return [tensor_of(node) for node in self._graph.tensors]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._graph.by_name:
            known = ", ".join(list(self._graph.by_name)[:40])
            raise DefinitionError(f"The fusion has no tensor named {name!r}. It has: {known}.")
        return tensor_of(self._graph.by_name[name])

    def copy(self) -> Fusion:
        """An independent fusion with the same maths, names and schedule."""
        return fusion_of(self._graph.copy())

    def __str__(self) -> str:
        return describe_fusion(self._graph)

    def __repr__(self) -> str:
        return f"<Fusion {self.name or 'without a name'}, {len(self._graph.by_name)} tensors>"

    def _repr_svg_(self) -> str:
        return pictures.fusion_picture(self._graph)


@dataclass(frozen=True)
class LoopAxis:
    """One loop axis of a tensor."""

    tensor: Tensor
    _axis: Axis

    @property
    def number(self) -> int:
        node = self.tensor._node
        return node.axes.index(axis_of(node, self._axis))

    @property
    def extent(self) -> int | None:
        """None if it depends on the inputs."""
        return self.tensor._node.space.extent(self._axis).value

    @property
    def is_reduction(self) -> bool:
        return self.tensor._node.space.only_reduces(self._axis)

    @property
    def is_broadcast(self) -> bool:
        return self.tensor._node.space.is_broadcast(self._axis)

    @property
    def parallel_type(self) -> ParallelType:
        return self.tensor._node.parallel_type(self._axis)

    def parallelize(self, kind: ParallelType) -> None:
        """Run this axis over blocks or threads, or inside one instruction."""
        primitives.parallelize(self.tensor._node, self._axis, kind)

    def __repr__(self) -> str:
        return self.tensor._node.describe_axis(self._axis)


class Tensor(Operators):
    """A value in a fusion. Made by `Fusion.input` and by the functions of `fuser.ops`."""

    _shown_dtype: torch.dtype | None = None

    def _of(self, node: Node) -> Tensor:
        return tensor_of(node)

    @property
    def fusion(self) -> Fusion:
        return fusion_of(self._node.graph)

    @property
    def name(self) -> str:
        return self._node.name

    @property
    def dtype(self) -> torch.dtype:
        return self._shown_dtype or self._node.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """Without reduced dimensions. A symbolic extent is an Expr, or while tracing a Size."""
        if not (tracing := TRACINGS.get(self._node.graph)):
            return self._node.shape
        sizes: Any = tuple(tracing.size(dimension.extent) for dimension in self._node.visible())
        return torch.Size(sizes) if all(type(size) is int for size in sizes) else sizes

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def is_input(self) -> bool:
        return self._node.is_input

    @property
    def is_output(self) -> bool:
        return self._node.is_output

    @property
    def producers(self) -> list[Tensor]:
        return [tensor_of(node) for node in self._node.producers]

    @property
    def consumers(self) -> list[Tensor]:
        return [tensor_of(node) for node in self._node.consumers]

    def named(self, name: str) -> Tensor:
        """Give the tensor the name that messages and generated code will use, and return it."""
        node, graph = self._node, self._node.graph
        if graph.calls:
            raise DefinitionError("Name tensors before scheduling: the schedule refers to them.")
        if name != node.name:
            graph.claim(name)
            graph.rename(node, name)
        node.is_named = True
        return self

    @property
    def axes(self) -> tuple[LoopAxis, ...]:
        """The loops, from the outermost in."""
        return tuple(LoopAxis(self, axis) for axis in self._node.axes)

    def axis(self, number: int) -> LoopAxis:
        return LoopAxis(self, axis_of(self._node, number))

    def __repr__(self) -> str:
        return repr(self._node)

    def _repr_svg_(self) -> str:
        return pictures.tensor_picture(self._node)

    # ---- Loop structure ----

    @_torchs_while_tracing
    def split(self, axis: int, factor: int, inner: bool = True) -> None:
        """[n] becomes [ceil(n / factor), factor], or [factor, ceil(n / factor)] if not inner."""
        primitives.split(self._node, axis, factor, inner)

    def merge(self, axis: int, band: int = 1) -> None:
        """[a, b] becomes [a * b]. With a band, it counts down that many a for each b in turn."""
        primitives.merge(self._node, axis, band)

    def reverse(self, axis: int) -> None:
        """Count down along an axis."""
        primitives.reverse(self._node, axis)

    def reorder(self, old_to_new: Mapping[int, int]) -> None:
        """Move axes to new places. The others fill the free places in their order."""
        primitives.reorder(self._node, old_to_new)

    def propagate(
        self, position: int = -1, to: Sequence[Tensor] | None = None, parallel: bool = False
    ) -> None:
        """Give every tensor, or those listed, this one's first axes and perhaps their types."""
        primitives.propagate(self._node, position, _unwrapped(to), parallel)

    def inline_at(self, position: int, best_effort: bool = False) -> None:
        """Compute inside the consumers' loops over the first axes, or as many as is legal."""
        primitives.inline_at(self._node, position, best_effort)

    def compute_at(self, consumer: Tensor, position: int) -> None:
        """Copy the consumer's first axes to all tensors from here to it, and inline them there."""
        primitives.compute_at(self._node, _unwrapped(consumer), position)

    def bound(self, axis: int, at_most: int) -> None:
        """Rely on a symbolic extent being at most this. A larger input is an InputError."""
        primitives.bound(self._node, axis, at_most)

    def visit(self, dim: int, lists: Tensor, tile: Sequence[int]) -> None:
        """Walk only the listed tiles along one dimension of this mask, which is a `where`.

        `lists` has the mask's other dimensions, in tiles or with extent 1, and then the list: a
        count, and twice each tile's number, plus 1 if the mask hides nothing in that tile.
        """
        primitives.visit(self._node, dim, _unwrapped(lists), tile)

    # ---- New tensors ----

    def cache_after(
        self,
        op: LoadStoreOp | None = None,
        uses: Sequence[Tensor] | None = None,
        name: str | None = None,
    ) -> Tensor:
        """An unscheduled copy, made by `op`, that all consumers read instead, or just `uses`."""
        return tensor_of(primitives.cache_after(self._node, op, _unwrapped(uses), name))

    def cache_before(self, op: LoadStoreOp | None = None, name: str | None = None) -> Tensor:
        """A local tensor that takes over the definition; this one becomes its copy, by `op`."""
        return tensor_of(primitives.cache_before(self._node, op, name))

    def duplicate(self, uses: Sequence[Tensor]) -> Tensor:
        """A tensor that computes the same again, for these consumers."""
        return tensor_of(primitives.duplicate(self._node, _unwrapped(uses)))

    def rfactor(self, axes: Sequence[int]) -> Tensor:
        """A producer that reduces only these axes; this tensor then reduces the others."""
        return tensor_of(primitives.rfactor(self._node, axes))

    def accumulate(self, axis: int, ordered: bool = True) -> list[Tensor]:
        """Sum this axis of a float32 output by adding to it in memory, so that blocks may own it.

        Returns the sum over the other axes, and its pieces, whose first dimension is this axis.
        Ordered additions give the same bits on every run, and need the axis in a Queue.
        """
        return [tensor_of(node) for node in primitives.accumulate(self._node, axis, ordered)]

    @_torchs_while_tracing
    def roll(self, tile: int, slack: float = 0.0) -> list[Tensor]:
        """Compute this maximum, and the sums of exponentials that need it, in one pass.

        Returns the rolling sums. Each step of `tile` elements rescales them if the maximum has
        moved, or with a slack, only when the exponentials would exceed 2 ** slack.
        """
        return [tensor_of(node) for node in primitives.roll(self._node, tile, slack)]

    def hoist_scale(self) -> Tensor:
        """Apply a row's scale, such as RMSNorm's, after this sum. Returns the sum without it."""
        return tensor_of(primitives.hoist_scale(self._node))

    def take_scales(self) -> Tensor:
        """Return this product as one of four operands: two narrow factors, then their scales."""
        return tensor_of(primitives.take_scales(self._node))

    def start_from(self, addend: Tensor) -> None:
        """Start this product's sums from a tensor that would have been added to them later."""
        primitives.start_from(self._node, _unwrapped(addend))

    # ---- Memory ----

    def set_memory_type(self, memory: MemoryType) -> None:
        primitives.set_memory_type(self._node, memory)

    def set_storage(
        self,
        order: Sequence[int] | None = None,
        swizzle: int = 0,
        padding: int = 0,
        box: Sequence[int] = (),
        in_pairs: bool = False,
    ) -> None:
        """Lay out a shared tile: its logical dimensions from slowest to fastest, and a swizzle.

        A swizzle of 32, 64 or 128 cuts rows into panels of that many bytes and permutes their
        16-byte pieces as TMA and the tensor cores do. 16 makes panels and permutes nothing.
        Without one, `padding` leaves so many bytes after each row.

        A TMA tile of a gather, such as q[n, k // 2], may hold just the aligned `box` of the input
        that it reads, given by a length for each dimension of the input. `in_pairs` orders each
        row as a HopperInPairs MMA reads B.
        """
        primitives.set_storage(self._node, order, swizzle, padding, box, in_pairs)

    def hold_scales(self, block: int) -> None:
        """Make a shared tile keep one element of each `block` along its last axis, which then
        counts the blocks, in the order in which a Blackwell MMA reads its scales."""
        primitives.hold_scales(self._node, block)

    def swizzle(self, kind: Swizzle, x: int, y: int) -> None:
        """Store the element at (x, y) at (x, x ^ y). The loops stay as they are."""
        primitives.swizzle(self._node, kind, x, y)

    def circular_buffer(self, stages: int, pool: str = "") -> None:
        """Keep this many copies, so that the next iterations' are filled while one is read.

        TMA tiles that name the same pool take the same stages, one tile after the other.
        """
        primitives.circular_buffer(self._node, stages, pool)

    def double_buffer(self) -> None:
        self.circular_buffer(2)

    # ---- Instructions and asynchrony ----

    def configure_mma(self, macro: Macro, layout: MmaLayout = MmaLayout.TN) -> None:
        """Compute this product on tensor cores. Only Volta's instruction depends on the layout."""
        primitives.configure_mma(self._node, macro, layout)

    def apply_mma_swizzle(self, options: MmaOptions) -> None:
        """Spread the last axes, an instruction's tile, over threads as a tensor core does."""
        primitives.apply_mma_swizzle(self._node, options)

    def copy_with(self, op: LoadStoreOp) -> None:
        """Make this copy with an instruction, as if its cache had been created with it."""
        primitives.copy_with(self._node, op)

    def specialize(self, role: str) -> None:
        """Give this asynchronous copy or MMA to a warp of its own; one warp serves each role."""
        primitives.specialize(self._node, role)

    def overlap(self) -> None:
        """Issue this MMA one step late, so that it runs under the next step's other work."""
        primitives.overlap(self._node)

    def evict_first(self) -> None:
        """Let what this TMA load reads leave the L2 cache first, as nothing will read it again."""
        primitives.evict_first(self._node)

    def keep_pace(self, steps: int = 8) -> None:
        """Keep all blocks within about so many steps of this TMA load, to share the L2 cache."""
        primitives.keep_pace(self._node, steps)

    def run_after(self, earlier: Tensor) -> None:
        """Put this tensor's statement behind another's, in the loops that they share."""
        primitives.run_after(self._node, _unwrapped(earlier))

    def take_turns(self, teams: int = 1) -> None:
        """Have warpgroups issue their MMAs in turn, so that one multiplies while another does not.

        With more than one team, the block has that many copies of its threads. Each takes whole
        tiles of the persistent loop, and its epilogue runs under the next team's MMAs.
        """
        primitives.take_turns(self._node, teams)
