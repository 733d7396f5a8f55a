"""Cluster rejected images into likely new classes."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from relood.data.samples import ClassIndex, select_evenly_spaced
from relood.inference.feature_bank import FeatureBank
from relood.utils.linalg import compute_linear_uncached

_MIN_CLUSTER_SIZE = 3
# The size of the support sample on which distances within and between classes are measured.
_SAMPLED_CLASS_COUNT = 100
_SAMPLED_IMAGES_PER_CLASS = 12
# The fraction of the support set's mean feature that is subtracted before cosine distances are computed.
_CENTERING = 0.9
# The same for the rejected images' own mean, if the detector has no feature bank.
_FALLBACK_CENTERING = 0.5
# Features whose mean exceeds their spread by more than this factor are centered further, since float32 cannot
# resolve their cosines.
_MAX_OFFSET_RATIO = 10
# Where the linkage cutoff lies between the support's median distance within classes (0) and between them (1).
_CUTOFF_FRACTION = 0.3
# The linkage cutoff if the support set does not provide both medians.
_FALLBACK_CUTOFF = 0.7


@dataclass(frozen=True)
class Clustering:
    """The clusters of some images.

    Attributes:
        clusters: The indices in each cluster, from the largest cluster to the smallest, each with its most central
            image first. Images in no cluster of at least `_MIN_CLUSTER_SIZE` are omitted.
        center: The (feature_dim,) vector that is subtracted from normalized features.
        means: The (clusters, feature_dim) mean of each cluster's centered and normalized features.
        cutoff: The maximum mean cosine distance at which clusters are merged.
    """

    clusters: list[np.ndarray]
    center: Tensor
    means: Tensor
    cutoff: float

    def find_cluster(self, feature: Tensor) -> int | None:
        """Return the index of the cluster that average linkage would merge another image into, or None."""
        if not self.clusters:
            return None
        mean_distances = 1 - self.means @ _normalize_features(feature[None], self.center)[0]
        return int(mean_distances.argmin()) if mean_distances.min() <= self.cutoff else None


def cluster_rejected_images(features: Tensor, feature_bank: FeatureBank | None) -> Clustering:
    """Find clusters of `features` (n, feature_dim) that are about as tight as a support class, by average linkage."""
    if len(features) < _MIN_CLUSTER_SIZE:
        return Clustering([], torch.empty(0), torch.empty(0), cutoff=0)
    if feature_bank:
        center, cutoff = _estimate_center_and_cutoff(feature_bank)
    else:
        center = _compute_center(features, _FALLBACK_CENTERING)
        cutoff = _FALLBACK_CUTOFF
    distances = _compute_cosine_distances(features, center)
    tree = linkage(squareform(distances, checks=False), "average")
    cluster_index = ClassIndex(fcluster(tree, cutoff, "distance"))

    clusters = []
    for cluster_id in np.argsort(-cluster_index.sizes, kind="stable"):
        members = cluster_index[cluster_id]
        if len(members) >= _MIN_CLUSTER_SIZE:
            total_distances = distances[np.ix_(members, members)].sum(1)
            clusters.append(members[total_distances.argsort()])
    normalized_features = _normalize_features(features, center)
    means = [normalized_features[members].mean(0) for members in clusters]
    return Clustering(clusters, center, torch.stack(means) if means else torch.empty(0), cutoff)


def _estimate_center_and_cutoff(feature_bank: FeatureBank) -> tuple[Tensor, float]:
    class_index = ClassIndex(feature_bank.labels.numpy())
    rng = np.random.default_rng(0)
    sampled_labels = select_evenly_spaced(len(class_index), _SAMPLED_CLASS_COUNT)
    indices = np.concatenate(
        [class_index.sample_class(label, _SAMPLED_IMAGES_PER_CLASS, rng) for label in sampled_labels]
    )
    labels = feature_bank.labels[torch.from_numpy(indices)]
    features = feature_bank.class_means[labels] + feature_bank.residuals[indices]
    center = _compute_center(features, _CENTERING)

    pair_distances = squareform(_compute_cosine_distances(features, center), checks=False)
    is_same_class = squareform(labels[:, None] == labels, checks=False)
    if is_same_class.all() or not is_same_class.any():
        return center, _FALLBACK_CUTOFF
    within_distance = np.median(pair_distances[is_same_class])
    between_distance = np.median(pair_distances[~is_same_class])
    return center, float(within_distance + _CUTOFF_FRACTION * (between_distance - within_distance))


def _compute_center(features: Tensor, centering: float) -> Tensor:
    normalized_features = F.normalize(features).double()
    mean = normalized_features.mean(0)
    spread = (normalized_features - mean).square().sum(1).mean().sqrt()
    if spread > 0 and mean.norm() > _MAX_OFFSET_RATIO * spread:
        centering = 1 - (1 - centering) * float(spread / mean.norm())
    return (centering * mean).float()


def _normalize_features(features: Tensor, center: Tensor) -> Tensor:
    return F.normalize(F.normalize(features) - center)


def _compute_cosine_distances(features: Tensor, center: Tensor) -> np.ndarray:
    normalized_features = _normalize_features(features, center)
    similarities = compute_linear_uncached(normalized_features, normalized_features)
    return (1 - similarities).relu_().numpy()
