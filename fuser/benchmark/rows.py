"""Every row of the benchmark, named group/row."""

from __future__ import annotations

import fnmatch
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import torch

import fuser
from fuser.benchmark import (
    attention,
    by_hand,
    fields,
    formats,
    gradients,
    growth,
    layer,
    layers,
    norms,
    products,
    ragged,
    serving,
    sparse,
    spellings,
    stand_in,
    steps,
    training,
    unseen,
)
from fuser.benchmark.contest import Contest
from fuser.benchmark.first_call import first_calls
from fuser.benchmark.results import Result
from fuser.benchmark.setting import Setting
from fuser.benchmark.written import Layer
from fuser.errors import InputError

Row = Callable[[Setting], Contest | Result]

GROUPS = {
    "matmul": "Matmul",
    "random": "Matmul, random shapes",
    "fresh": "Matmul, other random shapes",
    "autotuned": "Matmul, autotuned",
    "hand": "A Hopper matmul by hand, step by step",
    "fusion": "Fusions around matmuls",
    "formats": "FP8, int8 and float32",
    "prologue": "Work in front of a matmul",
    "layers": "Layers written with ops",
    "fields": "Layers from other fields",
    "unseen": "Layers from yet other fields",
    "norm": "Norms and softmaxes of a product's rows",
    "spelling": "Attention written with ops",
    "attention": "Attention, full and causal",
    "variant": "Attention variants",
    "option": "Attention: masks, dropout, packing",
    "decode": "Attention, decoding",
    "ragged": "Packed sequences and grouped products",
    "serving": "Paged and latent attention, gathered rows",
    "training": "Attention, forward and backward",
    "gradients": "Written layers, forward and backward",
    "trained": "Layers of all fields, forward and backward",
    "stand-in": "Other targets' schedules on this GPU, as a stand-in",
    "layer": "A Llama-8B-sized layer",
    "bandwidth": "Pointwise operations and norms",
    "host": "The host's time for a warm call",
    "memory": "Attention's growth with length",
    "loss": "Training a small transformer",
    "compile": "A first call, for each kernel",
    "growth": "Compiling 100 operations, then 1,000",
    "check": "Small ragged cases, not timed",
}
PEERLESS_GROUPS = ("memory", "loss", "compile", "growth")  # their rows measure as they are built
SOLITARY_GROUPS = (*PEERLESS_GROUPS, "autotuned")  # even their first calls are timed
MAIN_GROUPS = ("matmul", "fusion", "attention", "stand-in", "decode", "bandwidth", "host")

_MATMULS = [
    *((size, size, size, "TN") for size in (1024, 2048, 8192)),
    *((4096, 4096, 4096, layout) for layout in ("TN", "TT", "NT", "NN")),
    (8192, 6144, 4096, "TN"),
    (8192, 4096, 14336, "TN"),
    (4088, 4104, 4072, "TN"),
    (512, 512, 32768, "TN"),
    (128, 14336, 4096, "TN"),
    (16, 14336, 4096, "TN"),
]
_AWKWARD_MATMULS = [(384, 256, 65536, "TN"), (7536, 2112, 8272, "TN"), (288, 13712, 528, "TN")]
_ATTENTIONS = [
    (16, 32, 1024, 64),
    (4, 32, 4096, 64),
    (16, 16, 1024, 128),
    (4, 16, 4096, 128),
    (1, 16, 16384, 128),
    (4, 8, 4096, 256),
]


def _random_matmuls(count: int, seed: int) -> list[tuple[int, int, int, str]]:
    """Multiples of 8 from 256 to 16384, spread evenly in the logarithm."""
    draw = random.Random(seed)
    sizes = [8 * round(2 ** draw.uniform(5, 11)) for _ in range(3 * count)]
    return [(m, n, k, "TN") for m, n, k in zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True)]


def _matmuls(
    group: str, cases: Iterable[tuple[int, int, int, str]], autotune: bool = False
) -> dict[str, Row]:
    return {
        f"{group}/{m}x{n}x{k}-{layout}": partial(
            products.matmul, m=m, n=n, k=k, layout=layout, autotune=autotune
        )
        for m, n, k, layout in cases
    }


def _attentions(
    group: str, contest: Callable[..., Contest], shapes: Iterable[tuple[int, ...]]
) -> dict[str, Row]:
    return {
        f"{group}/{'x'.join(map(str, shape))}-{mask}": partial(
            contest, shape=shape, is_causal=mask == "causal"
        )
        for shape in shapes
        for mask in ("full", "causal")
    }


_AGAINST_TORCH = {"layers": layers, "fields": fields, "unseen": unseen}
WRITTEN: dict[str, Layer] = {
    f"{group}/{name}": each
    for group, module in {**_AGAINST_TORCH, "spelling": spellings}.items()
    for name, each in module.LAYERS.items()
}

ROWS: dict[str, Row] = {
    **_matmuls("matmul", _MATMULS + _AWKWARD_MATMULS),
    **_matmuls("random", _random_matmuls(30, seed=0)),
    **_matmuls("fresh", _random_matmuls(16, seed=611953)),
    **_matmuls("autotuned", _MATMULS, autotune=True),
    **by_hand.ROWS,
    "fusion/bias-gelu": partial(products.bias_gelu, m=8192, n=4096, k=1024),
    "fusion/swiglu": partial(products.swiglu, m=8192, n=4096, k=1024),
    "fusion/chain": partial(products.chain, m=262144, width=128, middle=256),
    "prologue/int8-16-rows": partial(products.int8_weights, m=16, n=14336, k=4096),
    "prologue/int8-4096-rows": partial(products.int8_weights, m=4096, n=4096, k=4096),
    **{
        f"prologue/{name}": partial(products.prologue, name=name, m=8192, n=4096, k=4096)
        for name in ("rms-norm", "gelu")
    },
    **{
        f"{group}/{name}": each.contest
        for group, module in _AGAINST_TORCH.items()
        for name, each in module.LAYERS.items()
    },
    **{f"norm/{name}": each.contest for name, each in norms.LAYERS.items()},
    **{
        f"spelling/{name}": partial(spellings.contest, layer=each, is_causal="causal" in name)
        for name, each in spellings.LAYERS.items()
    },
    **_attentions("attention", attention.plain, _ATTENTIONS),
    **stand_in.ROWS,
    **{
        f"variant/{name}": partial(attention.variant, name=name, shape=(2, 16, 8192, 128))
        for name in attention.VARIANTS
    },
    "option/bias": partial(attention.masked, shape=(4, 16, 4096, 128), is_boolean=False),
    "option/boolean-mask": partial(attention.masked, shape=(4, 16, 4096, 128), is_boolean=True),
    "option/documents": partial(attention.documents, shape=(2, 16, 8192, 128), length=1024),
    **sparse.ROWS,
    "option/dropout": partial(attention.dropout, shape=(1, 16, 8192, 128)),
    "ragged/packed": partial(ragged.packed, sequences=16, total=32768),
    "ragged/packed-short": partial(ragged.packed, sequences=256, total=32768),
    "ragged/grouped-8": partial(ragged.grouped, groups=8, m=16384, n=14336, k=4096),
    "ragged/grouped-128": partial(ragged.grouped, groups=128, m=32768, n=1536, k=2048),
    "ragged/grouped-few-rows": partial(ragged.grouped, groups=128, m=512, n=1536, k=2048),
    "ragged/weight-gradient": partial(ragged.weight_gradient, groups=128, m=32768, n=1536, k=2048),
    "ragged/experts": partial(
        ragged.experts, groups=128, tokens=4096, chosen=8, hidden=768, k=2048
    ),
    "decode/1x65536": partial(attention.decode, batch=1, keys=65536),
    "decode/32x8192": partial(attention.decode, batch=32, keys=8192),
    "decode/5x20000": partial(attention.decode, batch=5, keys=20000),
    **serving.ROWS,
    **formats.ROWS,
    **{
        f"bandwidth/{name}": partial(products.streaming, name=name, rows=32768, columns=4096)
        for name in products.STREAMING
    },
    **{
        f"training/{'x'.join(map(str, shape))}-causal": partial(
            training.forward_and_backward, shape=shape
        )
        for shape in [(4, 16, 4096, 128), (4, 32, 4096, 64)]
    },
    **{f"gradients/{name}": contest for name, contest in gradients.CONTESTS.items()},
    **{
        f"trained/{name}": each.training_contest
        for module in _AGAINST_TORCH.values()
        for name, each in module.LAYERS.items()
    },
    "loss/transformer": training.small_transformer,
    "layer/llama": partial(layer.llama, tokens=8192, is_soft_capped=False),
    "layer/llama-step": steps.llama,
    "layer/soft-capped": partial(layer.llama, tokens=8192, is_soft_capped=True),
    "host/matmul": products.matmul_on_the_host,
    "host/attention": attention.on_the_host,
    "memory/attention": partial(attention.growth, length=4096),
    "compile/first-call": first_calls,
    **{f"growth/{name}": partial(growth.compile_times, name=name) for name in growth.FAMILIES},
}

# Small and ragged, so that the emulator can run them too. They are checked but not timed.
CHECKS: dict[str, Row] = {
    **_matmuls("check", [(200, 264, 136, layout) for layout in ("TN", "TT", "NT", "NN")]),
    **_matmuls("check", [(37, 51, 65, "TT"), (1, 520, 1032, "TN")]),
    "check/bias-gelu": partial(products.bias_gelu, m=200, n=136, k=72),
    "check/chain": partial(products.chain, m=200, width=64, middle=128),
    **_attentions("check", attention.plain, [(1, 2, 300, 64), (1, 1, 200, 128)]),
    "check/decode": partial(attention.decode, batch=1, keys=150),
    "check/layer-norm": partial(products.streaming, name="layer-norm", rows=9, columns=1000),
}


def definition(name: str) -> tuple[fuser.Fusion, list[torch.Tensor]]:
    """The fusion and the meta inputs of a row that is written with `ops`."""
    return WRITTEN[name].definition()


def group_of(name: str) -> str:
    return name.partition("/")[0]


def select(patterns: Sequence[str], among: Collection[str] = ROWS) -> list[str]:
    """The rows that these name: "all", a group, or the start of a row's name, with wildcards."""
    chosen = []
    for pattern in patterns:
        start = "" if pattern == "all" else pattern if "/" in pattern else f"{pattern}/"
        if not (found := fnmatch.filter(among, f"{start}*")):
            groups = ", ".join(dict.fromkeys(map(group_of, among)))
            raise InputError(f"No row matches {pattern!r}. See --list; the groups are: {groups}.")
        chosen += found
    order = list(map(group_of, chosen))
    return sorted(dict.fromkeys(chosen), key=lambda name: order.index(group_of(name)))
