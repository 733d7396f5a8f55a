import pytest
import torch

from relood.metrics.modules import AUROC, FPR95, GatheredFeatures, ScoreSpread


@pytest.mark.parametrize(("metric_class", "expected"), [(AUROC, 7 / 9), (FPR95, 2 / 3)])
def test_ranking_metric_does_not_saturate_with_large_scores(metric_class, expected):
    scores = torch.tensor([20.0, 22, 21, 23, 0.5, 0.2])
    is_known = torch.tensor([0, 1, 0, 1, 1, 0])
    metric = metric_class()
    for batch in zip(scores.split(2), is_known.split(2), strict=True):
        metric.update(*batch)
    assert metric.compute().item() == pytest.approx(expected)


@pytest.mark.parametrize(("scores", "expected"), [([1.0, 3.0], 0.5), ([0.0, 0.0], 0.0)])
def test_score_spread_is_std_over_mean_magnitude(scores, expected):
    metric = ScoreSpread()
    metric.update(torch.tensor(scores))
    assert metric.compute().item() == pytest.approx(expected)


def test_gathered_features_are_sorted_by_index():
    metric = GatheredFeatures()
    metric.update(torch.tensor([[2.0], [0.0]]), torch.tensor([2, 0]))
    metric.update(torch.tensor([[1.0]]), torch.tensor([1]))
    features, indices = metric.compute()
    assert features.flatten().tolist() == indices.tolist() == [0, 1, 2]
