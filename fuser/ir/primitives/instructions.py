"""Primitives that choose a tensor's instruction, and who runs it when."""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.mma import Macro, MmaLayout
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import LoadStoreOp
from fuser.ir.graph.operations import Copy, Reduce, instruction_of, macro_of
from fuser.ir.graph.records import Node
from fuser.ir.primitives.recording import check_count, primitive


@primitive()
def configure_mma(tensor: Node, macro: Macro, layout: MmaLayout = MmaLayout.TN) -> None:
    if not (isinstance(tensor.operation, Reduce) and tensor.operation.function == "product"):
        raise ScheduleError(f"{tensor.name} is not a fused_multiply_sum, so it has no MMA.")
    if not isinstance(macro, Macro) or not isinstance(layout, MmaLayout):
        raise ScheduleError("configure_mma takes an MmaMacro and an MmaLayout.")
    tensor.graph.redefine(tensor, replace(tensor.operation, macro=macro, layout=layout))


@primitive()
def copy_with(tensor: Node, op: LoadStoreOp) -> None:
    if not isinstance(tensor.operation, Copy) or not isinstance(op, LoadStoreOp):
        raise ScheduleError(f"copy_with needs a copy and a LoadStoreOp, not {tensor.name}, {op}.")
    tensor.graph.redefine(tensor, replace(tensor.operation, instruction=op))


@primitive()
def evict_first(tensor: Node) -> None:
    if instruction_of(tensor) is not LoadStoreOp.Tma or tensor.is_output:
        raise ScheduleError(f"evict_first needs a load by TMA, and {tensor.name} is none.")
    tensor.evicts_first = True


@primitive()
def keep_pace(tensor: Node, steps: int = 8) -> None:
    check_count(steps, "The steps of a lap")
    if instruction_of(tensor) is not LoadStoreOp.Tma or tensor.is_output:
        raise ScheduleError(f"keep_pace needs a load by TMA, and {tensor.name} is none.")
    tensor.pace = steps


@primitive()
def specialize(tensor: Node, role: str) -> None:
    if not isinstance(role, str) or not role:
        raise ScheduleError(f"A role is a non-empty string, not {role!r}.")
    tensor.role = role


@primitive()
def overlap(tensor: Node) -> None:
    if not macro_of(tensor):
        raise ScheduleError(f"Only an MMA can be overlapped. Call configure_mma on {tensor.name}.")
    tensor.lags = True
    for each in tensor.graph.live.descendants(tensor) if tensor.space.unreduced else ():
        each.lags = not each.role  # a step's own sum is only there a step late too


@primitive()
def run_after(tensor: Node, earlier: Node) -> None:
    if not isinstance(earlier, Node):
        raise ScheduleError(f"run_after takes a tensor, not {earlier!r}.")
    if tensor in tensor.graph.live.leading_to([earlier]):
        raise ScheduleError(f"{tensor.name} cannot run after {earlier.name}, which needs it.")
    tensor.runs_after += (earlier.name,)


@primitive()
def take_turns(tensor: Node, teams: int = 1) -> None:
    check_count(teams, "The number of teams", high=3)
    if not macro_of(tensor):
        raise ScheduleError(f"Only MMAs take turns. Call configure_mma on {tensor.name}.")
    tensor.takes_turns, tensor.teams = True, teams
