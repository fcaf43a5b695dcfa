"""Attention's backward pass: which fusions run, and how their results become the gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from fuser.frontend.attention.arguments import arguments_of, forms_of, line_up
from fuser.frontend.attention.definition import Argument
from fuser.frontend.attention.gradients import (
    LOG2_E,
    Gradients,
    log_of_excess,
    of_sinks,
    row_values,
)
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.attention.packed import Slots
from fuser.frontend.batches import Shape
from fuser.frontend.sums import summed_to
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile

_WIDEST_PAIR = 128  # the head size up to which registers hold both dK and dV


def attention_backward(
    tensors: Tensors,
    options: Options,
    wanted: Sequence[str],
    results: tuple[torch.Tensor, torch.Tensor],
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> list[torch.Tensor]:
    """The contiguous gradient of each wanted operand, given the output and the LSE."""
    out, lse = results
    backward = _Backward(tensors | {"out": out, "grad_out": grad_out}, options, lse, grad_lse)
    size = tensors["query"].shape[-1]
    is_paired = {"key", "value"} <= {*wanted} and size == out.shape[-1] <= _WIDEST_PAIR
    pair = backward.of_main("key", "value") if is_paired else {}
    return [pair[name] if name in pair else backward.of(name) for name in wanted]


class _PackedGradients(Gradients, Slots):
    pass


class _Backward:
    def __init__(
        self, tensors: Tensors, options: Options, lse: torch.Tensor, grad_lse: torch.Tensor | None
    ) -> None:
        call = line_up(forms_of(tensors), options)
        arguments = arguments_of(call.sources, tensors)
        self.tensors, self.scores, self.lse = tensors, call.scores, lse
        self.arguments = {a: x for a, x in arguments.items() if a.name != "out"}
        given = {argument.name: x for argument, x in arguments.items()}
        has_bias = "attn_mask" in given and given["attn_mask"].dtype is not torch.bool
        self.variant = call.variant._replace(is_biased=has_bias or bool(call.variant.score_mod))
        self.arch, self.is_packed = call.variant.arch, "cu_seqlens_q" in given

        out, unit = given["out"], 1.0 if self.variant.is_biased else LOG2_E
        *rows, size = out.shape
        of_rows = [x.reshape(rows) for x in (lse, grad_lse) if x is not None]
        program = row_values(out.ndim, size, out.dtype, grad_lse is not None, unit, self.arch)
        self.delta, shift = program(out, given["grad_out"], *of_rows)
        self.add_row_value("delta", self.delta)
        self.add_row_value("shift", shift)
        if self.variant.is_biased:
            sinks = [given["sink_logits"].expand(rows)] if "sink_logits" in given else []
            excess = self.run("excess")[0].view(rows)
            program = log_of_excess(len(rows), sinks[0].dtype if sinks else None, self.arch)
            self.add_row_value("log_excess", program(excess, *([shift, *sinks] if sinks else [])))

    def add_row_value(self, name: str, values: torch.Tensor) -> None:
        column = Argument(name, values.dtype, (None,) * values.ndim + (1,))
        self.arguments[column] = values[..., None]

    def run(self, *results: str) -> Sequence[torch.Tensor]:
        definition = _PackedGradients if self.is_packed else Gradients
        found = definition.run(self.variant._replace(results=results), self.arguments)
        return found if len(results) > 1 else [found]

    def of(self, name: str) -> torch.Tensor:
        if name in ("query", "key", "value"):
            return self.of_main(name)[name]
        operand, (*batch, heads, queries, _) = self.tensors[name], (1, 1, *self.scores)
        if name == "sink_logits":
            rows = (x.view(math.prod(batch), heads, queries) for x in (self.lse, self.delta))
            found = of_sinks(operand.dtype, self.arch)(*rows, operand.expand(heads))
            return summed_to(found, operand.shape, operand.dtype, self.arch)
        if name == "attn_mask":
            self.restore_extents(operand)
        (found,) = self.run(name)
        if name.startswith("score_mod"):
            return self.of_table(name, found)
        shape = (*operand.shape, 1, 1) if name == "alibi_slopes" else operand.shape
        return self.summed(found, shape, operand.dtype).view(operand.shape)

    def restore_extents(self, mask: torch.Tensor) -> None:
        """An expanded mask was lined up with one row or column, but each has its own gradient."""
        argument = next(each for each in self.arguments if each.name == "attn_mask")
        collapsed = self.arguments.pop(argument)
        whole = collapsed.expand(*collapsed.shape[:-2], *(1, 1, *mask.shape)[-2:])
        pattern = tuple(1 if size == 1 else None for size in whole.shape)
        self.arguments[argument._replace(shape=pattern)] = whole

    def summed(self, found: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Of a bias that broadcasts from `shape` to the scores."""
        queries, keys = found.shape[-2:]
        if found.ndim == self.delta.ndim:  # the kernel has summed along one side already
            is_by_key = (1, *shape)[-1] != 1
            queries, keys = (1, found.shape[-1]) if is_by_key else (found.shape[-1], 1)
        return summed_to(found.view(*self.scores[:-2], queries, keys), shape, dtype, self.arch)

    def of_main(self, *names: str) -> Tensors:
        gradients = {}
        for name, found in zip(names, self.run(*names), strict=True):
            operand = self.tensors[name]
            axis = -2 if self.is_packed else -3  # of the heads
            whole = (*self.scores[:-2], *operand.shape[-2:]) if axis == -3 else found.shape
            shape: Shape = (1, *operand.shape)
            if len(whole) > 2 and shape[axis] not in (1, whole[axis]):  # each serves a group
                groups, rest = whole[axis] // shape[axis], shape[axis + 1 :]
                whole = (*whole[:axis], shape[axis], groups, *rest)
                shape = (*shape[: axis + 1], 1, *rest)
            found = summed_to(found.view(whole), shape, operand.dtype, self.arch)
            gradients[name] = found.view(operand.shape)
        return gradients

    def of_table(self, name: str, found: torch.Tensor) -> torch.Tensor:
        """Of a tensor that score_mod indexes by some of b, h, i and j. It may be larger."""
        table, trace = self.tensors[name], self.variant.score_mod
        assert trace is not None
        axes = trace.plain_indices(int(name.rpartition("_")[2]))
        *batch, heads, queries, keys = (1, 1, *self.scores)
        if not axes:
            return self.summed(found, (), table.dtype).to(table.device)
        kept = [size if axis in axes else 1 for axis, size in enumerate((0, heads, queries, keys))]
        shape = (*(batch if 0 in axes else [1]), *kept[1:])
        found = self.summed(found, shape, torch.float32).view(math.prod(shape[:-3]), *kept[1:])
        read = found.as_strided([found.shape[a] for a in axes], [found.stride(a) for a in axes])
        return _padding(table.ndim, table.dtype, self.arch)(read, table)


@functools.cache
def _padding(rank: int, dtype: torch.dtype, arch: str | None) -> Program:
    """Gives its first argument with zeros after it, in the shape and type of the second."""
    fusion = Fusion("attention_grad_table")
    read = fusion.input([None] * rank, torch.float32, "read")
    table = fusion.input([None] * rank, dtype, "table")
    padded = ops.gather(read, [ops.iota(table, axis) for axis in range(rank)])
    fusion.output(ops.cast(padded, dtype).named("grad_table"))
    return compile(fusion, arch=arch)
