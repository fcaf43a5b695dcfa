"""Which tensors need a buffer, of what type, and which are worked out wherever they are read."""

from __future__ import annotations

from fuser.ir import inlining, rewrites
from fuser.ir.enums import MemoryType, ParallelType
from fuser.ir.formulas import formulas_of
from fuser.ir.fusion import Fusion
from fuser.ir.operations import Alias, Gather, Reduce
from fuser.ir.relations import depth, shared_loops
from fuser.ir.storage import storage_types
from fuser.ir.tensor import Tensor


def stage_results(fusion: Fusion) -> None:
    """Give registers to each reduction that lacks them, and to each output that has readers."""
    for tensor in list(fusion._live.order):
        readers = tensor.consumers if tensor.is_output else []
        summed = isinstance(tensor._operation, Reduce) and not tensor._space.unreduced
        if not readers and not (
            summed and tensor._memory in (MemoryType.Global, MemoryType.Shared)
        ):
            continue
        local = rewrites.cache_before(tensor, None, check=False)
        tensor._parallel = {a: t for a, t in tensor._parallel.items() if t is not ParallelType.Mma}
        local._position = tensor._position
        if readers:
            rewrites.hand_over(tensor, local, readers)
        else:
            inlining.inline_at(local, len(local._axes), best_effort=True)


class Residence:
    """Formulas and aliases are `free`: a reader looks through them, and they have no statement."""

    def __init__(self, fusion: Fusion) -> None:
        self.order = fusion._live.order
        self.formulas = formulas_of(fusion)
        self.free: set[Tensor] = set()
        self.outside_loops: set[Tensor] = set()  # inputs, and free tensors that read only those
        for tensor in self.order:
            local = tensor._memory is MemoryType.Local
            if local and (tensor in self.formulas or self._is_transparent(tensor)):
                self.free.add(tensor)
            if tensor.is_input or (
                tensor in self.free and self.outside_loops >= {*tensor.producers}
            ):
                self.outside_loops.add(tensor)
        self.dtypes = storage_types(self.order)

    def _is_transparent(self, tensor: Tensor) -> bool:
        """An alias needs a buffer only if its operand does not outlive the alias's own loops."""
        uses = tensor._operation.uses[: 1 if isinstance(tensor._operation, Gather) else None]
        return isinstance(tensor._operation, Alias) and all(
            use.tensor in self.outside_loops or depth(shared_loops(tensor, use)) <= tensor._position
            for use in uses
        )
