"""CUDA source to PTX and a cubin, in one NVRTC call. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import shlex
import sys
from typing import Any, NamedTuple

from cuda import bindings
from cuda.bindings import nvrtc

from fuser.errors import CompileError
from fuser.runtime import cache


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    log: str


def _how_to_install(major: int) -> str:
    """Each release of the bindings loads NVRTC of its own major version, so they go together."""
    release = "12.9" if major == 12 else major
    packages = [f"cuda-bindings=={release}.*", f"cuda-toolkit[nvrtc]=={release}.*"]
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return f"Install NVRTC {major}, as the extra tensor-fuser[cu{major}] does, with:\n    {command}"


@functools.cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        remedy = _how_to_install(int(bindings.__version__.partition(".")[0]))
        raise CompileError(f"NVRTC, which compiles the kernels, was not found. {remedy}") from error
    return major, minor


def can_build(arch: str) -> bool:
    version()
    return int(arch.removeprefix("sm_").removesuffix("a")) in nvrtc.nvrtcGetSupportedArchs()[1]


@functools.lru_cache(maxsize=256)
def build(source: str, name: str, arch: str) -> Binary:
    if not can_build(arch):
        major, minor = version()
        remedy = _how_to_install(12 if major > 12 else 13)
        raise CompileError(f"NVRTC {major}.{minor} cannot build a cubin for {arch}. {remedy}")
    options = [f"-arch={arch}", "-std=c++17", "-lineinfo", "--ptxas-options=-v"]
    if version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts CUDA, and its hits have no log
    key = source, options, version()
    if stored := cache.load(key):
        return Binary(*stored)
    binary = _compile(source, name, options)
    cache.store(key, tuple(binary))
    return binary


def _compile(source: str, name: str, options: list[str]) -> Binary:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])

    def fetch(get_size: Any, get: Any) -> bytes:
        result = bytearray(get_size(program)[1])
        get(program, result)
        return bytes(result)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            error = CompileError(
                f"NVRTC refused the kernel {name} ({status.name}); the source is this error's "
                f"`cuda` attribute.\n{text[:4000]}"
            )
            vars(error)["cuda"] = source
            raise error
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
        return Binary(ptx, fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
