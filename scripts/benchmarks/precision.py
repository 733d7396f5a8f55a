"""The effect of half precision on metrics and predictions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import relood
from benchmarks import HELD_OUT_ENCODER, RESNET, TEST_SUITES, silence_warnings
from relood.data.suite import Suite, read_suite
from relood.features.extraction import extract_features
from relood.features.options import ExtractionOptions
from relood.models.loading import DEFAULT_MODEL, DINOV2_S
from relood.models.model import Model

MODELS = (DEFAULT_MODEL, DINOV2_S, RESNET, HELD_OUT_ENCODER)
DETECTORS = ("auto", "whitened", "knn", "prototype", "mahalanobis")
_TASK_STRIDE = 6  # predictions are compared on every sixth task


def benchmark_precision(data_directory: Path, work_directory: Path, models: Sequence[str] = MODELS) -> Iterator[str]:
    """Yield each detector's maximum change of a group's AUROC, and the fraction of changed predictions."""
    silence_warnings()
    suites = [read_suite(data_directory / name) for name in TEST_SUITES]
    half_precisions = ("bfloat16", "float16") if torch.cuda.is_available() else ("bfloat16",)
    for name in models:
        model = relood.load_model(name)
        for half, changes in measure_auroc_changes(model, suites, DETECTORS, half_precisions).items():
            yield f"{name}, {half}: " + ", ".join(f"{detector} {change:.4f}" for detector, change in changes.items())
        for half, fractions in measure_prediction_changes(model, suites, half_precisions, work_directory).items():
            template = "all in it {:.2%}; fitted in it but scored in float32 {:.2%}; the reverse {:.2%}"
            yield f"{name}, {half}, predictions changed: " + template.format(*fractions)


def measure_auroc_changes(
    model: Model, suites: Sequence[Suite], detectors: Sequence[str], half_precisions: Sequence[str]
) -> dict[str, dict[str, float]]:
    changes: dict[str, dict[str, float]] = {half: {} for half in half_precisions}
    for suite in suites:
        reference = relood.evaluate(model, suite, detectors, precision="float32").groups
        for half, max_changes in changes.items():
            groups = relood.evaluate(model, suite, detectors, precision=half).groups
            for expected, actual in zip(reference, groups, strict=True):
                max_changes[expected.detector] = max(
                    max_changes.get(expected.detector, 0), abs(expected.auroc - actual.auroc)
                )
    return changes


def measure_prediction_changes(
    model: Model, suites: Sequence[Suite], half_precisions: Sequence[str], work_directory: Path
) -> dict[str, np.ndarray]:
    """Return three mean fractions of changed predictions for each half precision.

    They compare fitting and scoring in it with both in float32; scoring in float32 and in it, after fitting in it; and
    the same two after fitting in float32.
    """
    changes: dict[str, list[list[float]]] = {half: [] for half in half_precisions}
    precisions = "float32", *half_precisions
    for suite in suites:
        tasks = [task for task in suite.tasks if task.support.samples.indices_by_class.sizes.max() > 1]
        for task in tasks[::_TASK_STRIDE]:
            support, support_file = task.support.samples, work_directory / "support.csv"
            lines = (f"{path}\t{label}\n" for path, label in zip(support.paths, support.labels, strict=True))
            support_file.write_text("".join(lines))
            test_paths = suite.image_paths.take(task.test_indices)
            accepted = {}
            for fit_precision in precisions:
                fitted = relood.fit(support_file, model=model, precision=fit_precision)
                for score_precision in precisions:
                    options = ExtractionOptions(precision=score_precision)
                    features = extract_features(model, test_paths, fitted.transform, options)
                    scores = fitted.detector.score_all(features, fitted.threshold.device)
                    accepted[fit_precision, score_precision] = (scores >= float(fitted.threshold)).numpy()
            for half, fractions in changes.items():
                comparisons = [
                    ("float32", "float32", half, half),
                    (half, "float32", half, half),
                    ("float32", "float32", "float32", half),
                ]
                fractions.append([np.mean(accepted[keys[:2]] != accepted[keys[2:]]) for keys in comparisons])
    return {half: np.mean(fractions, 0) for half, fractions in changes.items()}
