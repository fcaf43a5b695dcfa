"""Roughly what a launch executes, so that the emulator can refuse a long one before it starts.

The emulator runs an instruction for many warps at once, if they stand at the same place. So its
time follows two counts: the instructions of all warps, and the steps of one block, in which every
role and both arms of a branch come one after the other.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.interface import Effort
from fuser.codegen.kernel_ir import Apply, Body, Call, Declare, For, If, Index, Load, Select, While
from fuser.codegen.traversal import reads, walk
from fuser.ir.graph.enums import GRID_TYPES, MemoryType
from fuser.ir.index.conditions import conjuncts
from fuser.ir.index.expr import ONE, ZERO, Expr, Var, product_of, total

_STEPS_OF_A_JUMP = 10
# The functions that take many instructions.
_LENGTHS = {"sine": 60, "cosine": 60, "power": 110, "integer_power": 50, "philox_uniform": 60}
_LENGTHS |= {"philox_quarter": 15, "log_1_plus": 15, "near_sine": 20}
_LENGTHS |= dict.fromkeys(["logf", "log2f", "expm1f", "erff", "tanhf"], 30)
_LENGTHS |= dict.fromkeys(["floor_divide", "floor_remainder"], 30)
_LENGTHS |= dict.fromkeys(["integer_divide", "integer_remainder"], 30)


class _Path(NamedTuple):
    """What one warp runs, over all the tiles of a persistent loop."""

    instructions: Expr = ZERO
    steps: Expr = ZERO


def estimate_work(nests: Nests, main: Body, helpers: Iterable[Body]) -> Effort:
    blocks = product_of(nests.sizes[kind] for kind in GRID_TYPES)
    warps, of_main, of_helpers = -(-nests.threads // 32), _path(main), [*map(_path, helpers)]
    instructions = of_main.instructions * warps + total(x.instructions for x in of_helpers)
    return Effort(instructions * blocks, total(x.steps for x in (of_main, *of_helpers)) * blocks)


def _path(body: Body, constants: frozenset[Var] = frozenset()) -> _Path:
    """`constants` are the variables of the unrolled loops around the body."""
    instructions = steps = ZERO
    for statement in body:
        match statement:
            case Declare():
                continue
            case For(variable, unroll=True):
                trips, jumps, own = variable.limit, 0, 0
                inner = _path(statement.body, constants | {variable})
            case For(variable):
                trips, jumps, own = variable.limit, 1, 3
                inner = _path(statement.body, constants)
            case While():
                trips, jumps, own = statement.rounds, 1, 2
                inner = _path((*statement.head, *statement.body), constants)
            case If():
                trips, jumps, own = ONE, 2, _length(statement.condition, constants)
                arms = _path(statement.body, constants), _path(statement.otherwise, constants)
                inner = _Path(arms[0].instructions, arms[0].steps + arms[1].steps)
            case _:
                trips, own, inner = ONE, _length(statement, constants), _Path()
                jumps = sum(2 for part in walk(statement) if _branches(part))
        instructions += trips * (inner.instructions + own)
        steps += trips * (inner.steps + own + jumps * _STEPS_OF_A_JUMP)
    return _Path(instructions, steps)


def _branches(part: object) -> bool:
    """A load from global memory under a condition has to be jumped over."""
    return isinstance(part, Select) and any(x.memory is MemoryType.Global for x in reads(part))


def _length(node: object, constants: frozenset[Var]) -> int:
    """The instructions of a value, or of a statement without a body."""
    length = 1
    for part in walk(node):
        match part:
            case Call(cost=cost):
                length += cost
            case Apply(template):
                length += 1 + sum(_LENGTHS.get(name, 0) for name in re.findall(r"\w+", template))
            case Index(value, torch.bool):
                length += len(conjuncts(value))
            case Load() | Select():
                length += 1
            case Expr():
                length += len({a for a in part.atoms() if a.arguments and a.variables - constants})
    return length
