"""Rebuild triton_ptx/: PTX from a compiler other than ours, to hold the emulator to.

    pip install triton==3.9.0    # needs no GPU; best in a virtual environment of its own
    python tests/emulator/make_triton_ptx.py

The first line of each file is a comment that says, in JSON, how to launch it.
"""

import json
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia import blackwell, hopper


@triton.jit
def mapped(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROLES: tl.constexpr):
    """c = aᵀ bᵀ through tensor maps, so A is M-major and B is K-major."""
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros((M, N), tl.float32)
    for step in tl.range(0, tl.cdiv(depth, K), warp_specialize=ROLES):
        total = tl.dot(a.load([step * K, row]).T, b.load([column, step * K]).T, total)
    c.store([row, column], total)


@triton.jit
def chained(q, k, v, out, keys, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """out = relu(q kᵀ) v. The inner product feeds the outer from registers or tensor memory."""
    features = tl.arange(0, K)[None, :]
    rows = tl.arange(0, M)[:, None] * K + features
    queries, total = tl.load(q + rows), tl.zeros((M, K), tl.float32)
    for first in range(0, keys, N):
        tile = (first + tl.arange(0, N))[:, None] * K + features
        weights = tl.maximum(tl.dot(queries, tl.load(k + tile).T), 0)
        total = tl.dot(weights.to(queries.dtype), tl.load(v + tile), total)
    tl.store(out + rows, total)


@gluon.constexpr_function
def operand_layout(swizzle, rows, columns):
    if swizzle:
        return gl.NVMMASharedLayout(swizzle, 16)
    down = [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    across = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    return gl.SharedLinearLayout(across[:3] + down[:3] + across[3:] + down[3:], alignment=128)


@gluon.jit
def staged(pointer, ROWS: gl.constexpr, SWIZZLE: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    tile = gl.load(pointer + rows * 64 + columns)
    return gl.allocate_shared_memory(
        gl.float16, [ROWS, 64], operand_layout(SWIZZLE, ROWS, 64), tile
    )


@gluon.jit
def swizzled(a, b, c, SWIZZLE: gl.constexpr, LOAD_SHAPE: gl.constexpr):
    """c = a b for 128 x 64 x 64, with A K-major and B N-major, in a swizzle of our choice."""
    left, right = staged(a, 128, SWIZZLE), staged(b, 64, SWIZZLE)
    hopper.fence_async_shared()
    if LOAD_SHAPE is None:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
        total = hopper.warpgroup_mma(left, right, gl.zeros([128, 64], gl.float32, layout))
    else:
        in_columns: gl.constexpr = blackwell.TensorMemoryLayout([128, 64], 1)
        accumulator = blackwell.allocate_tensor_memory(gl.float32, [128, 64], in_columns)
        done = gl.allocate_shared_memory(gl.int64, [1], hopper.mbarrier.MBarrierLayout())
        hopper.mbarrier.init(done, 1)
        blackwell.tcgen05_mma(left, right, accumulator, use_acc=False, mbarriers=[done])
        hopper.mbarrier.wait(done, 0)
        layout: gl.constexpr = accumulator.get_reg_layout(instr_variant=LOAD_SHAPE)
        total = accumulator.load(layout)
    rows = gl.arange(0, 128, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    gl.store(c + rows * 64 + columns, total)


@gluon.jit
def share(pointer, ROWS: gl.constexpr, COLUMNS: gl.constexpr, BLOCKS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0], BLOCKS)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    tile = gl.load(pointer + rows * COLUMNS + columns)
    in_panels: gl.constexpr = gl.NVMMASharedLayout(64, 16, cga_layout=BLOCKS)
    return gl.allocate_shared_memory(gl.float16, [ROWS, COLUMNS], in_panels, tile)


@gluon.jit
def paired(a, b, c):
    """c = a b for 256 x 64 x 32. Each of two blocks has half of a's rows and of b's columns."""
    left, right = share(a, 256, 32, [[1, 0]]), share(b, 32, 64, [[0, 1]])
    hopper.fence_async_shared()
    in_columns: gl.constexpr = blackwell.TensorMemoryLayout([128, 64], 1, [[1, 0]], two_ctas=True)
    accumulator = blackwell.allocate_tensor_memory(gl.float32, [256, 64], in_columns)
    done = hopper.mbarrier.allocate_mbarrier()
    hopper.mbarrier.init(done, 1)
    blackwell.tcgen05_mma(left, right, accumulator, use_acc=False, mbarriers=[done])
    hopper.mbarrier.wait(done, 0)
    layout: gl.constexpr = accumulator.get_reg_layout()
    rows = gl.arange(0, 256, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    gl.store(c + rows * 64 + columns, accumulator.load(layout))


@triton.jit
def scales_of(pointer, ROWS: tl.constexpr, COUNT: tl.constexpr, IN_TILES: tl.constexpr):
    """[ROWS, COUNT] as they lie, or from tiles of [32, 4, 4], which Triton moves by tcgen05.cp."""
    if IN_TILES:
        tiles = pointer.load([0, 0, 0, 0, 0]).reshape(ROWS // 128, COUNT // 4, 32, 4, 4)
        scales = tiles.trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)
    else:
        scales = tl.load(pointer + tl.arange(0, ROWS)[:, None] * COUNT + tl.arange(0, COUNT))
    return scales


@triton.jit
def scaled(
    a,
    b,
    of_a,
    of_b,
    c,
    N: tl.constexpr,
    COUNT: tl.constexpr,
    FORMAT: tl.constexpr,
    IN_TILES: tl.constexpr,
):
    """c = (a of_a) (b of_b)ᵀ for 128 x N, with 128 bytes of depth in COUNT blocks."""
    rows, columns = tl.arange(0, 128), tl.arange(0, N)
    left, right = a.load([0, 0]), b.load([0, 0]).T
    first, second = scales_of(of_a, 128, COUNT, IN_TILES), scales_of(of_b, N, COUNT, IN_TILES)
    total = tl.dot_scaled(left, first, FORMAT, right, second, FORMAT)
    tl.store(c + rows[:, None] * N + columns[None, :], total)


def write(kernel, tag, capability, types, blocks=1, **constants):
    names = kernel.arg_names
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, type_ in enumerate(types) if type_[0] == "*"}
    source = GluonASTSource if kernel in (swizzled, paired) else ASTSource
    compiled = triton.compile(
        source(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": 4, "num_stages": 2, "num_ctas": blocks},
    )
    facts = compiled.metadata
    launch = {
        "threads": 32 * facts.num_warps,
        "shared_bytes": facts.shared,
        "maps": [
            {"box": each["block_size"][::-1], "swizzle": (0, 32, 64, 128)[each["swizzle"]]}
            for each in facts.tensordesc_meta or []
        ],
        **constants,
    }
    # Comments and debug information hold the paths of the machine that compiled.
    code = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", compiled.asm["ptx"], flags=re.M)
    lines = [" ".join(line.split()) for line in code.partition(".section")[0].splitlines()]
    path = Path(__file__).with_name("triton_ptx") / f"{kernel.__name__}_sm{capability}_{tag}.ptx"
    path.write_text("\n".join([f"// {json.dumps(launch)}", *filter(None, lines), ""]))


def write_mapped(capability, tag, m, n, k, roles=False):
    shapes = [f"bf16[{k}, {m}]", f"bf16[{n}, {k}]", f"fp32[{m}, {n}]"]
    types = [*(f"tensordesc<{shape}>" for shape in shapes), "i32"]
    write(mapped, tag, capability, types, M=m, N=n, K=k, ROLES=roles)


def write_scaled(tag, n, count, format_, scale_type, in_tiles):
    element = "fp8e4nv" if format_ == "e4m3" else "u8"
    types = [f"tensordesc<{element}[{rows}, 128]>" for rows in (128, n)]
    for rows in (128, n):
        tiles = f"tensordesc<{scale_type}[1, {rows // 128}, {count // 4}, 2, 256]>"
        types.append(tiles if in_tiles else f"*{scale_type}")
    write(scaled, tag, 100, [*types, "*fp32"], N=n, COUNT=count, FORMAT=format_, IN_TILES=in_tiles)


def main():
    half, single = "*fp16", "*fp32"
    for swizzle, shape in {0: "32x32b", 32: "16x64b", 64: "16x128b", 128: "16x256b"}.items():
        write(swizzled, swizzle, 90, [half, half, single], SWIZZLE=swizzle, LOAD_SHAPE=None)
        write(swizzled, swizzle, 100, [half, half, single], SWIZZLE=swizzle, LOAD_SHAPE=shape)
    for capability, rows in {80: 64, 90: 64, 100: 128}.items():
        write(chained, "relu", capability, [half, half, half, single, "i32"], M=rows, N=32, K=32)
    write(paired, "m256", 100, [half, half, single], blocks=2)
    write_mapped(90, "k16", 64, 32, 16)
    write_mapped(100, "m64", 64, 32, 32)
    write_mapped(100, "roles", 128, 32, 64, roles=True)
    write_scaled("mxfp8", 128, 4, "e4m3", "u8", in_tiles=True)
    write_scaled("mxfp4", 128, 8, "e2m1", "u8", in_tiles=False)
    write_scaled("nvfp4", 256, 16, "e2m1", "fp8e4nv", in_tiles=True)


if __name__ == "__main__":
    main()
