import numpy as np
import pytest

from tests.helpers.feature_clusters import make_isotropic_task


def normalize_rows(array):
    return array / np.linalg.norm(array, axis=1, keepdims=True)


def compute_class_means(features, labels):
    return np.stack([features[labels == label].mean(0) for label in np.unique(labels)])


@pytest.mark.parametrize("class_size", [3, 20], ids=["low rank", "full rank"])
def test_whitened_matches_documented_formula(class_size):
    task = make_isotropic_task([class_size] * 4, feature_dim=24)
    labels = task.labels.numpy()
    features = normalize_rows(task.features.double().numpy())
    queries = normalize_rows(task.queries.double().numpy())

    deviations = features - compute_class_means(features, labels)[labels]
    covariance = np.cov(deviations, rowvar=False, bias=True)
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(24) + covariance / (15 * covariance.diagonal().mean()))

    def whiten_features(array):
        return normalize_rows((array - 0.55 * features.mean(0)) @ eigenvectors / eigenvalues**0.5)

    class_means = compute_class_means(whiten_features(features), labels)
    prototypes = class_means / np.linalg.norm(class_means, axis=1, keepdims=True) ** 1.5
    sorted_affinities = np.sort(whiten_features(queries) @ prototypes.T)
    expected = sorted_affinities[:, -1] - 0.5 / np.sqrt(4) * sorted_affinities[:, -2]

    assert task.score_queries("whitened").numpy() == pytest.approx(expected, abs=1e-5)


def test_whitened_maps_small_support_onto_prototypes_without_damping():
    task = make_isotropic_task([3] * 4)
    affinities = task.fit_detector("whitened:damping=1e-9").affinities(task.features)
    assert affinities.gather(1, task.labels[:, None]).numpy() == pytest.approx(1, abs=1e-3)
