"""What a fused function takes and returns, and when it is traced again."""

import collections
import dataclasses
import functools
import gc
import math
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import support
import torch
from support import assert_exact, meta

import fuser
from fuser import DefinitionError, InputError, ops

GAIN = 2


def ones(*shape):
    return support.integers(*shape, dtype=torch.float32)


def counted(function):
    """The fused function, and a list that gains an item whenever it is traced."""
    traces = []

    @functools.wraps(function)
    def counting(*arguments, **keywords):
        traces.append(None)
        return function(*arguments, **keywords)

    return fuser.fuse(counting), traces


def count_traces(function, *calls):
    """Each call must give what the function gives on torch's tensors."""
    fused, traces = counted(function)
    for arguments in calls:
        torch.testing.assert_close(fused(*arguments), function(*arguments))
    return len(traces)


def test_a_layer_is_one_kernel_with_the_function_s_names():
    @fuser.fuse(arch="sm_80")
    def layer(tokens, weight, gain: float):
        """A layer."""
        return ops.cast(ops.relu(ops.linear(tokens, weight) * gain), torch.bfloat16)

    x, w = support.integers(24, 32), support.integers(16, 32)
    with fuser.record() as launched:
        for gain in (0.5, -2.0):
            assert_exact(layer(x, w, gain), (x.float() @ w.float().T * gain).relu())
    (kernel,) = layer.kernels(meta(24, 32), meta(16, 32), gain=1.0)
    assert launched[0] is launched[1] and launched[0].cuda == kernel.cuda
    assert (kernel.name, kernel.arch, layer.__doc__) == ("fuser_layer", "sm_80", "A layer.")
    assert [each.name for each in layer.plan(x, w, gain=1.0).kernels] == ["fuser_layer"]
    assert all(name in kernel.cuda for name in ("tokens", "weight", "gain"))


# ---- Extents ----


def test_an_extent_is_fixed_until_it_varies():
    shapes = [(4, 8), (4, 8), (5, 8), (6, 8), (4, 8), (77, 8)]
    assert count_traces(lambda x: x / x.shape[0], *([ones(*shape)] for shape in shapes)) == 2


def test_a_call_that_is_repeated_runs_the_same_kernel():
    """Activation checkpointing counts on that."""
    fused = fuser.fuse(lambda x: x * 2)
    first, varied, again = (fused.kernels(meta(n, 8))[0] for n in (4, 6, 4))
    assert first is again and first is not varied


def test_extents_of_one_and_zero_are_forms_of_their_own():
    rows = [(4, 4), (5, 5), (5, 1), (6, 1), (1, 6), (0, 0), (7, 7)]
    assert count_traces(torch.add, *([ones(a, 8), ones(b, 8)] for a, b in rows)) == 5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: x + 1 if x.shape[0] > 3 else x,
        lambda x: x * {2: 1, 3: 2, 4: 3, 5: 4}[len(x)],
        lambda x: x - x[:1],  # only a fixed extent of 1 broadcasts
        lambda x: x * x[::3].sum(0),
        lambda x: x[2:].squeeze(0),
        lambda x: x / x.shape[:-1].numel(),
        lambda x: (x + 1, x.shape[0]),
    ],
)
def test_a_function_that_needs_an_extent_s_value_stays_right(function):
    count_traces(function, *([ones(rows, 4)] for rows in (2, 3, 5, 3)))


def test_a_condition_on_an_extent_is_traced_once_for_each_outcome():
    calls = ([ones(rows, 4)] for rows in (2, 3, 4, 9, 10, 5))
    assert count_traces(lambda x: x + 1 if x.shape[0] > 8 else x * 2, *calls) == 3


def test_extents_that_must_be_equal_are_checked_at_every_call():
    add = fuser.fuse(torch.add)
    for rows in (4, 5):
        add(ones(rows, 8), ones(rows, 8))
    with pytest.raises(DefinitionError, match="the extents 6 and 7 differ"):
        add(ones(6, 8), ones(7, 8))


# ---- Numbers and other arguments ----


def test_floats_are_run_time_scalars_with_python_s_arithmetic():
    x = ones(4, 8)
    calls = ([x, beta] for beta in (0.5, 1 - 1e-9, numpy.float32(0.25), math.inf))
    assert count_traces(lambda x, beta: x / (1 - beta) + -(2**-beta), *calls) == 1


@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda x, p: x * p if p > 0.3 else x, 2),
        (lambda x, p: x * p if p else x + 1, 2),
        (lambda x, p: x * max(p, 0.4), 2),
        (lambda x, p: x * math.sqrt(p), 3),
        (lambda x, p: x * int(4 * p), 3),
        (lambda x, p: x * round(p, 1), 6),  # which first fails, for want of a true float
        (lambda x, p: (x * p, p / 2), 1),
    ],
)
def test_a_function_that_needs_a_float_s_value_stays_right(function, traces):
    x = ones(4, 8)
    assert count_traces(function, *([x, p] for p in (0.5, 0.0, 0.75, 0.5))) == traces


def test_a_float_with_an_extent_is_a_float():
    def function(x, p):
        return x.half()[0, 0] * (p / x.shape[0]), x.shape[0] * p, x.half()[0, 0] * torch.tensor(p)

    assert count_traces(function, *([ones(rows, 4), rows / 2] for rows in (2, 4, 8))) == 2


def test_a_nan_is_traced_once():
    fused, traces = counted(lambda x, p: x + math.isnan(p))
    for _ in range(2):
        assert fused(torch.zeros_like(ones(4)), float("nan")).all()
    assert len(traces) == 1


def test_other_constants_are_part_of_the_form():
    def choose(x, option):
        return x.half() if option is torch.float16 else x + len(repr(option))

    options = [1, True, 1, 10, "a", None, torch.float16, slice(2), numpy.int64(10)]
    fused, traces = counted(choose)
    for option in options[:-1]:
        assert_exact(fused(x := ones(4), option), choose(x, option))
    assert_exact(fused(x, options[-1]), x + 2)
    assert len(traces) == 7


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Settings:
    shift: torch.Tensor
    gain: float = 2.0


def test_keywords_defaults_and_nested_values():
    def nested(pair, more, settings, power=2, *, act=torch.abs):
        total = pair.low + more["rest"][0] * settings.gain + settings.shift
        return {"pair": Pair(act(total), pair.high**power), "same": [total, total, pair.low, None]}

    fused, (a, b, c, d) = fuser.fuse(nested), ones(4, 8)
    for keywords in ({}, {"power": 3, "act": torch.relu}):
        arguments = Pair(a, b), {"rest": [c]}, Settings(d, len(keywords) / 2)
        found = fused(*arguments, **keywords)
        torch.testing.assert_close(found, nested(*arguments, **keywords))
    assert type(found["pair"]) is Pair and found["same"][2] is not a


def test_a_fused_function_may_call_another_or_add_to_a_fusion():
    double = fuser.fuse(lambda x, gain=2.0: x * gain)
    outer, x = fuser.fuse(lambda x, gain: double(double(x, gain=gain)) + 1), ones(4, 8)
    with fuser.record() as launched:
        assert_exact(outer(x, 3.0), 6 * x + 1)
    assert len(launched) == 1
    fusion = fuser.Fusion()
    fusion.output(double(x=fusion.input([4, 8], torch.float32)))
    assert_exact(fuser.compile(fusion)(x), 2 * x)
    with pytest.raises(DefinitionError, match="holds a Fusion's tensors"):
        fuser.fuse(torch.cat)(fusion.inputs)


# ---- What it reads from outside ----


def times_gain(x):
    return x * GAIN


def test_captured_numbers_and_functions_are_never_stale(monkeypatch):
    shift, act, settings = 1.0, torch.abs, types.SimpleNamespace(scales={"out": 2})
    softmax = torch.nn.Softmax(0)

    def layer(x):
        return softmax(act(times_gain(x) + shift)) * settings.scales["out"]

    fused, x = fuser.fuse(layer), ones(4, 8)
    torch.testing.assert_close(fused(x), layer(x))
    monkeypatch.setitem(globals(), "GAIN", 3)
    torch.testing.assert_close(fused(x), layer(x))
    shift = -1.0
    torch.testing.assert_close(fused(x), layer(x))
    act = torch.relu
    torch.testing.assert_close(fused(x), layer(x))
    softmax.dim = 1
    torch.testing.assert_close(fused(x), layer(x))
    settings.scales["out"] = 5
    torch.testing.assert_close(fused(x), layer(x))


@dataclasses.dataclass(slots=True)
class Gain:
    value: int = 2

    def __call__(self, x):
        return x * self.value


class Rate:
    value = 2


def gain_of(holder):
    return holder.value


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_attribute_is_watched_whichever_function_reads_it(is_compiled):
    handed, called, returned, default, queued = gains = [Gain() for _ in range(5)]
    queue, shared = collections.deque([queued]), type("Shared", (), {"value": 2})
    stack = torch.nn.Sequential(torch.nn.Hardtanh(0, 99))
    find = functools.cache(lambda: returned)

    def layer(x, kind, gain=default):
        scale = gain_of(handed) + find().value + gain.value + queue[0].value + kind.value
        return stack(called(x) + 60) * scale

    fused, x = fuser.fuse(layer), ones(4)
    if is_compiled:
        fused = torch.compile(lambda x, f=fused: f(x, shared), backend="eager", fullgraph=True)
    else:
        fused = functools.partial(fused, kind=shared)
    assert_exact(fused(x), layer(x, shared))
    for holder, name in [*((each, "value") for each in (*gains, shared)), (stack[0], "max_val")]:
        setattr(holder, name, 3)
        assert_exact(fused(x), layer(x, shared))


def test_an_attribute_of_an_argument_s_class_is_watched():
    kind, x = type("Shared", (), {"value": 2}), ones(4)
    fused = fuser.fuse(lambda x, owner: x * owner.__class__.value)
    for kind.value in (2, 3):
        assert_exact(fused(x, kind()), x * kind.value)


def test_the_elements_of_a_captured_array_are_watched():
    table = numpy.ones(2)
    fused, x = fuser.fuse(lambda x: x + table[0]), ones(4)
    for table[0] in (1, 2):
        assert_exact(fused(x), x + table[0])


def test_the_function_s_own_counter_causes_no_trace():
    count = 0

    @fuser.fuse
    def layer(x):
        nonlocal count
        count += 1
        return x + 1

    for _ in range(3):
        layer(ones(4))
    assert count == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x + w,
        lambda x, w: w * x,
        lambda x, w: x + w.T,
        lambda x, w: x * w.sum().item(),
        lambda x, w: x if w.any() else -x,
        lambda x, w: (x, w),
        lambda x, w: ops.add(x, w),
    ],
)
def test_a_captured_tensor_is_refused(use):
    w = ones(4, 4)
    with pytest.raises(DefinitionError, match="as an argument"):
        fuser.fuse(lambda x: use(x, w))(w)


# ---- The rest ----


def test_refusals():
    x = ones(4)
    with pytest.raises(DefinitionError, match=r"takes a function, not str.*arch="):
        fuser.fuse("sm_80")
    with pytest.raises(InputError, match="arch='sm_91' is not a target"):
        fuser.fuse(arch="sm_91")
    with pytest.raises(InputError, match="cannot take ndarray"):
        fuser.fuse(torch.add)(x, numpy.ones(4))
    with pytest.raises(DefinitionError, match="must take a tensor and return one"):
        fuser.fuse(lambda x: None)(x)
    with pytest.raises(DefinitionError, match="returns Settings"):
        fuser.fuse(lambda x: Settings(x))(x)
    with pytest.raises(DefinitionError, match=r"test_fuse.py:\d+: .*cumprod"):
        fuser.fuse(lambda x, gain: x.cumprod(0) * gain)(x, 2.0)
    with pytest.raises(ZeroDivisionError):
        fuser.fuse(lambda x, gain: x * (1 / gain))(x, 0.0)


@pytest.mark.parametrize(
    "kept, change", [([], list.append), ({"k": 1.0}, lambda d, x: d.update(k=x))]
)
def test_changing_an_argument_s_items_is_refused(kept, change):
    with pytest.raises(DefinitionError, match="cannot change the items of cache"):
        fuser.fuse(lambda x, cache: (change(cache, x), x * 2)[1])(meta(4), kept)


class Gains(dict):
    pass


@pytest.mark.parametrize("use", [bool, len, lambda d: d.get("gain"), lambda d: d == {}])
def test_the_built_in_methods_of_an_object_are_refused(use):
    with pytest.raises(DefinitionError, match="attributes of a Gains, but not"):
        fuser.fuse(lambda x, gains: x * 2 if use(gains) else x)(meta(4), Gains())


def test_objects_are_compared_only_where_the_answer_is_known():
    x, module = meta(4), torch.nn.ReLU()
    assert fuser.fuse(lambda x, a: (-x, a == a, a != "relu"))(x, module)[1:] == (True, True)
    with pytest.raises(DefinitionError, match="attributes of a ReLU, but not compare it"):
        fuser.fuse(lambda x, a, b: (-x, a == b))(x, module, torch.nn.ReLU())


def test_threads_share_one_trace():
    (fused, traces), inputs = counted(lambda x, gain: x * gain), ones(8, 4, 8)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fused, inputs, map(float, range(8))))
    for gain, (x, result) in enumerate(zip(inputs, results, strict=True)):
        assert_exact(result, x * gain)
    assert len(traces) == 1


def test_arguments_are_freed_without_the_collector():
    fused = fuser.fuse(lambda settings: settings.shift * settings.gain)
    gc.disable()
    try:
        for _ in ("cold", "warm"):
            x = ones(4)
            references = [weakref.ref(x), weakref.ref(fused(Settings(x)))]
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("fuser.frontend.fuse.eager._REMEMBERED_FORMS", 2)
    monkeypatch.setattr("fuser.frontend.fuse.eager._REMEMBERED_TRACES", 2)
    for numbers in ([1, 2, 3, 3, 1], [1.0, 2.0, 3.0, 3.0, 1.0]):
        fused, traces = counted(lambda x, number: x * int(number))
        for number in numbers:
            fused(meta(4), number)
        assert len(traces) == 4


@dataclasses.dataclass
class OtherGain:
    value: int = 5


def test_classes_with_their_own_equality_are_watched_under_torch_compile():
    state = types.SimpleNamespace(kind=OtherGain, held=Gain(), by_kind={Gain: 2, OtherGain: 3})

    def layer(x, handed):
        return x * (state.kind().value + state.held.value + state.by_kind[Gain] + handed().value)

    fused, x = fuser.fuse(layer), ones(4)
    compiled = torch.compile(lambda x: fused(x, OtherGain), backend="eager", fullgraph=True)
    for name, value in [("kind", OtherGain), ("kind", Gain), ("held", OtherGain())]:
        setattr(state, name, value)
        assert_exact(compiled(x), layer(x, OtherGain))


@pytest.mark.parametrize(
    "read", [lambda owner: owner.value, lambda owner: owner.__class__.value, lambda _: Rate.value]
)
def test_a_number_in_a_class_is_watched_under_torch_compile(read, monkeypatch):
    fused, x, owner = fuser.fuse(lambda x, owner: x * read(owner)), ones(4), Rate()
    compiled = torch.compile(lambda x: fused(x, owner), backend="eager", fullgraph=True)
    for value in (2, 3):
        monkeypatch.setattr(Rate, "value", value)
        assert_exact(compiled(x), x * value)
