"""A scheduling compiler for matmul and attention fusions on NVIDIA tensor cores."""

from fuser import ops, scheduler
from fuser.arch.mma import MmaLayout, MmaMacro, Operand
from fuser.errors import (
    CompileError,
    DefinitionError,
    EmulationError,
    FuserError,
    InputError,
    ScheduleError,
)
from fuser.frontend.attention import attention
from fuser.frontend.fuse import fuse
from fuser.frontend.losses import linear_cross_entropy
from fuser.frontend.matmul import matmul
from fuser.frontend.matmul.grouped import grouped_matmul
from fuser.ir.graph.enums import LoadStoreOp, MemoryType, ParallelType, Swizzle
from fuser.ir.primitives.fragments import MmaOptions
from fuser.language.handles import Fusion
from fuser.runtime import operators as _operators  # noqa: F401  (it defines fuser::program)
from fuser.runtime.executors import building_for
from fuser.runtime.kernel import Kernel, record
from fuser.runtime.plans import Plan
from fuser.runtime.program import compile
from fuser.runtime.training import grad
from fuser.scheduler.config import Config

__all__ = [
    "CompileError",
    "Config",
    "DefinitionError",
    "EmulationError",
    "FuserError",
    "Fusion",
    "InputError",
    "Kernel",
    "LoadStoreOp",
    "MemoryType",
    "MmaLayout",
    "MmaMacro",
    "MmaOptions",
    "Operand",
    "ParallelType",
    "Plan",
    "ScheduleError",
    "Swizzle",
    "attention",
    "building_for",
    "compile",
    "fuse",
    "grad",
    "grouped_matmul",
    "linear_cross_entropy",
    "matmul",
    "ops",
    "record",
    "scheduler",
]
