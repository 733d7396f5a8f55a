import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from relood.inference.clustering import cluster_rejected_images


@pytest.mark.parametrize("class_count", [1, 3])
def test_clusters_match_new_classes_and_omit_singletons(feature_detector, make_gaussian_features, class_count):
    features, labels = make_gaussian_features(["dog", "eel", "fox"], 15)
    singletons = [make_gaussian_features([f"singleton {index}"], 1, index)[0] for index in range(4)]
    rejected = torch.from_numpy(np.concatenate([features[: 15 * class_count], *singletons]))

    clusters = cluster_rejected_images(rejected, feature_detector.feature_bank).clusters

    indices = np.concatenate(clusters)
    cluster_ids = np.repeat(range(len(clusters)), [len(cluster) for cluster in clusters])
    assert sorted(indices) == list(range(15 * class_count))
    assert adjusted_rand_score(labels[indices], cluster_ids) == 1


def test_clusters_match_new_classes_with_large_common_offset(make_gaussian_features):
    features, labels = make_gaussian_features(["dog", "eel", "fox"], 15)
    clusters = cluster_rejected_images(torch.from_numpy(features + 1e4), feature_bank=None).clusters
    assert sorted(labels[cluster].tolist() for cluster in clusters) == labels.reshape(3, 15).tolist()
