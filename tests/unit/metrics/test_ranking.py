import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

from relood import UserError
from relood.metrics import RankedScores


def compute_sklearn_fpr95(is_positive, scores, weights=None):
    fpr, tpr, _ = roc_curve(is_positive, scores, sample_weight=weights, drop_intermediate=False)
    return fpr[np.argmax(tpr >= 0.95)]


@given(
    seed=st.integers(0, 1000),
    known_count=st.integers(1, 60),
    unknown_count=st.integers(1, 60),
    level_count=st.sampled_from([1, 3, 10, 10**6]),
    scale=st.sampled_from([1e-30, 1e-4, 1, 1e30]),
    offset=st.sampled_from([0, 20]),
)
def test_ranked_scores_match_sklearn_with_ties_and_extreme_scales(
    seed, known_count, unknown_count, level_count, scale, offset
):
    is_known = np.random.default_rng(seed).permutation(np.repeat([True, False], [known_count, unknown_count]))
    levels = np.random.default_rng(seed).integers(level_count, size=len(is_known))
    scores = (levels + is_known * (level_count // 3) + offset) * scale
    ranking = RankedScores(scores, is_known)
    assert ranking.compute_auroc() == pytest.approx(roc_auc_score(is_known, scores))
    assert ranking.compute_fpr95() == pytest.approx(compute_sklearn_fpr95(is_known, scores))
    assert ranking.compute_fpr95_openood() == pytest.approx(compute_sklearn_fpr95(~is_known, -scores))
    assert ranking.compute_aupr_known() == pytest.approx(average_precision_score(is_known, scores))
    assert ranking.compute_aupr_unknown() == pytest.approx(average_precision_score(~is_known, -scores))
    expected_curve = roc_curve(is_known, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(ranking.compute_roc_curve(), expected_curve, atol=1e-12)


def test_weighted_metrics_match_sklearn():
    rng = np.random.default_rng(0)
    is_known = rng.random(200) < 0.5
    weights = rng.exponential(size=(200, 5))
    scores = (rng.normal(size=200) + is_known).round(1)
    auroc, fpr95 = RankedScores(scores, is_known).compute_weighted_metrics(weights)
    assert auroc == pytest.approx([roc_auc_score(is_known, scores, sample_weight=column) for column in weights.T])
    assert fpr95 == pytest.approx([compute_sklearn_fpr95(is_known, scores, column) for column in weights.T])


@pytest.mark.parametrize(
    ("scores", "is_known", "pattern"),
    [([1, np.nan], [1, 0], "NaN"), ([1, 2], [1, 1], "unknown.*2 known of 2"), ([1, 2, 3], [1, 0], r"\(3,\).*\(2,\)")],
)
def test_ranked_scores_reject_invalid_input(scores, is_known, pattern):
    with pytest.raises(UserError, match=pattern):
        RankedScores(scores, is_known)
