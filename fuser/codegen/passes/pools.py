"""Buffers of one pool have one address. They take a ring's stages, or the memory, in turn."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.codegen.kernel_ir import MAIN, Body, Buffer, Landed, Statement, Work
from fuser.codegen.traversal import declared, reads, walk, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType


def check_sharing(
    guests: Sequence[Buffer], hosts: Sequence[Buffer], roles: set[tuple[str, str]]
) -> None:
    """`roles` has the writer and the reader of each."""
    (writer, reader), *others = roles
    has_one_loader = not others and writer != MAIN and reader == MAIN
    pools = {(host.pool, host.stages) for host in hosts if host.pool}
    fits = pools.issuperset((guest.pool, guest.stages) for guest in guests)
    is_released = any(x.is_multicast for x in hosts) or not any(x.is_multicast for x in guests)
    if not (has_one_loader and fits and is_released):
        raise ScheduleError(
            f"{guests[0].label} cannot take the stages of {hosts[0].label}: tiles that are read "
            "together need pools and stages of the first such tiles, and one loader role. They "
            "can be multicast only if those are."
        )


def check_pools(body: Body, spans: Sequence[tuple[Sequence[Buffer], int, int]]) -> None:
    """No two tiles of a pool are in use at once. A span has a ring's first and last reader."""
    late = tuple(part for part in walk(body) if isinstance(part, Work) and part.lags)
    for buffers, first, last in spans:
        is_read_late = any(
            buffer in reads(work) and not set(writes(work)) <= set(declared(body))
            for work in late
            for buffer in buffers
        )
        in_use = reads(body if is_read_late else body[first : last + 1])
        for buffer in buffers:
            if others := [
                b for b in in_use if b.pool and b.pool == buffer.pool and b is not buffer
            ]:
                raise ScheduleError(
                    f"{buffer.label} and {others[0].label} are in one pool, but are in use at "
                    "once. Give each a loop of its own, or a pool of its own."
                )


def hand_on_pools(body: Body) -> Body:
    """Put a barrier between the buffers of a pool that are no rings, and so take turns once."""
    owners: dict[str, Buffer] = {}
    result: list[Statement] = []
    for place, statement in enumerate(body):
        done = []
        for buffer in filter(_is_pooled, writes(statement)):
            if (owner := owners.setdefault(buffer.pool, buffer)) is buffer:
                continue
            if owner in (*reads(body[place:]), *writes(body[place:])):
                raise ScheduleError(
                    f"{buffer.label} and {owner.label} are in one pool, but are in use at once or "
                    "in one loop. Give each a pool of its own."
                )
            owners[buffer.pool] = buffer
            done.append(owner)
        result += [Landed(tuple(done)), statement] if done else [statement]
    return tuple(result)


def _is_pooled(buffer: Buffer) -> bool:
    return bool(buffer.pool) and buffer.memory is MemoryType.Shared and not buffer.is_ring
