"""Small fusions under random schedules. Their inputs are small integers, so results are exact.

They run on the emulator even beside a GPU: it also finds races and stray reads, and cannot hang.
"""

import contextlib
from dataclasses import dataclass

import support
import torch

import fuser
from fuser import LoadStoreOp, MemoryType, ParallelType, Swizzle, ops
from fuser.ir.primitives.script import IMPORTABLE, schedule_text
from fuser.language.handles import graph_of, node_of, tensor_of


def _normalised(x):
    centred = x - ops.max(x, [1], keepdim=True)
    return centred * ops.sum(centred, [1], keepdim=True)


def _normalised_in_torch(x):
    centred = x - x.amax(1, keepdim=True)
    return centred * centred.sum(1, keepdim=True)


def _float(x):
    return ops.cast(x, torch.float32)


def _with_itself(x):
    return (y := x + 1) * 2 - ops.permute(y, [1, 0])


def _hidden_past_the_end(x):
    return ops.max(ops.where(ops.iota(x, 1) < ops.size(x, 1), x - 5, -torch.inf), [1])


def _two_outputs(x, y):
    return (shared := x * y + 1), ops.sum(_float(shared), [0])


# The inputs' dimensions, the definition, and the same in torch.
MATHS = {
    "pointwise": ("mn mn", lambda x, y: (x + 1) * y - x, lambda x, y: (x + 1) * y - x),
    "bias": ("kmn n", lambda x, b: ops.relu(x + b * 2), lambda x, b: (x + b * 2).relu()),
    "outer": ("m1 n", lambda x, y: (x + 1) * (y - 1), lambda x, y: (x + 1) * (y - 1)),
    "row bias": ("mn 1n", lambda x, y: x * (y + 1), lambda x, y: x * (y + 1)),
    "middle bias": (
        "mnk m1k",
        lambda x, y: ops.sum(x * -y, [2]),
        lambda x, y: (x * -y).sum(2),
    ),
    "transpose": ("mm", _with_itself, lambda x: (x + 1) * 2 - (x + 1).T),
    "row sum": ("mn", lambda x: ops.sum(x + 1, [1]) * 2, lambda x: (x + 1).sum(1) * 2),
    "maximum": ("mnk", lambda x: ops.max(x - 5, [0, 2]), lambda x: (x - 5).amax((0, 2))),
    "total": ("mn", lambda x: ops.sum(_float(x) + 1, [0, 1]), lambda x: (x + 1).sum()),
    "normalised": ("mn", lambda x: _normalised(_float(x)), _normalised_in_torch),
    "two outputs": ("mn mn", _two_outputs, lambda x, y: (x * y + 1, (x * y + 1).sum(0))),
    "view": (
        "mnk",
        lambda x: ops.view(x + 1, [x.shape[0], -1]) * 2,
        lambda x: (x + 1).flatten(1) * 2,
    ),
    "slice": (
        "mn",
        lambda x: ops.slice(x + 1, 1, 1, None, 2) * 2,
        lambda x: (x + 1)[:, 1::2] * 2,
    ),
    "triangle": (
        "mn",
        lambda x: ops.sum(ops.where(ops.iota(x, 0) >= ops.iota(x, 1), x, 1), [1]),
        lambda x: torch.where(torch.ones_like(x).tril() > 0, x, 1).sum(1),
    ),
    "hidden past the end": ("mn", _hidden_past_the_end, lambda x: (x - 5).amax(1)),
    "gather": (
        "mn",
        lambda x: ops.gather(x + 1, [ops.iota(x, 0) // 2, ops.iota(x, 1)]) * 2,
        lambda x: (x + 1)[torch.arange(len(x)) // 2] * 2,
    ),
    "sum of a view": (
        "mnk",
        lambda x: ops.sum(ops.view(x + 1, [-1, x.shape[2]]), [0]),
        lambda x: (x + 1).sum((0, 1)),
    ),
    "dot": ("mn mn", lambda x, y: ops.sum(x * y, [1]), lambda x, y: (x * y).sum(1)),
    "sum of a sum": ("mn", lambda x: ops.sum(ops.sum(-x, [1]), [0]), lambda x: -x.sum()),
    "plain product": ("mk nk", ops.linear, lambda a, b: a @ b.T),
    "gram": ("mk", lambda x: ops.linear(y := x + 1, y), lambda x: (x + 1) @ (x + 1).T),
    "product": ("mk kn n", lambda a, b, c: (a + 1) @ b + c, lambda a, b, c: (a + 1) @ b + c),
    "chain": (
        "mk nk nk",
        lambda a, b, c: ops.cast(ops.linear(a, b), torch.float16) @ c,
        lambda a, b, c: a @ b.T @ c,
    ),
}


SCHEDULING_NAMES = {name: getattr(fuser, name) for name in IMPORTABLE}


@dataclass
class Case:
    """An unscheduled fusion, primitives to try on it, and what it must then compute."""

    fusion: fuser.Fusion
    calls: list
    inputs: list[torch.Tensor]
    expected: tuple[torch.Tensor, ...]
    arch: str = "sm_80"
    tolerance: float = 0

    def scheduled(self):
        fusion = self.fusion.copy()
        for call in self.calls:
            with contextlib.suppress(fuser.ScheduleError, fuser.DefinitionError):
                exec(str(call), SCHEDULING_NAMES | {"fusion": fusion})
        return fusion

    def is_right_or_refused(self):
        """True if it ran. A fault that NVRTC or the emulator finds is ours, and is raised."""
        try:
            program = fuser.compile(self.scheduled(), arch=self.arch)
            actual = program(*self.inputs)
        except (fuser.ScheduleError, fuser.InputError):
            return False
        except fuser.EmulationError as error:
            if "whose limit is" in str(error):  # too slow a schedule, but not a wrong one
                return False
            raise
        for found, expected in zip(_as_tuple(actual), self.expected, strict=True):
            close = {"atol": self.tolerance, "rtol": 0}
            torch.testing.assert_close(found, expected.to(found.dtype), **close)
        return True

    def __repr__(self):
        shapes = [tuple(x.shape) for x in self.inputs]
        return f"{self.fusion}\non {shapes}\n{schedule_text(graph_of(self.scheduled()))}"


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _random_primitive(rng, fusion):
    tensors = [t for t in map(tensor_of, graph_of(fusion).live.order) if t.axes]
    computed = [t for t in tensors if not t.is_input]
    leaders = [t for t in computed if t.is_output or t.axis(-1).is_reduction] or computed
    tensor = rng.choice(rng.choice([computed, leaders]))
    axis, other = rng.randrange(len(tensor.axes)), rng.randrange(len(tensor.axes))
    inner = rng.choice([t for t in computed if not t.is_output] or computed)
    taken = {kind.name for kind in node_of(tensor).parallel.values()}
    free = [name for name in ("BIDx", "BIDy", "TIDx", "TIDx", "TIDy", "TIDz") if name not in taken]
    choices = [
        (6, lambda: tensor.split(axis, rng.choice([1, 2, 2, 3, 4, 4, 8, 32]), rng.random() < 0.8)),
        (3, lambda: tensor.merge(axis, rng.choice([1, 1, 1, 2]))),
        (3, lambda: tensor.reorder({axis: other})),
        (0.4, lambda: tensor.reverse(axis)),
        (2, lambda: tensor.propagate(rng.choice([-1, -1, axis]), parallel=rng.random() < 0.7)),
        (5, lambda: rng.choice(tensors).compute_at(tensor, axis + 1)),
        (2, lambda: inner.inline_at(-1, best_effort=True)),
        (1, lambda: _flatten(rng, tensor)),
        (1, lambda: _inline_all(tensor, axis + 1)),
        (5, lambda: _spread(tensor, axis, rng.choice([*free, "Unroll"]), rng.random() < 0.5)),
        (0.3, lambda: _spread(tensor, 0, rng.choice(["Persistent", "Queue"]), True)),
        (1, lambda: _vectorize(rng, tensor)),
        (0.3, lambda: rng.choice(fusion.inputs).bound(0, 16)),
        (1.5, lambda: rng.choice(tensors).cache_after()),
        (2, lambda: _stage(rng, rng.choice(fusion.inputs), tensor, axis + 1)),
        (1, lambda: tensor.cache_before()),
        (0.3, lambda: inner.duplicate(inner.consumers[:1])),
        (2, lambda: tensor.rfactor([axis])),
        (3, lambda: inner.set_memory_type(MemoryType.Shared)),
        (0.3, lambda: inner.set_storage(rng.sample(range(inner.ndim), inner.ndim))),
        (0.7, lambda: _swizzle(rng, inner)),
        (0.5, lambda: inner.circular_buffer(rng.choice([2, 3]))),
    ]
    weights, actions = zip(*choices, strict=True)
    with contextlib.suppress(fuser.ScheduleError):
        rng.choices(actions, weights)[0]()


def _inline_all(tensor, position):
    tensor.propagate(parallel=True)
    for other in reversed([*map(tensor_of, graph_of(tensor.fusion).live.order)]):
        other.inline_at(min(position, len(other.axes)), best_effort=True)


def _flatten(rng, tensor):
    """The usual pointwise schedule: one long axis, cut into blocks and threads."""
    for _ in range(rng.randrange(len(tensor.axes))):
        tensor.merge(0)
    tensor.split(0, rng.choice([2, 4, 32]))
    _spread(tensor, 0, rng.choice(["BIDx", "Serial"]), everywhere=False)
    _spread(tensor, 1, "TIDx", everywhere=True)


def _spread(tensor, axis, kind, everywhere):
    tensor.axis(axis).parallelize(ParallelType[kind])
    if everywhere:
        tensor.propagate(parallel=True)


def _vectorize(rng, tensor):
    if rng.random() < 0.7:
        tensor.split(-1, rng.choice([2, 4, 8]))
    tensor.axis(-1).parallelize(ParallelType.Vectorize)


def _swizzle(rng, tensor):
    tensor.set_memory_type(MemoryType.Shared)
    tensor.split(-2, size := rng.choice([2, 4]))
    tensor.split(-1, size)
    tensor.swizzle(Swizzle.XOR, *rng.sample([-3, -1], 2))


def _stage(rng, source, reader, position):
    """Pipeline an input through shared memory, and perhaps through registers after that."""
    tile = source.cache_after(rng.choice([None, LoadStoreOp.CpAsync, LoadStoreOp.CpAsync]))
    tile.set_memory_type(MemoryType.Shared)
    registers = tile.cache_after() if rng.random() < 0.3 else None
    tile.compute_at(reader, position)
    tile.circular_buffer(rng.randint(1, 4))
    if rng.random() < 0.7:
        _vectorize(rng, tile)
        _spread(tile, -2, rng.choice(["TIDx", "TIDy"]), everywhere=False)
    if registers:
        registers.double_buffer()
        registers.compute_at(reader, position + 1)


def _laid_out_anyhow(rng, shape):
    match rng.choice(["dense", "dense", "dense", "transposed", "sliced"]):
        case "transposed":
            return support.integers(*shape[::-1], device="cpu").permute(*range(len(shape))[::-1])
        case "sliced":
            return support.integers(*shape[:-1], shape[-1] + 8, device="cpu")[..., 2:-6]
    return support.integers(*shape, device="cpu")


def random_case(rng):
    """Up to 20 random primitives on one of MATHS, with fixed or symbolic extents."""
    dimensions, define, reference = MATHS[rng.choice(list(MATHS))]
    sizes = {name: rng.choice([1, 2, 3, 3, 4, 4, 5, 5, 8, 8, 12, 16]) for name in "mnk"} | {"1": 1}
    if rng.random() < 0.03 and "amax" not in reference.__code__.co_names:  # torch's needs elements
        sizes[rng.choice("mnk")] = 0
    declared = sizes | {name: None for name in "mnk" if rng.random() < 0.2}
    fusion = fuser.Fusion()
    shapes = dimensions.split()
    operands = [fusion.input([declared[n] for n in names], torch.float16) for names in shapes]
    for result in _as_tuple(define(*operands)):
        fusion.output(result)
    scheduled = fusion.copy()
    scheduled.outputs[0].reorder({})  # a schedule of no effect is still a schedule
    for _ in range(rng.randint(1, 20)):
        _random_primitive(rng, scheduled)
    inputs = [_laid_out_anyhow(rng, [sizes[n] for n in names]) for names in shapes]
    expected = _as_tuple(reference(*(x.double() for x in inputs)))
    return Case(fusion, graph_of(scheduled).calls, inputs, expected)


def rolling_case(rng):
    """A softmax-weighted mean of each row, rolled, inlined, and then scheduled at random."""
    fusion = fuser.Fusion()
    rows, columns, tile = rng.choice([1, 3, 8]), rng.choice([3, 8, 21]), rng.choice([2, 4, 8])
    x, y = (fusion.input([rows, rng.choice([None, columns])], torch.float32) for _ in range(2))
    fusion.output(ops.sum(ops.softmax(x * 0.5, 1) * y, [1]))
    scheduled = fusion.copy()
    sums = scheduled["softmax_max"].roll(tile, rng.choice([0, 2]))
    sums[0].split(1, tile)
    if rng.random() < 0.5:
        sums[0].reorder({1: 0})
    _inline_all(sums[0], rng.choice([2, 2, 3]))
    for _ in range(rng.randint(0, 6)):
        _random_primitive(rng, scheduled)
    a, b = (support.integers(rows, columns, dtype=torch.float32, device="cpu") for _ in range(2))
    expected = ((a * 0.5).softmax(1) * b).sum(1)
    return Case(fusion, graph_of(scheduled).calls, [a, b], (expected,), tolerance=1e-5)
