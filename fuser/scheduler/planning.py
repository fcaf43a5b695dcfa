"""From an unscheduled fusion and a call to a plan."""

from __future__ import annotations

from fuser.errors import ScheduleError
from fuser.ir.fusion import Fusion
from fuser.scheduler.call import Call
from fuser.scheduler.plan import Plan, one_kernel


class Planner:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion

    def plan(self, call: Call) -> Plan:
        from fuser.scheduler import tiled

        recipe = tiled.choose(self.fusion, call)
        if recipe is None:
            raise ScheduleError("No automatic schedule fits this fusion. Schedule it by hand.")
        return one_kernel(self.fusion, call, recipe)
