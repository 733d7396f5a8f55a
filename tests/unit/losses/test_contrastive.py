import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from relood import UserError
from relood.losses import Contrastive


@pytest.mark.parametrize("groups", [[0, 1, 2, 0, 1, 2], [0, 0, 1, 0, 0, 1]], ids=["nt_xent", "supcon"])
def test_contrastive_matches_formula(groups):
    embeddings = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    expected = 0
    for anchor in range(6):
        odds = [math.exp(torch.cosine_similarity(embeddings[anchor], other, dim=0) / 0.2) for other in embeddings]
        denominator = sum(odds) - odds[anchor]
        positives = [index for index in range(6) if index != anchor and groups[index] == groups[anchor]]
        expected -= sum(math.log(odds[index] / denominator) for index in positives) / len(positives) / 6
    assert Contrastive(0.2)(embeddings, torch.tensor(groups)).item() == pytest.approx(expected, rel=1e-5)


def test_contrastive_rejects_zero_temperature():
    with pytest.raises(UserError, match=r"`temperature`.*got 0"):
        Contrastive(0)


def compute_shard_gradient(rank, world_size):
    torch.manual_seed(0)
    layer = nn.Linear(5, 3)
    inputs = torch.randn(8, 5).chunk(world_size)[rank]
    groups = torch.tensor([0, 1, 0, 2, 1, 2, 0, 1]).chunk(world_size)[rank]
    Contrastive()(layer(inputs), groups).backward()
    return layer.weight.grad


def save_averaged_gradient(rank, world_size, directory):
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=world_size)
    gradient = compute_shard_gradient(rank, world_size)
    dist.all_reduce(gradient)
    torch.save(gradient / world_size, directory / f"{rank}.pt")  # the mean over ranks, as in DistributedDataParallel
    dist.barrier()
    os._exit(0)  # a Gloo thread that frees a tensor during interpreter shutdown aborts the process


@pytest.mark.slow
def test_contrastive_gradient_on_two_ranks_equals_single_process_gradient(tmp_path):
    torch.multiprocessing.spawn(save_averaged_gradient, (2, tmp_path), nprocs=2)
    expected = compute_shard_gradient(rank=0, world_size=1)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
