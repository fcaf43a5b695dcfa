"""Random well-formed fusions and their inputs, of all that users write, at any scale."""

import math
import random
from typing import NamedTuple

import torch

import fuser
from fuser import ops
from fuser.language.handles import graph_of


class Scale(NamedTuple):
    extents: list[int]
    batches: list[int]
    most_elements: int  # of any tensor
    most_multiply_adds: int


REAL = Scale(
    [1, 2, 3, 16, 63, 64, 64, 80, 128, 128, 129, 256, 512, 1000, 1024, 4096, 4096, 11008, 50257],
    [1, 2, 3, 8, 32],
    2**31,
    2**44,
)
SMALL = Scale([1, 2, 3, 8, 16, 16, 17, 24, 32, 63, 64, 72, 130, 300], [1, 2, 3], 20_000, 600_000)

_UNARY = [ops.relu, ops.tanh, ops.silu, ops.sigmoid, ops.abs, ops.neg, lambda t: t * 0.5 + 1]
_UNARY += [lambda t: ops.gelu(t, "tanh"), lambda t: ops.exp(-ops.abs(t))]
_BINARY = [ops.add, ops.add, ops.sub, ops.mul, ops.mul, ops.maximum]
_BINARY += [lambda a, b: a / (ops.abs(b) + 1)]
_NORMS = [lambda t: ops.rms_norm(t, eps=0.1), lambda t: ops.layer_norm(t, eps=0.1)]


def _variance(t, dims, keepdim):
    return t.var(dims, correction=0, keepdim=keepdim)


class RandomGraph:
    """Every step is well conditioned, so a result can be compared with float64's."""

    def __init__(self, seed, scale, device, half_types=(torch.float16, torch.bfloat16)):
        self.random, self.scale, self.device = random.Random(seed), scale, device
        self.numbers = torch.Generator().manual_seed(seed)
        self.fusion, self.inputs = fuser.Fusion(), []
        self.graph = graph_of(self.fusion)
        self.half = self.random.choice(half_types)
        self.symbolic_share = self.random.choice([0, 0.6, 1])
        self.may_be_empty = self.chance(0.1)
        self.tensors = [self.input(self.first_shape())]
        steps = [self.product] * 6 + [self.unary, self.combine, self.reduce] * 3
        steps += [self.attend, self.softmax, self.normalise, self.cast, self.rejoin] * 2
        steps += [self.view, self.slice, self.permute, self.broadcast, self.gather, self.join]
        steps += [self.mask, self.scale_by_number, self.gated, self.expand, self.gram, self.squeeze]
        for _ in range(self.random.randint(2, 9)):
            tensor = self.tensors[-1] if self.chance(0.85) else self.random.choice(self.tensors)
            result = self.random.choice(steps if tensor.ndim else [self.combine])(tensor)
            if result is not None and self.fits(self.shape(result)):
                self.tensors.append(result)
        others = self.random.choices(self.tensors, k=self.random.choice([0, 0, 0, 1, 2]))
        for tensor in dict.fromkeys([self.tensors[-1], *others]):
            self.fusion.output(ops.cast(tensor, self.half) if self.chance(0.5) else tensor)

    # ---- Shapes and inputs ----

    def chance(self, probability):
        return self.random.random() < probability

    def extent(self):
        is_empty = self.may_be_empty and self.chance(0.25)
        return 0 if is_empty else self.random.choice(self.scale.extents)

    def fits(self, shape):
        return len(shape) <= 5 and math.prod(max(n, 1) for n in shape) <= self.scale.most_elements

    def first_shape(self):
        batch = self.random.choices(self.scale.batches, k=self.random.choice([0, 0, 1, 2]))
        shape = [*batch, self.extent(), self.extent()]
        return shape if self.fits(shape) else self.first_shape()

    def shape(self, t):
        sizes = {s.name: self.inputs[i].shape[dim] for s, (i, dim) in self.graph.symbols.items()}
        return [n if isinstance(n, int) else n.evaluate(sizes) for n in t.shape]

    def input(self, shape, dtype=None, spread=1.0):
        dtype = dtype or (self.half if self.chance(0.85) else torch.float32)
        self.inputs.append(self.laid_out(shape, dtype, spread))
        is_free = [n != 1 and self.chance(self.symbolic_share) for n in shape]
        extents = [None if free else n for free, n in zip(is_free, shape, strict=True)]
        return self.fusion.input(extents, dtype)

    def laid_out(self, shape, dtype, spread):
        """Mostly contiguous, and else transposed, expanded, or a slice that is not aligned."""
        layout = self.random.choice(["dense"] * 5 + ["transposed", "expanded", "sliced"])
        if len(shape) > 1 and layout == "transposed":
            return self.values([*shape[:-2], shape[-1], shape[-2]], dtype, spread).mT
        if shape and layout == "expanded":
            dim = self.random.randrange(len(shape))
            return self.values([*shape[:dim], 1, *shape[dim + 1 :]], dtype, spread).expand(shape)
        if shape and layout == "sliced":
            return self.values([*shape[:-1], shape[-1] + 3], dtype, spread)[..., 1:-2]
        return self.values(shape, dtype, spread)

    def values(self, shape, dtype, spread):
        if self.device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        if dtype.is_floating_point:
            return (torch.randn(shape, generator=self.numbers) * spread).to(self.device, dtype)
        return torch.randint(int(spread), shape, generator=self.numbers).to(self.device, dtype)

    def dim(self, t):
        return t.ndim - 1 if self.chance(0.5) else self.random.randrange(t.ndim)

    def rounded(self, t):
        return t if t.dtype is self.half else ops.cast(t, self.half)

    # ---- Products ----

    def can_multiply(self, shape, columns):
        is_quick = math.prod(shape) * columns <= self.scale.most_multiply_adds
        return is_quick and self.fits([*shape[:-2], shape[-1], columns])

    def product(self, t, columns=None):
        shape, columns = self.shape(t), self.extent() if columns is None else columns
        if not self.can_multiply(shape, columns):
            return None
        depth, dtype = shape[-1], self.half if self.chance(0.85) else torch.float32
        spread = max(depth, 1) ** -0.5
        if self.chance(0.5):
            w = self.rounded(self.input([columns, depth], dtype, spread))
            return ops.linear(self.rounded(t), w)
        batch = shape[:-2] if self.chance(0.6) else []
        return self.rounded(t) @ self.rounded(self.input([*batch, depth, columns], dtype, spread))

    def gated(self, t):
        columns = self.extent()
        gate, up = self.product(t, columns), self.product(t, columns)
        if gate is None:
            return None
        return ops.silu(gate) * up if columns % 3 else gate + up * 0.5

    def gram(self, t):
        shape = self.shape(t)
        if t.ndim < 2 or not self.can_multiply(shape, shape[-2]):
            return None
        return self.rounded(t) @ self.rounded(t).mT * (1 / max(shape[-1], 1))

    def attend(self, t):
        scores = self.product(t)
        if scores is None or not self.fits(self.shape(scores)):
            return None
        scores = self.mask(scores, -math.inf) if self.chance(0.4) else scores
        return self.product(ops.softmax(scores, -1), self.random.choice([8, 64, 128, None]))

    # ---- Pointwise operations and reductions ----

    def unary(self, t):
        return self.random.choice(_UNARY)(t)

    def cast(self, t):
        return ops.cast(t, self.random.choice([self.half, torch.float32]))

    def combine(self, t):
        shape = [n if self.chance(0.7) else 1 for n in self.shape(t)] or [self.extent()]
        other = self.input(shape[self.random.randrange(len(shape) + 1) :])
        return self.random.choice(_BINARY)(*self.random.sample([t, other], 2))

    def rejoin(self, t):
        """With an earlier tensor, as a residual connection does."""
        shape = self.shape(t)

        def broadcasts(other):
            triples = zip(other.shape[::-1], self.shape(other)[::-1], shape[::-1], strict=False)
            extents = zip(triples, t.shape[::-1], strict=False)
            return all(
                a == 1 or b == 1 or m == n != 1 for (a, m, n), b in extents
            )  # a symbolic 1 does not broadcast

        other = self.random.choice([x for x in self.tensors if x is t or broadcasts(x)])
        return self.random.choice(_BINARY)(t, other)

    def scale_by_number(self, t):
        self.inputs.append(0.75)
        return t * self.fusion.scalar(torch.float32)

    def mask(self, t, hidden=0.0):
        if t.ndim > 1 and self.chance(0.6):
            return ops.where(ops.iota(t, -1) <= ops.iota(t, -2), t, hidden)
        return ops.where(self.input(self.shape(t)[-2:], torch.bool, 2), t, hidden)

    def reduce(self, t):
        dims = sorted({self.dim(t) for _ in range(self.random.choice([1, 1, 2, 3]))})
        count, keepdim = math.prod(self.shape(t)[dim] for dim in dims), self.chance(0.5)
        function = self.random.choice(
            [ops.sum, ops.mean, ops.max, ops.min, ops.logsumexp, _variance]
        )
        if function is ops.sum or not count:
            return ops.sum(t, dims, keepdim) * max(count, 1) ** -0.5
        return function(t, dims[0] if function is ops.logsumexp else dims, keepdim)

    def softmax(self, t):
        dim = self.dim(t)
        return ops.softmax(t, dim) if self.chance(0.7) else t - ops.logsumexp(t, dim, True)

    def normalise(self, t):
        normed = self.random.choice(_NORMS)(t)
        return normed * self.input(self.shape(t)[-1:]) if self.chance(0.5) else normed

    # ---- Indexing ----

    def view(self, t):
        dim, extents, shape = self.dim(t), list(t.shape), self.shape(t)
        factors = [n for n in (2, 3, 8, 64) if shape[dim] % n == 0]
        if 0 in shape:
            return None
        if factors and self.chance(0.6):
            parts = self.random.sample([-1, self.random.choice(factors)], 2)
            return ops.view(t, [*extents[:dim], *parts, *extents[dim + 1 :]])
        return ops.view(t, [*extents[: max(dim - 1, 0)], -1, *extents[dim + 1 :]])

    def slice(self, t):
        length = self.shape(t)[dim := self.dim(t)]
        start, stop = self.random.choice([(0, length // 2), (length // 2, length), (1, None)])
        return ops.slice(t, dim, start, stop, self.random.choice([1, 1, 2])) if length > 3 else None

    def permute(self, t):
        return ops.permute(t, self.random.sample(range(t.ndim), t.ndim))

    def squeeze(self, t):
        return t.squeeze(t.shape.index(1)) if 1 in t.shape else None

    def broadcast(self, t):
        place = self.random.randrange(t.ndim + 1)
        return ops.broadcast(t, [dim == place for dim in range(t.ndim + 1)])

    def expand(self, t):
        if self.chance(0.3):  # a single value, everywhere
            return self.input([]).expand(*t.shape)
        t = self.broadcast(t)
        return t.expand(*(self.random.choice([2, 64]) if n == 1 else -1 for n in t.shape))

    def gather(self, t):
        shape, dim = self.shape(t), self.dim(t)
        if not shape[dim]:
            return None
        if self.chance(0.5):
            return t.index_select(dim, self.input([self.extent()], torch.int64, shape[dim]))
        picks = self.input([*shape[:dim], 1, *shape[dim + 1 :]], torch.int64, shape[dim])
        return t.gather(dim, picks)

    def join(self, t):
        shape, dim = self.shape(t), self.dim(t)
        shape[dim] = self.extent()
        if not self.fits(shape):
            return None
        other = self.unary(t) if self.chance(0.4) else self.input(shape)
        return ops.cat(self.random.sample([t, other], 2), dim)
