"""One product's choice of MMA, and the other choices of `schedule_matmul`."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.arch.mma import Macro, MmaLayout, Operand, mma_of
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp, MemoryType
from fuser.ir.primitives.fragments import MmaOptions
from fuser.language.handles import Tensor, node_of
from fuser.scheduler.kinds import is_product
from fuser.scheduler.nvfuser.tiles import MatMulTileOptions, count_warps, default_tiles


class MmaBuilder:
    """Starts as operand A of layout TT. `layout` and `operand` change it and return it."""

    def __init__(self, macro: Macro, tiles: MatMulTileOptions | None = None) -> None:
        if not isinstance(macro, Macro):
            raise ScheduleError(f"MmaBuilder takes an MmaMacro, not {macro!r}.")
        self._macro, self._tiles = macro, default_tiles(macro) if tiles is None else tiles
        count_warps(self._tiles)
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
        if MemoryType.Local not in mma_of(self._macro).memories[self._operand]:
            raise ScheduleError(
                f"{self._macro.name} does not take {self._operand.name} from registers, so nothing "
                "loads it by ldmatrix. Leave it in a swizzled tile of Shared memory."
            )
        is_k_major = self._is_k_major(self._operand)
        return LoadStoreOp.LdMatrix if is_k_major else LoadStoreOp.LdMatrixTranspose

    def _is_k_major(self, operand: Operand) -> bool:
        return self._layout.a_is_k_major if operand is Operand.A else self._layout.b_is_k_major


@dataclass(slots=True)
class MatmulParams:
    """The choices of `schedule_matmul`. Without `tile_sizes`, the builder's tiles are used."""

    mma_builder: MmaBuilder
    tile_sizes: MatMulTileOptions | None = None
    async_gmem_load_operands: bool = False
    double_buffer_smem_write: bool = False
    double_buffer_smem_read: bool = False
    smem_double_buffer_stage: int = 2
    persistent: bool = False
    cluster: int = 1
    use_smem_epilogue: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.mma_builder, MmaBuilder):
            raise ScheduleError(f"MatmulParams takes an MmaBuilder, not {self.mma_builder!r}.")
        self.tile_sizes = self.tile_sizes or self.mma_builder._tiles

    @property
    def stages(self) -> int:
        return self.smem_double_buffer_stage if self.double_buffer_smem_write else 1
