import numpy as np
import pytest
from scipy import stats

from relood.evaluation.tasks import ResampledResult, aggregate_tasks, compute_mean_over_groups
from tests.helpers.reports import create_task_result


def create_resampled_result(auroc, resample_count=10, **fields):
    """Create a result without sampling error: every resample equals its metrics."""
    resamples = np.repeat([[auroc], [1 - auroc]], resample_count, axis=1)
    return ResampledResult(create_task_result(auroc, **fields), resamples)


def test_compute_mean_over_groups_weights_groups_equally():
    assert compute_mean_over_groups([("a", 0.2), ("b", 0.9), ("a", 0.4)]) == pytest.approx(0.6)


def test_aggregate_tasks_averages_metrics_and_resamples_by_group():
    tasks = [create_resampled_result(auroc, group=group) for group, auroc in (("a", 0.2), ("b", 0.9), ("a", 0.4))]
    group_means, mean = aggregate_tasks(tasks)
    assert [metrics.group for metrics in (*group_means, mean)] == ["a", "b", "mean"]
    for metrics, expected in zip((*group_means, mean), (0.3, 0.9, 0.6), strict=True):
        assert (metrics.auroc, *metrics.auroc_interval) == pytest.approx([expected] * 3)
        assert (metrics.fpr95, *metrics.fpr95_interval) == pytest.approx([1 - expected] * 3)


def test_aggregate_tasks_omits_accuracy_that_a_task_lacks():
    tasks = [create_resampled_result(0.5, group="a", accuracy=0.75), create_resampled_result(0.5, group="b")]
    group_means, mean = aggregate_tasks(tasks)
    assert [metrics.accuracy for metrics in (*group_means, mean)] == [0.75, None, None]


def test_aggregate_tasks_interval_over_draws_matches_student_t():
    aurocs = [0.60, 0.64, 0.70, 0.73, 0.78]
    tasks = [create_resampled_result(auroc, resample_count=50_000, draw=draw) for draw, auroc in enumerate(aurocs)]
    _, mean = aggregate_tasks(tasks)
    expected = stats.t.interval(0.95, len(aurocs) - 1, np.mean(aurocs), stats.sem(aurocs))
    assert mean.auroc_interval == pytest.approx(expected, abs=0.003)
