"""A call whose arguments require gradients: two programs, joined by a node of torch's autograd.

Both are ordinary programs, so under a tracer each becomes one `fuser::program` in its graph.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import torch

from fuser.errors import DefinitionError, InputError
from fuser.ir.algebra.gradients.joints import (
    Joint,
    differentiated,
    unscheduled,
    with_early_gradients,
)
from fuser.ir.algebra.gradients.passes import (
    Backward,
    Saved,
    backward_of,
    forward_of,
    put_in_computing_order,
    saved_extents,
    unpadded,
)
from fuser.ir.algebra.gradients.scattering import add_in_fixed_point
from fuser.ir.graph.operations import is_scalar
from fuser.ir.graph.records import Graph, Node
from fuser.language.handles import Fusion, fusion_of, graph_of
from fuser.runtime.arguments import checked_shapes, symbol_values
from fuser.runtime.dispatch import autocast_inputs, dispatch_modes
from fuser.runtime.lowering import remember
from fuser.scheduler.keeping import joint_to_cut, values_to_keep

_REMEMBERED_CALLS = 256
_UNKNOWN_EXTENT = 256

Runner = Callable[..., Any]  # a program
Shape = Sequence[Any]


def requires_gradient(inputs: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in inputs:
            if getattr(x, "requires_grad", False):
                return True
    return False


def grad(fusion: Fusion, *inputs: Any) -> tuple[Fusion, Fusion]:
    """The forward and the backward pass as unscheduled fusions. See docs/gradients.md.

    Example arguments say which gradients are wanted, and the sizes by which to choose what is kept.
    """
    if not isinstance(fusion, Fusion) or not fusion.outputs:
        raise DefinitionError(f"fuser.grad takes a Fusion with outputs, not {fusion!r}.")
    graph = unscheduled(graph_of(fusion))
    shapes = checked_shapes(graph, inputs) if inputs else None
    floats = [
        n for n, x in enumerate(graph.inputs) if x.dtype.is_floating_point and not is_scalar(x)
    ]
    joint = differentiated(graph, _wanted(inputs) if inputs else floats)
    if not joint.wanted:
        raise DefinitionError("No input of the fusion takes a gradient.")
    saved = values_to_keep(joint, sizes_of(joint.graph, shapes))
    backward = backward_of(joint, saved, joint.seeds, takes_all=True)
    return fusion_of(forward_of(joint, saved)), fusion_of(_in_order(backward.graph))


def _in_order(graph: Graph) -> Graph:
    """With the same bits on every run, if torch is set to ask for that."""
    if torch.are_deterministic_algorithms_enabled():
        add_in_fixed_point(graph)
    return graph


def _wanted(inputs: Sequence[Any]) -> tuple[int, ...]:
    return tuple(place for place, x in enumerate(inputs) if getattr(x, "requires_grad", False))


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


@dataclass(eq=False)
class Passes:
    """A forward program, and a backward one for each set of outputs that turn out to be used."""

    joint: Joint
    saved: Saved
    forward: Runner
    compile: Callable[[Graph], Runner]
    places: list[int]  # among the forward's results: of the saved values, and then of the outputs
    _backwards: dict[Hashable, tuple[Backward, Runner | None]] = field(default_factory=dict)

    def backward(self, seeded: tuple[int, ...] | None = None) -> tuple[Backward, Any]:
        seeded = tuple(self.joint.seeds) if seeded is None else seeded
        key = seeded, torch.are_deterministic_algorithms_enabled()
        if key not in self._backwards:
            found = backward_of(self.joint, self.saved, seeded)
            program = self.compile(_in_order(found.graph)) if found.gradients else None
            self._backwards[key] = found, program
        return self._backwards[key]

    @cached_property
    def kept(self) -> list[int]:
        """The places, among the inputs and then the forward's results, that any backward reads."""
        graph, seeds = self.joint.graph, self.joint.seeds
        count = len(graph.inputs) - len(seeds) + len(graph.outputs) + len(self.saved)
        return [place for place in self.backward()[0].places if place < count]

    def kept_of(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        row = (*inputs, *[None] * len(self.saved), *outputs)
        return [row[place] for place in self.kept]


class Training:
    """The passes of one program. `as_is` is that program, which `is_fixed` if a user planned it."""

    def __init__(
        self, graph: Graph, as_is: Runner, is_fixed: bool, compile: Callable[[Graph], Runner]
    ) -> None:
        self.graph, self.as_is, self.is_fixed, self.compile = graph, as_is, is_fixed, compile
        self._joints: dict[tuple[int, ...], tuple[Joint, list[Joint]]] = {}
        self._passes: dict[Hashable, Passes] = {}
        self._calls: dict[Hashable, Passes] = {}
        self._lock = threading.RLock()

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if torch._C._is_any_autocast_enabled():
            inputs = autocast_inputs(self.graph, inputs)
        results = _Differentiable.apply(self.passes(inputs), *inputs)
        return results[0] if len(results) == 2 else results[:-1]

    def passes(self, inputs: Sequence[Any]) -> Passes:
        try:
            key: Hashable = tuple([
                (x.shape, x.requires_grad) if isinstance(x, torch.Tensor) else type(x) is int and x
                for x in inputs
            ]), torch.are_deterministic_algorithms_enabled()  # fmt: skip
            return self._calls[key]
        except KeyError:
            with self._lock:
                return remember(self._calls, key, self._choose(inputs), _REMEMBERED_CALLS)
        except (TypeError, RuntimeError):  # a tracer's symbols have no hash
            with self._lock:
                return self._choose(inputs)

    def backward_call(self, inputs: Sequence[Any]) -> tuple[Any, list[Any], int]:
        """The backward program, tensors to call it with, and the bytes that are kept for it."""
        inputs = autocast_inputs(self.graph, inputs)
        passes = self.passes(inputs)
        backward, program = passes.backward()
        if program is None:
            raise InputError("No output depends on an argument that requires a gradient.")
        graph, flat = passes.joint.graph, unpadded(passes.joint)
        sizes = symbol_values(graph, shapes_of(inputs))
        device = next(x.device for x in inputs if isinstance(x, torch.Tensor))

        def empty(tensor: Node, dtype: torch.dtype) -> torch.Tensor:
            shape = [extent.evaluate(sizes) for extent in saved_extents(tensor, flat.get(tensor))]
            return torch.empty(shape, dtype=dtype, device=device)

        saved = [empty(*each) for each in passes.saved.items()]
        outputs, seeds = (
            [empty(x, x.dtype) for x in xs] for xs in (graph.outputs, passes.joint.seeds.values())
        )
        row = dict(enumerate([*inputs, *saved, *outputs, *seeds]))
        arguments = backward_arguments(backward, row, shapes_of(inputs))
        return program, arguments, sum(x.nbytes for x in saved)

    def _choose(self, inputs: Sequence[Any]) -> Passes:
        shapes = checked_shapes(self.graph, inputs)
        wanted = _wanted(inputs)
        if wanted not in self._joints:
            joint = differentiated(unscheduled(self.graph), wanted)
            self._joints[wanted] = joint, with_early_gradients(joint) if joint.gradients else []
        joint, early = self._joints[wanted]
        sizes = sizes_of(joint.graph, shapes)
        joint = joint if self.is_fixed else joint_to_cut(joint, early, sizes)
        saved = {} if self.is_fixed else values_to_keep(joint, sizes)
        key = wanted, torch.are_deterministic_algorithms_enabled(), *saved.items()
        if key not in self._passes:
            graph = forward_of(joint, saved)
            places = put_in_computing_order(graph, len(saved))
            forward = self.compile(_in_order(graph)) if saved else self.as_is
            self._passes[key] = Passes(joint, saved, forward, self.compile, places)
        return self._passes[key]


def sizes_of(graph: Graph, shapes: Sequence[Shape] | None) -> Mapping[str, int]:
    """Each symbol's value; of a tracer's, the one in its example, which adds no guard."""

    def known(size: Any) -> int:
        hint = size.node.hint if isinstance(size, torch.SymInt) else size
        return _UNKNOWN_EXTENT if hint is None else max(int(hint), 1)

    return {
        symbol.name: known(shapes and shapes[place][dim])
        for symbol, (place, dim) in graph.symbols.items()
    }


def backward_arguments(backward: Backward, row: Mapping[int, Any], shapes: Sequence[Shape]) -> list:
    extents = [shapes[place][dim] for place, dim in backward.extents]
    return [*[row[place] for place in backward.places], *extents]


def shapes_of(inputs: Sequence[Any]) -> list[Shape]:
    return [x.shape if isinstance(x, torch.Tensor) else (x,) for x in inputs]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Passes, *inputs: Any) -> Any:
        results = as_tuple(passes.forward(*inputs))
        results = tuple([results[place] for place in passes.places])
        row = (*inputs, *results)
        kept = [row[place] for place in passes.kept]
        # An empty result leads back to every input, even to those that are not kept themselves.
        anchor = results[0].new_empty(0, dtype=torch.float32)
        context.save_for_backward(
            *[x if isinstance(x, torch.Tensor) else None for x in kept], anchor
        )
        context.numbers = [None if isinstance(x, torch.Tensor) else x for x in kept]
        context.passes, context.shapes, context.count = passes, shapes_of(inputs), len(row)
        context.set_materialize_grads(False)
        return *results[len(passes.saved) :], anchor

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> Any:
        passes: Passes = context.passes
        *tensors, anchor = context.saved_tensors
        kept = zip(passes.kept, tensors, context.numbers, strict=True)
        row = {place: number if tensor is None else tensor for place, tensor, number in kept}
        seeds = [given[place] for place in passes.joint.seeds]
        row.update(enumerate(seeds, context.count))
        seeded = tuple([place for place in passes.joint.seeds if given[place] is not None])
        backward, program = passes.backward(seeded)
        found: dict[int, torch.Tensor] = {}
        if program:
            arguments = backward_arguments(backward, row, context.shapes)
            if torch.is_grad_enabled():  # as under create_graph
                results = _Last.apply(program, anchor, *arguments)
            elif dispatch_modes():
                # A view that Inductor keeps misses changes in place, so make it keep the base.
                bases = [x._base for x in tensors if x is not None and type(x._base) is type(x)]
                results = program._as_operator(arguments, bases)
            else:
                results = program(*arguments)
            found.update(zip(backward.gradients, as_tuple(results), strict=True))
        if len(found) < len(passes.joint.wanted) and seeded:
            example = next(seed for seed in seeds if seed is not None)
            for place in set(passes.joint.wanted).difference(found):
                dtype = passes.joint.graph.inputs[place].dtype
                found[place] = example.new_zeros(context.shapes[place], dtype=dtype)
        return None, *[found.get(place) for place in range(len(context.shapes))]


class _Last(torch.autograd.Function):
    """Keeps a backward pass in autograd's graph, so that a second derivative is an error."""

    @staticmethod
    def forward(context: Any, program: Runner, anchor: torch.Tensor, *arguments: Any) -> Any:
        return program(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise InputError(
            "fuser gives first derivatives only. For a gradient of a gradient, write that part of "
            "the model in plain torch."
        )
