"""Which tensors need a buffer, of what type, and which are worked out wherever they are read."""

from __future__ import annotations

from fuser.arch.mma import mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.editing import hand_over, make_copy_of_twin
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Alias, Gather, Reduce, instruction_of, macro_of
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.relations import depth, shared_loops
from fuser.ir.graph.segments import unseen_padding
from fuser.ir.graph.storage import storage_types
from fuser.ir.primitives import inline_at


def stage_results(graph: Graph) -> None:
    """Give registers to each reduction that lacks them, and to each output that has readers."""
    for tensor in list(graph.live.order):
        readers = tensor.consumers if tensor.is_output else []
        summed = isinstance(tensor.operation, Reduce) and not tensor.space.unreduced
        if not readers and not (summed and tensor.memory in (MemoryType.Global, MemoryType.Shared)):
            continue
        local = make_copy_of_twin(tensor)
        tensor.parallel = {a: t for a, t in tensor.parallel.items() if t is not ParallelType.Mma}
        local.position = tensor.position
        if readers:
            hand_over(tensor, local, readers)
        else:
            inline_at(local, len(local.axes), best_effort=True)


def is_tma(tensor: Node) -> bool:
    return instruction_of(tensor) is LoadStoreOp.Tma


def _truncates(tensor: Node) -> bool:
    """Whether it is an MMA that reads float32 buffers itself, and ignores their low bits."""
    macro = macro_of(tensor)
    return bool(macro and mma_of(macro).is_asynchronous and mma_of(macro).element_bytes == 4)


class Residence:
    """Formulas and aliases are `free`: a reader looks through them, and they have no statement."""

    def __init__(self, graph: Graph) -> None:
        self.order = graph.live.order
        self.formulas = formulas_of(graph)
        self.unseen = unseen_padding(graph)
        self.free: set[Node] = set()
        self.outside_loops: set[Node] = set()  # inputs, and free tensors that read only those
        for tensor in self.order:
            local = tensor.memory is MemoryType.Local
            if local and (tensor in self.formulas or self._is_transparent(tensor)):
                self.free.add(tensor)
            if tensor.is_input or (
                tensor in self.free and self.outside_loops >= {*tensor.producers}
            ):
                self.outside_loops.add(tensor)
        self.dtypes = storage_types(self.order)
        self.tf32 = self._rounded_to_tf32()

    def _rounded_to_tf32(self) -> set[Node]:
        """The operands of such MMAs, which are rounded as they are written."""
        found = set[Node]()
        for tensor in reversed(self.order):
            reads = [_truncates(x) or (x in found and x in self.free) for x in tensor.consumers]
            if any(reads) and tensor.dtype.itemsize == 4:
                found.add(tensor)
                if not all(reads):
                    raise ScheduleError(
                        f"{tensor.name} is rounded to TF32 for an MMA, so nothing else may read "
                        "it. Give the MMA a cache of its own."
                    )
        return found

    def _is_transparent(self, tensor: Node) -> bool:
        """An alias needs a buffer only if its operand does not outlive the alias's own loops."""
        uses = tensor.operation.uses[: 1 if isinstance(tensor.operation, Gather) else None]
        return isinstance(tensor.operation, Alias) and all(
            use.tensor in self.outside_loops or depth(shared_loops(tensor, use)) <= tensor.position
            for use in uses
        )
