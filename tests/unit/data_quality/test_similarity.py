import numpy as np
import pytest
import torch

from relood.data_quality.similarity import compute_leave_one_out_similarities, compute_ridge_similarities
from relood.detectors import Support
from tests.helpers.feature_clusters import sample_class_features

LABELS = np.repeat([0, 1, 2], [4, 6, 20])


def test_ridge_similarities_match_refitting_without_each_image():
    features = sample_class_features(np.random.default_rng(0), LABELS) / 11  # about unit norm
    similarities = compute_ridge_similarities(Support(features, torch.tensor(LABELS)))

    class_sizes = np.bincount(LABELS)
    for index, label in enumerate(LABELS):
        sample_weights = np.median(class_sizes) / class_sizes[LABELS]
        sample_weights[index] = 0
        weighted_columns = features.T * sample_weights
        second_moment = weighted_columns @ features + np.eye(features.shape[1])
        predictions = features[index] @ np.linalg.solve(second_moment, weighted_columns @ np.eye(3)[LABELS])
        assert similarities.same_class[index] == pytest.approx(predictions[label], abs=1e-4)
        assert similarities.nearest_other_class[index] == pytest.approx(np.delete(predictions, label).max(), abs=1e-4)


def test_leave_one_out_similarities_exclude_duplicates_together():
    features = sample_class_features(np.random.default_rng(0), LABELS)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    duplicate_ids = np.arange(len(LABELS)) // 2
    similarities = compute_leave_one_out_similarities(Support(features, torch.tensor(LABELS)), duplicate_ids)

    for index, label in enumerate(LABELS):
        mean = features[(label == LABELS) & (duplicate_ids != duplicate_ids[index])].mean(0)
        expected = features[index] @ mean / np.linalg.norm(mean) ** 1.5
        assert similarities.same_class[index] == pytest.approx(expected, abs=1e-5)
