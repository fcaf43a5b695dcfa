"""Which tensors need a buffer, of what type, and which are worked out wherever they are read."""

from __future__ import annotations

from fuser.ir.graph.editing import hand_over, make_copy_of_twin
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.formulas import formulas_of
from fuser.ir.graph.operations import Alias, Gather, Reduce
from fuser.ir.graph.records import Graph, Node
from fuser.ir.graph.relations import depth, shared_loops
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


class Residence:
    """Formulas and aliases are `free`: a reader looks through them, and they have no statement."""

    def __init__(self, graph: Graph) -> None:
        self.order = graph.live.order
        self.formulas = formulas_of(graph)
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

    def _is_transparent(self, tensor: Node) -> bool:
        """An alias needs a buffer only if its operand does not outlive the alias's own loops."""
        uses = tensor.operation.uses[: 1 if isinstance(tensor.operation, Gather) else None]
        return isinstance(tensor.operation, Alias) and all(
            use.tensor in self.outside_loops or depth(shared_loops(tensor, use)) <= tensor.position
            for use in uses
        )
