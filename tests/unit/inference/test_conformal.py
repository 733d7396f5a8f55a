import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relood.inference.conformal import (
    ConformalCalibration,
    clip_to_achievable_rate,
    compute_conformal_quantiles,
    count_required_images,
    create_rejection_grid,
    extrapolate_lower_tail,
)


def create_calibration(scores):
    rejection_rates = create_rejection_grid(0.95)
    return ConformalCalibration(rejection_rates, compute_conformal_quantiles(scores, rejection_rates), np.zeros(1))


@given(
    scores=st.lists(st.integers(-20, 20), min_size=2, max_size=40),
    accept=st.floats(0.001, 0.999),
    score=st.floats(-21, 21),
)
def test_calibration_p_value_agrees_with_threshold(scores, accept, score):
    calibration = create_calibration(np.array(scores, float))
    p_value = float(calibration(torch.tensor([score], dtype=torch.float64)))
    assert 0 < p_value <= 1
    if abs(p_value - (1 - accept)) > 1e-9:
        assert (p_value > 1 - accept) == (score >= calibration.compute_threshold(accept))


def test_calibration_p_values_are_conformal_ranks():
    scores = np.random.default_rng(0).normal(size=99)
    p_values = create_calibration(scores)(torch.from_numpy(np.sort(scores)))
    assert p_values[:-1].tolist() == pytest.approx(np.arange(1, 99) / 100, abs=1e-6)


@given(seed=st.integers(0, 1000), score_count=st.integers(1, 60), accept=st.floats(0.01, 0.99))
def test_conformal_quantile_equals_weibull_quantile(seed, score_count, accept):
    scores = np.random.default_rng(seed).normal(size=score_count)
    expected = np.quantile(scores, 1 - accept, method="weibull")
    assert compute_conformal_quantiles(scores, 1 - accept) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("score_count", "accept", "expected"), [(19, 0.95, 0.95), (30, 0.95, 0.95), (100, 0.8, 0.8), (5, 0.95, 5 / 6)]
)
def test_conformal_quantile_accepts_achievable_rate(score_count, accept, expected):
    rng = np.random.default_rng(0)
    # For uniform scores, a threshold is its own rejection rate.
    thresholds = [compute_conformal_quantiles(rng.random(score_count), 1 - accept) for _ in range(3000)]
    assert clip_to_achievable_rate(accept, score_count) == pytest.approx(expected)
    assert 1 - np.mean(thresholds) == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(("accept", "expected"), [(0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_count_required_images_is_exact_at_round_rates(accept, expected):
    assert count_required_images(accept) == expected


def test_extrapolate_lower_tail_applies_only_below_smallest_achievable_rate():
    scores = np.arange(9.0)  # the lowest three are 1.5 below the third on average
    distances = extrapolate_lower_tail(scores, np.arange(9), np.array([0.01, 0.1, 0.5]))
    assert distances == pytest.approx([1.5 * np.log(10), 0, 0])
