"""The disk cache's plans and its limit, building for an absent GPU, and launching without fuser."""

import ctypes
import json
import os

import pytest
import torch
from cuda.bindings import driver
from programs import matmul, run_python, scaled_sum
from support import assert_exact, integers, meta

import fuser
from fuser import ops
from fuser.runtime import cache, nvrtc


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "keeps_plans", True)
    nvrtc.build.cache_clear()
    return tmp_path


def test_a_new_process_neither_plans_nor_lowers_nor_compiles(folder):
    fuser.compile(matmul())(integers(40, 64), integers(64, 24))
    with fuser.building_for("A100"):
        fuser.attention(*[meta(2, 4, 256, 64)] * 3, is_causal=True)
    run_python("""
from unittest.mock import patch
import fuser, programs
from support import assert_exact, integers, meta
def call(rows):
    a, b = integers(rows, 64), integers(64, 24)
    assert_exact(fuser.compile(programs.matmul())(a, b), a.float() @ b.float())
fuser.runtime.nvrtc.Release.compile = None
with patch("fuser.runtime.lowering.lower", None):
    with patch("fuser.scheduler.planning.Planner.plan", None):
        call(40)
    call(48)  # another length of its class is only planned
fuser.runtime.building.Builder.plan = None
q = meta(2, 4, 256, 64)
with fuser.building_for("A100") as built:
    fuser.attention(q, q, q, is_causal=True)
assert built
""")


def test_an_entry_under_another_name_is_a_miss(folder):
    x = integers(4, 8)
    fuser.compile(scaled_sum())(x, x, 2.0)
    entries = sorted(folder.iterdir())
    contents = [entry.read_bytes() for entry in entries]
    for entry, content in zip(entries, contents[1:] + contents[:1], strict=True):
        entry.write_bytes(content)
    nvrtc.build.cache_clear()
    assert_exact(fuser.compile(scaled_sum())(x, x, 2.0), 3 * x)


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", "1")
    (folder / "notes.txt").write_bytes(bytes(2**21))
    for number in range(12):
        cache.store(number, os.urandom(200_000))
        os.utime(folder / cache.name_of(number), (number + 1, number + 1))
        assert cache.load(0)
    assert [n for n in range(12) if cache.load(n)] == [0, 9, 10, 11]
    assert (folder / "notes.txt").exists()


def test_building_for_a_named_gpu(folder):
    program, inputs = fuser.compile(matmul()), (meta(4096, 512), meta(512, 4096))
    with fuser.building_for("A100") as built:
        program(*inputs)
    assert [kernel.built_for for kernel in built] == ["sm_80"] and len(list(folder.iterdir())) == 3
    with fuser.building_for("H100 PCIe"):
        assert program.plan(*inputs).kernels[0].blocks <= 114
    with pytest.raises(fuser.InputError, match=r"'H900' is not a GPU .* H100"):
        fuser.building_for("H900").__enter__()
    with fuser.building_for("A100"), pytest.raises(fuser.InputError, match="A100 lacks instruct"):
        fuser.compile(matmul(), arch="sm_90a")(*inputs)


def deep_product():
    fusion = fuser.Fusion()
    a, b = (fusion.input([None, None], torch.float16, name) for name in "ab")
    fusion.output(ops.matmul(a, b) * fusion.scalar(torch.float32))
    return fusion


def test_launches_are_plain_data():
    program = fuser.compile(deep_product(), arch="sm_90a")
    first, second = program.launches(meta(64, 65536), meta(65536, 64), 1.0)
    maps = [x for x in json.loads(json.dumps(first.parameters)) if x["kind"] == "tensor_map"]
    assert {"input 0", "input 1"} <= {x["buffer"] for x in maps}
    assert (
        first.workspace == second.workspace and {"kind": "float32", "input": 2} in second.parameters
    )


def checked(returned):
    assert not returned[0], returned[0]
    return returned[-1]


def cell_for(parameter, inputs, memory):
    kind = parameter["kind"]
    if kind not in ("pointer", "tensor_map"):
        types = {"int32": ctypes.c_int32, "int64": ctypes.c_int64, "float32": ctypes.c_float}
        return types[kind](
            inputs[parameter["input"]] if "input" in parameter else parameter["value"]
        )
    address = memory[parameter["buffer"]].data_ptr() + parameter["offset"]
    if kind == "pointer":
        return ctypes.c_uint64(address)
    swizzle = f"{parameter['swizzle']}B" if parameter["swizzle"] else "NONE"
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{parameter['element']}"),
        len(parameter["extents"]),
        address,
        list(map(driver.cuuint64_t, parameter["extents"])),
        list(map(driver.cuuint64_t, parameter["strides"] or [0])),
        list(map(driver.cuuint32_t, parameter["box"])),
        [driver.cuuint32_t(1) for _ in parameter["box"]],
        driver.CUtensorMapInterleave(0),
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion(0),
        driver.CUtensorMapFloatOOBfill(0),
    )
    tensor_map = checked(encoded)
    return (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(tensor_map.getPtr(), 128))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64, 65536), (4096, 4096, 512), (1160, 3848, 8192)], ids=str)
def test_the_driver_launches_from_the_description_alone(sizes):
    m, n, k = sizes
    inputs = integers(m, k), integers(k, n), 0.5
    result = torch.empty(m, n, device="cuda")
    memory = {"input 0": inputs[0], "input 1": inputs[1], "output 0": result}
    for launch in fuser.compile(deep_product()).launches(*inputs):
        for name, size in launch.workspace.items():
            memory.setdefault(name, torch.full((size,), 7, dtype=torch.uint8, device="cuda"))
        for part in launch.zeroed:
            start = part["offset"]
            memory[part["buffer"]].view(torch.uint8).flatten()[start : start + part["bytes"]] = 0
        module = checked(driver.cuModuleLoadData(launch.kernel.cubin))
        function = checked(driver.cuModuleGetFunction(module, launch.kernel.name.encode()))
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, most, launch.shared_bytes))
        cells = [cell_for(parameter, inputs, memory) for parameter in launch.parameters]
        table = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        shape = *launch.grid, *launch.block, launch.shared_bytes
        checked(driver.cuLaunchKernel(function, *shape, 0, ctypes.addressof(table), 0))
    assert_exact(result, inputs[0].float() @ inputs[1].float() * 0.5)


def test_a_training_step_on_meta_tensors_builds_both_passes():
    q = meta(2, 4, 256, 64).requires_grad_()
    with fuser.building_for("A100") as built:
        fuser.attention(q, q, q).sum().backward()
    assert len(built) > 1 and {kernel.arch for kernel in built} == {"sm_80"}
