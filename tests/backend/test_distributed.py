"""Two gloo processes on the loopback interface, with CPU tensors."""

import copy
import datetime
import os

import pytest
import support
import torch
from torch import distributed, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fuser


def integers(*shape):
    return support.integers(*shape, device="cpu", limit=2)


def check_attention(mesh):
    q, k, v = (support.random(2, heads, 20, 16, device="cpu") for heads in (4, 2, 2))
    sinks, gains = support.random(4, device="cpu"), torch.tensor([1.0, 0.5])
    for dim in (0, 1):
        sharded = [distribute_tensor(x, mesh, [Shard(dim)]) for x in (q, k, v)]
        with CommDebugMode() as traffic:
            out = fuser.attention(
                *sharded,
                enable_gqa=True,
                sink_logits=sinks,
                key_scale=0.5,
                value_scale=gains,
                mask_mod=lambda b, h, i, j: j <= i + b + 2 * h,
            )
        assert (traffic.get_total_counts(), out.placements) == (0, (Shard(dim),))
        b, h, i, j = torch.meshgrid(*map(torch.arange, (2, 4, 20, 20)), indexing="ij")
        keys, values = (x.float().repeat_interleave(2, 1) for x in (k, v * gains.view(2, 1, 1)))
        s = (q.float() @ keys.mT / 8).masked_fill(j > i + b + 2 * h, -torch.inf)
        p = torch.cat([s, sinks.view(4, 1, 1).expand(2, 4, 20, 1)], -1).softmax(-1)
        torch.testing.assert_close(
            out.full_tensor(), (p[..., :-1] @ values).half(), atol=2e-3, rtol=2e-3
        )

    by_length = distribute_tensor(q, mesh, [Shard(2)])
    with pytest.raises(fuser.InputError, match=r"query is placed as .* would need communication"):
        fuser.attention(by_length, q, q)
    by_batch, by_head = (distribute_tensor(q, mesh, [Shard(dim)]) for dim in (0, 1))
    with pytest.raises(fuser.InputError, match=r"key is placed as .* the same batch or heads"):
        fuser.attention(by_batch, by_head, by_head)
    six, three = (distribute_tensor(integers(1, n, 4, 16), mesh, [Shard(1)]) for n in (6, 3))
    with pytest.raises(fuser.InputError, match="3 shared heads, which 2 ranks cannot split"):
        fuser.attention(six, three, three, enable_gqa=True)


def check_matmul(mesh):
    a, b = integers(33, 16), integers(16, 24)
    fuser.matmul(a, b)  # the warm path must not take a DTensor for a plain tensor
    rows = distribute_tensor(a, mesh, [Shard(0)])
    shared = distribute_tensor(b, mesh, [Replicate()])
    with CommDebugMode() as traffic:
        c = fuser.matmul(rows, shared)
    assert (traffic.get_total_counts(), c.placements) == (0, (Shard(0),))
    support.assert_exact(c.full_tensor(), a @ b)
    fuser.matmul(rows, shared.requires_grad_()).backward(c)
    support.assert_exact(shared.grad.full_tensor(), a.T @ (a @ b))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(integers(16, 24))

    def forward(self, x):
        return fuser.matmul(x, self.weight)


def check_ddp():
    x, seed, model = integers(2, 17, 16), integers(2, 17, 24), Layer()
    parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    rank = distributed.get_rank()
    parallel(x[rank]).backward(seed[rank])
    support.assert_exact(parallel.module.weight.grad, (x.mT @ seed).mean(0))


def on_each_rank(rank, rendezvous):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "FUSER_ARCH": "sm_80"}
    patience = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", rendezvous, patience, world_size=2, rank=rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_attention(mesh)
    check_matmul(mesh)
    check_ddp()
    distributed.destroy_process_group()


def test_shards_need_no_communication_and_ddp_averages_gradients(tmp_path):
    multiprocessing.spawn(on_each_rank, (f"file://{tmp_path / 'rendezvous'}",), nprocs=2)
