"""docs/kernels holds whole kernels, so that a review sees what a change does to them.

To bring them up to date: python tests/codegen/test_examples.py
"""

from pathlib import Path

import pytest
import torch

import fuser
from fuser import ops

FOLDER = Path(__file__).parents[2] / "docs" / "kernels"


def matmul(fusion):
    a, b = (fusion.input([None, None], torch.float16, name) for name in "ab")
    fusion.output(ops.cast(ops.linear(a, b).named("sums"), torch.float16).named("c"))
    return [(4096, 4096)] * 2


def attention(fusion):
    q, k, v = (fusion.input([None, None, 128], torch.float16, name) for name in "qkv")
    scores = ops.linear(q, k).named("scores") * 128**-0.5
    causal = ops.where(ops.iota(scores, 2) <= ops.iota(scores, 1), scores, -torch.inf)
    p = ops.cast(ops.softmax(causal.named("causal"), -1), torch.float16).named("p")
    fusion.output(ops.cast(ops.matmul(p, v), torch.float16).named("out"))
    return [(64, 4096, 128)] * 3


def rms_norm(fusion):
    x = fusion.input([None, None], torch.float16, "x")
    fusion.output(ops.rms_norm(x, fusion.input([None], torch.float16, "weight")).named("y"))
    return [(32768, 4096), (4096,)]


EXAMPLES = {
    "matmul-sm_80.cu": (matmul, "sm_80"),
    "matmul-sm_90a.cu": (matmul, "sm_90a"),
    "attention-sm_90a.cu": (attention, "sm_90a"),
    "rms_norm-sm_90a.cu": (rms_norm, "sm_90a"),
}


def source(define, arch):
    fusion = fuser.Fusion(define.__name__)
    inputs = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in define(fusion)]
    (kernel,) = fuser.compile(fusion, arch=arch).kernels(*inputs)
    return kernel.cuda


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_stored_kernel_is_todays_and_fits_a_page(name):
    cuda = source(*EXAMPLES[name])
    assert cuda == (FOLDER / name).read_text()
    assert max(map(len, cuda.splitlines())) <= 100


if __name__ == "__main__":
    for name, example in EXAMPLES.items():
        (FOLDER / name).write_text(source(*example))
