"""What tiles must have in common to take the same stages of one ring, one after the other."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.codegen.kernel_ir import MAIN, Body, Buffer, Work
from fuser.codegen.traversal import declared, reads, walk, writes
from fuser.errors import ScheduleError


def check_sharing(
    guests: Sequence[Buffer], hosts: Sequence[Buffer], roles: set[tuple[str, str]]
) -> None:
    """`roles` has the writer and the reader of each."""

    def form(buffers: Sequence[Buffer]) -> list[tuple[str, int, int, bool]]:
        return sorted((b.pool, b.bytes, b.stages, b.is_multicast) for b in buffers)

    (writer, reader), *others = roles
    has_one_loader = not others and writer != MAIN and reader == MAIN
    if form(guests) != form(hosts) or not all(b.pool for b in guests) or not has_one_loader:
        raise ScheduleError(
            f"{guests[0].label} cannot take the stages of {hosts[0].label}: the tiles that are "
            "read together need the same pools, sizes and stages, and one loader role."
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
