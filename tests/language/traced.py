"""Functions in plain torch, run both by torch and as one fusion."""

import support
import torch
from torch.utils._pytree import tree_leaves

import fuser
from fuser.language.torchlike import as_torch


def fusion_of(functions, inputs, symbolic=False):
    """The fusion whose outputs are all the functions' results."""
    fusion = fuser.Fusion()
    shapes = [x.shape for x in inputs]
    operands = [
        fusion.input([None if symbolic and n > 1 else n for n in x.shape], x.dtype) for x in inputs
    ]
    with as_torch(fusion, shapes):
        results = [function(*operands) for function in functions]
    for result in tree_leaves(results):
        fusion.output(result)
    return fusion


def check(functions, *inputs, symbolic=False, **tolerance):
    """`functions` are by name. Gives the kernels."""
    fusion = fusion_of(functions.values(), inputs, symbolic)
    with fuser.record() as kernels:
        results = fuser.compile(fusion)(*(x.to(support.device_for()) for x in inputs))
    found = iter(tree_leaves(results))
    for name, function in functions.items():
        for expected in tree_leaves(function(*inputs)):
            torch.testing.assert_close(
                next(found).cpu(),
                expected,
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
                **tolerance,
            )
    return kernels


def spelled(parameters, lines):
    """Each expression of the text, by itself as a function. Semicolons part them too."""
    names = {"torch": torch, "F": torch.nn.functional, "inf": float("inf"), "ops": fuser.ops}
    texts = [text.strip() for text in lines.replace(";", "\n").splitlines() if text.strip()]
    return {text: eval(f"lambda {parameters}: ({text})", names) for text in texts}
