"""A numpy interpreter of PTX that also checks it: a compute-sanitizer that needs no GPU."""

from fuser.emulator.launcher import STEP_BUDGET, Report, launch
from fuser.emulator.memory import Allocation
from fuser.emulator.tensor_map import encode_tensor_map

__all__ = ["STEP_BUDGET", "Allocation", "Report", "encode_tensor_map", "launch"]
