from typing import NamedTuple

import pytest
import torch

from relood.data.loader import create_dataloader


class NestedBatch(NamedTuple):
    tensors: tuple
    name: str


@pytest.fixture(scope="module")
def batches():
    """Each has a large channels-last tensor whose size varies, a large one of odd length, and a small one."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for index in range(14):
        pixels = torch.randint(256, (8 + 3 * (index % 5), 224, 224, 3), dtype=torch.uint8, generator=generator)
        tensors = pixels.permute(0, 3, 1, 2), torch.rand(300_001, generator=generator), torch.tensor([index])
        batches.append(NestedBatch(tensors, f"batch {index}"))
    return batches


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batch_sender_preserves_batches_while_reusing_buffers(batches, worker_count, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    received = list(create_dataloader(batches, worker_count, torch.device(device)))
    for actual_batch, expected_batch in zip(received, batches, strict=True):
        assert actual_batch.name == expected_batch.name
        for actual, expected in zip(actual_batch.tensors, expected_batch.tensors, strict=True):
            assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
            assert torch.equal(actual, expected)
