"""One product's choice of MMA, handed out to the tensors that take part in it."""

from __future__ import annotations

from fuser.arch.mma import Macro, MmaLayout, Operand
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp, MemoryType
from fuser.ir.primitives.fragments import MmaOptions
from fuser.language.handles import Tensor, node_of
from fuser.scheduler.kinds import is_product
from fuser.scheduler.nvfuser.tiles import MatMulTileOptions, count_warps


def check_instruction_tile(macro: Macro, tiles: MatMulTileOptions) -> None:
    count_warps(tiles)
    if tiles.instruction_tile != macro.shape:
        raise ScheduleError(
            f"{macro.name} computes a tile of {macro.shape}, but instruction_tile is "
            f"{tuple(tiles.instruction_tile)}. Make them equal."
        )


class MmaBuilder:
    """Starts as operand A of layout TT. `layout` and `operand` change it and return it."""

    def __init__(self, macro: Macro, tiles: MatMulTileOptions) -> None:
        if not isinstance(macro, Macro):
            raise ScheduleError(f"MmaBuilder takes an MmaMacro, not {macro!r}.")
        count_warps(tiles)
        self._macro, self._tiles = macro, tiles
        self._layout, self._operand = MmaLayout.TT, Operand.A
        self._has_accumulator = False

    def layout(self, layout: MmaLayout) -> MmaBuilder:
        if not isinstance(layout, MmaLayout):
            raise ScheduleError(f"layout takes an MmaLayout, not {layout!r}.")
        self._layout = layout
        return self

    def operand(self, operand: Operand) -> MmaBuilder:
        if not isinstance(operand, Operand):
            raise ScheduleError(f"operand takes an Operand, not {operand!r}.")
        self._operand = operand
        return self

    def configure_mma(self, product: Tensor) -> None:
        """Compute a product by this macro. The choice survives caching and rfactor."""
        product.configure_mma(self._macro, self._layout)

    def accumulator_tv(self, accumulator: Tensor) -> None:
        """Say which tensor the MMA defines, once caching and rfactor are done."""
        if not is_product(node_of(accumulator)):
            raise ScheduleError(
                f"{accumulator.name} is not the result of an MMA. After cache_before or rfactor, "
                "that is the tensor which the call returned."
            )
        if node_of(accumulator).memory is MemoryType.Global:
            raise ScheduleError(
                f"{accumulator.name} is in global memory, where no MMA accumulates. Pass the "
                f"result of {accumulator.name}.cache_before()."
            )
        self._has_accumulator = True

    def build(self) -> MmaOptions:
        """The current choices, for `apply_mma_swizzle`."""
        if not self._has_accumulator:
            raise ScheduleError("Call accumulator_tv with the MMA's result before build.")
        return MmaOptions(self._macro, self._layout, self._operand)

    def ld_matrix(self) -> LoadStoreOp:
        """The ldmatrix that loads the current operand: the transposing one unless K is fastest."""
        if self._operand is Operand.Accumulator:
            raise ScheduleError("ldmatrix loads operands. Choose Operand.A or Operand.B first.")
        layout = self._layout
        is_k_major = layout.a_is_k_major if self._operand is Operand.A else layout.b_is_k_major
        return LoadStoreOp.LdMatrix if is_k_major else LoadStoreOp.LdMatrixTranspose
