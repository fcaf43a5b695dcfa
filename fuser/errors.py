"""Every refusal. A message names the tensor or argument, the rule and a way out."""


class FuserError(Exception):
    """Base of every error that fuser raises on purpose."""


class DefinitionError(FuserError):
    """The maths of a fusion is not well formed."""


class ScheduleError(FuserError):
    """A schedule is illegal, or cannot be carried out on the target."""


class InputError(FuserError):
    """The arguments of a call do not fit the fusion or the schedule."""


class CompileError(FuserError):
    """NVRTC or the driver is missing, or refused a kernel."""


class EmulationError(FuserError):
    """The emulator found a fault in a kernel, or was given too much work."""
