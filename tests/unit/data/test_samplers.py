from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.data import samplers
from relood.data.samplers import (
    BatchContext,
    InBatchPairSampler,
    IndependentPairSampler,
    ShuffledBatchSampler,
    count_distinct_pairs,
    sample_anchor_pairs,
)
from relood.data.samples import ImageList

CLASS_SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=12)


def create_image_list(class_sizes):
    class_names = [str(label) for label, size in enumerate(class_sizes) for _ in range(size)]
    return ImageList.from_class_names([f"{index}.jpg" for index in range(len(class_names))], class_names)


def sample_batch(sampler, samples, seed=0):
    return sampler(samples, BatchContext(0, 0), np.random.default_rng(seed))


def is_same_class(samples, indices, pairs):
    return np.equal(*samples.labels[indices[pairs]].T)


@given(class_sizes=CLASS_SIZES, batch_size=st.integers(6, 40), seed=st.integers(0, 99))
def test_in_batch_pair_sampler_returns_distinct_images_and_both_pair_types(class_sizes, batch_size, seed):
    samples = create_image_list([2, *class_sizes])
    indices, pairs = sample_batch(InBatchPairSampler(batch_size, 4, 3), samples, seed)
    assert len(set(indices)) == len(indices) == min(batch_size, len(samples))
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert 0 < is_same_class(samples, indices, pairs).sum() < len(pairs)


@given(class_sizes=CLASS_SIZES, batch_size=st.integers(6, 40), seed=st.integers(0, 99))
def test_in_batch_pair_sampler_repeats_pairs_only_when_exhausted(class_sizes, batch_size, seed):
    samples = create_image_list([2, *class_sizes])
    indices, pairs = sample_batch(InBatchPairSampler(batch_size, 4, 3), samples, seed)
    all_pairs = np.stack(np.triu_indices(len(indices), 1), 1)
    for is_same in (True, False):
        sampled = pairs[is_same_class(samples, indices, pairs) == is_same]
        available = all_pairs[is_same_class(samples, indices, all_pairs) == is_same]
        assert len(np.unique(sampled, axis=0)) == min(len(sampled), len(available))


@given(
    class_sizes=CLASS_SIZES,
    different_per_same=st.sampled_from([None, 1, 20]),
    pairs_per_step=st.none() | st.integers(1, 200),
)
def test_in_batch_pair_sampler_returns_constant_shapes(class_sizes, different_per_same, pairs_per_step):
    samples = create_image_list([2, *class_sizes])
    sampler = InBatchPairSampler(12, 4, different_per_same, pairs_per_step)
    contexts = [BatchContext(0, batch_index, rank, 2, 3) for batch_index in range(6) for rank in range(2)]
    batches = [sampler(samples, context, np.random.default_rng(context)) for context in contexts]
    assert len({(indices.shape, pairs.shape) for indices, pairs in batches}) == 1


@pytest.mark.parametrize(
    ("different_per_same", "same_count", "different_count"),
    [(None, 96, 1920), (20, 96, 1920), (1, 96, 96), (40, 48, 1920)],
)
def test_in_batch_pair_sampler_has_requested_ratio(different_per_same, same_count, different_count):
    samples = create_image_list([10] * 30)
    indices, pairs = sample_batch(InBatchPairSampler(64, 4, different_per_same), samples)
    assert np.bincount(is_same_class(samples, indices, pairs)).tolist() == [different_count, same_count]


def test_in_batch_pair_sampler_samples_reference_batch_once():
    samples = create_image_list([10] * 30)
    sampler = InBatchPairSampler(64, 4, 20)
    with mock.patch.object(samplers, "sample_balanced_indices", wraps=samplers.sample_balanced_indices) as sample:
        for seed in range(3):
            sample_batch(sampler, samples, seed)
    assert sample.call_count == 1 + 3


def test_in_batch_pair_sampler_recounts_pairs_for_another_image_list():
    sampler = InBatchPairSampler(64, 4, None)
    _, large_pairs = sample_batch(sampler, create_image_list([10] * 30))
    _, small_pairs = sample_batch(sampler, create_image_list([3, 3]))
    assert (len(large_pairs), len(small_pairs)) == (64 * 63 // 2, 6 * 5 // 2)


@pytest.fixture(scope="module")
def independent_batch():
    samples = create_image_list([2, 1, 50, 400])
    return samples, *sample_batch(IndependentPairSampler(42_000, 20), samples)


def test_independent_pair_sampler_has_requested_ratio(independent_batch):
    assert np.bincount(is_same_class(*independent_batch)).tolist() == [20_000, 1000]


def test_independent_pair_sampler_never_pairs_image_with_itself(independent_batch):
    _, indices, pairs = independent_batch
    assert (indices[pairs[:, 0]] != indices[pairs[:, 1]]).all()


def test_independent_pair_sampler_balances_anchor_classes(independent_batch):
    samples, indices, pairs = independent_batch
    anchor_labels = samples.labels[indices[pairs[:, 0]]]
    assert np.bincount(anchor_labels) / len(pairs) == pytest.approx([0.25] * 4, abs=0.02)


@given(world_size=st.integers(1, 40), accumulation_steps=st.integers(1, 16))
def test_batch_quotas_of_one_step_sum_to_total(world_size, accumulation_steps):
    contexts = [
        BatchContext(0, batch_index, rank, world_size, accumulation_steps)
        for batch_index in range(3 * accumulation_steps, 4 * accumulation_steps)
        for rank in range(world_size)
    ]
    assert sum(context.get_batch_quota(4096) for context in contexts) == 4096


def test_shuffled_batch_sampler_covers_each_image_once_per_epoch():
    samples = create_image_list([12, 12])
    contexts = [BatchContext(5, batch_index, rank, 2) for batch_index in range(6) for rank in range(2)]
    batches = [ShuffledBatchSampler(4)(samples, context, None)[0] for context in contexts]
    first_epoch, second_epoch = np.concatenate(batches).reshape(2, -1)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(24))
    assert (first_epoch != second_epoch).any()


def test_sample_anchor_pairs_follows_published_protocol():
    samples = create_image_list([3] * 1000)
    pairs = sample_anchor_pairs(samples, 12_000, np.random.default_rng(0))
    assert np.bincount(np.equal(*samples.labels[pairs].T)).tolist() == [10_000, 2000]
    assert set(np.bincount(samples.labels[pairs[:, 0]])) == {12}


def test_count_distinct_pairs_ignores_order_and_repeats():
    assert count_distinct_pairs(np.array([[1, 2], [2, 1], [1, 2], [0, 3]])) == 2
