"""Warps with different jobs in one block: helper roles, teams, and turns.

A helper role is one warp that runs the loops around its own statements. The other threads are the
main role. With teams there are several copies of the main role, which take the tiles of the
persistent loop in turn from the same rings.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.targets import MAX_THREADS, REGISTERS_PER_PROCESSOR
from fuser.codegen.kernel_ir import (
    Advance,
    Body,
    Call,
    For,
    If,
    Index,
    Queue,
    Statement,
    Work,
    condition,
    guard,
    map_bodies,
    walk,
    writes,
)
from fuser.codegen.nests import Nests
from fuser.codegen.rings import WARP, Rings
from fuser.errors import ScheduleError
from fuser.ir.enums import ParallelType
from fuser.ir.expr import ZERO, Expr, Var, equal, less, variable

TEAM = variable("team", 3, 0, 2).expr
_HELPER_REGISTERS = 24
_MOST_REGISTERS = 240
_FIRST_TURN_BARRIER = 4  # 0 is the block's, and the next ones are the teams'


def of_role(body: Body, role: str) -> Body:
    """The loops and statements that one role runs."""
    kept: list[Statement] = []
    for statement in body:
        if isinstance(statement, Work):
            kept += [statement] if statement.role == role else []
        elif isinstance(statement, For) and any(isinstance(x, Work) for x in walk(statement)):
            kept += (
                [replace(statement, body=inner)] if (inner := of_role(statement.body, role)) else []
            )
        elif not role:
            kept.append(statement)
    return tuple(kept)


def roles_in(body: Body) -> list[str]:
    """The roles besides the main one. They may only issue work that completes on an mbarrier."""
    works = [part for part in walk(body) if isinstance(part, Work) and part.role]
    for buffer in (buffer for work in works for buffer in writes(work)):
        if not buffer.is_ring:
            raise ScheduleError(
                f"{buffer.label} cannot have a role of its own: only a TMA load or a Blackwell "
                "MMA can, as they need no more than one thread."
            )
    return list(dict.fromkeys(work.role for work in works))


def side_by_side(
    main: Body, helpers: list[Body], threads: int, has_setmaxnreg: bool
) -> tuple[Body, int]:
    """The roles as branches, and the number of threads. Helpers give up their registers."""
    if not helpers:
        return main, threads
    first = threads // 32
    branches = tuple(
        s for n, body in enumerate(helpers) for s in guard(equal(WARP, first + n), *body)
    )
    total = threads + 32 * len(helpers)
    if has_setmaxnreg and threads in (256, 384, 512) and len(helpers) <= 4:
        total = threads + 128
        each = REGISTERS_PER_PROCESSOR // total // 8 * 8
        many = min((each * total - 128 * _HELPER_REGISTERS) // threads // 8 * 8, _MOST_REGISTERS)
        few = (each * total - many * threads) // 128 // 8 * 8
        main = (Call(f"grow_registers<{many}>"), *main)
        branches = (Call(f"shrink_registers<{few}>"), *branches)
    if total > MAX_THREADS:
        raise ScheduleError(f"With its roles the block has {total} threads; {MAX_THREADS} fit.")
    return (If(condition(less(WARP, first)), main, branches),), total


def role_barrier(nests: Nests, has_helpers: bool) -> Call:
    """The barrier among the threads of the main role, or of one of its teams."""
    if not has_helpers:
        return Call("__syncthreads")
    return Call(f"sync_named<{nests.threads}>", (Index(1 + TEAM * (nests.teams > 1)),))


def deal_tiles(body: Body, rings: Rings) -> Body:
    """Give each team every so-manieth tile. For the others' tiles it only counts the stages."""
    nests = rings.nests
    tiles = nests.persistent and nests.persistent.variable
    loops = [s for s in body if isinstance(s, For) and s.variable == tiles]
    loads_itself = any(isinstance(part, Advance) and part.writes for part in walk(body))
    if not loops or loads_itself or not rings.taken or nests.threads != 128:
        raise ScheduleError(
            "Teams are single warpgroups that share a persistent loop, and all their TMA loads "
            "need a role of their own. Use ParallelType.Persistent and specialize."
        )
    turn = rings.counter("turn")
    skips = tuple(Advance(*each) for each in _advances(loops[0].body, rings.taken).items())
    mine = If(
        condition(equal(turn.expr % nests.teams, TEAM)), loops[0].body, skips, is_uniform=True
    )
    return tuple(replace(s, body=(mine, Advance(turn))) if s is loops[0] else s for s in body)  # type: ignore[call-arg]


def _advances(node: object, counters: list[Var]) -> dict[Var, Expr]:
    if isinstance(node, Advance):
        return {node.counter: node.by} if node.counter in counters else {}
    found: dict[Var, Expr] = {}
    for part in node if isinstance(node, tuple) else getattr(node, "body", ()):
        for counter, by in _advances(part, counters).items():
            trips = node.stop - node.start if isinstance(node, For) else 1
            found[counter] = found.get(counter, ZERO) + by * trips
    return found


def _issues_mma(statement: Statement) -> bool:
    return any(isinstance(part, Call) and part.queue is Queue.Wgmma for part in walk(statement))


def _waits_for_a_stage(statement: Statement) -> bool:
    return any(isinstance(x, Call) and x.function == "barrier_wait" for x in walk(statement))


def take_turns(body: Body, nests: Nests) -> Body:
    """Each warpgroup waits on its own named barrier before its MMAs, then arrives on the next's."""
    players = nests.teams if nests.teams > 1 else nests.block[2]
    if players == 1 or not any(map(_issues_mma, body)):
        return body
    me = TEAM if nests.teams > 1 else nests.hardware[ParallelType.TIDz]
    take = Call("sync_named<256>", (Index(_FIRST_TURN_BARRIER + me),))
    give = Call("arrive_named<256>", (Index(_FIRST_TURN_BARRIER + (me + 1) % players),))

    def around_a_tile(statements: Body) -> Body:
        # The turn also keeps a team from waiting two laps ahead, which a parity cannot tell.
        def turned(branch: If) -> If:
            inside = [
                n for n, s in enumerate(branch.body) if _waits_for_a_stage(s) or _issues_mma(s)
            ]
            first, end = inside[0], inside[-1] + 1
            end += branch.body[end : end + 1] == (Call("wgmma_commit"),)
            return replace(
                branch,
                body=(
                    *branch.body[:first],
                    take,
                    *branch.body[first:end],
                    give,
                    *branch.body[end:],
                ),
            )

        return tuple(
            turned(s)
            if isinstance(s, If) and TEAM.variables & _variables(s) and s.is_uniform
            else s
            for s in statements
        )

    def around_each_burst(statements: Body) -> Body:
        """A burst is MMAs with nothing between them but fences and waits for their operands."""
        result: list[Statement] = []
        end = None  # of the last commit, while the burst may go on
        for statement in statements:
            name = statement.function if isinstance(statement, Call) else ""
            if name == "wgmma_fence":
                if end is None:
                    result.append(take)
                else:
                    del result[end]
            result.append(statement)
            if name == "wgmma_commit":
                end = len(result)
                result.append(give)
            elif name not in ("pin", "barrier_wait"):
                end = None
        return tuple(result)

    turns = map_bodies(body, around_a_tile if nests.teams > 1 else around_each_burst)
    return (*guard(equal(me, players - 1), give), *turns)


def _variables(branch: If) -> frozenset[Var]:
    return branch.condition.value.variables if isinstance(branch.condition, Index) else frozenset()
