"""Combine the checks for outliers, label errors and near-duplicates into at most one issue for each support image."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from relood.data.samples import ClassIndex
from relood.data_quality.duplicates import find_cross_class_duplicates, find_first_occurrences, find_near_duplicates
from relood.data_quality.label_issues import score_label_quality
from relood.data_quality.outliers import estimate_outlier_probabilities, find_extreme_outliers
from relood.data_quality.similarity import reduce_common_offset
from relood.detectors import Support
from relood.detectors.support import select_subset

# The number of representative images that are reported for each class.
_REPRESENTATIVE_COUNT = 2


class IssueType(StrEnum):
    """The types of issue, in the order in which they are reported. The values appear in the CSV of `relood audit`."""

    OUTLIER = "stray"
    LABEL_ERROR = "mislabelled"
    NEAR_DUPLICATE = "near-copy"


class IssueRecord(NamedTuple):
    """One support image's issue.

    Attributes:
        image_index: The image's index in the support set.
        issue_type: The type of the issue.
        suggested_label: For a label error, the class that fits the image better.
        duplicate_index: The index of a near-duplicate of the image. An issue of any type can have one.
    """

    image_index: int
    issue_type: IssueType
    suggested_label: int | None
    duplicate_index: int | None


class IssueReport(NamedTuple):
    """The result of `find_issues`.

    Attributes:
        issues: The issues, ordered by type and then by decreasing confidence.
        representative_indices: For each class, the indices of its most typical images.
    """

    issues: list[IssueRecord]
    representative_indices: list[list[int]]


def find_issues(support: Support, feature_dims: Sequence[int], digests: np.ndarray | None = None) -> IssueReport:
    """Find the outliers, label errors and near-duplicates of a support set, from its features.

    The near-duplicates in a class are tested as one image. The first of them is not reported as a near-duplicate.

    Args:
        support: The labeled features.
        feature_dims: The feature dimension of each encoder.
        digests: (n,) content digests, equal for identical images. By default all images count as different.
    """
    support = reduce_common_offset(support, feature_dims)
    indices = np.arange(len(support))
    duplicate_ids, is_removed_by_fit, is_extreme = _find_duplicates_and_outliers(
        support, feature_dims, indices if digests is None else digests
    )
    similarities, label_scores = score_label_quality(support, feature_dims, duplicate_ids)

    # Removing a hard image costs `fit` little, but reporting one costs the user time, so a second test must agree.
    is_misfit = is_extreme | (is_removed_by_fit & (label_scores.far_from_class > 0))
    is_label_error = (label_scores.label_error > 0) & ((label_scores.near_other_class > 0) | ~is_misfit)
    is_outlier = is_misfit & ~is_label_error
    fits_label = ~is_outlier & ~is_label_error

    _, first_indices, set_ids = np.unique(duplicate_ids, return_index=True, return_inverse=True)
    is_first_of_set = first_indices[set_ids] == indices
    same_class_duplicates = np.where(is_first_of_set, -1, first_indices[set_ids])
    cross_class_duplicates = find_cross_class_duplicates(support, similarities)
    has_cross_class_duplicate = cross_class_duplicates >= 0
    duplicate_indices = np.where(has_cross_class_duplicate, cross_class_duplicates, same_class_duplicates)

    issues = []
    for issue_type, has_issue, sort_keys in (
        (IssueType.OUTLIER, is_outlier, -label_scores.far_from_class),
        (IssueType.LABEL_ERROR, is_label_error, -label_scores.label_error),
        (IssueType.NEAR_DUPLICATE, fits_label & (duplicate_indices >= 0), ~has_cross_class_duplicate),
    ):
        order = np.argsort(sort_keys[has_issue], kind="stable")
        for index in indices[has_issue][order].tolist():
            suggested_label = int(similarities.nearest_other_label[index]) if is_label_error[index] else None
            duplicate_index = int(duplicate_indices[index]) if duplicate_indices[index] >= 0 else None
            issues.append(IssueRecord(index, issue_type, suggested_label, duplicate_index))

    is_eligible = fits_label & is_first_of_set
    return IssueReport(issues, _select_representatives(support.labels.numpy(), similarities.same_class, is_eligible))


def _find_duplicates_and_outliers(
    support: Support, feature_dims: Sequence[int], digests: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's duplicate id, whether `fit` would remove it, and whether it is an extreme outlier.

    As in `fit`, exact duplicates are dropped first. They get the results of their first occurrence.
    """
    first_occurrences = find_first_occurrences(digests, support.labels.numpy())
    distinct_indices, inverse_indices = np.unique(first_occurrences, return_inverse=True)
    distinct_support = select_subset(support, distinct_indices)
    groups = find_near_duplicates(distinct_support, feature_dims)
    is_removed = estimate_outlier_probabilities(distinct_support, feature_dims, groups) == 1
    is_extreme = find_extreme_outliers(distinct_support, groups)
    return groups.duplicate_ids[inverse_indices], is_removed[inverse_indices], is_extreme[inverse_indices]


def _select_representatives(labels: np.ndarray, similarities: np.ndarray, is_eligible: np.ndarray) -> list[list[int]]:
    """Select, for each class, the eligible images with the highest `similarities` to it."""
    descending_order = np.argsort(-similarities, kind="stable")
    class_index = ClassIndex(labels[descending_order])
    rankings = (descending_order[class_index[label]] for label in range(len(class_index)))
    return [indices[is_eligible[indices]][:_REPRESENTATIVE_COUNT].tolist() for indices in rankings]
