"""The GPU's launch path where there is no GPU, against a driver that runs the emulator.

Each call goes to the real bindings first. They convert its arguments before they miss the driver,
so an argument of the wrong type still fails here.
"""

import ctypes
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver
from programs import matmul
from support import HAS_GPU, assert_exact, integers

import fuser
from fuser import emulator, ops
from fuser.runtime import gpu

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is tested instead")
CONTEXT, STREAM = 7, 9


class Driver:
    def __init__(self):
        self.contexts, self.kernels, self.memory, self.maps, self.grids = [0], [], [], {}, []
        self.encodings, self.status = 0, driver.CUresult.CUDA_SUCCESS

    def __getattr__(self, name):
        if not name.startswith("cu") or name.endswith("_t"):
            return getattr(driver, name)

        def call(*arguments):
            with suppress(RuntimeError):
                getattr(driver, name)(*arguments)
            if not name.startswith(("cuInit", "cuDevice", "cuCtx")):
                assert self.contexts[-1] == CONTEXT
            result = vars(Driver).get(name[2:], lambda *_: None)(self, *arguments)
            return (self.status,) if result is None else (self.status, result)

        return call

    def DeviceGet(self, index=0):
        return driver.CUdevice(index)

    CtxGetDevice = DeviceGet

    def DevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(CONTEXT)

    def CtxGetCurrent(self):
        return driver.CUcontext(self.contexts[-1])

    def CtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def CtxPopCurrent(self):
        return driver.CUcontext(self.contexts.pop())

    def DeviceGetAttribute(self, attribute, device):
        return 227 * 1024

    def ModuleLoadData(self, cubin):
        return driver.CUmodule([kernel.cubin for kernel in self.kernels].index(cubin) + 1)

    def ModuleGetFunction(self, module, name):
        return driver.CUfunction(int(module))

    def OccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return 1

    def MemsetD32Async(self, address, value, words, stream):
        assert (value, stream) == (0, STREAM)
        ctypes.memset(address, 0, 4 * words)

    def TensorMapEncodeTiled(self, kind, rank, address, extents, strides, box, *options):
        self.encodings += 1
        self.maps[self.encodings] = {
            "element_bytes": int(kind.name.rpartition("UINT")[2]) // 8,
            "extents": list(map(int, extents)),
            "strides": list(map(int, strides))[: rank - 1],
            "box": list(map(int, box)),
            "swizzle": int(options[2].name.rpartition("_")[2].replace("NONE", "0").rstrip("B")),
        }
        result = driver.CUtensorMap()
        (ctypes.c_uint64 * 2).from_address(result.getPtr())[:] = self.encodings, address
        return result

    def TensorMapReplaceAddress(self, handle, address):
        assert handle.getPtr() % 64 == 0
        ctypes.c_uint64.from_address(handle.getPtr() + 8).value = address

    def LaunchKernel(self, function, x, y, z, threads, one, unit, shared, stream, table, extra):
        assert stream == STREAM
        ptx, parameters = self.kernels[int(function) - 1].ptx, []
        declared = re.findall(r"\.param (?:\.align \d+ )?\.\w(\d+) .*_param_\d+(\[128\])?", ptx)
        cells = (ctypes.c_void_p * len(declared)).from_address(table)
        for (bits, is_map), cell in zip(declared, cells, strict=True):
            parameters.append(ctypes.string_at(cell, int(bits) // 8))
            if is_map:
                number, address = (ctypes.c_uint64 * 2).from_address(cell)
                parameters[-1] = emulator.encode_tensor_map(address=address, **self.maps[number])
        memory = [emulator.Allocation("a tensor", t.data_ptr(), t.nbytes) for t in self.memory]
        self.grids.append((x, y, z))
        block = threads, one, unit
        emulator.launch(
            ptx, grid=(x, y, z), block=block, shared_bytes=shared, params=parameters, memory=memory
        )


@pytest.fixture
def fake(monkeypatch):
    fake, empty, build = Driver(), torch.empty, fuser.Kernel.__init__
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(gpu, "driver", fake)
    executor = gpu.Gpu(0)
    executor.device = torch.device("cpu")
    monkeypatch.setattr("fuser.runtime.program.executor_for", lambda device: executor)

    def tracked(*arguments, **options):
        fake.memory.append(empty(*arguments, **options).fill_(1))
        return fake.memory[-1]

    def noted(kernel, *arguments):
        build(kernel, *arguments)
        fake.kernels.append(kernel)

    monkeypatch.setattr(torch, "empty", tracked)
    monkeypatch.setattr(fuser.Kernel, "__init__", noted)
    return fake


def test_tensor_maps_are_encoded_once_and_then_moved(fake):
    program, counts = fuser.compile(matmul()), []
    for _ in range(2):
        fake.memory += (a := integers(600, 64)), (b := integers(64, 64))
        assert_exact(program(a, b), a.float() @ b.float())
        counts.append(fake.encodings)
    assert counts[0] == counts[1] >= 2 and fake.contexts == [0]


def test_scalars_and_workspaces_are_fresh_in_each_launch(fake):
    fusion = fuser.Fusion()
    fusion.output(ops.sum(fusion.input([None], torch.float32), 0) * fusion.scalar(torch.float32))
    program = fuser.compile(fusion)
    fake.memory.append(x := integers(70_000, dtype=torch.float32))
    fake.contexts.append(CONTEXT)
    for scale in (2.0, -0.5):
        assert_exact(program(x, scale), x.sum() * scale)
    assert fake.grids[0][1] > 1
    fake.status = driver.CUresult.CUDA_ERROR_LAUNCH_FAILED
    with pytest.raises(fuser.CompileError, match="CUDA_ERROR_LAUNCH_FAILED"):
        program(x, 1.0)


def test_autotuning_keeps_the_fastest(fake, monkeypatch, tmp_path, capsys):
    def race(self, runs):
        for run in runs:
            run()
        return [2.0 - (number == 1) for number in range(len(runs))]

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu.Gpu, "is_capturing", lambda self: False)
    monkeypatch.setattr(gpu.Gpu, "race", race)
    fake.memory += (a := integers(40, 64)), (b := integers(64, 64))
    with fuser.record() as launched:
        for autotune in (False, True, True):
            assert_exact(fuser.compile(matmul(), autotune=autotune)(a, b), a.float() @ b.float())
    assert launched[0].cuda != launched[1].cuda == launched[2].cuda
    assert capsys.readouterr().err.count("2.0 us untuned, 1.0 tuned") == 1


def test_arch_that_the_gpu_lacks(fake):
    with pytest.raises(fuser.InputError, match=r"lacks instructions of arch='sm_100a'.*'sm_90a'"):
        fuser.compile(matmul(), arch="sm_100a")(integers(16, 16), integers(16, 16))
