"""Samplers of image indices and pairs. Each draws only from the generator that it is passed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from relood.data.samples import ClassIndex, ImageList

# ReSeND measures R² with one same-class partner and this many different-class partners for each anchor.
_DIFFERENT_PARTNERS_PER_ANCHOR = 5


class BatchContext(NamedTuple):
    """The seed, batch index, rank, world size and gradient accumulation that determine one batch."""

    seed: int
    batch_index: int
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1

    @property
    def batches_per_step(self) -> int:
        """The number of batches in one optimizer step, over all ranks."""
        return self.world_size * self.accumulation_steps

    def get_batch_quota(self, total: int) -> int:
        """Return this batch's part of `total`, so that the batches of one optimizer step sum to it exactly."""
        index_in_step = self.batch_index % self.accumulation_steps * self.world_size + self.rank
        return (total + index_in_step) // self.batches_per_step


type SampledBatch = tuple[np.ndarray, np.ndarray]
"""The dataset indices (n,) of a batch's images, and its pairs (pair_count, 2) as indices into the batch."""

type BatchSampler = Callable[[ImageList, BatchContext, np.random.Generator], SampledBatch]


@dataclass(frozen=True)
class ShuffledBatchSampler:
    """Samples every image once in each epoch, over all ranks, and no pairs."""

    batch_size: int

    def __call__(self, samples: ImageList, context: BatchContext, rng: np.random.Generator) -> SampledBatch:
        start = (context.batch_index * context.world_size + context.rank) * self.batch_size
        indices = []
        for position in range(start, start + self.batch_size):
            epoch, offset = divmod(position, len(samples))
            indices.append(_get_epoch_permutation(context.seed, epoch, len(samples))[offset])
        return np.array(indices), np.empty((0, 2), np.int64)


@dataclass
class InBatchPairSampler:
    """Samples a class-balanced batch, which is encoded once, and many pairs within it.

    Every batch has the same pair count, whatever its class sizes, so that a compiled head has one input shape.
    """

    batch_size: int
    images_per_class: int
    different_per_same: float | None
    pairs_per_step: int | None = None
    _cached_pair_count: tuple[ImageList, int] | None = field(default=None, init=False, repr=False, compare=False)

    def __call__(self, samples: ImageList, context: BatchContext, rng: np.random.Generator) -> SampledBatch:
        pair_count = padded_count = self._get_max_pair_count(samples)
        if self.pairs_per_step:
            padded_count = min(pair_count, math.ceil(self.pairs_per_step / context.batches_per_step))
            pair_count = min(pair_count, max(1, context.get_batch_quota(self.pairs_per_step)))
        indices = self._sample_indices(samples, rng)
        pairs = _sample_in_batch_pairs(samples.labels[indices], self.different_per_same, pair_count, rng)
        # Where `pairs_per_step` does not divide evenly, the smaller batches repeat their last pair.
        return indices, np.pad(pairs, ((0, padded_count - pair_count), (0, 0)), mode="edge")

    def _get_max_pair_count(self, samples: ImageList) -> int:
        """Return the number of pairs in a fixed reference batch, which is sampled once for each image list."""
        if self._cached_pair_count is None or self._cached_pair_count[0] is not samples:
            reference_labels = samples.labels[self._sample_indices(samples, np.random.default_rng(0))]
            self._cached_pair_count = samples, _count_available_pairs(reference_labels, self.different_per_same)
        return self._cached_pair_count[1]

    def _sample_indices(self, samples: ImageList, rng: np.random.Generator) -> np.ndarray:
        return sample_balanced_indices(samples.indices_by_class, self.batch_size, self.images_per_class, rng)


@dataclass(frozen=True)
class IndependentPairSampler:
    """Samples pairs as ReSeND does: two separately loaded images for each pair, with class-balanced anchors."""

    batch_size: int
    different_per_same: float
    pairs_per_step: int | None = None

    def __call__(self, samples: ImageList, context: BatchContext, rng: np.random.Generator) -> SampledBatch:
        if self.pairs_per_step:
            pair_count = max(1, context.get_batch_quota(self.pairs_per_step))
        else:
            pair_count = self.batch_size // 2
        # Stochastic rounding makes the ratio exact on average.
        same_count = int(pair_count / (1 + self.different_per_same) + rng.random())
        indices = sample_pairs(samples.indices_by_class, same_count, pair_count - same_count, rng)
        return indices.flatten(), np.arange(2 * pair_count).reshape(-1, 2)

    def has_variable_batch_size(self, context: BatchContext) -> bool:
        """Return whether the batches differ in size. Padding them would load more images than the recipe has."""
        return bool(self.pairs_per_step and self.pairs_per_step % context.batches_per_step)


class RankBatchSampler(DistributedSampler):
    """Yields one rank's batch indices. Lightning replaces any other sampler with a `DistributedSampler` that pads."""

    def __init__(self, batch_indices: range) -> None:
        self.batch_indices = batch_indices

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.batch_indices)


def sample_balanced_indices(
    class_index: ClassIndex, count: int, images_per_class: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `count` distinct dataset indices, `images_per_class` from each of some random classes.

    A smaller class contributes all its images. If there are too few classes, each contributes more.
    """
    count = min(count, len(class_index.indices))
    while np.minimum(class_index.sizes, images_per_class).sum() < count:
        images_per_class += 1
    labels = rng.permutation(len(class_index))
    # A class with two images goes first, so that even a set of mostly singletons yields a same-class pair.
    labels = np.roll(labels, -np.argmax(class_index.sizes[labels] > 1))
    cumulative_counts = np.minimum(class_index.sizes[labels], images_per_class).cumsum()
    class_count = np.searchsorted(cumulative_counts, count) + 1
    per_class = [class_index.sample_class(label, images_per_class, rng) for label in labels[:class_count]]
    return np.concatenate(per_class)[:count]


def sample_pairs(
    class_index: ClassIndex, same_count: int, different_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n, 2) dataset indices of independent same-class, then different-class pairs, uniformly over classes."""
    same_labels = rng.choice(np.flatnonzero(class_index.sizes > 1), same_count)
    different_labels = rng.integers(len(class_index), size=different_count)
    same_pairs = _sample_same_class_pairs(class_index, same_labels, rng)
    different_pairs = _sample_different_class_pairs(class_index, different_labels, rng)
    return np.concatenate([same_pairs, different_pairs])


def sample_anchor_pairs(samples: ImageList, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (about `count`, 2) dataset indices for R², with equally many anchors from each class of two or more."""
    class_index = samples.indices_by_class
    labels = np.flatnonzero(class_index.sizes > 1)
    anchors_per_class = max(1, round(count / (1 + _DIFFERENT_PARTNERS_PER_ANCHOR) / len(labels)))
    anchor_labels = np.repeat(labels, anchors_per_class)
    same_pairs = _sample_same_class_pairs(class_index, anchor_labels, rng)
    repeated_labels = np.repeat(anchor_labels, _DIFFERENT_PARTNERS_PER_ANCHOR)
    different_pairs = _sample_different_class_pairs(class_index, repeated_labels, rng)
    different_pairs[:, 0] = np.repeat(same_pairs[:, 0], _DIFFERENT_PARTNERS_PER_ANCHOR)
    return np.concatenate([same_pairs, different_pairs])


def count_distinct_pairs(pairs: np.ndarray) -> int:
    """Return the number of distinct unordered pairs among the dataset indices `pairs` (n, 2)."""
    return len(np.unique(pairs.min(1) << 32 | pairs.max(1)))


@lru_cache(maxsize=1)
def _get_epoch_permutation(seed: int, epoch: int, image_count: int) -> np.ndarray:
    # The fourth word keeps this stream distinct from every batch's, which is seeded with (seed, batch index, rank).
    return np.random.default_rng([seed, epoch, 0, 1]).permutation(image_count)


def _count_available_pairs(labels: np.ndarray, different_per_same: float | None) -> int:
    """Return how many distinct pairs a batch with these `labels` has at the ratio `different_per_same`."""
    class_sizes = np.unique(labels, return_counts=True)[1]
    total_count = math.comb(len(labels), 2)
    same_count = sum(math.comb(size, 2) for size in class_sizes.tolist())
    if different_per_same is None or same_count in (0, total_count):
        return total_count
    limit_by_same = round(same_count * (1 + different_per_same))
    limit_by_different = round((total_count - same_count) * (1 + 1 / different_per_same))
    return min(total_count, limit_by_same, limit_by_different)


def _sample_in_batch_pairs(
    labels: np.ndarray, different_per_same: float | None, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (count, 2) unordered pairs of indices into `labels`, at `different_per_same` or else the batch's ratio.

    Same-class or different-class pairs repeat only if the batch has too few of them, which keeps the shape and ratio.
    """
    pairs = np.stack(np.triu_indices(len(labels), 1), 1)
    is_same = labels[pairs[:, 0]] == labels[pairs[:, 1]]
    same_pairs, different_pairs = pairs[is_same], pairs[~is_same]
    if not len(same_pairs):
        same_count = 0
    elif not len(different_pairs):
        same_count = count
    else:
        ratio = different_per_same or len(different_pairs) / len(same_pairs)
        same_count = max(1, round(count / (1 + ratio)))
    selected_same = _select_pairs(same_pairs, same_count, rng)
    selected_different = _select_pairs(different_pairs, count - same_count, rng)
    return np.concatenate([selected_same, selected_different])


def _select_pairs(pairs: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` of `pairs` in random order, cycling through them if there are too few."""
    return np.resize(pairs[rng.permutation(len(pairs))], (count, 2))


def _sample_same_class_pairs(class_index: ClassIndex, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return two distinct images of each class in `labels`."""
    sizes = class_index.sizes[labels]
    first_offsets = rng.integers(sizes)
    second_offsets = (first_offsets + rng.integers(1, sizes)) % sizes
    offsets = np.stack([first_offsets, second_offsets], 1)
    return class_index.indices[class_index.starts[labels, None] + offsets]


def _sample_different_class_pairs(class_index: ClassIndex, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one image of each class in `labels`, paired with an image of a random other class."""
    class_count = len(class_index)
    partner_labels = (labels + rng.integers(1, class_count, len(labels))) % class_count
    pair_labels = np.stack([labels, partner_labels], 1)
    offsets = rng.integers(class_index.sizes[pair_labels])
    return class_index.indices[class_index.starts[pair_labels] + offsets]
