"""The instruction set, one family to a module. Importing a module registers its decoders."""

from fuser.emulator.instructions import (  # noqa: F401
    arithmetic,
    barriers,
    bits,
    conversion,
    copies,
    loads,
    mbarriers,
    mma,
    tcgen05,
    tcgen05_mma,
    warp,
    wgmma,
)
