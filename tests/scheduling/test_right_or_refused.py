"""A schedule is right or refused, never wrong. FUSER_TEST_EXAMPLES=5000 searches for longer."""

import math
import os
import random

import pytest
from scheduling.random_schedules import random_case, rolling_case
from scheduling.slips import automatic_case, group_matmul_case, hand_written_case, matmul_case

from fuser.runtime import emulation

EXAMPLES = int(os.environ.get("FUSER_TEST_EXAMPLES", "60"))


SHARES = {
    random_case: 1,
    rolling_case: 0.15,
    matmul_case: 0.1,
    group_matmul_case: 0.1,
    hand_written_case: 0.08,
    automatic_case: 0.12,
}


@pytest.mark.parametrize(("make", "share"), SHARES.items())
def test_a_random_schedule_is_right_or_refused(make, share, monkeypatch):
    monkeypatch.setattr(emulation, "MAX_WORK", 4_000_000)
    monkeypatch.setattr(emulation, "MAX_STEPS", 2_000_000)
    seeds, ran = range(math.ceil(EXAMPLES * share)), 0
    for seed in seeds:
        case = make(random.Random(seed))
        try:
            ran += 1 if case.is_right_or_refused() else 0
        except Exception as error:
            error.add_note(f"Seed {seed}:\n{case}")
            raise
    assert ran > len(seeds) / 5, "too many are refused for the test to mean much"
