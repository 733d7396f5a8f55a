"""How often a 95% confidence interval contains the true metric, for Gaussian scores of two correlated methods."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import norm

from relood.metrics import BayesianBootstrap, RankedScores, compute_confidence_interval

SIMULATION_COUNT = 2000
# The number of known (and of unknown) images, and the first method's mean known score in standard deviations.
SETTINGS = ((50, 1.5), (300, 1.5), (50, 3.0), (300, 3.0))


def benchmark_interval_coverage(data_directory: Path, work_directory: Path) -> Iterator[str]:
    rng = np.random.default_rng(0)
    for known_count, separation in SETTINGS:
        image_count = 2 * known_count
        indices = np.arange(image_count)
        is_known = indices < known_count
        separations = np.array([separation, separation - 0.3])
        aurocs = norm.cdf(separations / 2**0.5)
        true_values = aurocs[0], norm.sf(norm.ppf(0.05, separation)), aurocs[0] - aurocs[1]
        is_covered = []
        for seed in range(SIMULATION_COUNT):
            shared_noise = rng.normal(size=image_count)
            bootstrap = BayesianBootstrap(image_count, seed=seed)
            scores = [0.8 * shared_noise + 0.6 * rng.normal(size=image_count) + gap * is_known for gap in separations]
            first, second = (bootstrap.resample_metrics(RankedScores(values, is_known), indices) for values in scores)
            intervals = map(compute_confidence_interval, (*first, first[0] - second[0]))
            is_covered.append([low <= true <= high for true, (low, high) in zip(true_values, intervals, strict=True)])
        coverage = "AUROC {:.1%}, FPR95 {:.1%}, paired AUROC {:.1%}".format(*np.mean(is_covered, axis=0))
        yield f"coverage, {known_count} known and {known_count} unknown images at AUROC {aurocs[0]:.2f}: {coverage}"
