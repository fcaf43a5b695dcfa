"""fuser.matmul and fuser.attention on DTensors: each rank computes its own shard, alone.

Dimensions get labels as in an einsum. Along each dimension of the mesh one label may be sharded,
and every operand that has it is cut alike. Whatever would need communication is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from fuser.errors import InputError

Labels = Sequence[Hashable]  # a batch dimension's is its place from the end of the batch
_BATCH, _HEADS = -2, -1  # to a matmul, heads are the last dimension of its batch

# What follows the batch and the heads in each of attention's operands.
_AFTER_THE_HEADS = {
    "query": ("queries", "depth"),
    "key": ("keys", "depth"),
    "value": ("keys", "width"),
    "attn_mask": ("queries", "keys"),
    **dict.fromkeys(("alibi_slopes", "sink_logits", "key_scale", "value_scale"), ()),
}


def _labelled(tensor: torch.Tensor, last: Labels, batch_end: int = 0) -> Labels:
    labels = [*range(batch_end - tensor.ndim, batch_end), *last]
    return labels[len(labels) - tensor.ndim :]


class _Shards:
    def __init__(self, operands: dict[str, Any], labels: dict[str, Labels]) -> None:
        self.operands, self.labels = operands, labels
        self.sizes: dict[Hashable, int] = {}
        for name, tensor in operands.items():
            for label, size in zip(labels[name], tensor.shape, strict=True):
                if self.sizes.get(label, 1) == 1:
                    self.sizes[label] = size
        distributed = [name for name, x in operands.items() if isinstance(x, DTensor)]
        self.mesh = operands[distributed[0]].device_mesh
        self.sharded: list[Hashable] = [None] * self.mesh.ndim  # a label for each mesh dimension
        for name in distributed:
            if operands[name].device_mesh != self.mesh:
                raise InputError(f"{name} is on another device mesh than {distributed[0]}.")
            self._note_placements(name)

    def _note_placements(self, name: str) -> None:
        for place, placement in enumerate(self.operands[name].placements):
            if placement.is_replicate():
                continue
            if type(placement) is not Shard:
                raise self._refusal(name)
            label = self.labels[name][placement.dim]
            if self.sharded[place] not in (None, label) or not self._has(name, label):
                raise self._refusal(name)
            self.sharded[place] = label

    def _refusal(self, name: str) -> InputError:
        return InputError(
            f"{name} is placed as {self.operands[name].placements}, which would need "
            "communication. Redistribute the operands to shard the same batch or heads."
        )

    def _has(self, name: str, label: Hashable) -> bool:
        """Whether the operand has this dimension, and is not broadcast along it."""
        if label not in self.labels[name]:
            return False
        size = self.operands[name].shape[self.labels[name].index(label)]
        return size > 1 or self.sizes[label] == 1

    def _placements(self, labels: Labels, if_lacking: Placement) -> list[Placement]:
        def placement(label: Hashable) -> Placement:
            if label is None:
                return Replicate()
            return Shard(labels.index(label)) if label in labels else if_lacking

        return [placement(label) for label in self.sharded]

    def local_operands(self) -> dict[str, Any]:
        return {name: self._local(name) for name in self.operands}

    def _local(self, name: str) -> torch.Tensor:
        tensor = self.operands[name]
        own = [label if self._has(name, label) else "broadcast" for label in self.labels[name]]
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        tensor = tensor.redistribute(placements=self._placements(own, Replicate()))  # only cuts
        return tensor.to_local(grad_placements=self._placements(own, Partial()))

    def _whole(self, local: torch.Tensor, last: Labels) -> DTensor:
        labels = _labelled(local, last)
        shape = torch.Size([self.sizes[label] for label in labels])
        strides = torch.empty(shape, device="meta").stride()
        placements = self._placements(labels, Partial())
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=strides)


class MatmulShards(_Shards):
    def __init__(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self.rows = ["rows"] if a.ndim > 1 else []
        self.columns = ["columns"] if b.ndim > 1 else []
        of_a, of_b = _labelled(a, [*self.rows, "depth"]), _labelled(b, ["depth", *self.columns])
        super().__init__({"a": a, "b": b}, {"a": of_a, "b": of_b})
        if a.shape[-1] != b.shape[of_b.index("depth")]:
            raise InputError(
                f"a is {tuple(a.shape)} and b {tuple(b.shape)}: the inner sizes differ."
            )

    def joined(self, local: torch.Tensor) -> DTensor:
        return self._whole(local, [*self.rows, *self.columns])


class AttentionShards(_Shards):
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        if "cu_seqlens_q" in tensors:
            raise InputError("Packed sequences cannot be DTensors. Pass each rank's to_local().")
        if "page_table" in tensors:
            raise InputError("Paged keys cannot be DTensors. Pass each rank's to_local().")
        labels = {
            name: _labelled(x, (), batch_end=_HEADS)
            if name == "kv_lengths"
            else _labelled(x, _AFTER_THE_HEADS[name])
            for name, x in tensors.items()
        }
        super().__init__(tensors, labels)
        for name, tensor in tensors.items():
            for placement in getattr(tensor, "placements", ()):
                if isinstance(placement, Shard) and isinstance(labels[name][placement.dim], str):
                    raise self._refusal(name)
        self._check_groups()

    def _check_groups(self) -> None:
        """Each rank must hold the key heads of its own query heads."""
        places = [place for place, label in enumerate(self.sharded) if label == _HEADS]
        ranks = math.prod([self.mesh.size(place) for place in places])
        for name in ("key", "value"):
            if not self._has(name, _HEADS):
                continue
            heads = self.operands[name].shape[-3]
            if heads != self.sizes[_HEADS] and heads % ranks:
                raise InputError(
                    f"{name} has {heads} shared heads, which {ranks} ranks cannot split evenly. "
                    "Shard the batch, or repeat the heads."
                )

    def with_whole_indices(self, mod: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The mod, given b and h as they are in the whole tensor and not in this rank's shard."""
        if mod is None:
            return None
        if _BATCH - 1 in self.sizes:
            raise InputError("With DTensors, a mod allows one batch dimension. Flatten the batch.")
        shape = [self.sizes.get(label, 1) for label in (_BATCH, _HEADS)]
        placements = self._placements((_BATCH, _HEADS), Replicate())
        _, (batch, head) = compute_local_shape_and_global_offset(shape, self.mesh, placements)

        def shifted(*given: Any) -> Any:
            *score, b, h, i, j = given
            return mod(*score, b + batch, h + head, i, j)

        return shifted

    def joined(self, local: Any) -> Any:
        """Of the output, or of the output and the LSE."""
        if isinstance(local, tuple):
            out, lse = local
            return self.joined(out), self._whole(lse, ["queries"])
        return self._whole(local, ["queries", "width"])
