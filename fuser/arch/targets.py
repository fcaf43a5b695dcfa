"""What each GPU generation offers to a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fuser.arch.mma import MMAS, Macro, Mma, mma_of
from fuser.errors import InputError

KIB = 1024
MAX_THREADS = 1024
MAX_CLUSTER = 8
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_PROCESSOR = 65536
TENSOR_MEMORY_COLUMNS = 512
_MAJORS_WITH_TCGEN05 = (10, 11)


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # 10 * major + minor
    shared_bytes: int  # the most that one block can have
    processors: int  # of the generation's flagship; used where no GPU is at hand
    families: tuple[str, ...]  # of the MMA macros that it runs, the best last
    nvrtc: tuple[int, int] = (13, 0)  # the release that will build its kernels

    @cached_property
    def mmas(self) -> list[Mma]:
        """The best last. PTX has named the blocks of scales since 8.8."""
        rows = (mma for family in self.families for mma in MMAS if mma.family == family)
        return [mma for mma in rows if self.nvrtc >= (12, 9) or not mma.scale_block]

    @cached_property
    def has_tensor_memory(self) -> bool:
        return any(mma.sums_in_tensor_memory for mma in self.mmas)

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def has_ldmatrix(self) -> bool:
        return self.capability >= 75

    @property
    def has_cp_async(self) -> bool:
        return self.capability >= 80

    @property
    def has_tma(self) -> bool:
        """TMA came with stmatrix, mbarrier transactions and clusters."""
        return self.capability >= 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can set itself up while the one before it ends."""
        return self.capability >= 90

    @property
    def has_setmaxnreg(self) -> bool:
        return self.name.endswith("a")

    @property
    def has_multicast(self) -> bool:
        """Elsewhere, a TMA load to a cluster's address is a call into the driver."""
        return self.name.endswith("a")

    @property
    def has_tma_to_own_block(self) -> bool:
        """PTX has had `.shared::cta` as a load's destination since 8.6."""
        return self.nvrtc >= (12, 8)

    @property
    def serialises_unset_sums(self) -> bool:
        """Older releases serialise a loop of wgmmas whose sums were not set before it."""
        return self.nvrtc < (12, 9)

    def runs_on(self, capability: int) -> bool:
        """Whether a GPU has all the instructions that the target's kernels use."""
        if self.capability == 90:
            return capability == 90
        if self.has_tensor_memory:
            return capability // 10 in _MAJORS_WITH_TCGEN05
        return capability >= (90 if self.has_tma else min(self.capability, 80))


_AMPERE = ("Volta", "Turing", "Exact", "Ampere")
_WARP_LEVEL = ("Volta", "Turing", "Exact", "AdaInPairs", "Ada", "Ampere")
_BLACKWELL = (*_WARP_LEVEL, *dict.fromkeys(x.family for x in MMAS if x.sums_in_tensor_memory))
TARGETS = {
    target.name: target
    for target in (
        Target("sm_70", 70, 96 * KIB, 80, ("Volta",)),
        Target("sm_75", 75, 64 * KIB, 40, ("Volta", "Turing")),
        Target("sm_80", 80, 163 * KIB, 108, _AMPERE),
        Target("sm_86", 86, 99 * KIB, 84, _AMPERE),
        Target("sm_89", 89, 99 * KIB, 128, _WARP_LEVEL),
        Target("sm_90a", 90, 227 * KIB, 132, (*_WARP_LEVEL, "HopperInPairs", "Hopper")),
        Target("sm_100a", 100, 227 * KIB, 148, _BLACKWELL),
        Target("sm_103a", 103, 227 * KIB, 148, _BLACKWELL),
        Target("sm_110a", 110, 227 * KIB, 20, _BLACKWELL),
        Target("sm_120", 120, 99 * KIB, 170, _WARP_LEVEL),
    )
}


# Each one's capability, and its number of processors.
GPUS = {
    "V100": (70, 80),
    "T4": (75, 40),
    "A100": (80, 108),
    "A10": (86, 72),
    "A40": (86, 84),
    "RTX 3090": (86, 82),
    "L4": (89, 58),
    "L40S": (89, 142),
    "RTX 4090": (89, 128),
    "H100": (90, 132),
    "H100 PCIe": (90, 114),
    "H200": (90, 132),
    "H20": (90, 78),
    "B200": (100, 148),
    "RTX 5090": (120, 170),
}


def target_named(arch: object) -> Target:
    if not isinstance(arch, str) or arch not in TARGETS:
        raise InputError(f"arch={arch!r} is not a target. Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[arch]


def target_with(macros: Iterable[Macro]) -> Target:
    """One that offers the most to a schedule with these MMAs."""
    in_tensor_memory = any(mma_of(macro).sums_in_tensor_memory for macro in macros)
    return TARGETS["sm_100a" if in_tensor_memory else "sm_90a"]


def best_target(capability: int) -> Target | None:
    """The latest that a GPU runs and that is no later than the GPU."""
    fitting = [x for x in TARGETS.values() if x.capability <= capability and x.runs_on(capability)]
    return fitting[-1] if fitting else None


def cubins_for(capability: int) -> tuple[str, str]:
    """The architectures whose cubins a GPU loads: its own, and the first of its family."""
    major = capability // 10
    if major in _MAJORS_WITH_TCGEN05:
        return f"sm_{capability}a", f"sm_{major}0f"
    return "sm_90a" if capability == 90 else f"sm_{capability}", f"sm_{major}0"
