"""Metrics and confidence intervals for tasks, for groups of tasks, and for the mean over all groups.

Evaluation, validation during training and reports all average through this module.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from relood.data.suite import Task
from relood.evaluation.results import DetectionMetrics, Results, TaskResult, TaskScores
from relood.metrics import BayesianBootstrap, RankedScores, compute_rate_interval, sample_mean_error

# The metrics that have confidence intervals, in the order of the rows of every array of bootstrap resamples.
BOOTSTRAPPED_METRICS = ("auroc", "fpr95")

_AVERAGED_METRICS = ("auroc", "fpr95", "fpr95_openood", "aupr_known", "aupr_unknown", "comparisons")


class ResampledResult(NamedTuple):
    """A task's result, and the bootstrap resamples of its metrics, with shape (2, resample_count)."""

    result: TaskResult
    resamples: np.ndarray


class ResampledMeans(NamedTuple):
    """The bootstrap resamples of each group's mean and of the mean over groups, with shape (2, resample_count)."""

    by_group: dict[str, np.ndarray]
    overall: np.ndarray


def compute_task_metrics(
    task: Task, task_scores: TaskScores, bootstrap: BayesianBootstrap, **result_fields: Any
) -> ResampledResult:
    """Compute the metrics that follow from the scores; `result_fields` are the other fields of the `TaskResult`."""
    ranked = RankedScores(task_scores.scores, task_scores.known)
    resamples = bootstrap.resample_metrics(ranked, task_scores.images)
    result = TaskResult(
        task=task.name,
        group=task.group,
        draw=task.draw_index,
        auroc=ranked.compute_auroc(),
        auroc_interval=compute_rate_interval(resamples[0]),
        fpr95=ranked.compute_fpr95(),
        fpr95_interval=compute_rate_interval(resamples[1]),
        fpr95_openood=ranked.compute_fpr95_openood(),
        aupr_known=ranked.compute_aupr_known(),
        aupr_unknown=ranked.compute_aupr_unknown(),
        **result_fields,
    )
    return ResampledResult(result, resamples)


def compute_mean_over_groups(task_values: Iterable[tuple[str, float]]) -> float:
    """Average `(group, value)` pairs within each group and then over groups, so that all groups weigh the same."""
    return fmean(fmean(values) for values in _group_by_key(task_values).values())


def compute_mean_metric(results: Iterable[TaskResult], metric: str) -> float:
    """Compute the mean over groups of the field `metric`, which is NaN if any result lacks it."""
    task_values = ((result.group, getattr(result, metric)) for result in results)
    return compute_mean_over_groups((group, np.nan if value is None else value) for group, value in task_values)


def resample_means(repeats: Sequence[Sequence[ResampledResult]]) -> ResampledMeans:
    """Average the bootstrap resamples of one method's tasks, and add the error that is due to the repeats.

    Args:
        repeats: The results on all tasks, for each training seed or few-shot support set. The order determines the
            sampled error, so methods that are compared pairwise need the same order.
    """
    grouped_repeats = [_group_by_key((task.result.group, task) for task in tasks) for tasks in repeats]
    by_group = {
        group: _resample_group_mean([tasks_by_group[group] for tasks_by_group in grouped_repeats])
        for group in grouped_repeats[0]
    }
    return ResampledMeans(by_group, np.mean(list(by_group.values()), axis=0))


def aggregate_tasks(tasks: Sequence[ResampledResult]) -> tuple[list[DetectionMetrics], DetectionMetrics]:
    """Return the mean of each group of one method's `tasks`, and the mean over the groups."""
    tasks_by_draw = _group_by_key((task.result.draw, task) for task in tasks)
    resampled_means = resample_means(list(tasks_by_draw.values()))
    results = [task.result for task in tasks]
    results_by_group = _group_by_key((result.group, result) for result in results)
    group_means = [
        _average_results(group_results, group, resampled_means.by_group[group])
        for group, group_results in results_by_group.items()
    ]
    return group_means, _average_results(results, "mean", resampled_means.overall)


def append_metrics(results: Results, tasks: Sequence[ResampledResult]) -> None:
    """Append one method's task metrics to `results`, with their group means and their overall mean."""
    group_means, mean = aggregate_tasks(tasks)
    results.results += [task.result for task in tasks]
    results.groups += group_means
    results.means.append(mean)


def _resample_group_mean(repeats: Sequence[Sequence[ResampledResult]]) -> np.ndarray:
    resamples = np.mean([task.resamples for tasks in repeats for task in tasks], axis=0)
    repeat_means = [
        [compute_mean_metric((task.result for task in tasks), metric) for tasks in repeats]
        for metric in BOOTSTRAPPED_METRICS
    ]
    return resamples + sample_mean_error(np.array(repeat_means), resamples.shape[1])


def _average_results(results: Sequence[TaskResult], group: str, resamples: np.ndarray) -> DetectionMetrics:
    means: dict[str, Any] = {metric: compute_mean_metric(results, metric) for metric in _AVERAGED_METRICS}
    accuracy = compute_mean_metric(results, "accuracy")
    return DetectionMetrics(
        model=results[0].model,
        detector=results[0].detector,
        adapted=results[0].adapted,
        group=group,
        auroc_interval=compute_rate_interval(resamples[0]),
        fpr95_interval=compute_rate_interval(resamples[1]),
        accuracy=None if np.isnan(accuracy) else accuracy,
        **means,
    )


def _group_by_key[Key, Value](items: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    groups = defaultdict(list)
    for key, value in items:
        groups[key].append(value)
    return groups
