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

from fuser.arch.targets import TARGETS, Target
from fuser.codegen.interface import Integer, Pointer, Scalar, TensorMap, Workspace
from fuser.errors import CompileError, InputError
from fuser.runtime.kernel import Kernel
from fuser.runtime.launch import TENSOR_MAP_BYTES, Launch, Launcher

_ROUNDS = 11
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


def _checked(returned: tuple[Any, ...], action: str) -> Any:
    if returned[0]:
        raise CompileError(f"The CUDA driver could not {action}: {returned[0].name}.")
    return returned[-1]


def runs(capability: int, target: Target) -> bool:
    """Whether a GPU has all the instructions that the target's kernels use."""
    if target.name.endswith("a"):
        return capability == target.capability
    return capability >= (90 if target.has_tma else min(target.capability, 80))


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        self.properties = torch.cuda.get_device_properties(index)
        self.capability = 10 * self.properties.major + self.properties.minor
        self._functions: dict[tuple[bytes, int], Any] = {}

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which is the one that torch uses."""
        _checked(driver.cuInit(0), "start")
        device = _checked(driver.cuDeviceGet(self.index), f"find {self.device}")
        return _checked(driver.cuDevicePrimaryCtxRetain(device), f"open {self.device}")

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(self.context), f"switch to {self.device}")
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def default_target(self) -> Target:
        fitting = [target for target in TARGETS.values() if runs(self.capability, target)]
        if not fitting:
            raise InputError(
                f"The {self.properties.name} has no tensor cores: fuser needs sm_70 or later. "
                "CPU tensors run on the emulator."
            )
        return min(fitting, key=lambda target: abs(target.capability - self.capability))

    def processors(self, target: Target) -> int:
        return self.properties.multi_processor_count

    def built_for(self, target: Target) -> str:
        own = self.default_target()
        if not runs(self.capability, target):
            raise InputError(
                f"The {self.properties.name} lacks instructions of arch={target.name!r}. Use "
                f"arch={own.name!r}, or pass CPU tensors to run on the emulator."
            )
        return own.name if own.capability == self.capability else f"sm_{self.capability}"

    def prepare(self, launches: Sequence[Launch]) -> list[Launcher]:
        with self.current():
            return [_Packed(self, launch).run for launch in launches]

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

    def function(self, kernel: Kernel) -> Any:
        """Never unloaded: a CUDA graph may outlive the program that it captured."""
        key = kernel.cubin, kernel.shared_bytes
        if key not in self._functions:
            most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            device = _checked(driver.cuCtxGetDevice(), f"find {self.device}")
            room = _checked(driver.cuDeviceGetAttribute(most, device), f"query {self.device}")
            if kernel.shared_bytes > room:
                raise InputError(
                    f"{kernel.name}, made for {kernel.arch}, needs {kernel.shared_bytes} bytes of "
                    f"shared memory, and the {self.properties.name} has {room}. Use "
                    f"arch={self.default_target().name!r}."
                )
            action = f"load {kernel.name}"
            module = _checked(driver.cuModuleLoadData(kernel.cubin), action)
            function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()), action)
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes), action)
            self._functions[key] = function
        return self._functions[key]


gpu_numbered = functools.cache(Gpu)


class _Packed:
    """A launch whose parameters lie ready in C memory. A call rewrites only what changes."""

    def __init__(self, gpu: Gpu, launch: Launch) -> None:
        lowered, arguments = launch.lowered, launch.step.arguments
        function = gpu.function(launch.kernel)
        if lowered.is_persistent:
            resident = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, lowered.threads, lowered.shared_bytes
            )
            blocks = _checked(resident, f"place {lowered.name}")
            launch.fit(blocks * gpu.properties.multi_processor_count)
        self.gpu, self.context, self.launch = gpu, int(gpu.context), launch
        self.configuration = function, *launch.grid, lowered.threads, 1, 1, lowered.shared_bytes
        self.lock = threading.Lock()  # the driver has copied the parameters when it returns
        self.pointers: list[tuple[Any, int, int]] = []
        self.scalars: list[tuple[Any, int]] = []
        self.maps: list[_TensorMap] = []
        self.workspaces: list[tuple[Any, int, bool]] = []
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
                case Workspace(size=size, zeroed=zeroed):
                    words = max(-(-size.evaluate(launch.values) // 4), 1)
                    self.workspaces.append((cell, words, zeroed))
            self.cells.append(cell)
        self.table = (ctypes.c_void_p * len(self.cells))(*map(ctypes.addressof, self.cells))
        self.table_address = ctypes.addressof(self.table)

    def run(self, buffers: Sequence[Any]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) == self.context:
            self._enqueue(buffers)
        else:  # a new thread, or another GPU is current
            with self.gpu.current():
                self._enqueue(buffers)

    def _enqueue(self, buffers: Sequence[Any]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.gpu.index)
        held = []  # freed after the launch; torch reuses memory in stream order
        with self.lock:
            for cell, buffer, offset in self.pointers:
                cell.value = buffers[buffer] + offset
            for cell, buffer in self.scalars:
                cell.value = buffers[buffer]
            for tensor_map in self.maps:
                address = buffers[tensor_map.buffer] + tensor_map.offset
                if address != tensor_map.address:
                    tensor_map.point_at(address)
            for cell, words, zeroed in self.workspaces:
                held.append(torch.empty(words, dtype=torch.int32, device=self.gpu.device))
                cell.value = held[-1].data_ptr()
                if zeroed:
                    _checked(driver.cuMemsetD32Async(cell.value, 0, words, stream), "clear memory")
            returned = driver.cuLaunchKernel(*self.configuration, stream, self.table_address, 0)
        if returned[0]:
            _checked(returned, f"launch {self.launch.lowered.name}")


class _TensorMap:
    """Encoded at the first launch, and only given a new address after that."""

    def __init__(self, launch: Launch, parameter: TensorMap) -> None:
        argument = launch.step.arguments[parameter.argument]
        self.buffer, self.offset = argument.buffer, argument.offset
        self.parameter, self.geometry = parameter, launch.geometry(parameter)
        room = (ctypes.c_char * (2 * TENSOR_MAP_BYTES))()  # the driver wants it aligned
        padding = -ctypes.addressof(room) % TENSOR_MAP_BYTES
        self.cell = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(room, padding)
        self.handle = driver.CUtensorMap(_ptr=ctypes.addressof(self.cell))
        self.address: int | None = None

    def point_at(self, address: int) -> None:
        if self.address is None:
            encoded = self._encode(address)
            ctypes.memmove(self.cell, encoded.getPtr(), TENSOR_MAP_BYTES)
        else:
            _checked(driver.cuTensorMapReplaceAddress(self.handle, address), "move a tensor map")
        self.address = address

    def _encode(self, address: int) -> Any:
        assert self.geometry
        parameter, (extents, strides) = self.parameter, self.geometry
        element = f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES[parameter.element_bytes]}"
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
