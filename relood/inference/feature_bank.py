"""The features that a detector's file stores, so that `fit --from` needs none of the original images."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from relood.data.samples import ClassIndex
from relood.detectors import Support
from relood.detectors.relation_features import MAX_EXEMPLARS
from relood.detectors.support import CHUNK_SIZE
from relood.features.feature_set import LazyFeatures
from relood.inference.score_sample import ScoreSample
from relood.inference.signatures import SIGNATURE_DIM, compute_signatures

# A larger support set is sampled, but never to fewer than `MAX_EXEMPLARS` images in a class.
MAX_STORED_IMAGES = 8192


@dataclass(frozen=True, eq=False)
class FeatureBank:
    """The support set's features, or a sample of each class that is shifted onto the mean of the complete class.

    Attributes:
        class_means: (classes, feature_dim) means of the complete classes.
        class_sizes: (classes,) image counts of the complete classes.
        residuals: (n, feature_dim) bfloat16 offsets of the stored images from the stored images' class mean.
        labels: (n,) labels of the stored images.
        digests: (n,) content digests of the stored images.
        unlabeled_features: The features that the detector was adapted to.
        calibration_features: The features of the known images that `calibrate` set the threshold on.
        outlier_features: The features of excluded support images. Outlier detection depends on all classes, so it is
            repeated when images are added.
        outlier_labels: The labels of those images.
        outlier_digests: The content digests of those images.
        omitted_signatures: The signatures of the support images whose features are not stored, by which `calibrate`
            recognizes them.
        score_sample: The cross-validated scores of the support images, with which `calibrate` compares new ones. A
            file before format 3 has none.
    """

    class_means: Tensor
    class_sizes: Tensor
    residuals: Tensor
    labels: Tensor
    digests: Tensor
    unlabeled_features: Tensor = field(default_factory=lambda: torch.empty(0))
    calibration_features: Tensor = field(default_factory=lambda: torch.empty(0))
    outlier_features: Tensor = field(default_factory=lambda: torch.empty(0))
    outlier_labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    outlier_digests: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    omitted_signatures: Tensor = field(default_factory=lambda: torch.empty(0, SIGNATURE_DIM))
    score_sample: ScoreSample | None = None

    @classmethod
    def from_support(cls, support: Support, weights: np.ndarray, stored_indices: np.ndarray) -> FeatureBank:
        """Store the images at `stored_indices`. Image i of `support` represents `weights[i]` original images."""
        assert isinstance(support.features, LazyFeatures)
        class_sizes = np.bincount(support.labels.numpy(), weights)
        stored = replace(support, features=support.features.take(stored_indices), labels=support.labels[stored_indices])
        stored_means = stored.class_means()
        residuals = [(features - stored_means[labels]).bfloat16().cpu() for features, labels in stored.iterate_chunks()]
        return cls(
            class_means=_compute_weighted_class_means(support, weights, class_sizes).cpu(),
            class_sizes=torch.from_numpy(class_sizes),
            residuals=torch.cat(residuals),
            labels=stored.labels,
            digests=torch.from_numpy(support.features.digests[stored_indices]),
        )

    def add_outliers(self, features: LazyFeatures, labels: np.ndarray) -> FeatureBank:
        """Return a copy with these outliers, except those labeled −1, whose class is not in the support set."""
        indices = np.flatnonzero(labels >= 0)
        outliers = features.take(indices)
        return replace(
            self,
            outlier_features=outliers[:],
            outlier_labels=torch.from_numpy(labels[indices]),
            outlier_digests=torch.from_numpy(outliers.digests),
        )

    def add_omitted_signatures(self, signatures: Tensor) -> FeatureBank:
        return replace(self, omitted_signatures=torch.cat([self.omitted_signatures, signatures]))

    def get_signatures(self) -> Tensor:
        """Return the signatures of all images that were passed as support, including the outliers."""
        features, _, _ = self.restore_support_set()
        return torch.cat([compute_signatures(features), self.omitted_signatures])

    def restore_features(self) -> LazyFeatures:
        """Return the features of the stored images, without the outliers."""
        return _wrap_features(self.class_means[self.labels].add_(self.residuals), self.digests)

    def restore_support_set(self) -> tuple[LazyFeatures, np.ndarray, np.ndarray]:
        """Return the features including the outliers, their labels, and how many original images each represents."""
        feature_dim = self.class_means.shape[1]
        outliers = _wrap_features(self.outlier_features.view(-1, feature_dim), self.outlier_digests)
        labels = torch.cat([self.labels, self.outlier_labels])
        class_weights = self.class_sizes / self.labels.bincount()
        weights = torch.cat([class_weights[self.labels], torch.ones(len(outliers))])
        return self.restore_features().concatenate(outliers), labels.numpy(), weights.numpy()


def sample_stored_indices(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the ascending indices of the images to store: the same number from each class that has that many."""
    class_index = ClassIndex(labels)
    max_quota = bisect_right(
        range(1, MAX_STORED_IMAGES + 1), MAX_STORED_IMAGES, key=lambda quota: class_index.sizes.clip(max=quota).sum()
    )
    # The smallest exponential keys are a weighted sample without replacement.
    sampling_keys = np.random.default_rng(0).exponential(1 / weights)
    order = np.lexsort((sampling_keys, labels))
    ranks_in_class = np.arange(len(labels)) - class_index.starts[labels[order]]
    return np.sort(order[ranks_in_class < max(MAX_EXEMPLARS, max_quota)])


def _compute_weighted_class_means(support: Support, weights: np.ndarray, class_sizes: np.ndarray) -> Tensor:
    fractions = torch.from_numpy(weights / class_sizes[support.labels.numpy()]).to(support.device)
    means = torch.zeros(support.class_count, support.feature_dim, dtype=torch.float64, device=support.device)
    for (features, labels), chunk_fractions in zip(support.iterate_chunks(), fractions.split(CHUNK_SIZE), strict=True):
        means.index_add_(0, labels, chunk_fractions[:, None] * features)
    return means.float()


def _wrap_features(features: Tensor, digests: Tensor) -> LazyFeatures:
    contrasts = np.full(len(features), np.inf, np.float32)  # not stored; infinity is never treated as blank
    return LazyFeatures.from_tensor(features, digests.numpy(), contrasts)
