"""Random graphs give the same results after they are simplified, or folded."""

import contextlib
import random

import pytest
import torch
from interpreter import evaluate
from support import assert_exact, device_for

import fuser
from fuser import ops
from fuser.ir.algebra.simplifying import simplified
from fuser.language.handles import fusion_of, graph_of
from fuser.scheduler.call import layout_of
from fuser.scheduler.folding import Folding

HALF = torch.float16


class RandomFusion:
    """Its values are small whole numbers, so that the order of a sum does not matter.

    With a fraction as `step`, they are still exact in float64, but each rounding shows.
    """

    def __init__(self, seed, ranks=(1, 2, 3), step=1):
        self.step = step
        self.random, self.fusion, self.inputs = random.Random(seed), fuser.Fusion(), []
        self.numbers = torch.Generator().manual_seed(seed)
        self.is_symbolic = self.random.random() < 0.4
        tensors = [self.input(self.random.choices([1, 2, 4, 6, 8], k=self.random.choice(ranks)))]
        steps = [self.view, self.slice, self.combine, self.product, self.unary] * 2
        steps += [self.permute, self.reduce, self.gather, self.halves, self.mask, self.outer]
        steps += [self.repeat, self.expand, self.join, self.select, self.shared_product]
        for _ in range(self.random.randint(3, 10)):
            tensor = tensors[-1] if self.random.random() < 0.8 else self.random.choice(tensors)
            with contextlib.suppress(fuser.DefinitionError):
                if tensor.ndim and 0 < torch.Size(self.shape(tensor)).numel() < 3000:
                    tensors.append(self.random.choice(steps)(tensor))
        for tensor in [tensors[-1], *self.random.choices(tensors, k=self.random.choice([0, 0, 1]))]:
            self.fusion.output(tensor)
        self.graph = graph_of(self.fusion)

    def shape(self, t):
        symbols = graph_of(self.fusion).symbols.items()
        sizes = {symbol.name: self.inputs[i].shape[dim] for symbol, (i, dim) in symbols}
        return [n if isinstance(n, int) else n.evaluate(sizes) for n in t.shape]

    def input(self, shape, dtype=HALF, low=-2, high=3):
        self.inputs.append(torch.randint(low, high, shape, generator=self.numbers).to(dtype))
        is_free = [self.is_symbolic and n > 1 and self.random.random() < 0.7 for n in shape]
        extents = [None if free else n for free, n in zip(is_free, shape, strict=True)]
        return self.fusion.input(extents, dtype)

    def strided(self, x):
        """The same values, now and then in another order in memory."""
        if x.ndim < 2 or self.random.random() < 0.7:
            return x
        dims = self.random.sample(range(x.ndim), 2)
        return x.transpose(*dims).contiguous().transpose(*dims)

    def like(self, t):
        """A shape that broadcasts against the tensor's."""
        shape = [n if self.random.random() < 0.7 else 1 for n in self.shape(t)]
        return shape[self.random.randrange(t.ndim) :]

    def view(self, t):
        dim, shape = self.random.randrange(t.ndim), list(t.shape)
        factor = self.random.choice([f for f in (1, 2, 3, 4) if self.shape(t)[dim] % f == 0])
        end = self.random.choice([dim + 1, dim + 2, dim + 2, t.ndim])
        shape[dim:end] = self.random.choice([[-1], [-1], [factor, -1], [-1, factor]])
        return ops.view(t, shape)

    def slice(self, t):
        bounds = [(1, None), (None, -1), (0, 1), (-1, None), (None, None, 2), (1, None, 2), (1, 3)]
        long = [dim for dim, n in enumerate(self.shape(t)) if n > 1]
        return ops.slice(t, self.random.choice(long), *self.random.choice(bounds)) if long else t

    def halves(self, t):
        dim = self.random.randrange(t.ndim)
        half, odd = divmod(self.shape(t)[dim], 2)
        return t if odd else ops.slice(t, dim, 0, half) - ops.slice(t, dim, half, None)

    def permute(self, t):
        return ops.permute(t, self.random.sample(range(t.ndim), t.ndim))

    def unary(self, t):
        return self.random.choice([ops.relu, ops.abs, lambda x: x + self.step, self.rounded])(t)

    def rounded(self, t):
        return ops.cast(ops.clamp(t, -20, 20), HALF)

    def combine(self, t):
        other = self.input(self.like(t))
        return t + ops.abs(other) * self.step if self.random.random() < 0.5 else other * t

    def mask(self, t):
        a, b = (ops.iota(t, self.random.randrange(t.ndim)) for _ in range(2))
        return ops.where(a <= b + 1, t, 3.0) + a

    def product(self, t):
        batch = self.like(t)[:-2] if self.random.random() < 0.5 else []
        weight = self.input([*batch, self.shape(t)[-1], self.random.choice([4, 6, 8])])
        return ops.matmul(self.rounded(t), weight)

    def repeat(self, t):
        return t.repeat_interleave(2, self.random.randrange(t.ndim))

    def expand(self, t):
        return t[None].expand(2, *t.shape)

    def join(self, t):
        other = self.random.choice([-t, torch.ones_like(t), t.detach()])
        join = self.random.choice([torch.cat, torch.stack])
        return join([other, t], self.random.randrange(t.ndim))

    def select(self, t):
        return t.select(self.random.randrange(t.ndim), self.random.choice([0, -1]))

    def shared_product(self, t):
        """As grouped attention's with its keys."""
        *batch, depth = self.shape(t)
        if len(batch) != 2 or batch[0] % 2:
            return ops.broadcast(t, [False] * t.ndim + [True])
        weight = self.input([batch[0] // 2, depth, 4])
        if self.random.random() < 0.5:
            weight = weight.repeat_interleave(2, 0)
        else:
            weight = ops.gather(weight, [ops.iota(t, 0) // 2, *map(ops.iota, [weight] * 2, (1, 2))])
        return ops.matmul(self.rounded(t), weight)

    def outer(self, t):
        wide = ops.broadcast(self.rounded(t), [False] * (t.ndim - 1) + [True, False])
        return ops.sum(wide * self.input([4, self.shape(t)[-1]]), -1)

    def reduce(self, t):
        dims = self.random.sample(range(t.ndim), self.random.randint(1, t.ndim))
        reduction = self.random.choice([ops.sum, ops.max])
        return t - reduction(t, dims, True) if self.random.random() < 0.5 else reduction(t, dims)

    def gather(self, t):
        picked, indices = self.random.randrange(t.ndim), []
        shape = [1 if dim == picked else n for dim, n in enumerate(self.shape(t))]
        for dim, size in enumerate(self.shape(t)):
            iota = ops.iota(t, dim)
            if dim != picked:
                indices.append(self.random.choice([iota, iota, iota // 2, iota - 1]))
            elif self.random.random() < 0.7:
                indices.append(self.input(shape, torch.int64, -1, size + 1))
            else:
                indices.append(self.random.choice([iota, iota + 1, ops.iota(t, 0)]))
        return ops.gather(t, indices)


def check_values(seed):
    case = RandomFusion(seed, step=1 + 2**-12)
    graph = simplified(case.graph)
    assert [t.name for t in graph.inputs] == [t.name for t in case.graph.inputs]
    assert len(set(graph.outputs) - set(graph.inputs)) == len(case.graph.outputs)
    pairs = zip(evaluate(graph, case.inputs), evaluate(case.graph, case.inputs), strict=True)
    for result, expected in pairs:
        assert result.dtype == expected.dtype
        assert_exact(result, expected)
    return graph is not case.graph


def compiled(graph, inputs):
    results = fuser.compile(fusion_of(graph))(*(x.to(device_for()) for x in inputs))
    return results if isinstance(results, tuple) else [results]


def check_compiled(seed):
    case = RandomFusion(seed)
    results = compiled(simplified(case.graph), case.inputs)
    for result, expected in zip(results, evaluate(case.graph, case.inputs), strict=True):
        assert_exact(result, expected)


def check_folded(seed, run=evaluate):
    case = RandomFusion(seed, ranks=(1, 3, 3, 4))
    graph, inputs = simplified(case.graph), [case.strided(x) for x in case.inputs]
    found = Folding(graph).fold([layout_of(x.shape, x.stride(), 0, x.dtype) for x in inputs])
    if found is None:
        return False
    folded, layouts = found
    views = [x.as_strided(y.shape, y.strides) for x, y in zip(inputs, layouts, strict=False)]
    results = zip(run(folded, views), layouts[len(inputs) :], evaluate(graph, inputs), strict=True)
    for result, layout, expected in results:
        assert result.shape == layout.shape
        assert_exact(result.reshape(expected.shape), expected)
    return True


def test_folding_keeps_every_value():
    assert sum(map(check_folded, range(150))) > 12


def test_simplifying_keeps_every_value():
    assert sum(map(check_values, range(200))) > 80


@pytest.mark.parametrize("seed", range(4, 10))
def test_simplified_graphs_compile(seed):
    check_compiled(seed)
