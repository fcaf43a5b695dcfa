"""CUDA source to PTX and a cubin, in one NVRTC call. It needs neither a GPU nor a driver.

No release builds every target: 13 dropped Volta, and 12.6 has no Blackwell. cuda.bindings holds
one release in a process, and torch pins which, so we call the libraries themselves.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from fuser.arch.targets import cubins_for
from fuser.errors import CompileError
from fuser.runtime import cache

_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc>=13,<14"}


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    log: str


class Release:
    """One NVRTC library."""

    def __init__(self, path: str) -> None:
        self.library = library = ctypes.CDLL(path)
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(capabilities := (ctypes.c_int * count.value)())
        self.version, self.capabilities = (major.value, minor.value), set(capabilities)

    def __str__(self) -> str:
        return "{}.{}".format(*self.version)

    def builds(self, arch: str) -> bool:
        if arch.endswith("f") and self.version < (12, 9):
            return False
        return int(arch.removeprefix("sm_").rstrip("af")) in self.capabilities

    def compile(self, source: str, name: str, options: list[str]) -> Binary:
        library, program = self.library, ctypes.c_void_p()
        file_name = f"{name}.cu".encode()
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), file_name, 0, None, None)

        def fetch(output: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{output}Size")(program, ctypes.byref(size))
            result = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{output}")(program, result)
            return result.raw

        try:
            listed = (ctypes.c_char_p * len(options))(*map(str.encode, options))
            has_failed = library.nvrtcCompileProgram(program, len(options), listed)
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if has_failed:
                error = CompileError(
                    f"NVRTC {self} refused the kernel {name}; the source is this error's `cuda` "
                    f"attribute.\n{log[:4000]}"
                )
                vars(error)["cuda"] = source
                raise error
            return Binary(fetch("PTX").rstrip(b"\0").decode(), fetch("CUBIN"), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _how_to_install(major: int) -> str:
    command = shlex.join([sys.executable, "-m", "pip", "install", _PACKAGES[major]])
    return f"Install NVRTC {major}, as the extra tensor-fuser[cu{major}] does, with:\n    {command}"


_release_at = functools.cache(Release)


@functools.cache
def libraries() -> list[str]:
    """First torch's own, whose cubins the driver is sure to load, and then the extras'."""
    try:
        first = str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        remedy = _how_to_install(13)
        raise CompileError(f"NVRTC, which compiles the kernels, was not found. {remedy}") from error
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    others = (str(path) for each in folders for path in Path(each).glob("*/lib/libnvrtc.so.1?"))
    return [*dict.fromkeys([first, *others])]


def releases() -> Iterator[Release]:
    """Each is loaded only when it is reached."""
    return map(_release_at, libraries())


def version() -> tuple[int, int]:
    return next(releases()).version


def _release_for(arch: str) -> Release | None:
    return next((release for release in releases() if release.builds(arch)), None)


def can_build(arch: str) -> bool:
    return _release_for(arch) is not None


def best_cubin(capability: int) -> str:
    """What to build for a GPU."""
    choices = cubins_for(capability)
    return next(filter(can_build, choices), choices[0])


@functools.lru_cache(maxsize=256)
def build(source: str, name: str, arch: str) -> Binary:
    if not (release := _release_for(arch)):
        raise CompileError(
            f"NVRTC {next(releases())} cannot build a cubin for {arch}. {_way(arch)}"
        )
    options = [f"-arch={arch}", "-std=c++17", "-lineinfo", "--ptxas-options=-v"]
    if release.version >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts CUDA, and its hits have no log
    key = source, options, release.version
    if stored := cache.load(key):
        binary = Binary(*stored)
    else:
        binary = release.compile(source, name, options)
        cache.store(key, tuple(binary))
    if found := re.search(r"C75\d\d.*serialized (.*?)(?: in the function.*)?$", binary.log, re.M):
        warnings.warn(
            f"{name} is right, but slow: NVRTC {release} runs its wgmma instructions one at a "
            f"time, {found[1]}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return binary


def _way(arch: str) -> str:
    if arch in ("sm_70", "sm_72"):
        return _how_to_install(12)
    return _how_to_install(13) if version() < (13, 0) else "Use a torch built for a later CUDA."
