"""A schedule is right or refused, never wrong. FUSER_TEST_EXAMPLES=5000 searches for longer."""

import os
import random

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from fuser.runtime import emulation
from scheduling.random_schedules import damaged_matmul_case, random_case

EXAMPLES = int(os.environ.get("FUSER_TEST_EXAMPLES", "100"))


@pytest.mark.parametrize(("make", "share"), [(random_case, 1), (damaged_matmul_case, 0.2)])
def test_a_random_schedule_is_right_or_refused(make, share, monkeypatch):
    monkeypatch.setattr(emulation, "MAX_WORK", 500_000)
    ran = []

    @settings(
        max_examples=int(EXAMPLES * share),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # a smaller seed is no simpler a case
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**32))
    def check(seed):
        case = make(random.Random(seed))
        note(case)
        ran.append(case.is_right_or_refused())

    check()
    assert sum(ran) >= len(ran) / 4, "too many are refused for the test to mean much"
