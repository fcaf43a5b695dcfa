"""A product's last step leaves out the wgmmas that lie past the end of its depth, all zeros.

fence                       if the step is whole:
for i < 4: wgmma     ->         fence; for i < 4: wgmma; commit
commit                      else:
                                for i < 3: if i holds data: fence; wgmma; commit

ptxas ends a group at each branch, so each arm has its own fences and commits.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.codegen.call_kinds import COMMIT_WGMMA, WGMMA_FENCE, Multiply
from fuser.codegen.kernel_ir import Body, For, If, Statement, condition, guard
from fuser.codegen.traversal import calls, map_statements, substitute, variables
from fuser.ir.index.conditions import TRUE
from fuser.ir.index.expr import ONE, ZERO


def shorten_last_steps(body: Body) -> Body:
    def forgotten(part: Statement) -> Statement:
        return replace(part, holds_data=TRUE) if isinstance(part, Multiply) else part

    if calls(body).count(WGMMA_FENCE) == 1:  # a branch would part the groups of several products
        body = map_statements(body, _shortened)
    return map_statements(body, forgotten)


def _shortened(steps: Statement) -> Statement:
    if not isinstance(steps, For) or steps.body.count(WGMMA_FENCE) != 1:
        return steps
    place = steps.body.index(WGMMA_FENCE)
    fence, slices, commit = group = steps.body[place : place + 3]
    if not isinstance(slices, For) or commit != COMMIT_WGMMA:
        return steps
    tests = {x.holds_data if isinstance(x, Multiply) else TRUE for x in calls(slices)}
    holds_data, last = tests.pop(), slices.stop - 1
    if tests or not {steps.variable, slices.variable} <= variables(holds_data):
        return steps
    first = substitute(slices.body, {slices.variable: ZERO})  # which may start the sums
    each = guard(holds_data, fence, *slices.body, commit)
    short = fence, *first, commit, replace(slices, start=ONE, stop=last, body=each)
    is_whole = condition(holds_data.substitute({slices.variable: last}))
    remark = "Only the last step can reach past the end of the depth."
    branch = If(is_whole, group, short, is_uniform=True, remark=remark)
    return replace(steps, body=(*steps.body[:place], branch, *steps.body[place + 3 :]))
