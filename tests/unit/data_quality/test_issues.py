import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relood
from relood.data_quality.issues import IssueRecord, IssueType, find_issues
from relood.detectors import Support
from tests.helpers.feature_clusters import sample_class_features

FEATURE_DIM = 64


def find_issues_by_index(features, labels, feature_dims=(FEATURE_DIM,)):
    """Return each image's issue by its index, and check that no image has two."""
    issues = find_issues(Support(features, torch.tensor(labels)), feature_dims).issues
    issues_by_index = {issue.image_index: issue for issue in issues}
    assert len(issues_by_index) == len(issues)
    return issues_by_index


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), class_count=st.integers(3, 15))
def test_find_issues_finds_injected_outliers_and_label_errors(seed, class_count):
    rng = np.random.default_rng(seed)
    true_labels = np.arange(450) % class_count
    features = sample_class_features(rng, true_labels)
    features[:10] = 1.4 * rng.normal(size=(10, FEATURE_DIM))
    labels = true_labels.copy()
    labels[10:20] = (true_labels[10:20] + rng.integers(1, class_count, 10)) % class_count

    issues = find_issues_by_index(features, labels)

    true_positive_count = sum(index < 20 for index in issues)
    assert true_positive_count >= 18
    assert len(issues) - true_positive_count <= 4
    for index in range(10, 20):
        assert (issues[index].issue_type, issues[index].suggested_label) == (IssueType.LABEL_ERROR, true_labels[index])
    assert sum(index < 10 and issue.issue_type == IssueType.OUTLIER for index, issue in issues.items()) >= 5


@settings(max_examples=10)
@given(seed=st.integers(0, 1000))
def test_find_issues_finds_single_outlier(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(128) % 8
    features = sample_class_features(rng, labels, center_std=1.5)
    features[0] = 1.8 * rng.normal(size=FEATURE_DIM) - 0.2 * features[8]
    assert list(find_issues_by_index(features, labels)) == [0]


@pytest.fixture(scope="module")
def ensemble_support():
    """The features and labels of two encoders. Images 0 to 4 have wrong labels, and 5 to 9 are outliers.

    One encoder separates the classes, but with a small variance. The other is only noise, with a large variance.
    """
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 5
    informative = 0.1 * sample_class_features(rng, labels) + 1
    noise = sample_class_features(rng, labels, center_std=0)
    labels[:5] = (labels[:5] + 1) % 5
    informative[5:10] = 0.14 * rng.normal(size=(5, FEATURE_DIM)) + 1
    normalized_parts = [part / np.linalg.norm(part, axis=1, keepdims=True) for part in (informative, noise)]
    return np.hstack(normalized_parts), labels


def test_find_issues_weights_encoders_by_class_separation(ensemble_support):
    issues = find_issues_by_index(*ensemble_support, feature_dims=(FEATURE_DIM, FEATURE_DIM))
    assert [issues[index].issue_type for index in range(5)] == [IssueType.LABEL_ERROR] * 5
    assert issues.keys() <= set(range(10))
    assert len(issues) >= 9


def test_fit_removes_outliers_that_only_one_encoder_detects(ensemble_support):
    features, labels = ensemble_support
    embeddings = {"features": features, "labels": labels, "relood": json.dumps({"widths": [FEATURE_DIM, FEATURE_DIM]})}
    outlier_names = relood.fit(embeddings, detector="whitened").strays
    outlier_indices = {int(name.split("#")[1]) for name in outlier_names}
    assert len(outlier_indices & set(range(5, 10))) >= 4


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), class_size=st.sampled_from([1, 2, 20]), center_std=st.sampled_from([0.0, 1.0]))
def test_find_issues_reports_cross_class_duplicate_in_both_classes(seed, class_size, center_std):
    rng = np.random.default_rng(seed)
    labels = np.arange(6 * class_size) % 6
    features = sample_class_features(rng, labels, center_std)
    duplicate = features[0] + rng.normal(0, 0.01, FEATURE_DIM)

    issues = find_issues_by_index(np.vstack([features, duplicate]), [*labels, 3])

    pairs = {index: issue.duplicate_index for index, issue in issues.items() if issue.duplicate_index is not None}
    assert pairs == {0: len(labels), len(labels): 0}


def test_find_issues_tests_near_duplicates_as_their_first_image():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    features = sample_class_features(rng, labels)
    # Image 0 gets 3 near-duplicates. Image 1 gets 15, and they all share its wrong label.
    originals = [0] * 3 + [1] * 15
    duplicates = features[originals] + rng.normal(0, 0.05, (len(originals), FEATURE_DIM))
    labels[1] = 2

    issues = find_issues_by_index(np.vstack([features, duplicates]), [*labels, *labels[originals]])

    assert set(issues.values()) == {
        IssueRecord(1, IssueType.LABEL_ERROR, suggested_label=1, duplicate_index=None),
        *(IssueRecord(index, IssueType.NEAR_DUPLICATE, None, duplicate_index=0) for index in range(60, 63)),
        *(IssueRecord(index, IssueType.LABEL_ERROR, suggested_label=1, duplicate_index=1) for index in range(63, 78)),
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("class_sizes", [[1], [2], [30], [1, 1], [2, 2, 2], [1, 2, 30], [200, 4, 4]], ids=str)
def test_find_issues_reports_nothing_for_small_or_imbalanced_clean_set(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    features = sample_class_features(np.random.default_rng(0), labels, center_std=1.5)
    assert find_issues_by_index(features, labels) == {}


@pytest.mark.filterwarnings("error")
def test_find_issues_reports_identical_features_as_near_duplicates():
    issues = find_issues_by_index(np.ones((8, FEATURE_DIM)), [0, 1] * 4)
    assert [issue.issue_type for issue in issues.values()] == [IssueType.NEAR_DUPLICATE] * 8
