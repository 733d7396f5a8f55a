from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relood
from relood.data_quality.duplicates import DuplicateGroups
from relood.detectors import Support, create_detector
from relood.fitting.held_out import ScoredImages
from relood.fitting.performance_estimate import hold_out_classes
from relood.metrics.ranking import RankedScores

FEATURE_DIM = 32


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_classes(rng, centers, class_size):
    labels = np.repeat(np.arange(len(centers)), class_size)
    return centers[labels] + rng.normal(size=(len(labels), FEATURE_DIM)), labels


def score_features(support_features, support_labels, test_features, spec="whitened"):
    detector = create_detector(spec).fit(Support(support_features, torch.tensor(support_labels)))
    return detector.score_all(test_features).numpy()


def estimate_from_features(features, labels, spec="whitened", accept=0.95):
    return relood.fit((features, labels), detector=spec, accept=accept).performance_estimate


@pytest.mark.parametrize("separation", [0.4, 0.7, 1.5])
def test_performance_estimate_matches_held_out_metrics(rng, separation):
    centers = separation * rng.normal(size=(60, FEATURE_DIM))
    support = sample_classes(rng, centers[:20], 40)
    test_features, test_labels = sample_classes(rng, centers, 40)
    expected = RankedScores(score_features(*support, test_features), test_labels < 20)
    estimate = estimate_from_features(*support)
    assert estimate.auroc == pytest.approx(expected.compute_auroc(), abs=0.04)
    assert estimate.unknown_accepted == pytest.approx(expected.compute_fpr95(), abs=0.1)


def test_performance_estimate_accepts_more_unknown_images_at_higher_rate(rng):
    support = sample_classes(rng, 0.7 * rng.normal(size=(6, FEATURE_DIM)), 30)
    strict, lenient = (estimate_from_features(*support, accept=accept) for accept in (0.8, 0.95))
    assert strict.unknown_accepted < lenient.unknown_accepted


def test_performance_estimate_is_not_inflated_by_near_duplicates(rng):
    features, labels = sample_classes(rng, np.zeros((6, FEATURE_DIM)), 20)  # identical classes, so AUROC is 0.5
    near_duplicates = features.repeat(4, 0) + rng.normal(0, 0.05, (4 * len(labels), FEATURE_DIM))
    assert estimate_from_features(near_duplicates, labels.repeat(4), "knn").auroc < 0.6


def test_performance_estimate_names_only_overlapping_classes(rng):
    centers = 1.5 * rng.normal(size=(5, FEATURE_DIM))
    separated = estimate_from_features(*sample_classes(rng, centers, 20))
    centers[3] = centers[1]
    overlapping = estimate_from_features(*sample_classes(rng, centers, 20))
    assert separated.confusions == [] and separated.accuracy == 1
    assert [confusion.classes for confusion in overlapping.confusions] == [("1", "3")]
    assert overlapping.accuracy == pytest.approx(0.8, abs=0.08)  # two of five classes are at chance


@pytest.mark.parametrize(
    ("class_count", "class_size", "options"),
    [
        pytest.param(1, 20, {}, id="one-class"),
        pytest.param(3, 5, {"spec": "knn:k=12"}, id="too-few-neighbors"),
    ],
)
def test_performance_estimate_has_no_auroc_without_usable_folds(rng, class_count, class_size, options):
    support = sample_classes(rng, rng.normal(size=(class_count, FEATURE_DIM)), class_size)
    assert estimate_from_features(*support, **options).auroc is None


def test_performance_estimate_of_classifier_has_no_auroc(color_dataset, make_tiny_model):
    estimate = relood.fit(color_dataset / "support", model=make_tiny_model(), detector="energy").performance_estimate
    assert (estimate.auroc, estimate.unknown_accepted) == (None, None)


@settings(max_examples=15)
@given(
    class_sizes=st.lists(st.sampled_from([1, 2, 7, 4000]), min_size=2, max_size=12) | st.just([8] * 900),
    group_size=st.integers(1, 3),
)
def test_hold_out_classes_uses_bounded_folds_of_complete_groups(class_sizes, group_size):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    class_starts = np.searchsorted(labels, labels)
    group_ids = class_starts + (np.arange(len(labels)) - class_starts) // group_size
    support = Support(np.random.default_rng(0).normal(size=(len(labels), 4)), torch.tensor(labels))
    folds = []

    def score_perfectly(indices):
        train, held_out = folds[-1]
        held_out.extend(indices)
        return ScoredImages(indices, np.isin(labels[indices], labels[train]).astype(float), labels[indices])

    scorer = SimpleNamespace(support=support, labels=labels, learns_from_support=True, score=score_perfectly)
    scorer.fit = lambda indices: folds.append((indices, []))

    result = hold_out_classes(scorer, DuplicateGroups(group_ids, group_ids))

    if max(class_sizes) <= group_size:
        assert result is None
    else:
        assert result.auroc == pytest.approx(1) and not result.unknown.scores.any()
    assert len(folds) <= 5
    for train, held_out in folds:
        assert len(train) + len(held_out) <= 5000
        assert not np.isin(group_ids[held_out], group_ids[train]).any()
