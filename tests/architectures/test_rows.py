"""The facts in fuser/arch."""

import pytest

from fuser import MemoryType, MmaLayout, MmaMacro
from fuser.arch import tma
from fuser.arch.mma import MMAS, mma_of


def test_a_layout_is_named_by_its_majors():
    assert MmaLayout.of(a_is_k_major=True, b_is_k_major=False) is MmaLayout.TT
    assert all(MmaLayout.of(x.a_is_k_major, x.b_is_k_major) is x for x in MmaLayout)


def test_every_row_has_a_macro_and_a_fragment_for_what_it_keeps_in_registers():
    assert {mma_of(macro, layout) for macro in MmaMacro for layout in MmaLayout} == set(MMAS)
    for mma in MMAS:
        assert set(mma.fragments) == {x for x, at in mma.memories.items() if MemoryType.Local in at}


@pytest.mark.parametrize(
    ("strides", "alignment", "element_bytes", "sides", "is_accepted"),
    [
        ((64, 1), 16, 2, (64, 1), True),
        ((0, 1, 8), 16, 2, (1, 8), True),
        ((4, 1), 16, 4, (1,), True),
        ((4, 1), 16, 2, (4, 1), False),
        ((64, 1), 8, 2, (64, 1), False),
        ((0, 1), 16, 2, (0, 1), False),
        ((0, 0), 16, 2, (0, 0), False),
        ((64, 8, 1), 16, 2, (64, 8), False),
        ((2**39, 1), 16, 2, (1,), False),
        ((8, 8, 8, 8, 8, 1), 16, 2, (8, 1), False),
    ],
)
def test_what_tma_accepts(strides, alignment, element_bytes, sides, is_accepted):
    assert tma.accepts(strides, alignment, element_bytes, sides) is is_accepted
