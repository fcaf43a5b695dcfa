"""fuser.matmul and fuser.attention on DTensors: each rank computes its own shard, alone.

Dimensions get labels as in an einsum. Along each dimension of the mesh one label may be sharded,
and every operand that has it is cut alike. Whatever would need communication is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from fuser.errors import InputError

Labels = Sequence[Hashable]  # a batch dimension's is its place from the end of the batch

# What follows the batch and the heads in each of attention's operands.
_ATTENTION = {
    "query": ("queries", "depth"),
    "key": ("keys", "depth"),
    "value": ("keys", "width"),
    "attn_mask": ("queries", "keys"),
    "alibi_slopes": (),
    "sink_logits": (),
    "kv_lengths": (),  # which has no heads
}


def _labelled(tensor: torch.Tensor, last: Labels, end: int = 0) -> Labels:
    labels = [*range(end - tensor.ndim, end), *last]
    return labels[len(labels) - tensor.ndim :]


class _Sharding:
    def __init__(self, operands: dict[str, tuple[Any, Labels]]) -> None:
        self.operands = operands
        given = {name: x for name, (x, _) in operands.items() if isinstance(x, DTensor)}
        self.mesh = next(iter(given.values())).device_mesh
        self.labels: list[Hashable] = [None] * self.mesh.ndim  # what each mesh dimension shards
        self.sizes: dict[Hashable, int] = {}
        for tensor, labels in operands.values():
            for label, size in zip(labels, tensor.shape, strict=True):
                if self.sizes.get(label, 1) == 1:
                    self.sizes[label] = size
        for name, tensor in given.items():
            if tensor.device_mesh != self.mesh:
                raise InputError(f"{name} is on another device mesh than {next(iter(given))}.")
            for place, placement in enumerate(tensor.placements):
                if placement.is_replicate():
                    continue
                label = operands[name][1][placement.dim] if type(placement) is Shard else None
                fits = label is not None and self.labels[place] in (None, label)
                if not fits or not self.has(name, label):
                    raise self.refusal(name)
                self.labels[place] = label

    def refusal(self, name: str) -> InputError:
        return InputError(
            f"{name} is placed as {self.operands[name][0].placements}, which would need "
            "communication. Redistribute the operands to shard the same batch or heads."
        )

    def has(self, name: str, label: Hashable) -> bool:
        tensor, labels = self.operands[name]
        return label in labels and (tensor.shape[labels.index(label)] > 1 or self.sizes[label] == 1)

    def placements(self, labels: Labels, lacking: Placement) -> list[Placement]:
        return [
            Replicate() if x is None else Shard(labels.index(x)) if x in labels else lacking
            for x in self.labels
        ]

    def local(self, name: str) -> torch.Tensor:
        tensor, labels = self.operands[name]
        own = [label if self.has(name, label) else "broadcast" for label in labels]
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        tensor = tensor.redistribute(placements=self.placements(own, Replicate()))  # only cuts
        return tensor.to_local(grad_placements=self.placements(own, Partial()))

    def whole(self, local: torch.Tensor, labels: Labels) -> DTensor:
        shape = torch.Size([self.sizes[label] for label in labels])
        strides = torch.empty(shape, device="meta").stride()
        placements = self.placements(labels, Partial())
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=strides)


def sharded_matmul(matmul: Callable[..., Any], a: Any, b: Any, **options: Any) -> DTensor:
    rows, columns = ["rows"] * (a.ndim > 1), ["columns"] * (b.ndim > 1)
    sharding = _Sharding(
        {"a": (a, _labelled(a, [*rows, "depth"])), "b": (b, _labelled(b, ["depth", *columns]))}
    )
    if a.shape[-1] != b.shape[-1 - len(columns)]:
        raise InputError(f"a is {tuple(a.shape)} and b {tuple(b.shape)}: the inner sizes differ.")
    local = matmul(sharding.local("a"), sharding.local("b"), **options)
    return sharding.whole(local, _labelled(local, [*rows, *columns]))


def sharded_attention(
    attention: Callable[..., Any], tensors: dict[str, Any], score_mod: Any, mask_mod: Any
) -> Any:
    if "cu_seqlens_q" in tensors:
        raise InputError("Packed sequences cannot be DTensors. Pass each rank's to_local().")
    operands = {
        name: (x, _labelled(x, _ATTENTION[name], end=-(name == "kv_lengths")))
        for name, x in tensors.items()
    }
    sharding = _Sharding(operands)
    for name, (tensor, labels) in operands.items():
        shards = [p for p in getattr(tensor, "placements", ()) if isinstance(p, Shard)]
        if any(isinstance(labels[shard.dim], str) for shard in shards):
            raise sharding.refusal(name)
    _check_groups(sharding)
    results = attention(
        **{name: sharding.local(name) for name in operands},
        score_mod=score_mod and _with_whole_indices(score_mod, 1, sharding),
        mask_mod=mask_mod and _with_whole_indices(mask_mod, 0, sharding),
    )
    out, lse = results if isinstance(results, tuple) else (results, None)
    labels = _labelled(out, ("queries", "width"))
    out = sharding.whole(out, labels)
    return out if lse is None else (out, sharding.whole(lse, labels[:-1]))


def _check_groups(sharding: _Sharding) -> None:
    """Each rank must hold the key heads of its own query heads."""
    ranks = 1
    for place, label in enumerate(sharding.labels):
        ranks *= sharding.mesh.size(place) if label == -1 else 1
    for name in ("key", "value"):
        heads = sharding.operands[name][0].shape[-3] if sharding.has(name, -1) else None
        if heads and heads != sharding.sizes[-1] and heads % ranks:
            raise InputError(
                f"{name} has {heads} shared heads, which {ranks} ranks cannot split evenly. "
                "Shard the batch, or repeat the heads."
            )


def _with_whole_indices(mod: Callable[..., Any], first: int, sharding: _Sharding) -> Any:
    """The mod, given b and h as they are in the whole tensor and not in this rank's shard."""
    if -3 in sharding.sizes:
        raise InputError("With DTensors, a mod allows one batch dimension. Flatten the batch.")
    shape = [sharding.sizes.get(label, 1) for label in (-2, -1)]
    placements = sharding.placements((-2, -1), Replicate())
    _, (batch, head) = compute_local_shape_and_global_offset(shape, sharding.mesh, placements)

    def shifted(*given: Any) -> Any:
        b, h, i, j = given[first:]
        return mod(*given[:first], b + batch, h + head, i, j)

    return shifted
