"""The loops at each turn of the two longest hand schedules, and of the split-K ones."""

from architectures import ampere_schedules, volta_schedules
from ir.notation import loops
from scheduling.random_schedules import SCHEDULING_NAMES

from fuser.language.handles import graph_of


class Replay:
    """Applies the calls that scheduled a fusion to a fresh copy, a few at a time."""

    def __init__(self, fusion, schedule):
        self.fusion, self.calls = fusion, iter(graph_of(schedule(fusion.copy())).calls)

    def through(self, last):
        for call in map(str, self.calls):
            exec(call, SCHEDULING_NAMES | {"fusion": self.fusion})
            if call.replace("fusion['", "").replace("']", "") == last:
                return
        assert last is None, f"the schedule has no call {last}"

    def __getitem__(self, name):
        return loops(self.fusion[name])


def test_the_chained_products():
    fusion = ampere_schedules.chain_fusion(512, 256, 128, 128)
    state = Replay(fusion, ampere_schedules.schedule_chain)

    state.through("middle.compute_at(out, 2)")
    assert state["out"] == "4 8 128 32"
    assert state["middle"] == "4 / 128 128"
    assert state["out_local"] == "4 8 / 128 32 r128"

    state.through("middle.compute_at(out_local, 3)")
    assert state["out_local"] == "4 8 / r2 128 32 r64"
    assert state["middle"] == state["rounded"] == state["rounded_cache"] == "4 2 / 128 64"

    state.through("rounded_cache_cache.compute_at(out_local, -4)")
    assert state["out_local"] == "4 8 / r2 2 2 r4 4 2 16 8 r16"
    assert state["rounded_cache_cache"] == "4 2 2 4 4 / 16 16"
    assert state["rounded_b"] == "4 b1 2 2 b2 4 4 / b2 16 b8 16"

    state.through("middle.compute_at(rounded_cache, -3)")
    assert state["middle"] == state["rounded"] == "4 2 2 2 4 4 / 16 8"

    state.through(None)
    assert state["middle_local"] == "4 2 / r4 2:z 2:y r2 4 4 2:m 32:x 2:m r16:m"
    assert state["rounded_cache"] == "4 2 / 2:z 2:y 4 4 2 32:x 2"
    assert state["middle"] == state["rounded"] == "4 2 2 2 4 4 2 32:x / 2"


def test_the_softmax_between_two_products():
    fusion = ampere_schedules.attention_fusion(32, 128, 64)
    state = Replay(fusion, ampere_schedules.schedule_attention_by_rows)

    state.through("scores.compute_at(out, 2)")
    for name in ("scores", "centred", "weights", "shares", "rounded"):
        assert state[name] == "1 / 32 128"

    state.through("total.rfactor([-1])")
    assert state["scores"] == "1 / 1 2:z 2:y 1 8 2 32:x 2"
    assert state["top_partial"] == state["total_partial"] == "1 8 2 2 1 32 r4"
    assert state["top"] == state["total"] == "1 / 8 2 2 r1 r32"

    state.through("weights.compute_at(total_partial, 4)")
    for name in ("weights", "total_partial", "total", "total_wide", "scale"):
        assert state[name].startswith("1 8 2 2 / ")
    assert state["shares"] == "1 / 8 2 2 128"

    state.through("top_wide.compute_at(weights, -2)")
    assert state["centred"] == "1 8 2 2 1 32 / 4"
    assert state["top_wide"] == "1 8 2 2 / b1 b32 b4"

    state.through("scores_cache.compute_at(top_partial, 4)")
    assert state["top_partial"] == "1 8 2 2 / 1 32 r4"
    assert state["top"] == "1 8 2 2 / r1 r32"

    state.through(None)
    assert state["rounded"] == "1 / 8 2:z 2:y 1 32:x 4"
    assert state["shares"] == "1 8 2 2 1 32 / 4"
    assert state["scale"] == "1 8 2:z 2:y / b1 b32:x b4"


def test_split_k_across_warps():
    fusion = volta_schedules.split_k_across_warps()
    assert loops(fusion["c_local_partial"]) == "?:X ?:Y r? 4:z 2:y 4 4 r4 32:x 2:m 2:m 2:m r4:m"
    assert loops(fusion["c_local"]) == "? ? / 4:z r2:y 4 4 32:x 2 2 2"
    assert loops(fusion["c"]) == "?:X ?:Y 4:z 4 4 32:x 2 2 2"


def test_split_k_across_blocks():
    fusion = volta_schedules.split_k_across_blocks()
    assert loops(fusion["c_local_partial"]).startswith("?:X ?:Y 2:Z r? 2:z 2:y r8 4 4 32:x ")
    assert loops(fusion["c_local"]) == "?:X ?:Y / r2:Z 2:z 2:y 4 4 32:x 2 2 2"
