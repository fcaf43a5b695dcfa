"""Warps with different jobs in one block: helper roles, and teams.

A helper role is one warp, or a few if it copies with cp.async or issues for several warpgroups,
that runs the loops around its own statements. The other threads are the main role. With teams there
are several copies of the main role, which take the tiles of the persistent loop in turn.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.arch.targets import MAX_THREADS, REGISTERS_PER_PROCESSOR
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nests
from fuser.codegen.call_kinds import SetRegisters
from fuser.codegen.kernel_ir import (
    MAIN,
    TEAM,
    WARP,
    Advance,
    Body,
    Call,
    For,
    If,
    Index,
    Queue,
    Statement,
    While,
    Work,
    condition,
)
from fuser.codegen.passes.rings import Rings, copies_rows, warps_of
from fuser.codegen.traversal import calls, integers_in, reads, substitute, walk, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType, ParallelType
from fuser.ir.graph.naming import identifier
from fuser.ir.index.conditions import equal
from fuser.ir.index.data import Fetch
from fuser.ir.index.expr import ZERO, Expr, Var, less

_WARPGROUP = 128
_HELPER_REGISTERS = 24
_WALKER_REGISTERS = 40  # it finds its own way through segments
_COPIER_REGISTERS = 56  # it keeps the addresses of its rows
_USUAL_ROWS, _FOR_FURTHER_ROWS = 12, 16
_MOST_REGISTERS = 240
_BESIDE_SUMS = 26  # registers that ptxas asks for around a wgmma


def _of_role(body: Body, role: str) -> Body:
    """The loops and statements that one role runs."""
    kept: list[Statement] = []
    for statement in body:
        if isinstance(statement, Work):
            if statement.role == role:
                kept.append(statement)
        elif isinstance(statement, For) and any(isinstance(x, Work) for x in walk(statement)):
            if inner := _of_role(statement.body, role):
                kept.append(replace(statement, body=inner))
        elif role == MAIN:
            kept.append(statement)
    return tuple(kept)


def separate(body: Body) -> dict[str, Body]:
    """Each role's part. Helpers may only issue work that completes on an mbarrier."""
    works = [part for part in walk(body) if isinstance(part, Work) and part.role != MAIN]
    roles = dict.fromkeys([MAIN, *(work.role for work in works)])
    bodies = {role: _of_role(body, role) for role in roles}
    for role, buffer in ((work.role, buffer) for work in works for buffer in writes(work)):
        readers = {name for name in roles if buffer in reads(bodies[name])}
        if not buffer.is_ring and not (buffer.memory is MemoryType.Local and readers == {role}):
            raise ScheduleError(
                f"{buffer.label} cannot have a role of its own: only a Blackwell MMA can, or a "
                "load by TMA, by cp.async of 4 bytes or more, or through the role's own registers."
            )
    return bodies


def side_by_side(
    main: Body, helpers: dict[str, Body], elements: Elements, is_roomy: bool
) -> tuple[Body, int]:
    """The roles as branches, and the number of threads. Helpers give up their registers.

    `is_roomy` says that two main warpgroups could do with a few less than the most.
    """
    threads = elements.nests.threads * elements.nests.teams
    if not helpers:
        _check_widest_product(main, threads)
        return main, threads
    first = threads // 32
    warps = {role: warps_of(role, elements.nests) for role in helpers}
    jobs: list[If] = []
    total = threads
    for role in sorted(helpers, key=lambda role: -warps[role]):  # so that each starts at TIDy 0
        is_mine = condition(equal(WARP // warps[role], total // 32 // warps[role]))
        groups = elements.nests.variables_of(ParallelType.TIDz)
        body = substitute(helpers[role], dict.fromkeys(groups, WARP % warps[role]))
        jobs.append(If(is_mine, body, remark=f"Role: {identifier(role)}."))
        total += 32 * warps[role]
    # If one role could run on into the next, ptxas would keep the next one's values all through it.
    branches: Body = ()
    for job in reversed(jobs):
        branches = (replace(job, otherwise=branches),)
    helping = -(-(total - threads) // _WARPGROUP) * _WARPGROUP
    if elements.target.has_setmaxnreg and threads in (256, 384, 512) and helping <= 2 * _WARPGROUP:
        total, copies = threads + helping, any(copies_rows(x, elements.nests) for x in helpers)
        walks = _walks_far(main, elements, is_roomy and threads == 2 * _WARPGROUP)
        least = _COPIER_REGISTERS if copies else _WALKER_REGISTERS if walks else _HELPER_REGISTERS
        least += _FOR_FURTHER_ROWS * (copies and _fetches(branches) > _USUAL_ROWS)
        many, few = _share_registers(threads, helping, least)
        main = (SetRegisters(f"grow_registers<{many}>"), *main)
        branches = (SetRegisters(f"shrink_registers<{few}>"), *branches)
    if total > MAX_THREADS:
        raise ScheduleError(f"With its roles the block has {total} threads; {MAX_THREADS} fit.")
    _check_widest_product(main, total)
    remark = "These warps compute, and each of the others has a role."
    return (If(condition(less(WARP, first)), main, branches, remark=remark),), total


def _walks_far(main: Body, elements: Elements, is_roomy: bool) -> bool:
    """Whether a helper looks up segments with registers that the main threads can spare.

    One that draws from a queue needs the most, as it works out each tile's numbers for all roles.
    """
    draws = any(isinstance(statement, While) for statement in main)
    can_spare = elements.target.has_tensor_memory or (draws and is_roomy)
    return elements.nests.tile_space is not None and can_spare


def _fetches(body: Body) -> int:
    return len({x for whole in integers_in(body) for x in whole.atoms() if isinstance(x, Fetch)})


def _check_widest_product(main: Body, threads: int) -> None:
    """ptxas wants each instruction to fit the registers at launch, before helpers give any up."""
    sums = max((x.cost // 8 for x in calls(main) if x.queue is Queue.Wgmma), default=0)
    each = REGISTERS_PER_PROCESSOR // threads // 8 * 8
    if sums + _BESIDE_SUMS > each:
        raise ScheduleError(
            f"An MMA of {2 * sums} columns needs {sums + _BESIDE_SUMS} registers a thread, but "
            f"{threads} threads start with {each} each. Use fewer warpgroups or a narrower macro."
        )


def main_registers(nests: Nests) -> int:
    """Those of each main thread, beside one warpgroup of the usual helpers."""
    return _share_registers(nests.threads * nests.teams, _WARPGROUP, _HELPER_REGISTERS)[0]


def _share_registers(threads: int, helping: int, least: int) -> tuple[int, int]:
    """Those of each main thread, and of each thread in the helpers' warpgroup."""

    def each(registers: int, among: int) -> int:
        return registers // among // 8 * 8

    total = threads + helping
    at_launch = each(REGISTERS_PER_PROCESSOR, total) * total
    many = min(each(at_launch - helping * least, threads), _MOST_REGISTERS)
    return many, each(at_launch - many * threads, helping)


def role_barrier(nests: Nests, has_helpers: bool) -> Call:
    """The barrier among the threads of the main role, or of one of its teams."""
    if not has_helpers:
        return Call("__syncthreads")
    team = TEAM if nests.teams > 1 else ZERO
    return Call(f"sync_named<{nests.threads}>", (Index(1 + team),))


def deal_tiles(body: Body, rings: Rings) -> Body:
    """Give each team every so-manieth tile. For the others' tiles it only counts the stages."""
    nests = rings.nests
    if nests.teams == 1:
        return body
    tiles = nests.persistent and nests.persistent.variable
    loops = [s for s in body if isinstance(s, For) and s.variable == tiles]
    loads_itself = any(isinstance(part, Advance) and part.writes for part in walk(body))
    if nests.threads != _WARPGROUP:
        raise ScheduleError(
            f"Teams are single warpgroups, but this tile takes {nests.threads} threads. Bind no "
            "axis to TIDz, or call take_turns() without teams for the warpgroups of one tile."
        )
    if not loops:
        raise ScheduleError("Teams share the tiles of a loop. Use ParallelType.Persistent.")
    if loads_itself or not rings.taken:
        raise ScheduleError("All the TMA loads of teams need a role of their own. Use specialize.")
    turn = rings.counter("turn")
    skips = tuple(Advance(*each) for each in _advances(loops[0].body, rings.taken).items())
    mine = If(
        condition(equal(turn.expr % nests.teams, TEAM)),
        loops[0].body,
        skips,
        is_uniform=True,
        remark="Teams take tiles in turn.",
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
