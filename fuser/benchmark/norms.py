"""Norms and softmaxes of a product's rows, which are too long for one block or just fit it."""

from __future__ import annotations

from fuser.benchmark.layers import T
from fuser.benchmark.written import Layer, gain, takes, weight


@takes("mk", weight("nk"), "n", "mn", gain("n"), "n")
def post_norm(ops: T, x: T, w: T, bias: T, residual: T, scale: T, shift: T) -> T:
    return ops.layer_norm(ops.linear(x, w, bias) + residual, scale, shift)


@takes("mk", weight("nk"), weight("nk"), "mn")
def gated_norm(ops: T, x: T, gate: T, w: T, residual: T) -> T:
    return ops.layer_norm(residual + ops.sigmoid(ops.linear(x, gate)) * ops.linear(x, w))


@takes("mk", weight("nk"), "n")
def classifier(ops: T, x: T, w: T, bias: T) -> T:
    return ops.softmax(ops.linear(x, w, bias), -1)


LAYERS: dict[str, Layer] = {
    **{
        f"post-norm-{size}": post_norm.at(m=24576, n=size, k=size)
        for size in (256, 768, 1024, 2048)
    },
    "gated-norm": gated_norm.at(m=65536, n=256, k=256),
    "classifier": classifier.at(m=50000, n=1000, k=256),
}
