"""The episode sampler. An episode has a small support set, known and unknown queries, and an unlabeled pool."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relood.errors import require

QUERIES_PER_SIDE = 24
"""The number of known queries in each episode, and the number of unknown ones."""

_MAX_SUPPORT_SIZE = 300
# At most this fraction of a set's classes is known.
_MAX_KNOWN_CLASS_FRACTION = 0.8
# With this probability the class count is log-uniform over all feasible values, and otherwise typical.
_LOG_UNIFORM_CLASS_COUNT_PROBABILITY = 0.4
# A typical class count is a fraction of the set's classes in this range, up to a limit in the half-open range below.
_TYPICAL_KNOWN_FRACTION_RANGE = 0.3, 0.8
_TYPICAL_CLASS_LIMIT_RANGE = 2, 20
# The half-open range of the number of real classes in a merged class.
_MERGED_CLASS_COUNT_RANGE = 2, 5
# An episode of related classes draws from this many times as many nearest classes as it has known ones.
_NEIGHBORHOOD_FACTOR_RANGE = 1.3, 2.5

_MAX_SHOTS = 64
# With this probability the shot count is log-uniform up to `_MAX_SHOTS`, and otherwise in the half-open typical range.
_LOG_UNIFORM_SHOTS_PROBABILITY = 0.5
_TYPICAL_SHOTS_RANGE = 5, 31
# The probability that the support classes differ in size.
_IMBALANCE_PROBABILITY = 0.25
# Within one domain, the support set takes at most this fraction of a class, which leaves the rest for queries.
_MAX_SUPPORT_FRACTION = 0.7

# The number of classes that are drawn from another set, for far-OOD queries, irrelevant pools and distractors.
_FAR_CLASS_COUNT = 6
# With this probability, `_FAR_QUERY_COUNT` of the unknown queries come from those classes.
_FAR_QUERY_PROBABILITY = 0.15
_FAR_QUERY_COUNT = QUERIES_PER_SIDE // 4

# The pool's size limit is log-uniform in this closed range.
_POOL_SIZE_RANGE = 32, 400
_POOL_TYPE_PROBABILITIES = {"mixed": 0.6, "known": 0.16, "unknown": 0.1, "irrelevant": 0.14}

type Domain = list[np.ndarray]
"""The dataset indices of each class of a set, in one visual domain. A class may be empty."""


@dataclass
class EpisodeSamplingConfig:
    """The fraction of episodes that has each type of difficulty.

    Args:
        other_style: Domain shift: in a set with several domains (styles), the queries and the support set differ in it.
        shifted: Simulated shift, among the other episodes: unrelated features are mixed into the queries' features.
        merged: Multimodal classes: each known class is the union of two to four real ones.
        relatives: Near-OOD: the known and the unknown classes are each other's nearest neighbors.
    """

    other_style: float = 0.75
    shifted: float = 0.5
    merged: float = 0.2
    relatives: float = 0.4

    def __post_init__(self) -> None:
        for key, fraction in vars(self).items():
            require(0 <= fraction <= 1, f"data.variety.{key} must be a fraction from 0 to 1, got {fraction}.")


class Episode(NamedTuple):
    """One episode, as dataset indices.

    Attributes:
        support: The support images.
        labels: The class of each support image, numbered from zero.
        queries: `QUERIES_PER_SIDE` known images, then as many unknown ones.
        pool: The unlabeled images.
        distractors: The images whose features simulate a shift of the queries, or an empty array for no shift.
        is_pool_relevant: Whether the pool has the distribution of the queries, and so is shifted with them.
    """

    support: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    pool: np.ndarray
    distractors: np.ndarray
    is_pool_relevant: bool


@dataclass(eq=False)
class ImageSet:
    """The same classes in one or more `domains`. The unit vectors `means` (class_count, feature_dim) relate them."""

    domains: list[Domain]
    means: np.ndarray

    def can_sample_episode(self) -> bool:
        """Return whether some domain has at least two classes, and a class with at least two images."""
        class_sizes = np.array([[len(indices) for indices in domain] for domain in self.domains])
        has_two_classes = (class_sizes > 0).sum(1) >= 2
        has_same_class_pair = class_sizes.max(1) >= 2
        return bool((has_two_classes & has_same_class_pair).any())


class _EpisodeSplit(NamedTuple):
    """Each class's support indices, and the known and unknown indices that queries and the pool are drawn from."""

    support: list[np.ndarray]
    known: np.ndarray
    unknown: np.ndarray
    is_cross_domain: bool


def sample_episode(image_sets: list[ImageSet], config: EpisodeSamplingConfig, rng: np.random.Generator) -> Episode:
    """Sample an episode from one of `image_sets`, chosen in proportion to its domain count, whatever its size."""
    domain_counts = np.array([len(image_set.domains) for image_set in image_sets])
    image_set = image_sets[rng.choice(len(image_sets), p=domain_counts / domain_counts.sum())]
    split = _sample_split(image_set, config, rng)
    while split is None:  # the set is too small for that type of episode
        split = _sample_split(image_set, EpisodeSamplingConfig(0, 0, 0, 0), rng)

    other_sets = [other for other in image_sets if other is not image_set]
    far_indices = _sample_far_indices(other_sets, rng) if other_sets else split.unknown
    queries = _sample_queries(split, far_indices, rng)
    pool, is_pool_relevant = _sample_pool(split, far_indices, rng)
    is_shifted = not split.is_cross_domain and rng.random() < config.shifted
    distractor_count = _sample_log_uniform(len(far_indices) // 4 + 1, len(far_indices), rng)
    return Episode(
        support=np.concatenate(split.support),
        labels=np.repeat(np.arange(len(split.support)), [len(indices) for indices in split.support]),
        queries=queries,
        pool=pool,
        distractors=far_indices[: distractor_count if is_shifted else 0],
        is_pool_relevant=is_pool_relevant,
    )


def _sample_split(image_set: ImageSet, config: EpisodeSamplingConfig, rng: np.random.Generator) -> _EpisodeSplit | None:
    """Sample the domains, the classes and the support set, or return None if `image_set` is too small for the draw."""
    domain_order = rng.permutation(len(image_set.domains))
    is_cross_domain = len(domain_order) > 1 and rng.random() < config.other_style
    support_domain = image_set.domains[domain_order[0]]
    query_domain = image_set.domains[domain_order[1]] if is_cross_domain else support_domain

    labels = [label for label, indices in enumerate(support_domain) if len(indices) and len(query_domain[label])]
    shuffled_labels = rng.permutation(labels)
    labels_per_class = int(rng.integers(*_MERGED_CLASS_COUNT_RANGE)) if rng.random() < config.merged else 1
    max_class_count = min(int(_MAX_KNOWN_CLASS_FRACTION * len(labels)) // labels_per_class, _MAX_SUPPORT_SIZE)
    if max_class_count < 1 or max(map(len, query_domain)) < 2:
        return None
    class_count = _sample_class_count(len(labels), labels_per_class, max_class_count, rng)
    known_label_count = class_count * labels_per_class
    if rng.random() < config.relatives:
        shuffled_labels = _sample_related_labels(shuffled_labels, image_set.means, known_label_count, rng)
    known_labels, other_labels = np.split(shuffled_labels, [known_label_count])

    classes = known_labels.reshape(class_count, labels_per_class)
    support, known = _sample_support(classes, support_domain, query_domain, is_cross_domain, rng)
    # Unknown classes get the mean size of the known ones, or their frequency in the pool would identify them.
    unknown_class_size = max(2, len(known) // known_label_count)
    unknown_labels = other_labels[: _sample_log_uniform(2, 2 * known_label_count + 1, rng)]
    unknown = [rng.permutation(query_domain[label])[:unknown_class_size] for label in unknown_labels]
    if not len(known):
        return None
    return _EpisodeSplit(support, known, np.concatenate(unknown), is_cross_domain)


def _sample_class_count(label_count: int, labels_per_class: int, max_class_count: int, rng: np.random.Generator) -> int:
    typical_limit = min(max_class_count, int(rng.integers(*_TYPICAL_CLASS_LIMIT_RANGE)))
    typical_count = round(label_count * rng.uniform(*_TYPICAL_KNOWN_FRACTION_RANGE) / labels_per_class)
    if rng.random() < _LOG_UNIFORM_CLASS_COUNT_PROBABILITY:
        return _sample_log_uniform(1, max_class_count, rng)
    return max(1, min(typical_count, typical_limit))


def _sample_related_labels(
    labels: np.ndarray, means: np.ndarray, known_label_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return more than `known_label_count` of the `labels` that are nearest to the first, in random order."""
    cosine_distances = -means[labels] @ means[labels[0]]
    nearest_labels = labels[np.argsort(cosine_distances, kind="stable")]
    neighborhood_size = 1 + int(known_label_count * rng.uniform(*_NEIGHBORHOOD_FACTOR_RANGE))
    return rng.permutation(nearest_labels[:neighborhood_size])


def _sample_support(
    classes: np.ndarray, support_domain: Domain, query_domain: Domain, is_cross_domain: bool, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the support indices of each of `classes` (class_count, labels_per_class), and the other known indices."""
    if rng.random() < _LOG_UNIFORM_SHOTS_PROBABILITY:
        max_shots = _sample_log_uniform(1, _MAX_SHOTS, rng)
    else:
        max_shots = int(rng.integers(*_TYPICAL_SHOTS_RANGE))
    max_shots = min(max_shots, _MAX_SUPPORT_SIZE // len(classes))
    is_imbalanced = rng.random() < _IMBALANCE_PROBABILITY

    support, known = [], []
    for labels in classes:
        candidates = rng.permutation(np.concatenate([support_domain[label] for label in labels]))
        shots = _sample_log_uniform(1, max_shots, rng) if is_imbalanced else max_shots
        available_count = len(candidates) if is_cross_domain else int(_MAX_SUPPORT_FRACTION * len(candidates))
        class_support = candidates[: max(1, min(shots, available_count))]
        # A real class within a merged one is known only if the support set has an image of it.
        represented_labels = [label for label in labels if np.isin(support_domain[label], class_support).any()]
        class_queries = np.concatenate([query_domain[label] for label in represented_labels])
        support.append(class_support)
        known.append(np.setdiff1d(class_queries, class_support))
    return support, np.concatenate(known)


def _sample_far_indices(image_sets: list[ImageSet], rng: np.random.Generator) -> np.ndarray:
    """Return the indices of some random classes of one of `image_sets`."""
    domain = image_sets[rng.integers(len(image_sets))].domains[0]
    nonempty_labels = np.flatnonzero([len(indices) for indices in domain])
    return np.concatenate([domain[label] for label in rng.choice(nonempty_labels, _FAR_CLASS_COUNT)])


def _sample_queries(split: _EpisodeSplit, far_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    known = np.resize(rng.permutation(split.known), QUERIES_PER_SIDE)
    unknown = np.resize(rng.permutation(split.unknown), QUERIES_PER_SIDE)
    if rng.random() < _FAR_QUERY_PROBABILITY:
        unknown[-_FAR_QUERY_COUNT:] = rng.choice(far_indices, _FAR_QUERY_COUNT)
    return np.concatenate([known, unknown])


def _sample_pool(split: _EpisodeSplit, far_indices: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """Return the pool, and whether it is relevant. It may contain queries, since none counts as its own neighbor."""
    pool_type = str(rng.choice(list(_POOL_TYPE_PROBABILITIES), p=list(_POOL_TYPE_PROBABILITIES.values())))
    candidates = {
        "mixed": np.concatenate([split.known, split.unknown]),
        "known": split.known,
        "unknown": split.unknown,
        "irrelevant": far_indices,
    }[pool_type]
    shuffled = rng.permutation(np.unique(candidates))
    return shuffled[: _sample_log_uniform(*_POOL_SIZE_RANGE, rng)], pool_type != "irrelevant"


def _sample_log_uniform(low: int, high: int, rng: np.random.Generator) -> int:
    """Return an integer from `low` to `high` inclusive, whose logarithm is uniformly distributed."""
    logarithm = rng.uniform(np.log(low), np.log(high + 1))
    return min(high, int(np.exp(logarithm)))
