"""A schedule is right or refused, never wrong. FUSER_TEST_EXAMPLES=5000 searches for longer."""

import os
import random

import pytest
from scheduling.random_schedules import random_case, rolling_case
from scheduling.slips import automatic_case, hand_written_case, matmul_case

from fuser.runtime import emulation

hypothesis = pytest.importorskip("hypothesis")

EXAMPLES = int(os.environ.get("FUSER_TEST_EXAMPLES", "60"))


SHARES = {
    random_case: 1,
    rolling_case: 0.15,
    matmul_case: 0.15,
    hand_written_case: 0.08,
    automatic_case: 0.12,
}


@pytest.mark.parametrize(("make", "share"), SHARES.items())
def test_a_random_schedule_is_right_or_refused(make, share, monkeypatch):
    monkeypatch.setattr(emulation, "MAX_WORK", 4_000_000)
    monkeypatch.setattr(emulation, "MAX_STEPS", 2_000_000)
    ran = []

    @hypothesis.settings(
        max_examples=int(EXAMPLES * share),
        derandomize=True,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # a smaller seed is no simpler a case
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.integers(0, 2**32))
    def check(seed):
        case = make(random.Random(seed))
        hypothesis.note(case)
        ran.append(case.is_right_or_refused())

    check()
    assert sum(ran) >= len(ran) // 8, "too many are refused for the test to mean much"
