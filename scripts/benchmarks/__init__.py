"""The parts of `benchmark.py`. Each takes the data directory and a temporary directory, and yields output lines."""

import logging
import resource
import time
from collections.abc import Callable
from statistics import median
from typing import Any

RESNET = "resnet18.tv_in1k"
# No training set or constant was chosen with this encoder.
HELD_OUT_ENCODER = "resnet50.tv_in1k"
TEST_SUITES = ("suite.yaml", "field/suite.yaml")


def measure_time(workload: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the minimum seconds of `workload`, and its result."""
    min_seconds, result = float("inf"), None
    for _ in range(repeats):
        start = time.perf_counter()
        result = workload()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return min_seconds, result


def measure_interleaved(*workloads: Callable[[], Any], rounds: int) -> list[float]:
    """Return each workload's median seconds. They alternate, so that varying machine load affects all equally."""
    seconds_by_round = [[measure_time(workload)[0] for workload in workloads] for _ in range(rounds)]
    return [median(seconds) for seconds in zip(*seconds_by_round, strict=True)]


def format_comparison(name: str, value: float, baseline: float, unit: str = "s", note: str = "") -> str:
    """Format one output line with the speedup. Any `unit` but seconds is a rate."""
    speedup = baseline / value if unit == "s" else value / baseline
    return f"{name:46}{speedup:8.2f}×   {value:.4g} against {baseline:.4g} {unit}   {note}".rstrip()


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def silence_warnings() -> None:
    logging.getLogger("relood").setLevel(logging.ERROR)
