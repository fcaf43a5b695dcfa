"""Warpgroups that issue their MMAs in turn, so that one multiplies while the others do the rest.

Each waits on its own named barrier before its MMAs, and arrives on the next one's after them.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.analysis.nests import Nests
from fuser.codegen.kernel_ir import TEAM, Body, Call, If, Index, Queue, Statement, guard
from fuser.codegen.traversal import calls, map_bodies, map_statements, queues, variables
from fuser.ir.graph.enums import ParallelType
from fuser.ir.index.conditions import equal

_FIRST_BARRIER = 4  # 0 is the block's, and the next ones are the teams'


def take_turns(body: Body, nests: Nests) -> Body:
    players = nests.teams if nests.teams > 1 else nests.block[2]
    is_asked_for = any(tensor.takes_turns for tensor in nests.tensors)
    if not is_asked_for or players == 1 or Queue.Wgmma not in queues(body):
        return body
    me = TEAM if nests.teams > 1 else nests.hardware[ParallelType.TIDz]
    take = Call("sync_named<256>", (Index(_FIRST_BARRIER + me),))
    give = Call("arrive_named<256>", (Index(_FIRST_BARRIER + (me + 1) % players),))
    if nests.teams > 1:
        body = map_statements(body, lambda statement: _around_a_tile(statement, take, give))
    else:
        body = map_bodies(body, lambda statements: _around_each_burst(statements, take, give))
    return (*guard(equal(me, players - 1), give), *body)


def _around_a_tile(branch: Statement, take: Call, give: Call) -> Statement:
    """The turn also keeps a team from waiting two laps ahead, which a parity cannot tell."""
    if not (
        isinstance(branch, If)
        and branch.is_uniform
        and TEAM.variables & variables(branch.condition)
    ):
        return branch
    body = branch.body
    inside = [
        number
        for number, statement in enumerate(body)
        if any(x.function == "barrier_wait" or x.queue is Queue.Wgmma for x in calls(statement))
    ]
    first, end = inside[0], inside[-1] + 1
    end += body[end : end + 1] == (Call("wgmma_commit"),)
    return replace(branch, body=(*body[:first], take, *body[first:end], give, *body[end:]))


def _around_each_burst(statements: Body, take: Call, give: Call) -> Body:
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
