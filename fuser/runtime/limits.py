"""Refusing, before NVRTC sees it, what no GPU could run or NVRTC would take very long over."""

from __future__ import annotations

import torch

from fuser.arch import tma
from fuser.arch.targets import Target
from fuser.codegen.interface import Integer, Lowered, Parameter, Scalar, TensorMap
from fuser.errors import DefinitionError, ScheduleError
from fuser.ir.graph.operations import Alias, Reduce
from fuser.ir.graph.records import Graph, Node

MAX_ALIASES = 100  # in a row
MAX_PARAMETER_BYTES = 32_764
MAX_LOCAL_BYTES = 2**19
MAX_STATEMENTS = 20_000


def check_fusion(graph: Graph) -> None:
    chains: dict[Node, tuple[Node, int]] = {}  # each alias's root, and its distance from it
    for tensor in graph.live.order:
        match operation := tensor.operation:
            case Alias():
                source = operation.uses[0].tensor
                root, length = chains.get(source, (source, 0))
                if length == MAX_ALIASES:
                    raise DefinitionError(
                        f"{root.name} goes through more than {MAX_ALIASES} views, slices, gathers, "
                        "permutes and broadcasts in a row. Combine some of them."
                    )
                chains[tensor] = root, length + 1
            case Reduce(function="product", macro=None) if tensor.fragment:
                raise ScheduleError(  # each MMA would be unrolled into thousands of multiply-adds
                    f"{tensor.name} is laid out for an MMA, but has none. Call configure_mma on it."
                )


def check_types(graph: Graph, target: Target) -> None:
    """Before planning, as no choice of kernels would help."""
    for tensor in () if target.has_bfloat16 else graph.live.order:
        if tensor.dtype is torch.bfloat16:
            raise ScheduleError(
                f"{tensor.name} is bfloat16, which needs sm_80, not {target.name}. Use float16."
            )


def check_kernel(lowered: Lowered) -> None:
    end = 0
    for size in map(_bytes, lowered.parameters):
        end += -end % size + size
    if end > MAX_PARAMETER_BYTES:
        raise ScheduleError(
            f"The pointers, extents and strides of {lowered.name} take {end:,} bytes, and a "
            f"kernel's parameters may take {MAX_PARAMETER_BYTES:,}. Give inputs fixed extents, or "
            "compile the fusion unscheduled, and it is cut into several kernels."
        )


def check_hand_schedule(lowered: Lowered) -> None:
    """An automatic schedule is bounded already, by the size of a segment."""
    if lowered.statements > MAX_STATEMENTS:
        raise ScheduleError(
            f"With its loops unrolled, {lowered.name} has {lowered.statements:,} statements, and a "
            f"schedule may make {MAX_STATEMENTS:,}. Loops over registers are always unrolled: give "
            "each thread fewer elements, or inline tensors further in."
        )
    if lowered.local_bytes > MAX_LOCAL_BYTES:
        raise ScheduleError(
            f"Each thread of {lowered.name} keeps {lowered.local_bytes:,} bytes, and may keep "
            f"{MAX_LOCAL_BYTES:,}. Give each thread fewer elements, or inline tensors further in."
        )


def _bytes(parameter: Parameter) -> int:
    match parameter:
        case TensorMap():
            return tma.MAP_BYTES
        case Integer(is_wide=False):
            return 4
        case Scalar(dtype=dtype):
            return max(dtype.itemsize, 4)
    return 8
