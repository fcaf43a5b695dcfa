"""Owning tensor memory, and handing it from the thread that multiplies to the warps that read.

An MMA with a role of its own has its accumulator as a ring, and frees its operands by commits:

    issuer: wait(empty), { wait(operands), mma, commit(operands' empty) }, commit(full)
    main:   wait(full), load, arrive(empty)

A factor that the main threads store in tensor memory is a ring the other way. While they hold its
one stage no MMA is running, so they rescale the accumulator then. With a TIDz axis, each warpgroup
has an issuer and such rings of its own, and waits for no other.

Without a role, the first warp issues. Its commits take turns on a few mbarriers, which gives the
groups and waits that `synchronise` expects of every queue, and a barrier tells the other warps.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from fuser.arch.targets import TENSOR_MEMORY_COLUMNS
from fuser.codegen.analysis.elements import Elements
from fuser.codegen.analysis.nests import Nests
from fuser.codegen.analysis.tensor_storage import columns_of
from fuser.codegen.call_kinds import Commit, Multiply, Wait, commit
from fuser.codegen.instructions.tensor_copies import misplaced
from fuser.codegen.kernel_ir import (
    IN_FIRST_WARP,
    MAIN,
    Address,
    Advance,
    Apply,
    Body,
    Buffer,
    Call,
    Index,
    Let,
    Load,
    Queue,
    Release,
    Statement,
    Store,
    Value,
    Work,
    guard,
)
from fuser.codegen.passes.rings import Handover, Ring, Rings, issues_by_group
from fuser.codegen.passes.roles import role_barrier
from fuser.codegen.traversal import (
    calls,
    declared,
    map_bodies,
    map_statements,
    reads,
    repeat,
    substitute,
    walk,
    writes,
)
from fuser.errors import ScheduleError
from fuser.ir.graph.enums import MemoryType
from fuser.ir.graph.operations import Reduce
from fuser.ir.graph.records import Node
from fuser.ir.index.expr import ONE, ZERO, less, variable

_GROUPS = 4  # commits of the main role that may be in flight
_BEFORE, _AFTER = Call("tcgen05_fence_before"), Call("tcgen05_fence_after")


def _buffers(elements: Elements) -> list[Buffer]:
    buffers = *(home.buffer for home in elements.homes.values()), *elements.scale_columns.values()
    return [buffer for buffer in buffers if buffer.memory is MemoryType.Tensor]


def hand_over(body: Body, elements: Elements, rings: Rings) -> Body:
    """Make a ring of each accumulator whose MMA has a role. Its operands are rings already."""
    for part in walk(body):
        if isinstance(part, Load | Store) and part.buffer.memory is MemoryType.Tensor:
            raise misplaced(part.buffer)
    roles: dict[Buffer, str] = {}
    factors: dict[Buffer, Buffer] = {}  # each with an accumulator that it goes into
    for tensor, home in elements.homes.items():
        if tensor.memory is not MemoryType.Tensor:
            continue
        is_clustered = rings.nests.cluster > 1 and not home.buffer.is_of_pair
        if is_clustered or any(other.takes_turns for other in rings.nests.tensors):
            raise ScheduleError(
                f"{tensor.name} is in Tensor memory, which serves one block's threads as a whole. "
                "Use no take_turns with it, and a Cluster only if all MMAs are BlackwellPair."
            )
        if tensor.role:
            roles[home.buffer] = tensor.role
            factors |= dict.fromkeys(_factors(body, home.buffer, tensor), home.buffer)
        elif tensor.stages > 1 and isinstance(tensor.operation, Reduce):
            raise ScheduleError(
                f"{tensor.name} has {tensor.stages} stages in Tensor memory, which only an MMA "
                "that runs ahead can fill. Give the product a role with specialize."
            )

    def in_body(statements: Body) -> Body:
        for buffer in declared(statements):
            if buffer in roles:
                statements = _as_ring(statements, buffer, roles[buffer], rings)
            elif buffer in factors:
                statements = _hand_factor_over(statements, buffer, roles[factors[buffer]], rings)
        return tuple(_released_by_commit(s, roles.values(), rings.nests) for s in statements)

    return map_bodies(body, in_body) if roles else body


def _factors(body: Body, accumulator: Buffer, product: Node) -> list[Buffer]:
    """Those in tensor memory, of a product with a role."""
    writers = [call for call in calls(body) if accumulator in call.writes]
    read = reads(tuple(x for x in writers if isinstance(x, Multiply)))
    factors = [buffer for buffer in read if buffer.memory is MemoryType.Tensor]
    is_plain = all(isinstance(x, Multiply) for x in writers)
    is_in_step = factors and accumulator.stages == factors[0].stages == 1
    if product.lags or not (is_plain or is_in_step):
        raise ScheduleError(
            f"{accumulator.label} cannot have the role {product.role!r}: only a plain MMA can, one "
            "that is not overlapped, nor rescaled or skipped unless it has one stage, and a factor "
            "of one stage in Tensor memory. Leave it to the main threads."
        )
    for buffer in (x for x in read if not x.is_ring and x not in factors):
        raise ScheduleError(
            f"The role {product.role!r} reads {buffer.label}, which must therefore arrive by TMA "
            f"or from registers. Load it so, or leave {accumulator.label} to the main threads."
        )
    return factors


def _released_by_commit(statement: Statement, issuers: Collection[str], nests: Nests) -> Statement:
    """An issuer is done with an operand's stage only when its MMAs are."""
    match statement:
        case Work((Release(buffers, (Call() as arrive, *rest)),), role) if role in issuers:
            when_done = _when_done(arrive.arguments[0], nests, tells_all=True)
            return Work((Release(buffers, (when_done, *rest)),), role)
    return statement


def _when_done(barrier: Value, nests: Nests, tells_all: bool = False) -> Call:
    """The first block of a pair arrives in both, or in all that may load for either."""
    if nests.cluster == 1:
        return Call("tcgen05_arrive", (barrier,))
    told = nests.cluster if tells_all else 2
    return Call(f"tcgen05_arrive_for_pair<{nests.cluster}, {told}>", (barrier,))


def _as_ring(body: Body, buffer: Buffer, role: str, rings: Rings) -> Body:
    writers = [n for n, statement in enumerate(body) if buffer in writes(statement)]
    readers = [n for n, x in enumerate(body) if buffer in reads(x) and not _rescales(x, buffer)]
    return _between(body, buffer, writers, readers, (role, MAIN), rings)


def _rescales(statement: Statement, accumulator: Buffer) -> bool:
    return any(accumulator in x.writes and not isinstance(x, Multiply) for x in calls(statement))


def _hand_factor_over(body: Body, factor: Buffer, role: str, rings: Rings) -> Body:
    readers = [n for n, statement in enumerate(body) if factor in reads(statement)]
    sums = writes(tuple(x for x in calls(body) if factor in x.reads))
    writers = [
        n for n, x in enumerate(body) if factor in writes(x) or any(_rescales(x, y) for y in sums)
    ]
    factor.is_handed_over = True
    return _between(body, factor, writers, readers, (MAIN, role), rings)


def _between(
    body: Body,
    buffer: Buffer,
    writers: list[int],
    readers: list[int],
    roles: tuple[str, str],
    rings: Rings,
) -> Body:
    """Make it a ring from the first role to the second, around the statements at these places."""
    if not readers or readers[0] <= writers[-1]:
        raise ScheduleError(
            f"{buffer.label} is handed from one role to another, so it must be complete before "
            "it is read. Give it loops of its own right of its position."
        )
    writer, reader = roles
    is_by_groups = issues_by_group(writer or reader, rings.nests)
    ring = Ring(rings, Handover(buffer.stages, *roles, is_by_groups=is_by_groups), (buffer,))
    nests, full = rings.nests, ring.full(ring.filled)
    publish = [_when_done(full, nests)] if writer else [_BEFORE, Call("barrier_release", (full,))]
    slots = dict.fromkeys(buffer.write_slot.variables, ring.filled.expr % ring.stages)
    slots |= dict.fromkeys(buffer.read_slot.variables, ring.taken.expr % ring.stages)
    body = (
        *body[: writers[0]],
        Work((*guard(less(nests.place_in_pair, 1), ring.wait_empty()), _AFTER), writer),
        *body[writers[0] : writers[-1] + 1],
        Work((*publish, Advance(ring.filled)), writer),
        *body[writers[-1] + 1 : readers[0]],
        Work((*ring.wait_full(), _AFTER), reader),
        *body[readers[0] : readers[-1] + 1],
        Work((ring.release(),), reader) if reader else Work((_BEFORE, ring.release())),
        *body[readers[-1] + 1 :],
    )
    return substitute(body, slots)


def finish_main(body: Body, elements: Elements, rings: Rings, has_roles: bool) -> Body:
    """Spell out the main role's commits and waits, and fence its barriers."""
    if not _buffers(elements):
        return body
    if commit(Queue.Tcgen05) in walk(body):
        body = _with_groups(body, rings)
    barrier = role_barrier(elements.nests, has_roles)
    return map_statements(body, lambda s: (_BEFORE, s, _AFTER) if s == barrier else s)


def _with_groups(body: Body, rings: Rings) -> Body:
    barriers = Buffer(rings.names.fresh("mma_barriers"), torch.int64, MemoryType.Shared, _GROUPS)
    group = rings.names.loop(_GROUPS, "group")
    rings.setup += repeat(group, Call("barrier_init", (Address(barriers, group.expr), Index(ONE))))
    committed, finished = rings.counter("mma_committed"), rings.counter("mma_finished")
    state = Address(barriers, ZERO), Index(committed.expr), Index(finished.expr)

    def spelled(statement: Statement) -> Body:
        match statement:
            case Wait(of=Queue.Tcgen05, pending=pending):
                return guard(IN_FIRST_WARP, Call(f"tcgen05_wait<{pending}, {_GROUPS}>", state))
            case Commit(of=Queue.Tcgen05):
                return guard(IN_FIRST_WARP, Call(f"tcgen05_commit<{_GROUPS}>", state))
        return (statement,)

    return map_statements(body, spelled)


def _allocation(buffers: list[Buffer]) -> int:
    needed = sum(map(columns_of, buffers))
    if needed > TENSOR_MEMORY_COLUMNS:
        sizes = ", ".join(f"{buffer.label} {columns_of(buffer)}" for buffer in buffers)
        raise ScheduleError(
            f"The schedule needs {needed} columns of tensor memory ({sizes}), and a block has "
            f"{TENSOR_MEMORY_COLUMNS}. Use smaller tiles or fewer stages."
        )
    return 1 << (needed - 1).bit_length()


def allocate(body: Body, elements: Elements) -> Body:
    """The first warp takes the columns before any role starts, and frees them when all are done."""
    if not (buffers := _buffers(elements)):
        return body
    slot = Buffer(elements.arguments.names.fresh("columns"), torch.int32, MemoryType.Shared, 1)
    count, first = _allocation(buffers), Load(slot, ZERO)
    blocks = min(elements.nests.cluster, 2)
    take = guard(
        IN_FIRST_WARP, Call(f"tcgen05_allocate<{count}, {blocks}>", (Address(slot, ZERO),))
    )
    free = guard(IN_FIRST_WARP, Call(f"tcgen05_free<{count}, {blocks}>", (first,)))
    starts, column = [], 0
    for buffer in buffers:
        start = variable(elements.arguments.names.address(buffer), 2**31)
        starts.append(Let(start, Apply(f"{{}} + {column}", (first,))))
        column += columns_of(buffer)
    begin, end = Call("__syncthreads"), Call("__syncthreads" if blocks == 1 else "leave_cluster")
    return (*take, _BEFORE, begin, _AFTER, *starts, *body, _BEFORE, end, _AFTER, *free)
