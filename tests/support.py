"""Where the tests run, and the tensors that they run on."""

import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fuser.arch.targets import TARGETS
from fuser.runtime.gpu import gpu_numbered

HAS_GPU = torch.cuda.device_count() > 0


@functools.cache
def device_for(arch: str | None = None) -> str:
    """The GPU if there is one and it has the instructions of `arch`, else the emulator's "cpu"."""
    if HAS_GPU and (arch is None or TARGETS[arch].runs_on(gpu_numbered(0).capability)):
        return "cuda"
    return "cpu"


def random(*shape: int, dtype=torch.float16, device: str | None = None) -> torch.Tensor:
    """Normal values, the same on every device."""
    return torch.randn(shape).to(device or device_for(), dtype)


def integers(
    *shape: int, dtype=torch.float16, device: str | None = None, limit: int = 3
) -> torch.Tensor:
    """Whole numbers from -limit to limit: their products and sums are exact."""
    return torch.randint(-limit, limit + 1, shape).to(device or device_for(), dtype)


def meta(*shape: int, dtype=torch.float16) -> torch.Tensor:
    """An argument for `program.kernels`."""
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_exact(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The same shape and values, once `expected` is rounded to the type of `actual`."""
    expected = expected.to(actual.device, actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def tracers() -> list:
    """Those that this torch has, each as `trace(function, examples)`."""
    found = [lambda function, examples: make_fx(function)(*examples)]
    if torch.__version__ < "2.16" and hasattr(torch.jit, "trace"):
        found.append(functools.partial(torch.jit.trace, check_trace=False))
    return found
