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
from fuser.runtime import cache, counters, gpu, nvrtc

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is tested instead")
CONTEXT, GREEN_CONTEXT, CONTEXT_OF_ANOTHER_GPU, STREAM = 7, 6, 5, 9
BIT_85 = 1 << 21  # of the second word


class Driver:
    def __init__(self):
        self.contexts, self.kernels, self.memory, self.maps, self.grids = [0], [], [], {}, []
        self.encodings, self.status = 0, driver.CUresult.CUDA_SUCCESS
        self.version, self.expected_context, self.bits = 13000, CONTEXT, []
        self.capture, self.clearings = 0, 0

    def __getattr__(self, name):
        if not name.startswith("cu") or name.endswith("_t"):
            return getattr(driver, name)

        def call(*arguments):
            with suppress(RuntimeError):
                getattr(driver, name)(*arguments)
            if not name.startswith(("cuInit", "cuDevice", "cuCtx")):
                assert self.contexts[-1] == self.expected_context
            result = vars(Driver).get(name[2:], lambda *_: None)(self, *arguments)
            return (self.status,) if result is None else (self.status, result)

        return call

    def DeviceGet(self, index=0):
        return driver.CUdevice(index)

    def DriverGetVersion(self):
        return self.version

    def cuCtxGetDevice(self):
        if not self.contexts[-1]:
            return driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        index = 1 if self.contexts[-1] == CONTEXT_OF_ANOTHER_GPU else 0
        return driver.CUresult.CUDA_SUCCESS, driver.CUdevice(index)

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

    def LibraryLoadData(self, cubin, *options):
        return driver.CUlibrary([kernel.cubin for kernel in self.kernels].index(cubin) + 1)

    def LibraryGetKernel(self, library, name):
        return driver.CUkernel(int(library))

    def KernelGetFunction(self, kernel):
        return driver.CUfunction(2**20)  # of one context, so not for launching

    def OccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return 1

    def MemsetD32Async(self, address, value, words, stream):
        assert (value, stream) == (0, STREAM)
        ctypes.memset(address, 0, 4 * words)
        self.clearings += 1

    def MemAlloc(self, size):
        return torch.empty(size, dtype=torch.uint8).data_ptr()

    def StreamGetId(self, stream):
        return 1

    def StreamIsCapturing(self, stream):
        return driver.CUstreamCaptureStatus(1 if self.capture else 0)

    def cuStreamGetCaptureInfo(self, stream):
        return self.status, self.StreamIsCapturing(stream), self.capture, None, [], 0

    def TensorMapEncodeTiled(self, kind, rank, address, extents, strides, box, *options):
        self.encodings += 1
        self.maps[self.encodings] = {
            "element_bytes": int(re.findall(r"\d+", kind.name)[0]) // 8,
            "extents": list(map(int, extents)),
            "strides": list(map(int, strides))[: rank - 1],
            "box": list(map(int, box)),
            "swizzle": int(options[2].name.rpartition("_")[2].replace("NONE", "0").rstrip("B")),
        }
        result = driver.CUtensorMap()
        (ctypes.c_uint64 * 3).from_address(result.getPtr())[:] = address, 2**64 - 1, self.encodings
        return result

    def TensorMapReplaceAddress(self, handle, address):
        assert handle.getPtr() % 64 == 0
        (ctypes.c_uint64 * 2).from_address(handle.getPtr())[:] = address, 2**64 - 1

    def LaunchKernelEx(self, config, function, table, extra):
        assert int(config.hStream) == STREAM
        ptx, parameters = self.kernels[int(function) - 1].ptx, []
        early = [each.value.programmaticStreamSerializationAllowed for each in config.attrs]
        assert early == ([1] if "griddepcontrol.wait" in ptx else [])
        declared = re.findall(r"\.param (?:\.align \d+ )?\.\w(\d+) .*_param_\d+(\[128\])?", ptx)
        cells = (ctypes.c_void_p * len(declared)).from_address(table)
        for (bits, is_map), cell in zip(declared, cells, strict=True):
            parameters.append(ctypes.string_at(cell, int(bits) // 8))
            if is_map:
                address, flags, number = (ctypes.c_uint64 * 3).from_address(cell)
                assert flags | BIT_85 == 2**64 - 1
                self.bits.append(bool(flags & BIT_85))
                parameters[-1] = emulator.encode_tensor_map(address=address, **self.maps[number])
        memory = [emulator.Allocation("a tensor", t.data_ptr(), t.nbytes) for t in self.memory]
        self.grids.append(grid := (config.gridDimX, config.gridDimY, config.gridDimZ))
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        shared = config.sharedMemBytes
        emulator.launch(
            ptx, grid=grid, block=block, shared_bytes=shared, params=parameters, memory=memory
        )


@pytest.fixture
def fake(monkeypatch):
    fake, empty, build = Driver(), torch.empty, fuser.Kernel.__init__
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    monkeypatch.setattr(gpu, "driver", fake)
    monkeypatch.setattr(counters, "driver", fake)
    fake.executor = executor = gpu.Gpu(0)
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


def test_scalars_and_workspaces_are_fresh_in_each_launch(fake, free_launches):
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


def test_stream_k_clears_its_own_counters(fake, monkeypatch, prefers_stream_k):
    monkeypatch.setattr(counters, "_SETS", 2)
    program = fuser.compile(matmul())
    fake.contexts.append(CONTEXT)
    fake.memory += (a := integers(16, 2048, limit=1)), (b := integers(2048, 16, limit=1))
    # They are cleared once for all, but for a capture that comes before that or finds no set left.
    for fake.capture, clearings in [(1, 1), (0, 2), (0, 2), (2, 2), (2, 2), (3, 3)]:
        assert_exact(program(a, b), a.float() @ b.float())
        assert fake.clearings == clearings


def test_autotuning_keeps_the_fastest(fake, monkeypatch, tmp_path, capsys):
    def race(self, runs):
        for run in runs:
            run()
        return [2.0 - (number == 1) for number in range(len(runs))]

    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu.Gpu, "is_capturing", lambda self: False)
    monkeypatch.setattr(gpu.Gpu, "race", race)
    monkeypatch.setattr(cache, "keeps_plans", True)
    fake.memory += (a := integers(40, 64)), (b := integers(64, 64))
    with fuser.record() as launched:
        for autotune in (False, True, True):
            assert_exact(fuser.compile(matmul(), autotune=autotune)(a, b), a.float() @ b.float())
    assert launched[0].cuda != launched[1].cuda == launched[2].cuda
    assert "2.0 us untuned, 1.0 tuned" in capsys.readouterr().err

    winner = fuser.compile(matmul(), autotune=True).plan(a, b)
    assert fuser.compile(matmul(), plan=winner).kernels(a, b)[0].cuda == launched[1].cuda
    fake.memory += [taller := integers(64, 64)]
    fuser.compile(matmul(), autotune=True)(taller, b)
    assert "Tuning" not in capsys.readouterr().err


def test_arch_that_the_gpu_lacks(fake):
    with pytest.raises(fuser.InputError, match=r"lacks instructions of arch='sm_100a'.*'sm_90a'"):
        fuser.compile(matmul(), arch="sm_100a")(integers(16, 16), integers(16, 16))


@pytest.mark.parametrize("first", [0, GREEN_CONTEXT])
def test_a_launch_goes_where_torchs_own_would(fake, first):
    program = fuser.compile(matmul())
    fake.memory += (a := integers(16, 64)), (b := integers(64, 16))
    for context in (first, GREEN_CONTEXT, CONTEXT, CONTEXT_OF_ANOTHER_GPU):
        fake.contexts = [context]
        fake.expected_context = context if context == GREEN_CONTEXT else CONTEXT
        assert_exact(program(a, b), a.float() @ b.float())
        assert fake.contexts == [context]


@pytest.mark.parametrize(("version", "bits"), [(13010, [True, False]), (13020, [True, True])])
def test_bit_85_is_cleared_for_a_small_tensor_under_an_old_driver(fake, version, bits):
    program, fake.version = fuser.compile(matmul()), version
    for _ in range(2):  # encoded, and then moved
        fake.memory += (wide := integers(16, 4400)), (b := integers(64, 16))
        a, fake.bits = wide[:, :64], []  # few elements, but they span more than 128 KiB
        assert_exact(program(a, b), a.float() @ b.float())
        assert fake.bits == bits


@pytest.mark.parametrize(
    ("capability", "arch", "built_for", "instruction"),
    [
        (75, "sm_75", "sm_75", "m16n8k8"),
        (87, "sm_86", "sm_87", "m16n8k16"),
        (90, "sm_90a", "sm_90a", "wgmma.mma"),
        (100, "sm_100a", "sm_100a", "tcgen05.mma"),
        (103, "sm_103a", "sm_103a", "tcgen05.mma"),
        (109, "sm_103a", "sm_100f", "tcgen05.mma"),  # later than NVRTC
        (110, "sm_110a", "sm_110a", "tcgen05.mma"),
        (121, "sm_120", "sm_121", "m16n8k16"),
        (129, "sm_120", "sm_120", "m16n8k16"),
    ],
)
def test_each_gpu_gets_its_tensor_cores(fake, capability, arch, built_for, instruction):
    if not nvrtc.can_build(built_for):
        pytest.skip("this NVRTC is too old")
    fake.executor.capability = capability
    fake.memory += (a := integers(40, 64)), (b := integers(64, 64))
    with fuser.record() as launched:
        assert_exact(fuser.compile(matmul())(a, b), a.float() @ b.float())
    (kernel,) = launched
    assert (kernel.arch, kernel.built_for) == (arch, built_for) and instruction in kernel.ptx


def test_a_gpu_without_tensor_cores_or_later_than_nvrtc_is_refused(fake):
    for capability, words in {61: "no tensor cores", 990: "sm_990.*NVRTC 13|later CUDA"}.items():
        fake.executor.capability = capability
        with pytest.raises(fuser.FuserError, match=words):
            fuser.compile(matmul())(integers(16, 16), integers(16, 16))
