"""Score how well each support image fits its label, and whether another class fits it better."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relood.data_quality.similarity import (
    ClassSimilarities,
    compute_leave_one_out_similarities,
    compute_ridge_similarities,
    estimate_median_and_std,
    whiten_support,
)
from relood.detectors import Support
from relood.detectors.support import select_subset

# A linear classifier of label errors. An image's margin is its similarity to its class minus that to the nearest other
# class, in standard deviations. These are the weights of the margin and of its median over all images, and the bias.
_MARGIN_WEIGHT = -2.15
_MEDIAN_MARGIN_WEIGHT = -0.5
_BIAS = -3.38
# The median margin is clipped at this value.
_MAX_MEDIAN_MARGIN = 3.0

# An image is far from a class if its similarity is below this fraction of the median.
_FAR_RELATIVE_SIMILARITY = 0.42
# It is also far from its own class if its similarity is this many standard deviations below the median.
_FAR_STD_COUNT = 4.5
# The minimum number of distinct images in a class whose labels are scored.
_MIN_CLASS_SIZE = 3


class LabelQualityScores(NamedTuple):
    """Three (n,) scores of the support images. Each is positive where its name applies, and −∞ in too small a class.

    Attributes:
        label_error: The label is probably wrong.
        far_from_class: The image is far from the class of its label.
        near_other_class: The image is near another class.
    """

    label_error: np.ndarray
    far_from_class: np.ndarray
    near_other_class: np.ndarray

    def select(self, indices: np.ndarray) -> LabelQualityScores:
        return LabelQualityScores(*(array[indices] for array in self))


def score_label_quality(
    support: Support, feature_dims: Sequence[int], duplicate_ids: np.ndarray
) -> tuple[ClassSimilarities, LabelQualityScores]:
    """Score each image's label by leave-one-out classification in the whitened space.

    Args:
        support: The labeled features.
        feature_dims: The feature dimension of each encoder.
        duplicate_ids: (n,) ids. Images with the same id count as one, and all get the results of the first.

    Returns:
        Each image's similarities to the classes, and the scores that are derived from them.
    """
    _, first_indices, set_ids = np.unique(duplicate_ids, return_index=True, return_inverse=True)
    distinct_support = whiten_support(select_subset(support, first_indices), feature_dims)
    similarities = _compute_combined_similarities(distinct_support)
    scores = _compute_scores(similarities, support.labels.numpy()[first_indices])
    return similarities.select(set_ids), scores.select(set_ids)


def _compute_combined_similarities(support: Support) -> ClassSimilarities:
    """Sum the leave-one-out similarities of two classifiers: the class prototypes and a ridge regression."""
    by_prototypes = compute_leave_one_out_similarities(support, np.arange(len(support)))
    by_ridge = compute_ridge_similarities(support)
    return ClassSimilarities(
        same_class=by_prototypes.same_class + by_ridge.same_class,
        nearest_other_class=by_prototypes.nearest_other_class + by_ridge.nearest_other_class,
        nearest_other_label=by_prototypes.nearest_other_label,
    )


def _compute_scores(similarities: ClassSimilarities, labels: np.ndarray) -> LabelQualityScores:
    scores = LabelQualityScores(*np.full((3, len(labels)), -np.inf))
    is_scored = np.bincount(labels)[labels] >= _MIN_CLASS_SIZE
    if not is_scored.any():
        return scores
    same_class, nearest_other_class, _ = similarities.select(is_scored)
    medians, std = estimate_median_and_std(same_class, labels[is_scored])

    margins = (same_class - nearest_other_class) / std
    median_margin = min(np.median(margins), _MAX_MEDIAN_MARGIN)
    error_logits = _MARGIN_WEIGHT * margins + _MEDIAN_MARGIN_WEIGHT * median_margin + _BIAS
    scores.label_error[is_scored] = np.where(margins < 0, error_logits, -np.inf)

    far_thresholds = np.maximum(_FAR_RELATIVE_SIMILARITY * medians, medians - _FAR_STD_COUNT * std)
    scores.far_from_class[is_scored] = far_thresholds - same_class
    scores.near_other_class[is_scored] = nearest_other_class - _FAR_RELATIVE_SIMILARITY * np.median(medians)
    return scores
