"""Shared buffers of one pool that are no rings: each takes the memory when the last is done."""

from __future__ import annotations

from fuser.codegen.kernel_ir import Body, Buffer, Landed, Statement
from fuser.codegen.traversal import reads, writes
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType


def hand_on_pools(body: Body) -> Body:
    """Put a barrier before the first use of each buffer that follows another in its pool."""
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
