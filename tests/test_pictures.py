"""What a notebook shows, read back from the SVG. The layouts are the PTX manual's formulas."""

import html
import re
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import meta

import fuser
from fuser import MemoryType, MmaLayout, MmaMacro, MmaOptions, Operand, ParallelType, Swizzle, ops
from fuser.runtime import nvrtc

ROOT = Path(__file__).parents[1]
HOSTILE = "</svg><script>'\"&\0"


def elements(thing, tag):
    return ElementTree.fromstring(thing._repr_svg_()).findall(f"{{*}}{tag}")


def text_of(thing):
    return " ".join(text.text for text in elements(thing, "text"))


def span(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def grid_of(tensor, words):
    """For each element drawn, its cell's words and its place in the cell."""
    texts = elements(tensor, "text")
    corner = next(n for n, text in enumerate(texts) if " \\ " in text.text)
    count = next(n for n, t in enumerate(texts[corner:]) if t.get("y") != texts[corner].get("y"))
    columns = [span(text.text) for text in texts[corner + 1 : corner + count]]
    rest, grid = [text.text for text in texts[corner + count :]], {}
    while rest and rest[0].isdigit():
        row = int(rest.pop(0))
        for cell in columns:
            found = [rest.pop(0) for _ in range(words)]
            grid |= {(row, column): (*found, place) for place, column in enumerate(cell)}
    return grid


def row_sums(name="x"):
    fusion = fuser.Fusion()
    x = fusion.input([None, 64], torch.float32, name=name)
    y = (x * 2).named("y")
    fusion.output(ops.sum(y, [1]).named("total"))
    return x, y, fusion["total"]


@pytest.fixture(scope="module")
def attention():
    fusion = fuser.Fusion()
    q, k, v = (fusion.input([None, 64], torch.float16, name) for name in "qkv")
    p = ops.cast(ops.softmax(ops.linear(q, k).named("qk") * 0.125, -1), torch.float16)
    fusion.output(ops.cast(p @ v, torch.float16).named("out"))
    fuser.scheduler.schedule_attention(fusion, *[meta(4096, 64)] * 3, arch="sm_90a")
    return fusion


# ---- Graphs and loops ----


def test_a_graph_shows_names_types_shapes_and_operations():
    text = text_of(row_sums()[0].fusion)
    assert "x float32[s0, 64] input y float32[s0, 64] mul(x, 2) total float32[s0] sum(y)" in text
    assert "s0 = x.shape[0]" in text


def test_a_graph_has_a_box_for_each_tensor_and_an_arrow_for_each_operand(attention):
    boxes = [box for box in elements(attention, "rect")[1:] if box.get("stroke")]
    arrows = [path for path in elements(attention, "path") if "l" in path.get("d")]
    assert len(boxes) == len(attention.tensors)
    assert len(arrows) == sum(len(tensor.producers) for tensor in attention.tensors)
    assert len({box.get("fill") for box in boxes}) == 4  # three memories, and none


def test_nothing_overlaps_or_is_cut_off(attention):
    for thing in (attention, attention["qk"], attention["k"].consumers[0]):
        card, *boxes = (
            [float(box.get(name)) for name in ("x", "y", "width", "height")]
            for box in elements(thing, "rect")
            if box.get("fill") != "none"
        )
        assert all(x > 0 and x + w < card[2] and y + h < card[3] for x, y, w, h in boxes)
        for (x, y, w, h), (x2, y2, w2, h2) in combinations(boxes, 2):
            assert x + w <= x2 or x2 + w2 <= x or y + h <= y2 or y2 + h2 <= y


def test_a_tensor_shows_its_loops_and_what_is_computed_in_them():
    _, y, total = row_sums()
    total.split(0, 32)
    y.compute_at(total, 1)
    total.axis(0).parallelize(ParallelType.BIDx)
    total.axis(1).parallelize(ParallelType.TIDx)
    starts = ("for", "/", "y", "total")
    nest = [(int(t.get("x")), t.text) for t in elements(y, "text") if t.text.startswith(starts)]
    assert [((x - nest[0][0]) // 16, text) for x, text in nest] == [
        (0, "for d0o < ceil(x.shape[0] / 32)"),
        (1, "/ y is inlined here, at position 1"),
        (1, "for d0i < 32"),
        (2, "for d1 < 64"),
        (3, "y"),
        (1, "total"),
    ]
    assert "32) BIDx /" in text_of(y) and "total = sum(y) 32 TIDx 64" in text_of(y)


def test_attention_shows_its_roles_and_instructions(attention):
    text = text_of(attention["out"])
    assert re.search(r"Tma\(q\).*Tma\(k\).*role loader.* qk .*Hopper_64.*exp2.*overlapped", text)


def test_looking_changes_nothing_and_gives_the_same_picture(attention):
    before, twin = str(attention), attention.copy()
    assert attention._repr_svg_() == twin._repr_svg_()
    assert attention["qk"]._repr_svg_() == twin["qk"]._repr_svg_()
    assert str(attention) == before


def test_a_huge_fusion_is_shown_in_part():
    fusion = fuser.Fusion()
    x = y = fusion.input([None], torch.float32)
    for _ in range(1000):
        y = y + x
    fusion.output(y)
    assert "first 80 of 1001 tensors" in text_of(fusion)
    assert "64 of 1000 tensors" in text_of(y) and f"{y.name} = add(" in text_of(y)
    assert len(fusion._repr_svg_()) + len(y._repr_svg_()) < 100_000


def test_an_unfinished_fusion_is_shown():
    fusion = fuser.Fusion()
    assert "No tensors yet" in text_of(fusion)
    assert "scale = scalar" in text_of(fusion.scalar(torch.float32, "scale"))


def test_names_stay_text():
    x, _, _ = row_sums(HOSTILE)
    tile = x.cache_after()
    tile.set_memory_type(MemoryType.Shared)
    tile.specialize(HOSTILE)
    for thing in (x.fusion, x, tile):
        assert HOSTILE[:-1] in text_of(thing) and "<script" not in thing._repr_svg_()


# ---- Threads ----


def laid_out(macro, operand, layout=MmaLayout.TN, is_product=False):
    m, n, k = macro.shape
    fusion = fuser.Fusion()
    a, b = (fusion.input([rows, k], torch.float16) * 2 for rows in (m, n))
    product = ops.linear(a, b)
    fusion.output(out := product * 2)
    if macro.family == "Volta":
        a, b = product.producers
    tensor = {Operand.A: a, Operand.B: b}.get(operand, product if is_product else out)
    tensor.apply_mma_swizzle(MmaOptions(macro, layout, operand))
    return tensor


def holders(tensor):
    """(row, column, thread, the element's number in the thread) of all that is drawn."""
    return {
        (row, column, int(thread), span(numbers)[place])
        for (row, column), (threads, numbers, place) in grid_of(tensor, 2).items()
        for thread in threads.removeprefix("T").split(",")
    }


def row_of_a_or_c(thread, i):
    return thread // 32 * 16 + thread % 32 // 4 + (i & 2) * 4


def column_of_a_or_c(thread, i):
    return thread % 4 * 2 + (i & 1) + i // 4 * 8


@pytest.mark.parametrize(
    ("macro", "operand", "is_product", "threads", "count"),
    [
        ("Turing_16_8_16", Operand.A, False, 32, 8),
        ("Ampere_16_8_16", Operand.A, False, 32, 8),
        ("Ampere_16_8_16", Operand.Accumulator, True, 32, 4),
        ("Ampere_16_8_16", Operand.Accumulator, False, 32, 4),
        ("Ampere_16_16_16", Operand.Accumulator, True, 32, 8),
        ("Hopper_64_64_16", Operand.A, False, 64, 8),
        ("Hopper_64_256_16", Operand.Accumulator, True, 64, 8),
    ],
)
def test_a_and_the_accumulator_are_held_by_groups_of_four(
    macro, operand, is_product, threads, count
):
    tensor = laid_out(MmaMacro[macro], operand, is_product=is_product)
    assert holders(tensor) == {
        (row_of_a_or_c(t, i), column_of_a_or_c(t, i), t, i)
        for t in range(threads)
        for i in range(count)
    }
    assert ("first 32 x 16 of 64 x" in text_of(tensor)) == macro.startswith("Hopper")


def test_b_of_m16n8k16():
    assert holders(laid_out(MmaMacro.Ampere_16_8_16, Operand.B)) == {
        (t // 4, t % 4 * 2 + (i & 1) + (i & 2) * 4, t, i) for t in range(32) for i in range(4)
    }


@pytest.mark.parametrize("layout", [MmaLayout.TN, MmaLayout.NT])
@pytest.mark.parametrize(("operand", "quad_bit"), [(Operand.A, 8), (Operand.B, 4)])
def test_two_quad_pairs_hold_each_element_of_a_volta_operand(operand, quad_bit, layout):
    def place(t, i):
        row, depth = (t % 4, i) if layout is MmaLayout.TN else (i, t % 4)
        return row + t // 16 * 4 + 8 * bool(t & quad_bit), depth, t, i

    expected = {place(t, i) for t in range(32) for i in range(4)}
    assert holders(laid_out(MmaMacro.Volta_16_16_4, operand, layout)) == expected


def test_the_accumulator_of_m8n8k4():
    drawn = holders(laid_out(MmaMacro.Volta_16_16_4, Operand.Accumulator, is_product=True))
    assert {found[:3] for found in drawn} == {
        ((t & 1) + (i & 2) + t // 16 * 4 + (t & 8), (i & 5) + (t & 2) + (t & 4) * 2, t)
        for t in range(32)
        for i in range(8)
    }


@pytest.mark.parametrize("is_product", [True, False])
def test_a_thread_reads_a_row_of_tensor_memory_or_half_of_one(is_product):
    whole, half = (
        holders(laid_out(macro, Operand.Accumulator, is_product=is_product))
        for macro in (MmaMacro.Blackwell_128_32_16, MmaMacro.Blackwell_64_32_16)
    )
    assert whole == {(t, i, t, i) for t in range(32) for i in range(32)}
    assert half == {
        (t // 32 * 16 + t % 16, (t & 16) + i, t, i) for t in range(64) for i in range(16)
    }


# ---- Banks ----


def shared(shape, dtype=torch.float16):
    fusion = fuser.Fusion()
    x = fusion.input(shape, dtype, name="x")
    fusion.output(x * 2)
    tile = x.cache_after()
    tile.set_memory_type(MemoryType.Shared)
    return tile


def banks(tile, itemsize=2):
    grid = grid_of(tile, 1)
    return {at: span(label)[place * itemsize // 4] for at, (label, place) in grid.items()}


@pytest.mark.parametrize("width", [32, 64, 128])
def test_a_swizzle_mixes_the_address_bits_from_7_into_those_from_4(width):
    def bank(row, column):
        panel, byte = divmod(2 * column, width)
        address = (panel * 16 + row) * width + byte
        return (address ^ (address >> 7) % (width // 16) << 4) // 4 % 32

    tile = shared([16, 128])
    assert "8-way bank conflicts" in text_of(tile)
    tile.set_storage(swizzle=width)
    assert banks(tile) == {(r, c): bank(r, c) for r in range(16) for c in range(128)}
    assert "no bank conflicts" in text_of(tile)


def test_an_xor_swizzle_spreads_a_column_over_the_banks():
    tile = shared([32, 32], torch.float32)
    tile.swizzle(Swizzle.XOR, 0, 1)
    assert banks(tile, 4) == {(r, c): r ^ c for r in range(16) for c in range(32)}


def test_the_banks_are_those_of_one_tile_in_its_storage_order():
    tile = shared([None, 8])
    (out,) = tile.consumers
    out.split(0, 24)
    out.propagate()
    tile.inline_at(1)
    tile.set_storage(order=[1, 0])
    assert "d1 \\ d0i" in text_of(tile)
    assert banks(tile) == {(r, c): (r * 24 + c) // 2 % 32 for r in range(8) for c in range(24)}


def test_a_huge_or_symbolic_tile_is_shown_in_part():
    text = text_of(shared([2**30, None]))
    assert f"first 16 x 64 of {2**30} x 64" in text and "Drawn for x.shape[1] = 64" in text


def test_a_swizzle_that_will_be_refused_says_why():
    tile = shared([16, 24])
    tile.set_storage(swizzle=128)
    assert "does not divide the rows" in text_of(tile)


# ---- Kernels and the manual ----


@pytest.mark.parametrize("arch", ["sm_70", "sm_80"])
def test_a_kernel_shows_its_cuda_and_what_it_takes(arch):
    x, _, total = row_sums(HOSTILE)
    total.split(0, 4)
    x.compute_at(total, -1)
    (kernel,) = fuser.compile(x.fusion, arch=arch).kernels(meta(8, 64, dtype=torch.float32))
    page = kernel._repr_html_()
    text = html.unescape(re.sub("<[^>]*>", "", page))
    assert all(line.strip() in text for line in kernel.cuda.splitlines())
    assert re.search(r'<span style="color: #\w+">for</span>', page) and "<script" not in page
    if nvrtc.can_build(arch):
        assert f"0 bytes of shared memory · {kernel.registers} registers · 0 bytes spilled" in text
    else:
        assert "cannot build a cubin for sm_70" in text


def test_the_pictures_in_the_manual_are_current(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scheduling.md").read_text(), re.S)
    exec("\n".join([blocks[0], *(code for code in blocks if "_repr_svg_" in code)]), {})
    (new,) = tmp_path.glob("*.svg")
    assert (ROOT / "docs" / new.name).read_bytes() == new.read_bytes(), f"cp {new} docs/"
