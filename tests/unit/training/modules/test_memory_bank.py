import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relood
from relood.data.datasets import Batch, BatchIndices
from relood.data.samplers import BatchContext, InBatchPairSampler, IndependentPairSampler
from relood.data.samples import ImageList
from relood.training.modules.memory_bank import MemoryBank
from tests.helpers.training import NO_VALIDATION

IMAGES = ImageList.from_class_names([f"{index}.png" for index in range(40)], [f"c{index % 7}" for index in range(40)])
SAMPLERS = [InBatchPairSampler(8, 2, 3), InBatchPairSampler(12, 4, None), IndependentPairSampler(4, 20)]


def count_same_class_pairs(labels, pairs):
    return int(labels[pairs].diff().eq(0).sum())


@given(seed=st.integers(0, 1000), capacity=st.integers(1, 60), sampler=st.sampled_from(SAMPLERS))
def test_memory_bank_doubles_pairs_from_newest_features_of_recent_images(seed, capacity, sampler):
    rng = np.random.default_rng(seed)
    bank = MemoryBank(capacity, 2)
    last_steps = {}  # for each image index, newest first
    for step in range(6):
        indices, pairs = sampler(IMAGES, BatchContext(0, step), rng)
        host_indices = BatchIndices(indices, IMAGES.labels[indices], pairs)
        batch = Batch(None, *map(torch.tensor, host_indices), 0, {}, host_indices)
        # A feature identifies its image and its step.
        batch_features = torch.tensor([[float(index), step] for index in indices], requires_grad=True)
        features, extended = bank(batch_features, batch)

        current_steps = dict.fromkeys(indices.tolist(), step)
        last_steps = current_steps | last_steps | current_steps
        expected_steps = dict(list(last_steps.items())[:capacity])
        bank_labels = IMAGES.labels[list(expected_steps)]
        if not len(bank_labels) > len(set(bank_labels)) >= 2:
            assert extended is batch
            continue
        original_pairs, added_pairs = extended.pairs.chunk(2)
        assert torch.equal(original_pairs, batch.pairs)
        assert torch.equal(features[:, 0].long(), extended.indices)
        for index, stored_step in features[added_pairs.flatten()].long().tolist():
            assert stored_step == expected_steps[index]
        assert extended.labels.tolist() == IMAGES.labels[extended.indices].tolist()
        assert count_same_class_pairs(extended.labels, added_pairs) == count_same_class_pairs(batch.labels, batch.pairs)
        assert extended.indices[added_pairs].diff().all()
        assert extended.distinct_pair_count == len(set(map(frozenset, extended.indices[extended.pairs].tolist())))
        assert not torch.autograd.grad(features[added_pairs].sum(), batch_features)[0].any()


@pytest.mark.slow
def test_replay_adds_pairs_but_no_images_or_model_weights(train, tmp_path):
    summary = train(NO_VALIDATION | {"model.replay": 64})
    baseline = train(NO_VALIDATION, "baseline")
    assert summary["images"] == baseline["images"]
    assert 1.3 * baseline["pairs"] < summary["pairs"] <= 2 * baseline["pairs"]
    expected_keys = relood.load_model(tmp_path / "baseline").state_dict().keys()
    assert relood.load_model(tmp_path / "run").state_dict().keys() == expected_keys
