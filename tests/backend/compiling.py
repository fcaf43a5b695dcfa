"""Compiling a function with the backend, and holding its results to float64."""

from dataclasses import dataclass, field
from unittest import mock

import support
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser
from fuser.frontend import backend

ROWS = 72  # more than a tile, and ragged
# Probing the CPU and precompiling headers would take Inductor most of a minute.
_QUICK_CPP = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


def _emulating_with_inductor(module, examples, options):
    """Tries the hand-over to Inductor without a GPU too."""

    with mock.patch.object(backend, "_with_eager", backend._with_inductor):
        return backend.compile_graph(module, examples, options=options)


@dataclass
class Compiled:
    """On a GPU the rest goes to Inductor. Without one it runs eagerly, unless `with_inductor`."""

    function: object
    with_inductor: bool = False
    dynamic: bool = False
    options: dict = field(default_factory=dict)
    report: list = field(default_factory=list)
    launched: list = field(default_factory=list)

    def __post_init__(self):
        torch._dynamo.reset()
        options = {"emulate": not support.HAS_GPU, "report": self.report.append, **_QUICK_CPP}
        self.compiled = torch.compile(
            self.function,
            backend=_emulating_with_inductor if self.with_inductor else "fuser",
            options=options | self.options,
            dynamic=self.dynamic,
            fullgraph=True,
        )

    def __call__(self, *inputs):
        with fuser.record() as self.launched:
            return self.compiled(*inputs)

    def check(self, *inputs):
        actual, eager = self(*inputs), self.function(*inputs)
        assert_as_close_as_eager(actual, eager, self.function(*widened(inputs)))
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(eager), strict=True):
            assert ours.squeeze().stride() == theirs.squeeze().stride()

    def took(self, what):
        return sum(line.startswith("took") and f" as {what}" in line for line in self.report)


def widened(tensors):
    def widen(t):
        return t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t

    return tree_map_only(torch.Tensor, widen, tensors)


def assert_as_close_as_eager(actual, eager, exact):
    """The error is at most twice eager's own."""
    for ours, theirs, truth in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error, allowed = ((x.double() - truth).abs().max().item() for x in (ours, theirs))
        assert error <= 2 * allowed + 1e-6


def weights(outputs, inputs):
    return support.random(outputs, inputs) * inputs**-0.5
