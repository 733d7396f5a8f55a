"""Leave-one-out similarities of each support image to its own class and to the nearest other class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import median_abs_deviation

from relood.data.samples import ClassIndex
from relood.detectors import Support
from relood.detectors.whitened import Whitened, scale_prototypes
from relood.models.layers import concatenate_normalized
from relood.utils.linalg import compute_linear, compute_linear_uncached

# The maximum number of images of one class that are compared with the prototypes in one step.
_CLASS_CHUNK_SIZE = 4096
# The L2 penalty of the ridge regression from normalized features to one-hot labels.
_RIDGE_PENALTY = 1.0
# A class's median similarity is shrunk toward the median of all classes, which counts as this many of its images.
_MEDIAN_PRIOR_COUNT = 3
# Prevents a division by zero where all similarities are equal.
_MIN_STD = 1e-6
# The offset ratio of a pretrained encoder's features, on which the thresholds of all checks were chosen.
_TYPICAL_OFFSET_RATIO = 1.0


class ClassSimilarities(NamedTuple):
    """Three (n,) arrays, with one element for each support image.

    Attributes:
        same_class: The similarity to the other images of its class, or 0 if there are none.
        nearest_other_class: The highest similarity to another class, or −1 if there is only one class.
        nearest_other_label: The label of that class.
    """

    same_class: np.ndarray
    nearest_other_class: np.ndarray
    nearest_other_label: np.ndarray

    def select(self, indices: np.ndarray) -> ClassSimilarities:
        return ClassSimilarities(*(array[indices] for array in self))


def compute_leave_one_out_similarities(support: Support, duplicate_ids: np.ndarray) -> ClassSimilarities:
    """Compute similarities to the class prototypes, where an image's own prototype excludes it and its duplicates.

    Args:
        support: L2-normalized features.
        duplicate_ids: (n,) ids. Images with the same id are left out together.
    """
    class_means = support.class_means()
    prototypes = scale_prototypes(class_means)
    class_index = ClassIndex(support.labels.numpy())
    similarities = ClassSimilarities(np.zeros(len(support)), np.zeros(len(support)), np.zeros(len(support), np.int64))
    for label, class_size in enumerate(class_index.sizes.tolist()):
        class_sum = class_means[label] * class_size
        for indices in split_indices(class_index[label], _CLASS_CHUNK_SIZE):
            features = support.read(indices)
            _, set_ids = np.unique(duplicate_ids[indices], return_inverse=True)
            left_out_sums, left_out_counts = _sum_within_sets(features, torch.from_numpy(set_ids).to(features.device))
            remaining_means = (class_sum - left_out_sums) / (class_size - left_out_counts).clamp(min=1)
            same_class = (features * scale_prototypes(remaining_means)).sum(1)
            other_classes = compute_linear(features, prototypes)
            other_classes[:, label] = -1
            for array, values in zip(similarities, (same_class, *other_classes.max(1)), strict=True):
                array[indices] = values.cpu().numpy()
    return similarities


def compute_ridge_similarities(support: Support) -> ClassSimilarities:
    """Compute the leave-one-out predictions of a ridge regression from normalized features to one-hot labels.

    Unlike the class means, the regression finds the directions that separate similar classes.
    """
    class_sizes = support.labels.bincount().float().to(support.device)
    # Without these weights, the images of a rare class would be assigned to the common classes.
    class_weights = (class_sizes.median() / class_sizes)[:, None]
    second_moment = _RIDGE_PENALTY * torch.eye(support.feature_dim, dtype=torch.float64, device=support.device)
    class_sums = torch.zeros(support.class_count, support.feature_dim, device=support.device)
    for features, labels in support.iterate_chunks():
        weighted_features = features * class_weights[labels]
        second_moment += compute_linear_uncached(features.T, weighted_features.T)
        class_sums.index_add_(0, labels, weighted_features)
    inverse_moment = torch.cholesky_inverse(torch.linalg.cholesky(second_moment)).float()

    chunk_results = []
    for features, labels in support.iterate_chunks():
        solutions = compute_linear_uncached(features, inverse_moment)
        in_sample_predictions = compute_linear_uncached(solutions, class_sums)
        # The closed form of leave-one-out regression: (ŷ − h y) / (1 − h), for the leverage h.
        leverages = class_weights[labels] * (solutions * features).sum(1, keepdim=True)
        predictions = (in_sample_predictions - leverages * F.one_hot(labels, len(class_sums))) / (1 - leverages)
        same_class = predictions.gather(1, labels[:, None])[:, 0]
        other_classes = predictions.scatter(1, labels[:, None], -1)
        chunk_results.append((same_class, *other_classes.max(1)))
    return ClassSimilarities(*(torch.cat(chunks).cpu().numpy() for chunks in zip(*chunk_results, strict=True)))


def estimate_median_and_std(similarities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Estimate the (n,) median of `similarities` in each image's class, and a robust standard deviation about it."""
    _, contiguous_labels = np.unique(labels, return_inverse=True)
    class_index = ClassIndex(contiguous_labels)
    class_medians = np.array([np.median(similarities[class_index[label]]) for label in range(len(class_index))])
    weighted_sums = class_index.sizes * class_medians + _MEDIAN_PRIOR_COUNT * np.median(similarities)
    medians = (weighted_sums / (class_index.sizes + _MEDIAN_PRIOR_COUNT))[contiguous_labels]
    std = float(median_abs_deviation(similarities - medians, scale="normal"))
    return medians, max(std, _MIN_STD)


def reduce_common_offset(support: Support, feature_dims: Sequence[int]) -> Support:
    """Return `support`, nearly centered if its common offset would make all images near-duplicates in float32."""
    detector = Whitened().set_feature_dims(feature_dims)
    detector.fit_offset(support, detector.max_offset_ratio)
    if detector.offset is None:
        return support
    detector.fit_offset(support, _TYPICAL_OFFSET_RATIO)
    return support.map(lambda features: concatenate_normalized(detector.split_features(features)))


def whiten_support(support: Support, feature_dims: Sequence[int]) -> Support:
    """Map `support` to unit vectors in the space of the `whitened` detector, for encoders with `feature_dims`."""
    detector = Whitened().set_feature_dims(feature_dims).fit(support)
    return support.map(lambda features: detector.concatenate_encoders(detector.whiten_features(features)))


def split_indices(indices: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Split `indices` into consecutive chunks of nearly equal size, none larger than `max_size`."""
    return np.array_split(indices, 1 + len(indices) // max_size)


def _sum_within_sets(features: torch.Tensor, set_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return, for each image, the (n, d) sum of the features in its set and the (n, 1) size of that set."""
    sums = torch.zeros_like(features).index_add_(0, set_ids, features)
    return sums[set_ids], set_ids.bincount()[set_ids, None]
