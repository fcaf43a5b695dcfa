"""Attention's backward pass: which fusions run, and how their results become the gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from fuser.frontend.attention import packed
from fuser.frontend.attention.arguments import forms_of, line_up
from fuser.frontend.attention.definition import Parameter, counting, program_of
from fuser.frontend.attention.gradients import Gradients, deltas, finding_peaks, of_sinks
from fuser.frontend.attention.options import Options, Tensors
from fuser.frontend.batches import pattern_of, with_rank
from fuser.frontend.sums import summed_to
from fuser.language import ops
from fuser.language.handles import Fusion
from fuser.runtime.program import Program, compile

_WIDEST_PAIR = 128  # the head size up to which registers hold both dK and dV
_B, _H, _I, _J = range(4)  # the indices that a mod is given


def attention_backward(
    tensors: Tensors, rows: Tensors, options: Options, wanted: Sequence[str]
) -> list[torch.Tensor]:
    """The contiguous gradient of each wanted operand.

    `tensors` has "out" and "grad_out" besides the operands. `rows` has the forward pass's
    `row_results`, and perhaps "grad_lse".
    """
    backward = _Backward(tensors, rows, options)
    fits_together = tensors["key"].shape[-1] == tensors["value"].shape[-1] <= _WIDEST_PAIR
    is_paired = "key" in wanted and "value" in wanted and fits_together
    pair = backward.of_factors("key", "value") if is_paired else {}
    return [pair[name] if name in pair else backward.of(name) for name in wanted]


class _Backward:
    def __init__(self, tensors: Tensors, rows: Tensors, options: Options) -> None:
        self.call = call = line_up(forms_of(tensors), options)
        self.tensors, self.rows, self.arch = tensors, rows, options.arch
        self.arguments = call.arguments(tensors)
        self.parameters = {parameter.name: parameter for parameter in call.variant.parameters}

        out, grad_out = self.arguments["out"], self.arguments["grad_out"]
        *shape, size = out.shape
        of_rows = [rows[name].reshape(shape) for name in ("lse", "grad_lse") if name in rows]
        program = deltas(out.ndim, size, out.dtype, "grad_lse" in rows, self.arch)
        self.delta = program(out, grad_out, *of_rows)
        columns = {"delta": self.delta, "peak": rows["peak"], "log_sum": rows["log_sum"]}
        for name, values in columns.items():
            self.parameters[name] = Parameter(name, torch.float32, (*[None] * len(shape), 1))
            self.arguments[name] = values.reshape(*shape, 1)
        # Beside these, the branch that saves a subtraction would cost registers that are not there.
        if not (call.variant.score_mod or {"attn_mask", "seed"} & self.parameters.keys()):
            self.count_peaks(rows["peak"].reshape(shape))

    def count_peaks(self, peak: torch.Tensor) -> None:
        heads, peaks = peak.shape[:-1], finding_peaks(peak.ndim, self.arch)(peak)
        self.parameters["peaks"] = Parameter("peaks", torch.float32, (*[None] * len(heads), 1, 1))
        self.arguments["peaks"] = peaks.view(*heads, 1, 1)

    def run(self, *names: str) -> Sequence[torch.Tensor]:
        parameters = tuple(self.parameters.values())
        variant = self.call.variant._replace(parameters=parameters, gradients=names)
        definition = packed.PackedGradients if self.call.is_packed else Gradients
        found = program_of(definition, variant)(*self.arguments.values())
        return found if len(names) > 1 else [found]

    def of(self, name: str) -> torch.Tensor:
        match name:
            case "query" | "key" | "value":
                return self.of_factors(name)[name]
            case "sink_logits":
                return self.of_sinks()
            case "attn_mask":
                self.restore_extents_of_mask()
                return self.of_bias(name, self.tensors[name].shape)
            case "alibi_slopes":
                return self.of_bias(name, (*self.tensors[name].shape, 1, 1))
        return self.of_table(name)

    def of_factors(self, *names: str) -> Tensors:
        found = zip(names, self.run(*names), strict=True)
        return {name: self.summed_over_sharers(x, self.tensors[name]) for name, x in found}

    def summed_over_sharers(self, found: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
        """Every head and batch entry that read the operand has given a gradient of its own."""
        if self.call.is_packed:
            whole, axis = tuple(found.flatten(1, -2).shape), -2
        else:
            whole, axis = with_rank((*self.call.scores[:-2], *operand.shape[-2:]), 3), -3
        own = with_rank(operand.shape, 3)
        if own[axis] not in (1, whole[axis]):  # each of its heads serves a group
            heads, after = own[axis], own[axis + 1 :]
            whole = (*whole[:axis], heads, whole[axis] // heads, *after)
            own = (*own[:axis], heads, 1, *after)
        return summed_to(found.view(whole), own, operand.dtype, self.arch).view(operand.shape)

    def of_sinks(self) -> torch.Tensor:
        *batch, heads, queries, _ = with_rank(self.call.scores, 3)
        shape = math.prod(batch), heads, queries
        found = of_sinks(self.arch)(self.rows["sink_share"].reshape(shape), self.delta.view(shape))
        sinks = self.tensors["sink_logits"]
        return summed_to(found, sinks.shape, sinks.dtype, self.arch)

    def restore_extents_of_mask(self) -> None:
        """An expanded mask was lined up with one row or column, but each has its own gradient."""
        collapsed = self.arguments["attn_mask"]
        matrix = with_rank(self.tensors["attn_mask"].shape, 2)[-2:]
        self.arguments["attn_mask"] = whole = collapsed.expand(*collapsed.shape[:-2], *matrix)
        self.parameters["attn_mask"] = Parameter("attn_mask", whole.dtype, pattern_of(whole.shape))

    def of_bias(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        operand = self.tensors[name]
        return self.summed_bias(name, shape, operand.dtype).view(operand.shape)

    def summed_bias(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """The gradient of something that broadcasts from `shape` to the scores."""
        (found,) = self.run(name)
        if found.ndim > self.delta.ndim:
            matrix = tuple(found.shape[-2:])
        elif with_rank(shape, 1)[-1] == 1:  # the kernel has summed over the keys
            matrix = found.shape[-1], 1
        else:  # or over the queries
            matrix = 1, found.shape[-1]
        return summed_to(found.view(*self.call.scores[:-2], *matrix), shape, dtype, self.arch)

    def of_table(self, name: str) -> torch.Tensor:
        """Of a tensor that score_mod indexes by some of b, h, i and j. It may be larger."""
        table, trace = self.tensors[name], self.call.variant.score_mod
        assert trace is not None
        indices = trace.plain_indices(int(name.removeprefix("score_mod_")))
        if not indices:
            return self.summed_bias(name, (), table.dtype).to(table.device)
        *batch, heads, queries, keys = with_rank(self.call.scores, 3)
        extents = {_H: heads, _I: queries, _J: keys}
        batch = batch if _B in indices else []
        kept = [extent if index in indices else 1 for index, extent in extents.items()]
        found = self.summed_bias(name, (*batch, *kept), torch.float32).view(math.prod(batch), *kept)
        sizes, strides = [found.shape[n] for n in indices], [found.stride(n) for n in indices]
        pad = _padding(table.ndim, table.dtype, self.arch)
        return pad(found.as_strided(sizes, strides), *table.shape)


@functools.cache
def _padding(rank: int, dtype: torch.dtype, arch: str | None) -> Program:
    """Gives a tensor with zeros after it, up to the extents that follow it."""
    fusion = Fusion("attention_grad_table")
    read = fusion.input([None] * rank, torch.float32, "read")
    indices = [
        ops.broadcast(counting(fusion, f"extent_{axis}"), [dim != axis for dim in range(rank)])
        for axis in range(rank)
    ]
    fusion.output(ops.cast(ops.gather(read, indices), dtype).named("grad_table"))
    return compile(fusion, arch=arch)
