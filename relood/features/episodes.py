"""The episodic head's training inputs, computed from cached features for sampled episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from relood.data.episodes import QUERIES_PER_SIDE, Episode, EpisodeSamplingConfig, ImageSet, sample_episode
from relood.data.samples import ClassIndex
from relood.detectors import Support
from relood.detectors.episodic import RelationFeatureExtractor
from relood.detectors.support import FeatureArray
from relood.models.episodic import POOL_RELATION_COUNT, RelationFeatures

# With this probability an episode uses all encoders, and otherwise a count that is drawn from the list below.
_ALL_ENCODERS_PROBABILITY = 0.25
_ENCODER_COUNT_CHOICES = [1, 1, 2]
# A simulated shift's magnitude is the product of a factor for the episode and one for each image, in these ranges.
_EPISODE_SHIFT_RANGE = 0.3, 1.1
_IMAGE_SHIFT_RANGE = 0.5, 1.5
# The weight of each image's own distractor is at most this, relative to the direction that all images share.
_MAX_DISTRACTOR_WEIGHT = 0.6


class EpisodeBatch(NamedTuple):
    """The fields of `RelationFeatures` with a leading episode dimension, and `has_pool` (episode_count,)."""

    base: Tensor
    weights: Tensor
    to_support: Tensor
    to_pool: Tensor
    has_pool: Tensor

    @property
    def relations(self) -> RelationFeatures:
        return RelationFeatures(self.base, self.weights, self.to_support, self.to_pool)

    @property
    def labels(self) -> Tensor:
        """Whether each query is known, flattened over the episodes."""
        is_known = torch.arange(2 * QUERIES_PER_SIDE, device=self.base.device) < QUERIES_PER_SIDE
        return is_known.repeat(len(self.base))

    @property
    def distinct_pair_count(self) -> int:
        """The number of (known, unknown) query pairs."""
        return len(self.base) * QUERIES_PER_SIDE**2


class EpisodeGenerator:
    """Generates episodes, each a function of `seed` and its index, and caches them in memory.

    Args:
        features: (n, sum of `feature_dims`) The concatenated features of all encoders. Each episode uses some of them.
        labels: (n,) Each image's label, numbered from zero without gaps.
        feature_dims: Each encoder's feature dimension.
        layout: For each image set, the labels (domain_count, class_count) of its classes, with -1 for a missing one.
            By default, all labels form one set with one domain.
        config: The fraction of episodes with each type of difficulty.
        seed: The seed of all episodes.
    """

    def __init__(
        self,
        features: FeatureArray,
        labels: np.ndarray,
        feature_dims: list[int],
        layout: list[np.ndarray] | None = None,
        config: EpisodeSamplingConfig | None = None,
        seed: int = 0,
    ) -> None:
        self.features = features
        self.feature_dims = feature_dims
        self.config = config or EpisodeSamplingConfig()
        self.seed = seed
        class_index = ClassIndex(labels)
        class_means = Support(features, torch.from_numpy(labels)).map(F.normalize).class_means()
        layout = layout or [np.arange(len(class_index))[None]]
        self.image_sets = [_create_image_set(set_labels, class_index, class_means) for set_labels in layout]
        self._cache: dict[int, EpisodeBatch] = {}

    def get_batch(self, episode_indices: Sequence[int]) -> EpisodeBatch:
        for index in set(episode_indices) - self._cache.keys():
            self._cache[index] = self._generate_episode(np.random.default_rng([self.seed, index]))
        episodes = [self._cache[index] for index in episode_indices]
        return EpisodeBatch(*(torch.cat(tensors) for tensors in zip(*episodes, strict=True)))

    @torch.no_grad()
    @torch.inference_mode(False)  # an episode that was generated during validation may be used for training too
    @torch.autocast("cpu", enabled=False)
    def _generate_episode(self, rng: np.random.Generator) -> EpisodeBatch:
        episode = sample_episode(self.image_sets, self.config, rng)
        encoder_indices = self._sample_encoders(rng)
        queries, pool = self._load_queries_and_pool(episode, encoder_indices, rng)
        extractor = RelationFeatureExtractor().set_feature_dims([self.feature_dims[index] for index in encoder_indices])
        support_features = self._load_features(episode.support, encoder_indices)
        extractor.fit(Support(support_features, torch.from_numpy(episode.labels)))
        relations = extractor.adapt(pool).compute_relations(queries)
        return _to_episode_batch(relations, unused_encoder_count=len(self.feature_dims) - len(encoder_indices))

    def _sample_encoders(self, rng: np.random.Generator) -> np.ndarray:
        encoder_indices = rng.permutation(len(self.feature_dims))
        if rng.random() >= _ALL_ENCODERS_PROBABILITY:
            encoder_indices = encoder_indices[: rng.choice(_ENCODER_COUNT_CHOICES)]
        return np.sort(encoder_indices)

    def _load_features(self, indices: np.ndarray, encoder_indices: np.ndarray) -> Tensor:
        """Return the concatenated, L2-normalized features of those encoders for the images at `indices`."""
        by_encoder = self.features[indices].split(self.feature_dims, 1)
        return torch.cat([F.normalize(by_encoder[index]) for index in encoder_indices], 1)

    def _load_queries_and_pool(
        self, episode: Episode, encoder_indices: np.ndarray, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return their features with the episode's shift, which is the same for an image that is in both."""
        indices, inverse = np.unique(np.concatenate([episode.queries, episode.pool]), return_inverse=True)
        original = shifted = self._load_features(indices, encoder_indices)
        if len(episode.distractors):
            distractors = self._load_features(episode.distractors, encoder_indices)
            shifted = original + _sample_shifts(distractors, len(indices), len(encoder_indices), rng)
        query_indices, pool_indices = np.split(inverse, [len(episode.queries)])
        pool_source = shifted if episode.is_pool_relevant else original
        return shifted[query_indices], pool_source[pool_indices]


def _create_image_set(labels: np.ndarray, class_index: ClassIndex, class_means: Tensor) -> ImageSet:
    """Create the set whose classes have `labels` (domain_count, class_count)."""
    no_images = class_index.indices[:0]
    domains = [[class_index[label] if label >= 0 else no_images for label in domain] for domain in labels]
    means = class_means[labels.max(0)]
    return ImageSet(domains, F.normalize(means - means.mean(0)).numpy())


def _sample_shifts(distractors: Tensor, count: int, encoder_count: int, rng: np.random.Generator) -> Tensor:
    """Return `count` feature offsets, each along the mean of `distractors` plus a fraction of a random one of them."""
    shared_direction = F.normalize(distractors.mean(0), dim=0) * encoder_count**0.5
    magnitudes = rng.uniform(*_EPISODE_SHIFT_RANGE) * rng.uniform(*_IMAGE_SHIFT_RANGE, (count, 1))
    distractor_weight = rng.uniform(0, _MAX_DISTRACTOR_WEIGHT)
    own_directions = distractors[rng.integers(len(distractors), size=count)]
    return torch.from_numpy(magnitudes).float() * (shared_direction + distractor_weight * own_directions)


def _to_episode_batch(relations: RelationFeatures, unused_encoder_count: int) -> EpisodeBatch:
    """Return a batch of one episode, with zeros for a missing pool and the unused encoders, so that shapes agree."""
    base, weights, to_support, to_pool = relations
    has_pool = to_pool is not None
    if to_pool is None:
        to_pool = to_support.new_zeros(*to_support.shape[:3], POOL_RELATION_COUNT)
    encoder_padding = (0, 0, 0, 0, 0, unused_encoder_count)
    return EpisodeBatch(
        base=base[None],
        weights=F.pad(weights, (0, unused_encoder_count))[None],
        to_support=F.pad(to_support, encoder_padding)[None],
        to_pool=F.pad(to_pool, encoder_padding)[None],
        has_pool=torch.tensor([has_pool]),
    )
