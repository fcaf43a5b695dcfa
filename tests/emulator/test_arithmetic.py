"""Scalar instructions, against Python's integers and numpy's floats."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

from emulator.harness import kernel, run

THREADS = 256


def evaluate(expressions, c_type, *inputs, result_type=None, dtype=None, arch="sm_90a"):
    """Each expression of x, y and z, in one kernel."""
    values = np.array([*inputs, *inputs, *inputs][:3])
    out = np.zeros((len(expressions), THREADS), dtype or values.dtype)
    body = f"const {c_type} x = in[t], y = in[t + {THREADS}], z = in[t + {2 * THREADS}];\n"
    for row, text in enumerate(expressions):
        statement = text if text.startswith("asm") else f"r = {text}"
        body += f"{{ {result_type or c_type} r; {statement}; out[{row * THREADS} + t] = r; }}\n"
    source = kernel(f"const {c_type}* in, {result_type or c_type}* out", body)
    run(source, values, out, block=THREADS, arch=arch)
    return dict(zip(expressions, out, strict=True))


def ptx(instruction, inputs, result="r", constraint="r"):
    operands = ", ".join(f'"{constraint}"({name})' for name in inputs)
    numbers = ", ".join(f"%{number}" for number in range(len(inputs) + 1))
    return f'asm("{instruction} {numbers};" : "={result}"(r) : {operands})'


def random_integers(dtype, seed):
    """Of every magnitude, and never zero."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, THREADS, dtype, endpoint=True)
    return values >> random.integers(0, limits.bits, THREADS).astype(dtype) | dtype(seed == 1)


def check_integers(cases, c_type, dtype):
    inputs = [random_integers(dtype, seed) for seed in range(3)]
    for text, results in evaluate(list(cases), c_type, *inputs).items():
        expected = map(cases[text], *(values.tolist() for values in inputs))
        wrapped = np.array([value % 2**64 for value in expected], np.uint64).astype(dtype)
        np.testing.assert_array_equal(results, wrapped, err_msg=text)


def toward_zero(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


@pytest.mark.parametrize(
    ("c_type", "dtype"),
    [("int", np.int32), ("u32", np.uint32), ("long long", np.int64), ("u64", np.uint64)],
)
def test_integer_operators(c_type, dtype):
    cases = {
        "x * y + z": lambda x, y, z: x * y + z,
        "x - y": lambda x, y, z: x - y,
        "x / y": lambda x, y, z: toward_zero(x, y),
        "z % y": lambda x, y, z: z - toward_zero(z, y) * y,
        "x / 7 + z % 1000": lambda x, y, z: toward_zero(x, 7) + z - toward_zero(z, 1000) * 1000,
        "x >> (y & 31)": lambda x, y, z: x >> (y & 31),
        "x << (y & 31)": lambda x, y, z: x << (y & 31),
        "(x & y | ~z) ^ x": lambda x, y, z: (x & y | ~z) ^ x,
        "min(x, max(y, z))": lambda x, y, z: min(x, max(y, z)),
        "x < y && y >= z ? x : -z": lambda x, y, z: x if x < y and y >= z else -z,
        "(short)x + (signed char)y + (u16)z": lambda x, y, z: (
            signed(x, 16) + signed(y, 8) + z % 2**16
        ),
        "__mul64hi(x, y)": lambda x, y, z: signed(x, 64) * signed(y, 64) >> 64,
        "__umulhi(x, y)": lambda x, y, z: (x % 2**32) * (y % 2**32) >> 32,
    }
    check_integers(cases, c_type, dtype)


def permuted(x, y, selectors):
    pool, result = (y << 32 | x).to_bytes(8, "little"), 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = pool[selector & 7]
        result |= (255 * (byte >> 7) if selector & 8 else byte) << 8 * position
    return result


def test_bit_instructions():
    cases = {
        "__popc(x)": lambda x, y, z: x.bit_count(),
        "__clz(x)": lambda x, y, z: 32 - x.bit_length(),
        "__ffs(x)": lambda x, y, z: (x & -x).bit_length(),
        "__brev(x)": lambda x, y, z: int(f"{x:032b}"[::-1], 2),
        "__funnelshift_l(x, y, z)": lambda x, y, z: (y << 32 | x) << z % 32 >> 32,
        "__funnelshift_rc(x, y, z)": lambda x, y, z: (y << 32 | x) >> min(z, 32),
        ptx("shl.b32", "xy"): lambda x, y, z: x << min(y, 32),
        ptx("shr.s32", "xy"): lambda x, y, z: signed(x, 32) >> min(y, 32),
        ptx("prmt.b32", "xyz"): permuted,
        ptx("bfe.u32", ["x", 5, 9]): lambda x, y, z: x >> 5 & 511,
        ptx("bfe.s32", ["x", 5, 9]): lambda x, y, z: signed(x >> 5, 9),
        ptx("bfi.b32", ["x", "y", 4, 8]): lambda x, y, z: y & ~0xFF0 | x << 4 & 0xFF0,
        ptx("lop3.b32", "xyz").replace("%3;", "%3, 0xE4;"): lambda x, y, z: x & z | y & ~z,
    }
    borrow = 'asm("sub.cc.u32 %0, %1, %2; subc.u32 %0, %3, 0;" : "=r"(r) : "r"(x), "r"(y), "r"(z))'
    check_integers(cases | {borrow: lambda x, y, z: z - (x < y)}, "u32", np.uint32)


def test_dot_products_of_bytes_and_halves():
    def parts(word, count, type_):
        bits = 32 // count
        unsigned = [(word >> bits * place) % 2**bits for place in range(count)]
        return [signed(part, bits) if type_ == "s32" else part for part in unsigned]

    def dot(count, first, left, right, x, y, z):
        return z + int(np.dot(parts(x, count, left), parts(y, 4, right)[first : first + count]))

    forms = {"dp4a": (4, 0), "dp2a.lo": (2, 0), "dp2a.hi": (2, 2)}
    cases = {
        ptx(f"{name}.{left}.{right}", "xyz"): functools.partial(dot, *form, left, right)
        for name, form in forms.items()
        for left, right in itertools.product(("u32", "s32"), repeat=2)
    }
    check_integers(cases, "int", np.int32)


def floats(seed, dtype=np.float32):
    return (np.random.default_rng(seed).standard_normal(THREADS) * 3).astype(dtype)


def test_float_functions():
    cases = {
        "x * y + z": lambda x, y, z: x * y + z,
        "x / y": lambda x, y, z: x / y,
        "__fdividef(x, y)": lambda x, y, z: x / y,
        "expf(x) + __expf(y) + exp2f(z)": lambda x, y, z: np.exp(x) + np.exp(y) + 2**z,
        "logf(fabsf(x))": lambda x, y, z: np.log(abs(x)),
        "__log2f(fabsf(x))": lambda x, y, z: np.log2(abs(x)),
        "log1pf(fabsf(x))": lambda x, y, z: np.log1p(abs(x)),
        "sqrtf(fabsf(x)) + rsqrtf(fabsf(y))": lambda x, y, z: abs(x) ** 0.5 + abs(y) ** -0.5,
        "tanhf(x)": lambda x, y, z: np.tanh(x),
        "erff(x)": lambda x, y, z: [math.erf(value) for value in x],
        "powf(fabsf(x), y)": lambda x, y, z: abs(x) ** y,
        "sinf(x * 1048576)": lambda x, y, z: np.sin(x * 1048576),
        "__cosf(x)": lambda x, y, z: np.cos(x),
        "fmodf(x, y)": lambda x, y, z: np.fmod(x, y),
        "floorf(x) + 16 * rintf(y)": lambda x, y, z: np.floor(x) + 16 * np.rint(y),
        "copysignf(x, y)": lambda x, y, z: np.copysign(x, y),
        "exp((double)x) / (double)y": lambda x, y, z: np.exp(x) / y,
        "pow((double)fabsf(x), (double)y)": lambda x, y, z: abs(x) ** y,
        "sin(x * 1099511627776.0)": lambda x, y, z: np.sin(x * 2.0**40),
    }
    inputs = [floats(seed) for seed in range(3)]
    for text, results in evaluate(list(cases), "float", *inputs).items():
        expected = cases[text](*(values.astype(np.float64) for values in inputs))
        np.testing.assert_allclose(results, expected, rtol=2e-6, atol=1e-7, err_msg=text)


def test_nan_and_rounding_modes():
    x, y = floats(0), floats(1)
    x[::5], y[::7] = np.nan, np.nan
    exact = x.astype(np.float64) * y
    nearest = exact.astype(np.float32)
    cases = {
        "fmaxf(x, y)": np.fmax(x, y),
        ptx("max.NaN.f32", "xy", "f", "f"): np.maximum(x, y),
        ptx("min.f32", ["x", "y", "1.f"], "f", "f"): np.fmin(np.fmin(x, y), 1),
        "!(x < y) + 2 * (x != y) + 4 * (x >= y)": ~(x < y) + 2 * (x != y) + 4 * (x >= y),
        "__saturatef(x)": np.nan_to_num(x).clip(0, 1),
        "__fmul_rd(x, y)": np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest),
        "__fmul_rz(x, y)": np.where(abs(nearest) > abs(exact), np.nextafter(nearest, 0), nearest),
    }
    for text, results in evaluate(list(cases), "float", x, y, arch="sm_100a").items():
        np.testing.assert_array_equal(results, cases[text], err_msg=text)


def half_bits(values, dtype):
    return torch.tensor(values).to(dtype).view(torch.uint16).numpy().astype(np.uint32)


def test_conversions_from_float():
    x, y = floats(0) * 10.0 ** np.linspace(-9, 10, THREADS, dtype=np.float32), floats(1)
    x[:4] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -np.inf  # ties
    half, bfloat = torch.float16, torch.bfloat16
    cases = {
        ptx("cvt.rn.f16x2.f32", "xy", "r", "f"): half_bits(x, half) << 16 | half_bits(y, half),
        ptx("cvt.rn.bf16x2.f32", "xy", "r", "f"): half_bits(x, bfloat) << 16 | half_bits(y, bfloat),
        ptx("cvt.rz.bf16x2.f32", ["0.f", "x"], "r", "f"): x.view(np.uint32) >> 16,
        ptx("cvt.rn.relu.f16x2.f32", ["0.f", "y"], "r", "f"): half_bits(np.maximum(y, 0), half),
        "__float2int_rz(x)": np.float64(x).clip(-(2**31), 2**31 - 1).astype(np.int32).view("u4"),
        "__float2uint_ru(y)": np.ceil(y).clip(0),
    }
    results = evaluate(list(cases), "float", x, y, result_type="u32", dtype=np.uint32)
    for text, expected in cases.items():
        np.testing.assert_array_equal(results[text], expected, err_msg=text)


def test_arithmetic_on_pairs_of_halves():
    x, y = (np.concatenate([floats(s, np.float16), floats(s + 2, np.float16)]) for s in (0, 1))
    cases = {
        ptx("add.f16x2", "xy"): x + y,
        ptx("fma.rn.f16x2", "xyx"): (x.astype(np.float64) * y + x).astype(np.float16),
        ptx("max.f16x2", "xy"): np.maximum(x, y),
    }
    for text, results in evaluate(list(cases), "u32", x.view("u4"), y.view("u4")).items():
        np.testing.assert_array_equal(results.view(np.float16), cases[text], err_msg=text)


def test_a_product_is_merged_into_a_sum_unless_it_names_its_rounding():
    x = np.full(THREADS, 1 + 2**-12, np.float32)
    bodies = {
        "mul.f32 p, %1, %1; sub.f32 %0, p, %2;": 2**-24,
        "mul.f32 p, %1, %1; sub.f32 %0, %2, p;": -(2**-24),
        "neg.f32 q, %1; mul.f32 p, q, %1; add.f32 %0, %2, p;": -(2**-24),
        "mul.rn.f32 p, %1, %1; sub.f32 %0, p, %2;": 0,
        "mov.f32 q, %1; mul.f32 p, q, q; mov.f32 q, %2; sub.f32 %0, p, q;": 0,
    }
    texts = [f'asm("{{ .reg .f32 p, q; {body} }}" : "=f"(r) : "f"(x), "f"(y))' for body in bodies]
    results = evaluate(texts, "float", x, x * x)
    assert [each[0] for each in results.values()] == list(bodies.values())
