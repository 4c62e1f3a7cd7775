"""Ring attention and DTensors, on four local ranks and on two pairs of them."""

import datetime
import multiprocessing
import sys

import pytest
import torch
import torch.distributed as dist
from batches import visible_reference
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import heedful
from heedful.distributed import causal_attention, positions, shard, unshard

RANKS = 4


def check_ring(group):
    # Lengths that do not divide, a cached prefix, and ranks that hold nothing.
    for tokens, keys, dtype in [
        (301, 301, torch.float32),
        (40, 157, torch.bfloat16),
        (1, 3, torch.float32),
    ]:
        q, k, v = (torch.randn(x).to(dtype) for x in [(tokens, 4, 16), (keys, 2, 16), (keys, 2, 8)])
        out = causal_attention(*(shard(x, group) for x in (q, k, v)), group=group)
        visible = torch.ones(tokens, keys, dtype=torch.bool).tril(keys - tokens)
        expected = visible_reference(q, k, v, visible).to(dtype)
        tolerance = {"rtol": 3e-2, "atol": 1e-2} if dtype == torch.bfloat16 else {}
        torch.testing.assert_close(unshard(out, group), expected, **tolerance)

    own_scores = int((positions(800, group) + 1).sum())
    assert own_scores * dist.get_world_size(group) == 800 * 801 // 2
    uneven = torch.ones(1 + 5 * dist.get_rank(group), 2, 16)
    with pytest.raises(ValueError, match="but shard gives them"):
        causal_attention(uneven, uneven, uneven, group=group)


def check_dtensors(mesh):
    for kv_heads, mask_shape, placements, result in [
        (2, (3, 1, 5, 9), [Shard(0), Shard(1)], [Shard(0), Shard(1)]),
        (1, (6, 5, 9), [Replicate(), Shard(1)], [Replicate(), Shard(1)]),
        # Halving six heads would part a group from its key head.
        (3, (5, 9), [Shard(2), Shard(1)], [Replicate(), Replicate()]),
    ]:
        whole = [torch.randn(3, *x, 16).requires_grad_() for x in [(6, 5), *[(kv_heads, 9)] * 2]]
        parts, mask = (
            [distribute_tensor(x, mesh, placements) for x in whole],
            torch.randn(mask_shape),
        )
        out = heedful.scaled_dot_product_attention(*parts, mask, enable_gqa=True)
        expected = torch_sdpa(*whole, mask, enable_gqa=True)
        assert list(out.placements) == result
        torch.testing.assert_close(out.full_tensor(), expected)
        ours = torch.autograd.grad(out.full_tensor().square().sum(), parts)
        theirs = torch.autograd.grad(expected.square().sum(), whole)
        torch.testing.assert_close(
            [x.full_tensor() for x in ours], list(theirs), rtol=1e-4, atol=1e-4
        )


def one_rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", patience, RANKS, rank)
    mesh = init_device_mesh("cpu", (2, 2))
    check_ring(None)
    check_ring(mesh.get_group(0))
    check_dtensors(mesh)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_together_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # PyTorch is then imported once, and not by each rank.
    multiprocessing.set_forkserver_preload(["heedful.distributed", "torch.distributed.tensor"])
    torch.multiprocessing.start_processes(
        one_rank, [tmp_path / "store"], RANKS, start_method="forkserver"
    )
