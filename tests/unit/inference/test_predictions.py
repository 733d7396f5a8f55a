from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom

from relood.inference.predictions import PredictionSummary


@given(scored_count=st.integers(1, 3000), calibration_count=st.integers(2, 3000), accept=st.floats(0.5, 0.999))
def test_rejection_limit_is_beta_binomial_quantile(scored_count, calibration_count, accept):
    summary = PredictionSummary({"asked_acceptance": accept, "calibration_images": calibration_count})
    summary.accepted["a"] = scored_count
    alpha = (1 - accept) * (calibration_count + 1)
    beta = accept * (calibration_count + 1)
    assert summary.compute_rejection_limit() == betabinom.ppf(0.98, scored_count, alpha, beta)
