"""What instructions raise, and the checks that a caller may waive."""

WAIVABLE = frozenset(
    {"race", "wait", "proxy-fence", "wgmma-fence", "tcgen05-fence", "uninitialized"}
)


class Fault(Exception):
    """A fault of the instruction in hand. The executor adds its line, and names `thread`."""

    def __init__(self, message: str, thread: int | None = None) -> None:
        super().__init__(message)
        self.thread = thread


class Unknown(Exception):
    """The instruction being decoded has a form that the emulator does not model."""
