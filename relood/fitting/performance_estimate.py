"""Estimate a detector's performance from its support set alone, with held-out images and held-out classes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from relood.data.samples import ClassIndex
from relood.data_quality.duplicates import DuplicateGroups
from relood.errors import UserError
from relood.fitting.cross_validation import split_by_class
from relood.fitting.held_out import ScoredImages, SubsetScorer
from relood.inference.conformal import compute_duplicate_weights
from relood.inference.performance_estimate import ClassConfusion
from relood.metrics.ranking import RankedScores

_FOLD_COUNT = 5
# A support set of more images than this is sampled, from at most `_MAX_CLASSES` classes.
_MAX_IMAGES = 5000
_MAX_CLASSES = 500
# Two classes are reported as confused if both the fraction and the number of confused images reach these.
_MIN_CONFUSED_FRACTION = 0.05
_MIN_CONFUSED_IMAGES = 2
# A class's acceptance rate is shrunk toward its expected one, which counts as this many images.
_ACCEPTANCE_PRIOR_COUNT = 4


class HeldOutClasses(NamedTuple):
    """The result of leave-classes-out cross-validation.

    Attributes:
        auroc: The AUROC over all folds.
        unknown: The images that were scored while their class was held out.
        class_fraction: The mean fraction of the classes that a fold's detector was fitted on.
    """

    auroc: float
    unknown: ScoredImages
    class_fraction: float


def hold_out_classes(scorer: SubsetScorer, groups: DuplicateGroups) -> HeldOutClasses | None:
    """Score each class as an unknown one, beside held-out images of the other classes.

    Returns:
        The result, or None if too little can be held out or the detector does not learn from the support set.
    """
    if not scorer.learns_from_support or scorer.support.class_count < 2:
        return None
    rng = np.random.default_rng(0)
    indices = _sample_support(scorer.labels, rng)
    _, labels = np.unique(scorer.labels[indices], return_inverse=True)
    known_folds = []
    unknown_folds = []
    for train, known, unknown in split_by_class(labels, groups.select(indices).group_ids, _FOLD_COUNT, rng):
        try:
            scorer.fit(indices[train])
        except UserError:  # too few training images, for example for `knn` with a large k
            return None
        known_folds.append(scorer.score(indices[known]))
        unknown_folds.append(scorer.score(indices[unknown]))
    if not known_folds:
        return None
    images = ScoredImages.from_parts(known_folds + unknown_folds)
    is_known = np.arange(len(images.indices)) < sum(len(fold.indices) for fold in known_folds)
    weights = compute_duplicate_weights(groups.duplicate_ids)[images.indices]
    auroc = RankedScores(images.scores, is_known).compute_weighted_metrics(weights[:, None])[0][0]
    class_fraction = 1 - 1 / min(_FOLD_COUNT, scorer.support.class_count)
    return HeldOutClasses(min(float(auroc), 1), ScoredImages.from_parts(unknown_folds), class_fraction)


def estimate_class_acceptance(
    labels: np.ndarray, is_accepted: np.ndarray, weights: np.ndarray, prior_rates: np.ndarray
) -> np.ndarray:
    """Estimate each class's acceptance rate from (n,) held-out images and the (classes,) `prior_rates`."""
    class_weights = np.bincount(labels, weights, len(prior_rates))
    accepted_weights = np.bincount(labels, weights * is_accepted, len(prior_rates))
    return (accepted_weights + _ACCEPTANCE_PRIOR_COUNT * prior_rates) / (class_weights + _ACCEPTANCE_PRIOR_COUNT)


def find_confusions(labels: np.ndarray, predictions: np.ndarray, classes: list[str]) -> list[ClassConfusion]:
    """Return the pairs of `classes` that the (n,) `predictions` confuse, the most confused first."""
    class_sizes = np.bincount(labels, minlength=len(classes))
    label_pairs = np.stack([labels, predictions], 1)[labels != predictions]
    confusions = []
    for (first, second), confused_count in Counter(map(tuple, np.sort(label_pairs).tolist())).items():
        image_count = class_sizes[first] + class_sizes[second]
        if confused_count >= max(_MIN_CONFUSED_IMAGES, _MIN_CONFUSED_FRACTION * image_count):
            confusions.append(ClassConfusion((classes[first], classes[second]), float(confused_count / image_count)))
    return sorted(confusions, key=lambda confusion: -confusion.fraction)


def _sample_support(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return all indices, or a class-balanced sample of at most `_MAX_IMAGES`, in ascending order."""
    if len(labels) <= _MAX_IMAGES:
        return np.arange(len(labels))
    class_index = ClassIndex(labels)
    sampled_labels = rng.permutation(len(class_index))[:_MAX_CLASSES]
    images_per_class = _MAX_IMAGES // len(sampled_labels)
    samples = [class_index.sample_class(label, images_per_class, rng) for label in sampled_labels]
    return np.sort(np.concatenate(samples))
