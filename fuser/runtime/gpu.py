"""Launching on a GPU, through the driver, on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from fuser.arch import tma
from fuser.arch.targets import KIB, Target, best_target
from fuser.codegen.interface import Integer, Pointer, Scalar, TensorMap, Workspace
from fuser.errors import CompileError, InputError
from fuser.ir.index.expr import ZERO
from fuser.runtime import nvrtc
from fuser.runtime.arguments import Shape
from fuser.runtime.counters import Counters
from fuser.runtime.kernel import Kernel
from fuser.runtime.launch import Launch, Launcher

_ROUNDS = 11

# Bit 85 of a tensor map is for tensors that span 128 KiB. Drivers up to CUDA 13.1 may set it for
# smaller ones, and Blackwell then faults now and then. Hopper ignores it.
_REACH = 128 * KIB
_REACH_BYTE, _REACH_BIT = 85 // 8, 1 << 85 % 8
_LAST_CARELESS_DRIVER = 13010


def _checked(returned: tuple[Any, ...], action: str) -> Any:
    if returned[0]:
        raise CompileError(f"The CUDA driver could not {action}: {returned[0].name}.")
    return returned[-1]


class Card:
    """What to build for a GPU, which need not be here."""

    def __init__(self, name: str, capability: int, processors: int) -> None:
        self.name, self.capability, self.processor_count = name, capability, processors

    def default_target(self) -> Target:
        if not (target := best_target(self.capability)):
            raise InputError(
                f"The {self.name} has no tensor cores: fuser needs sm_70 or later. "
                "CPU tensors run on the emulator."
            )
        return target

    def processors(self, target: Target) -> int:
        return self.processor_count

    def built_for(self, target: Target) -> str:
        own = self.default_target()
        if not target.runs_on(self.capability):
            raise InputError(
                f"The {self.name} lacks instructions of arch={target.name!r}. Use "
                f"arch={own.name!r}, or pass CPU tensors to run on the emulator."
            )
        return nvrtc.best_cubin(self.capability)


class Gpu(Card):
    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        card = torch.cuda.get_device_properties(index)
        super().__init__(card.name, 10 * card.major + card.minor, card.multi_processor_count)
        self._loaded: dict[tuple[bytes, int], Any] = {}
        self.counters = Counters()  # of the primary context

    @functools.cached_property
    def handle(self) -> Any:
        _checked(driver.cuInit(0), "start")
        return _checked(driver.cuDeviceGet(self.index), f"find {self.device}")

    @functools.cached_property
    def primary_context(self) -> Any:
        return _checked(driver.cuDevicePrimaryCtxRetain(self.handle), f"open {self.device}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Work where torch does: in the thread's context if that is on this GPU, as a green one
        is, and else in the primary one. Stream 0 is a different stream in each."""
        has_no_context, device = driver.cuCtxGetDevice()
        if not has_no_context and int(device) == int(self.handle):
            yield
            return
        _checked(driver.cuCtxPushCurrent(self.primary_context), f"switch to {self.device}")
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def prepare(self, launches: Sequence[Launch]) -> list[Launcher]:
        with self.current():
            return [_Packed(self, launch).run for launch in launches]

    def empty(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() == self.index:  # as Inductor does, in a third of the time
            return _empty_strided_cuda(shape, strides, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    def race(self, runs: Sequence[Callable[[], None]]) -> list[float]:
        """The median microseconds of each, in interleaved rounds that start from a cold L2."""
        filler = torch.empty(256 << 20, dtype=torch.uint8, device=self.device)
        spans: list[list[tuple[Any, Any]]] = [[] for _ in runs]
        with torch.cuda.device(self.index):
            for _ in range(_ROUNDS):
                for run, samples in zip(runs, spans, strict=True):
                    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                    filler.zero_()  # also keeps the GPU busy while the host launches
                    start.record()
                    run()
                    end.record()
                    samples.append((start, end))
            end.synchronize()
        return [1000 * statistics.median(a.elapsed_time(b) for a, b in each) for each in spans]

    def load(self, kernel: Kernel) -> Any:
        """A handle that every context can launch. It is never unloaded: a CUDA graph may outlive
        the program that it captured."""
        key = kernel.cubin, kernel.shared_bytes
        if key not in self._loaded:
            most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            room = _checked(driver.cuDeviceGetAttribute(most, self.handle), f"query {self.device}")
            if kernel.shared_bytes > room:
                raise InputError(
                    f"{kernel.name}, made for {kernel.arch}, needs {kernel.shared_bytes} bytes of "
                    f"shared memory, and the {self.name} has {room}. Use "
                    f"arch={self.default_target().name!r}."
                )
            action = f"load {kernel.name}"
            library = _checked(driver.cuLibraryLoadData(kernel.cubin, [], [], 0, [], [], 0), action)
            loaded = _checked(driver.cuLibraryGetKernel(library, kernel.name.encode()), action)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            returned = driver.cuKernelSetAttribute(limit, kernel.shared_bytes, loaded, self.handle)
            _checked(returned, action)
            self._loaded[key] = loaded
        return self._loaded[key]


gpu_numbered = functools.cache(Gpu)


class _Packed:
    """A launch whose parameters lie ready in C memory. A call rewrites only what changes."""

    def __init__(self, gpu: Gpu, launch: Launch) -> None:
        lowered, arguments = launch.lowered, launch.step.arguments
        loaded = gpu.load(launch.kernel)
        # This also loads its code now, and not at a launch that a graph may be capturing.
        function = _checked(driver.cuKernelGetFunction(loaded), f"load {lowered.name}")
        if lowered.is_persistent:
            resident = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, lowered.threads, lowered.shared_bytes
            )
            room = _checked(resident, f"place {lowered.name}") * gpu.processor_count
            launch.fit(room, _most_clusters(function, launch))
        self.gpu, self.primary, self.launch = gpu, int(gpu.primary_context), launch
        self.in_any_context = driver.CUfunction(int(loaded))
        self.configuration, self.stream = _configuration(launch), 0
        self.lock = threading.Lock()  # the driver has copied the parameters when it returns
        self.pointers: list[tuple[Any, int, int]] = []
        self.scalars: list[tuple[Any, int]] = []
        self.maps: list[_TensorMap] = []
        self.workspaces: list[tuple[Any, int, Workspace]] = []
        self.cleared = [(arguments[number], launch.bytes_of(number)) for number in lowered.cleared]
        self.cells: list[Any] = []
        for parameter in lowered.parameters:
            cell: Any = ctypes.c_uint64()
            match parameter:
                case Pointer(argument=number):
                    self.pointers.append((cell, arguments[number].buffer, arguments[number].offset))
                case Integer():
                    cell = launch.number(parameter)
                case Scalar(argument=number):
                    cell = launch.number(parameter)
                    self.scalars.append((cell, arguments[number].buffer))
                case TensorMap():
                    tensor_map = _TensorMap(launch, parameter)
                    cell = tensor_map.cell
                    self.maps += [tensor_map] if tensor_map.geometry else []
                case Workspace(size=size):
                    words = max(-(-size.evaluate(launch.values) // 4), 1)
                    self.workspaces.append((cell, words, parameter))
            self.cells.append(cell)
        self.table = (ctypes.c_void_p * len(self.cells))(*map(ctypes.addressof, self.cells))
        self.table_address = ctypes.addressof(self.table)

    def run(self, buffers: Sequence[Any], is_primary: bool = True) -> None:
        if is_primary and int(driver.cuCtxGetCurrent()[1]) != self.primary:
            with self.gpu.current():  # a new thread, a green context or another GPU
                return self.run(buffers, is_primary=False)
        stream = torch._C._cuda_getCurrentRawStream(self.gpu.index)
        with self.lock:
            for cell, buffer, offset in self.pointers:
                cell.value = buffers[buffer] + offset
            for cell, buffer in self.scalars:
                cell.value = buffers[buffer]
            for tensor_map in self.maps:
                address = buffers[tensor_map.buffer] + tensor_map.offset
                if address != tensor_map.address:
                    tensor_map.point_at(address)
            if self.cleared or self.workspaces:  # held until the launch, as torch reuses memory
                _held = self._provide(buffers, stream, self.gpu.counters if is_primary else None)
            if stream != self.stream:
                self.configuration.hStream = self.stream = stream
            returned = driver.cuLaunchKernelEx(
                self.configuration, self.in_any_context, self.table_address, 0
            )
        if returned[0]:
            _checked(returned, f"launch {self.launch.lowered.name}")

    def _provide(
        self, buffers: Sequence[Any], stream: int, counters: Counters | None
    ) -> list[torch.Tensor]:
        """Clears what must start as zeros, and gives the workspaces that it has allocated."""
        held = []
        for output, size in self.cleared:
            address = buffers[output.buffer] + output.offset
            _checked(driver.cuMemsetD8Async(address, 0, size, stream), "clear memory")
        for cell, words, workspace in self.workspaces:
            if workspace.is_left_zeroed and counters and (lent := counters.lend(stream, words)):
                cell.value, counters = lent, None  # a stream has one set
                continue
            held.append(self.gpu.empty((words,), (1,), torch.int32))
            cell.value = held[-1].data_ptr()
            if workspace.zeroed:
                _checked(driver.cuMemsetD32Async(cell.value, 0, words, stream), "clear memory")
        return held


def _most_clusters(function: Any, launch: Launch) -> int | None:
    """Each lies within a group of processors, whose sizes differ from card to card."""
    if launch.lowered.cluster <= 2:
        return None
    at_once = driver.cuOccupancyMaxActiveClusters(function, _configuration(launch))
    return int(_checked(at_once, f"place {launch.lowered.name}"))


def _configuration(launch: Launch) -> Any:
    lowered, configuration = launch.lowered, driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = launch.grid
    configuration.blockDimX = lowered.threads
    configuration.blockDimY = configuration.blockDimZ = 1
    configuration.sharedMemBytes = lowered.shared_bytes
    if lowered.may_start_early:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [early], 1
    return configuration


class _TensorMap:
    """Encoded at the first launch, and only given a new address after that."""

    def __init__(self, launch: Launch, parameter: TensorMap) -> None:
        argument = launch.step.arguments[parameter.argument]
        self.buffer, self.offset = argument.buffer, argument.offset
        self.offset += parameter.offset.evaluate(launch.values)
        self.parameter, self.geometry = parameter, launch.geometry(parameter)
        room = (ctypes.c_char * (2 * tma.MAP_BYTES))()  # the driver wants it aligned
        padding = -ctypes.addressof(room) % tma.MAP_BYTES
        self.cell = (ctypes.c_uint8 * tma.MAP_BYTES).from_buffer(room, padding)
        self.handle = driver.CUtensorMap(_ptr=ctypes.addressof(self.cell))
        self.address: int | None = None
        version = _checked(driver.cuDriverGetVersion(), "tell its version")
        is_small = self._span() < _REACH or parameter.offset != ZERO  # or may be, as it is moved
        self.may_overreach = is_small and version <= _LAST_CARELESS_DRIVER

    def _span(self) -> int:
        """In bytes, from the first element to the end of the last."""
        extents, strides = self.geometry or ([0], [])
        outer = sum((n - 1) * stride for n, stride in zip(extents[1:], strides, strict=True))
        return extents[0] * self.parameter.element_bytes + outer

    def point_at(self, address: int) -> None:
        if self.address is None:
            encoded = self._encode(address)
            ctypes.memmove(self.cell, encoded.getPtr(), tma.MAP_BYTES)
        else:
            _checked(driver.cuTensorMapReplaceAddress(self.handle, address), "move a tensor map")
        if self.may_overreach:
            self.cell[_REACH_BYTE] &= ~_REACH_BIT
        self.address = address

    def _encode(self, address: int) -> Any:
        assert self.geometry
        parameter, (extents, strides) = self.parameter, self.geometry
        element = f"CU_TENSOR_MAP_DATA_TYPE_{parameter.element}"
        swizzle = f"{parameter.swizzle}B" if parameter.swizzle else "NONE"
        returned = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, element),
            len(extents),
            address,
            [driver.cuuint64_t(extent) for extent in extents],
            [driver.cuuint64_t(stride) for stride in strides or [0]],  # never a null array
            [driver.cuuint32_t(size) for size in parameter.box],
            [driver.cuuint32_t(1) for _ in extents],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return _checked(returned, f"encode a tensor map of extents {extents}, strides {strides}")
