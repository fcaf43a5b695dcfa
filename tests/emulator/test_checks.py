"""Each fault is reported, with its line, and its harmless neighbour is not."""

import numpy as np
import pytest

from emulator.harness import compile_ptx, kernel, launch, run
from fuser.errors import EmulationError

SHARED = "__shared__ __align__(16) volatile int s[64]; __shared__ u64 barrier;\n"


def run_body(body, block=64, **options):
    """`body` sees 64 ones in `in`, which is read-only, 64 unwritten ints in `out`, and n = 64."""
    ones, out = np.ones(64, np.int32), np.zeros(64, np.int32)
    ones.flags.writeable = False
    source = kernel("int* in, volatile int* out, int n", SHARED + body)
    run(source, ones, out, 64, block=block, unwritten=[1], **options)
    return out


FAULTS = {
    "out[t + 1] = 1;": "Out-of-bounds access: 4 bytes at offset 256 of argument 1",
    "out[t] = in[(int)t - 1];": "Out-of-bounds access: 4 bytes at offset -4 of argument 0",
    "s[t + n] = 1;": "Out-of-bounds access: .* of shared memory",
    "int own[8]; for (int i = 0; i < n; ++i) own[i] = i; out[t] = own[t];": "of local memory",
    "out[t] = *(int*)((char*)in + t);": "Misaligned access: global",
    "*(volatile u64*)(s + t) = 1;": "Misaligned access: shared",
    "in[t] = 2;": "argument 0, which is read-only",
    "out[t] = s[t];": "Uninitialized value",
    "out[t] += 1;": "Uninitialized value",
    "out[t] = fmaxf(__int_as_float(s[t]), 0) > 0;": "Uninitialized value",
    "if (s[t] > 0) out[t] = 1;": "Uninitialized value",
    'int x; asm volatile("" : "=r"(x)); if (t < 9) x = in[t]; out[t] = x;': "Uninitialized value",
    "s[t] = t; out[t] = s[t ^ 32];": "race: this reads what warp 1 wrote at line 5.*thread 0",
    "s[t] = t; out[t] = s[t ^ 1];": "Shared-memory race",
    "s[t] = t; __syncthreads(); out[t] = s[t ^ 32]; s[t] = n;": "overwrites what warp 1 reads",
    "s[t / 2] = t;": "store different values to one address",
    "s[t] = t; out[t] = ((volatile char*)s)[255 - t];": "Shared-memory race",
    "if (t == 0) s[0] = 0; atomicAdd((int*)s, 1);": "Shared-memory race",
    'if (t < 32) PTX("bar.sync 1, 64;"); else PTX("bar.sync 2, 64;");': "Deadlock",
    "if (t == 0) init(barrier, 65); __syncthreads(); arrive(barrier); wait(barrier, 0);": (
        "Deadlock.*\n.*thread 0 .* and 63 more: `mbarrier.try_wait"
    ),
    "if (t == 0) init(barrier, 3); __syncthreads(); arrive(barrier);": "more arrivals",
    'PTX("bar.sync 1, %0;", "r"(n + 1));': "Barrier misuse",
    'if (t < 9) PTX("{ .reg .b32 r; movmatrix.sync.aligned.m8n8.trans.b16 r, r; }");': "Divergence",
    "if (t == 0) { init(barrier, 1); *(volatile u64*)&barrier = 0; arrive(barrier); }": (
        "data has overwritten this mbarrier"
    ),
    "out[t] = __match_any_sync(~0u, in[t]);": "Unknown instruction: `match.any.sync.b32`",
    'PTX("{ .reg .b32 r; add.sat.s32 r, %0, %0; }", "r"(n));': "Unknown instruction: `add.sat",
    "if (t == 40) __trap();": "trapped, in thread 40",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_names_its_line(body):
    with pytest.raises(EmulationError, match=FAULTS[body]) as caught:
        run_body(body)
    assert f"line 5: {body}" in str(caught.value)


@pytest.mark.parametrize(
    "body",
    [
        "if (t < 9) s[t] = 1; int x = s[t] * 3; out[t] = t < 9 ? x - 2 : 1;",
        "((volatile short*)s)[2 * t] = 1; out[t] = s[t] & 0xffff;",
        "out[t] = 0; out[t] += 1;",
        "s[0] = 1; out[t] = s[0];",
        "s[t / 4] = 1; __syncthreads(); out[t] = s[t % 16];",
        "((volatile char*)s)[t] = 1; out[t] = ((volatile char*)s)[t];",
        "s[t] = 1; __syncwarp(); out[t] = s[t ^ 1];",
        'if (t < 32) { s[t] = 1; PTX("bar.arrive 1, 64;"); out[t] = 1; }'
        ' else { PTX("bar.sync 1, 64;"); out[t] = s[t - 32]; }',
    ],
)
def test_what_is_harmless_passes(body):
    np.testing.assert_array_equal(run_body(body), 1)


def test_only_turing_minds_the_addresses_of_unused_lanes():
    body = """s[t] = 1; __syncwarp();
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(out[t]) : "r"(shared_address((void*)s) + 16 * t));"""
    assert run_body(body, block=32, arch="sm_80")[:32].all()
    with pytest.raises(EmulationError, match="Out-of-bounds"):
        run_body(body, block=32, arch="sm_75")


def test_an_allocation_may_span_gibibytes():
    sparse = np.zeros((1 << 31) + 1, np.uint8)[:: 1 << 30]
    run(kernel("char* out", "out[(u64)t << 30] = t + 1;"), sparse, block=3, unwritten=[0])
    assert sparse.tolist() == [1, 2, 3]


def test_uninitialized_values_can_be_waived():
    np.testing.assert_array_equal(run_body("out[t] = s[t];", waive=["uninitialized"]), -1)


def test_a_runaway_loop_is_stopped():
    with pytest.raises(EmulationError, match="Runaway loop"):
        run_body("while (n) out[t] = 1;", step_budget=10_000)


TENSOR_MEMORY_FAULTS = {
    "allocate_columns(base, 48);": "power of two",
    "allocate_columns(base, 128);": "no more than the last time",
    "for (int i = 0; i < n; ++i) allocate_columns((u32&)s[i], 64);": "would block",
    'PTX("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");'
    " allocate_columns(base, 32);": "after relinquish",
    "store_column(base + (32 << 16), t);": "may touch lanes 0 to 31, not 32",
    "store_column(base - 1, t);": "not allocated",
    "store_column(base + t, t);": "must agree on the operands",
    "free_columns(base, 32);": "were not allocated so",
    "multiply_columns(base, base + 16, descriptor((void*)s, 1), 0);": "several threads of a warp",
    "if (t == 0) multiply_columns(base, base + 16, descriptor((void*)s, 0), 0);": "bits 46 to 48",
    "store_column(base, t); out[t] = load_column(base);": "Missing wait: a tcgen05.st",
    'out[t] = load_column(base); PTX("tcgen05.wait::ld.sync.aligned;");': "Uninitialized value",
}


@pytest.mark.parametrize("body", TENSOR_MEMORY_FAULTS)
def test_misuse_of_tensor_memory(body):
    allocated = "__shared__ u32 base; allocate_columns(base, 64); __syncwarp();\n"
    with pytest.raises(EmulationError, match=TENSOR_MEMORY_FAULTS[body]):
        run_body(f"{allocated}{body}\nfree_columns(base, 64);", block=32, arch="sm_100a")


@pytest.mark.parametrize(
    ("c_type", "index", "conflicts"),
    [
        ("u32", "t", 0),
        ("u32", "t / 4", 0),
        ("u32", "2 * t", 1),
        ("u32", "32 * t", 31),
        ("u32", "33 * t", 0),
        ("u16", "t", 0),
        ("u64", "t", 0),
        ("u64", "2 * t", 2),
    ],
)
def test_bank_conflicts_are_counted(c_type, index, conflicts):
    source = kernel("", f"__shared__ volatile {c_type} s[1056]; s[{index}] = 1;")
    assert run(source, grid=3).bank_conflicts == 3 * conflicts


def test_instructions_count_once_for_each_warp():
    source, out = kernel("int* out", "out[t] = t;"), np.zeros(64, np.int32)
    one_warp = run(source, out).instructions
    assert run(source, out, grid=3, block=64).instructions == 6 * one_warp > 0


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([1, 2], {}, r"parameters of \[4\] bytes, not \[4, 4\]"),
        ([1], {"block": 96}, "1 to 64 threads"),
        ([1], {"grid": (2, 65536)}, "must be positive and below"),
        ([1], {"grid": 3}, "multiple of the cluster"),
        ([1], {"shared_bytes": 228 << 10}, "No GPU gives a block"),
        ([1], {"waive": ["bounds"]}, "Cannot waive"),
    ],
)
def test_a_launch_that_cannot_be(arguments, options, words):
    source = kernel("int n", "", "__launch_bounds__(64) __cluster_dims__(2, 1, 1)")
    with pytest.raises(EmulationError, match=words):
        launch(compile_ptx(source, "sm_90a"), *arguments, **{"grid": 2} | options)
