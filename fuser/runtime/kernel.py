"""A compiled kernel as users see it, and the recording of launches."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from fuser.codegen.interface import Lowered, Workspace
from fuser.errors import CompileError
from fuser.runtime import nvrtc
from fuser.runtime.listing import kernel_listing


class Kernel:
    """One kernel. `arch` chose its instructions; its PTX and cubin are for `built_for`."""

    def __init__(self, lowered: Lowered, schedule: str, arch: str, built_for: str) -> None:
        self._lowered = lowered
        self.name = lowered.name
        self.arch = arch
        self.built_for = built_for
        self.cuda = lowered.cuda
        self.shared_bytes = lowered.shared_bytes
        self.schedule = schedule

    @functools.cached_property
    def _binary(self) -> nvrtc.Binary:
        return nvrtc.build(self.cuda, self.name, self.built_for)

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @property
    def log(self) -> str:
        """What NVRTC and ptxas said."""
        return self._binary.log

    @property
    def registers(self) -> int:
        """Of each thread."""
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def spill_bytes(self) -> int:
        """What each thread stores to local memory for want of registers."""
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def in_workspace(self) -> list[str]:
        """The names of the Local tensors that are too large for a thread, so in global memory."""
        return [x.holds for x in self._lowered.parameters if isinstance(x, Workspace) and x.holds]

    def _slow_places(self) -> list[str]:
        return [f"{name} in global memory" for name in self.in_workspace]

    def __repr__(self) -> str:
        facts = [f"{self.arch} in blocks of {self._lowered.threads}", *self._slow_places()]
        return f"<Kernel {self.name} for {', '.join(facts)}>"

    def _repr_html_(self) -> str:
        threads = self._lowered.threads
        facts = [
            "1 thread" if threads == 1 else f"{threads} threads",
            f"{self.shared_bytes} bytes of shared memory",
            *self._slow_places(),
        ]
        try:
            facts += [f"{self.registers} registers", f"{self.spill_bytes} bytes spilled"]
        except CompileError as error:
            facts.append(f"registers unknown: {str(error).split('. ')[0][:200]}")
        is_native = self.built_for == self.arch
        target = self.arch if is_native else f"{self.arch}, built for {self.built_for}"
        return kernel_listing(self.name, target, facts, self.cuda)


# Not per thread: autograd launches from threads of its own.
recordings: dict[int, list[Kernel]] = {}


@contextmanager
def record() -> Iterator[list[Kernel]]:
    """Gives a list that gains the Kernel of every launch inside the block, from any thread."""
    launched: list[Kernel] = []
    recordings[id(launched)] = launched
    try:
        yield launched
    finally:
        del recordings[id(launched)]
