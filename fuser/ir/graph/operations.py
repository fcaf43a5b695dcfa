"""What defines a tensor. Every use of an operand carries its own map of dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fuser.arch.mma import Macro, Mma, MmaLayout
from fuser.ir.graph.axes import Axis, Dimension, dimension_of
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.records import Node, Operation, Use
from fuser.ir.index.expr import Expr


class Passed(Enum):
    """What the caller gives for an input."""

    Tensor = "input"
    Scalar = "scalar"  # a number, which is the tensor's one value
    Extent = "extent"  # a number, which is the tensor's length; it has no values


@dataclass(frozen=True, eq=False)
class Input(Operation):
    passed: Passed = Passed.Tensor


@dataclass(frozen=True, eq=False)
class Pointwise(Operation):
    function: str


@dataclass(frozen=True, eq=False)
class Copy(Operation):
    instruction: LoadStoreOp | None = None


@dataclass(frozen=True, eq=False)
class Accumulated(Copy):
    """An output to which its operand's pieces, along the first dimension, are added in place."""

    is_ordered: bool = True


@dataclass(frozen=True, eq=False)
class Iota(Operation):
    """Each element is its own index along a dimension.

    With a `run`, it is the index that the element had before it was `Dealt` out.
    """

    dim: int
    run: int = 0


@dataclass(frozen=True, eq=False)
class Extent(Operation):
    """The length of some dimension, as a value."""

    extent: Expr


@dataclass(frozen=True, eq=False)
class Alias(Operation):
    """The operand's elements under other indices. In registers it has no buffer and no loop."""

    label: str


@dataclass(frozen=True, eq=False)
class Detached(Alias):
    """The operand itself, except that no gradient passes."""


@dataclass(frozen=True, eq=False)
class View(Alias):
    """A reshape. Each group pairs dimensions of the operand with the result's that they become."""

    groups: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class Slice(Alias):
    """result[i] = operand[start + step * i] along `dim`."""

    dim: int
    start: Expr
    step: int


@dataclass(frozen=True, eq=False)
class Gather(Alias):
    """Reads the first operand at indices held by the others; out of range gives 0.

    They stand, in order, for the first operand's dimensions that run along none of the result's.
    """


@dataclass(frozen=True, eq=False)
class Window(Gather):
    """result[i] = operand[start + i] along one dimension while i < length, and 0 from there on.

    The second and third operands are the start and the length.
    """


@dataclass(frozen=True, eq=False)
class Span(Operation):
    """Where each segment starts, or its length. The operands are the cuts and the extent cut.

    A cut is raised to the greatest before it, and clamped to the extent.
    """

    is_length: bool


@dataclass(frozen=True, eq=False)
class Segment(Window):
    """A window for each segment, whose start and length are a Span's."""


@dataclass(frozen=True, eq=False)
class Joined(Copy):
    """The inverse of Segment: result[start + i] = operand[segment, i] along `dim`, for i < length.

    It has its operand's dimensions, and hides the one that counts the segments.
    """

    dim: int = 1


@dataclass(frozen=True, eq=False)
class Dealt(Gather):
    """One dimension of the operand, dealt out to the result's first in runs of `run` elements:

    result[p, j] = operand[(j // run * parts + p) * run + j % run], and 0 past the operand's end.
    """

    run: int


@dataclass(frozen=True, eq=False)
class Scatter(Operation):
    """Adds its first operand to a table of zeros, in no fixed order, unless that is out of range.

    It has its operand's dimensions, but what lies in memory is the table, which Collected reads.
    """

    @property
    def positions(self) -> tuple[Use, ...]:
        return self.uses[1 : (len(self.uses) + 1) // 2]

    @property
    def extents(self) -> tuple[Use, ...]:
        """The table's, as values."""
        return self.uses[(len(self.uses) + 1) // 2 :]


@dataclass(frozen=True, eq=False)
class Collected(Gather):
    """The table of a Scatter, once its kernel has ended."""


@dataclass(frozen=True, eq=False)
class Reduce(Operation):
    """Combines over the reduction dimensions: "sum" or "max" of one operand, or "product" of two.

    A rolling sum has one more operand, which multiplies what it holds before each step. So
    has a product that does not start from zero. Before that, a product may have `scales`: more
    factors of each term, which are constant on each `run` along its depth.
    """

    function: str
    macro: Macro | None = None
    layout: MmaLayout = MmaLayout.TN
    has_start: bool = False
    scale_count: int = 0
    run: int = 0  # the most of its depth that tensor cores may sum, if there is a limit
    drops_signs: bool = False  # of its scales
    takes_tf32: bool = False  # an automatic schedule may round its float32 factors

    @property
    def terms(self) -> tuple[Use, ...]:
        return self.uses[: 2 if self.function == "product" else 1]

    @property
    def scales(self) -> tuple[Use, ...]:
        return self.uses[2 : 2 + self.scale_count]

    def longest_run(self, mma: Mma) -> int:
        """With this instruction, or 0 for any."""
        if mma.scale_block:
            return 0
        own = mma.longest_run if self.terms[0].tensor.dtype.is_floating_point else 0
        return min(filter(None, (self.run, own)), default=0)

    @property
    def rescale(self) -> Use | None:
        has_more = len(self.uses) > len(self.terms) + self.scale_count
        return self.uses[-1] if has_more and not self.has_start else None

    @property
    def start(self) -> Use | None:
        return self.uses[-1] if self.has_start else None

    @property
    def identity(self) -> float:
        return float("-inf") if self.function == "max" else 0.0


@dataclass(frozen=True, eq=False)
class Pieces(Operation):
    """The partial results of a reduction. Its unreduced `axes` become the first dimensions."""

    axes: tuple[Axis, ...]


@dataclass(frozen=True, eq=False)
class Listing(Operation):
    """The `Lists` of the tiles in which the first condition may hold. Those in which the second is
    sure to hold are full."""

    dim: int
    tile: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Carried(Operation):
    """What the tensor's `successor` held one step of the loop earlier; `initial` in the first."""

    initial: float


@dataclass(frozen=True, eq=False)
class Final(Alias):
    """What a Carried tensor holds after the last step."""


def function_of(tensor: Node) -> str:
    """The name of a pointwise function or a reduction; "" for anything else."""
    operation = tensor.operation
    return operation.function if isinstance(operation, Pointwise | Reduce) else ""


def macro_of(tensor: Node) -> Macro | None:
    return tensor.operation.macro if isinstance(tensor.operation, Reduce) else None


def instruction_of(tensor: Node) -> LoadStoreOp | None:
    return tensor.operation.instruction if isinstance(tensor.operation, Copy) else None


class Hiding(NamedTuple):
    """What a `where` with one constant does: it hides its other operand behind that filler."""

    test: Use
    filler: float
    where_true: bool


def hiding_of(tensor: Node) -> Hiding | None:
    match tensor.operation:
        case Pointwise((Use() as test, Use(), int(filler) | float(filler)), "where"):
            return Hiding(test, float(filler), where_true=False)
        case Pointwise((Use() as test, int(filler) | float(filler), Use()), "where"):
            return Hiding(test, float(filler), where_true=True)
    return None


def is_scatter(tensor: Node) -> bool:
    return isinstance(tensor.operation, Scatter)


def dimensions_in_memory(tensor: Node) -> tuple[Dimension, ...]:
    if not isinstance(operation := tensor.operation, Scatter):
        return tensor.visible()
    extents = (vars(use.tensor.operation)["extent"] for use in operation.extents)
    return tuple(dimension_of(tensor.graph.resolve(extent)) for extent in extents)


def is_scalar(tensor: Node) -> bool:
    return isinstance(tensor.operation, Input) and tensor.operation.passed is Passed.Scalar


def is_extent(tensor: Node) -> bool:
    return isinstance(tensor.operation, Input) and tensor.operation.passed is Passed.Extent
