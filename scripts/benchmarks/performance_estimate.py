"""The error of the performance estimate that `fit` prints, against the metrics on each task's test set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import relood
from benchmarks import TEST_SUITES, silence_warnings
from benchmarks.audit import MODELS
from relood.data.suite import Split, Suite, read_suite
from relood.inference.fitted_detector import FittedDetector
from relood.inference.performance_estimate import PerformanceEstimate
from relood.metrics.ranking import RankedScores
from relood.models.model import Model


def benchmark_performance_estimate(
    data_directory: Path, work_directory: Path, suites: Sequence[str] = TEST_SUITES
) -> Iterator[str]:
    """Yield the errors over tasks."""
    silence_warnings()
    for model_name, model_spec in MODELS.items():
        model = relood.load_model(model_spec)
        comparisons = defaultdict(list)
        for file in suites:
            suite = read_suite(data_directory / file)
            for setting, estimate, auroc, unknown_accepted in _estimate_and_measure(model, suite):
                comparisons[setting, "AUROC"].append((estimate.auroc, auroc))
                comparisons[setting, "unknown accepted"].append((estimate.unknown_accepted, unknown_accepted))
        for (setting, metric), pairs in sorted(comparisons.items()):
            estimated, measured = np.transpose(pairs)
            errors = estimated - measured
            yield (
                f"estimate, {model_name}, {setting} ({len(pairs)} tasks), {metric}: measured {measured.mean():.3f}, "
                f"mean error {errors.mean():+.3f}, absolute {abs(errors).mean():.3f}, worst {abs(errors).max():.3f}, "
                f"rank correlation {spearmanr(estimated, measured).statistic:.2f}"
            )


def _estimate_and_measure(model: Model, suite: Suite) -> Iterator[tuple[str, PerformanceEstimate, float, float]]:
    """Yield each task's setting and estimate, and the AUROC and accepted fraction of unknown images on its test set."""
    embeddings = relood.embed([(list(suite.image_paths), ["image"] * len(suite.image_paths))], model=model)
    features = embeddings["features"]

    @cache
    def fit(support: Split) -> FittedDetector:
        arrays = {"features": features[support.indices], "labels": support.samples.labels}
        return relood.fit(arrays | {"relood": embeddings["relood"]})

    for task in suite.tasks:
        if task.support.samples.indices_by_class.sizes.max() < 2:
            continue
        detector = fit(task.support)
        predictions = detector.score(features[task.test_indices])
        auroc = RankedScores([prediction.score for prediction in predictions], task.is_known).compute_auroc()
        is_accepted = np.array([prediction.known for prediction in predictions])
        setting = "cross-domain" if task.group.endswith("-cross") else "within-domain"
        yield setting, detector.performance_estimate, auroc, is_accepted[~task.is_known].mean()
