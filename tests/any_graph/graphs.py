"""Running one function both as a fusion and, in float64, in torch."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

import fuser
from fuser import ops


def _broadcast(t, flags):
    return t[tuple(None if flag else slice(None) for flag in flags)]


def _iota(t, axis):
    shape = [size if dim == axis % t.ndim else 1 for dim, size in enumerate(t.shape)]
    return torch.arange(t.shape[axis], device=t.device).view(shape)


def _cast(t, dtype):
    return _widened(t.to(dtype))


def _widened(x):
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


_SAME = ["sum", "mean", "softmax", "logsumexp", "matmul", "permute", "where", "maximum"]
_SAME += ["relu", "exp", "tanh", "abs"]
TORCH = SimpleNamespace(
    broadcast=_broadcast,
    cast=_cast,
    iota=_iota,
    size=lambda t, axis: t.shape[axis],
    view=torch.reshape,
    slice=lambda t, axis, *bounds: t[(slice(None),) * (axis % t.ndim) + (slice(*bounds),)],
    gather=lambda t, indices: t[tuple(indices)],
    max=torch.amax,
    linear=F.linear,
    gelu=F.gelu,
    silu=F.silu,
    fused_multiply_sum=lambda a, b, axes: (a * b).sum(axes),
    rms_norm=lambda t, weight=None: F.rms_norm(t, t.shape[-1:], weight, 1e-6),
    layer_norm=lambda t, weight=None, bias=None: F.layer_norm(t, t.shape[-1:], weight, bias),
    **{name: getattr(torch, name) for name in _SAME},
)


def define(function, inputs, symbolic=True):
    """The fusion of `function(ops, *inputs)`. Extents of 1 stay fixed, so that they broadcast."""
    fusion = fuser.Fusion()
    tensors = [
        fusion.input([None if symbolic and size != 1 else size for size in x.shape], x.dtype)
        if isinstance(x, torch.Tensor)
        else fusion.scalar(torch.float32 if isinstance(x, float) else torch.int32)
        for x in inputs
    ]
    for result in as_tuple(function(ops, *tensors)):
        fusion.output(result)
    return fusion


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(function, *inputs, symbolic=True, arch=None, exact=False):
    """Compare with torch, to the rounding of each output's type. Returns the kernels launched."""
    program = fuser.compile(define(function, inputs, symbolic), arch=arch)
    with fuser.record() as launched:
        results = as_tuple(program(*inputs))
    references = as_tuple(function(TORCH, *map(_widened, inputs)))
    for result, reference in zip(results, references, strict=True):
        assert result.is_contiguous()
        tolerance = {"rtol": 0, "atol": 0} if exact else {}
        torch.testing.assert_close(result, reference.to(result.dtype), **tolerance)
    return launched
