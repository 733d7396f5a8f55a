import numpy as np
import pytest
from scipy.stats import norm, ttest_1samp

from relood.metrics import (
    BayesianBootstrap,
    RankedScores,
    compute_confidence_interval,
    compute_rate_interval,
    sample_mean_error,
)


def sample_gaussian_ranking(rng, image_count, shift):
    """Rank standard normal scores, of which the first half are known and increased by `shift`."""
    is_known = np.arange(image_count) < image_count // 2
    return RankedScores(rng.normal(size=image_count) + shift * is_known, is_known)


def sample_intervals(image_count, shift, trial_count):
    """Return the lower and the upper bounds of AUROC and FPR95, each of shape (trial_count, 2)."""
    rng = np.random.default_rng(0)
    intervals = []
    for seed in range(trial_count):
        ranking = sample_gaussian_ranking(rng, image_count, shift)
        resampled = BayesianBootstrap(image_count, 400, seed).resample_metrics(ranking, np.arange(image_count))
        intervals.append([compute_confidence_interval(values) for values in resampled])
    return np.moveaxis(intervals, 2, 0)


def test_bootstrap_intervals_cover_true_auroc_and_fpr95():
    true_metrics = np.array([norm.cdf(1.5 / 2**0.5), norm.sf(norm.ppf(0.05, 1.5))])
    lower, upper = sample_intervals(image_count=600, shift=1.5, trial_count=200)
    coverage = np.mean((lower <= true_metrics) & (true_metrics <= upper), axis=0)
    assert coverage == pytest.approx([0.95, 0.95], abs=0.04)


@pytest.mark.parametrize("shift", [3.0, 4.0])
def test_bootstrap_interval_covers_true_auroc_near_1(shift):
    true_auroc = norm.cdf(shift / 2**0.5)
    lower, upper = sample_intervals(image_count=100, shift=shift, trial_count=300)[:, :, 0]
    assert np.mean((lower <= true_auroc) & (true_auroc <= upper)) >= 0.93
    assert np.mean(true_auroc - lower) < 0.05


def test_bootstrap_correlates_only_tasks_with_shared_images():
    ranking = sample_gaussian_ranking(np.random.default_rng(0), image_count=200, shift=1)
    bootstrap = BayesianBootstrap(400)
    first, shared, disjoint = (bootstrap.resample_metrics(ranking, np.arange(200) + start)[0] for start in (0, 0, 200))
    assert ((first + shared) / 2).std() == pytest.approx(first.std())
    assert ((first + disjoint) / 2).std() == pytest.approx(first.std() / 2**0.5, rel=0.1)


@pytest.mark.parametrize("values", [[0.8, 0.9], [0.7, 0.75, 0.9], [0.5, 0.6, 0.61, 0.62, 0.7]])
def test_sample_mean_error_matches_students_t_interval(values):
    errors = sample_mean_error(np.array([values]), 200_000)[0]
    expected = np.array(ttest_1samp(values, 0).confidence_interval()) - np.mean(values)
    assert compute_confidence_interval(errors) == pytest.approx(expected, rel=0.04)


def test_rate_interval_is_clipped_to_unit_range():
    assert compute_rate_interval(np.linspace(0.5, 1.5, 1001)) == pytest.approx((0.525, 1.0))
