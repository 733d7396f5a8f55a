"""The speed of pre-training on the CPU: pairing, time to a given quality, data loading and compilation."""

import csv
import io
import itertools
import math
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets

import relood
from benchmarks import format_comparison, measure_interleaved
from benchmarks.gpu_baselines import PUBLISHED_AUGMENTATION
from relood.data.augmentation import Augmentation
from relood.data.datasets import TrainingBatchDataset
from relood.data.decoding import read_image
from relood.data.samplers import BatchContext, ShuffledBatchSampler
from relood.data.sources import load_image_list

# The best overrides for each pairing, from the search in docs/performance.md, which used other seeds.
TUNED_OVERRIDES: dict[str, dict[str, Any]] = {
    "independent": {
        "data.different_per_same": 2,
        "model.optimizer.lr": 4e-4,
        "model.optimizer.encoder_lr_scale": 0.02,
        "model.optimizer.schedule": "cosine",
    },
    "batch": {
        "data.different_per_same": 2,
        "data.images_per_class": 4,
        "model.optimizer.lr": 7e-4,
        "model.optimizer.encoder_lr_scale": 0.0114,
        "model.optimizer.warmup": 10,
    },
}
BASELINE_STEPS = 600
VALIDATION_INTERVAL = 20
_RELEASE_COMMIT = "a3c146a"
_CPU_RUNS = {
    "resend": "--config=resend --data.batch_size=16 --data.pairs_per_step=8 --trainer.max_steps=6",
    "small-tuned": "--config=small-tuned --trainer.max_steps=10",
    "demo": "--config=demo --trainer.max_steps=200",
}


def _train_and_read_metrics(
    preset: str, data_directory: Path, run_directory: Path, overrides: dict[str, Any]
) -> list[dict[str, str]]:
    common = {
        "data.root": data_directory / "tiny-imagenet/train",
        "trainer.devices": 1,
        "monitor.checkpoint_every": 10**6,
    }
    relood.train(preset, run_directory, overrides=common | overrides)
    with (run_directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def benchmark_pair_throughput(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time the published network at 224 px, with 64 images in each step on both sides."""
    overrides = {"data.batch_size": 64, "trainer.accumulate_grad_batches": 1, "trainer.max_steps": 6}
    overrides |= {"trainer.limit_val_batches": 0, "trainer.log_every_n_steps": 1}
    rates = {}
    for pairing in ("independent", "batch"):
        overrides["data.pairing"] = pairing
        rows = _train_and_read_metrics("resend", data_directory, work_directory / pairing, overrides)[2:]
        rates[pairing] = [fmean(float(row[f"{unit}_per_second"]) for row in rows) for unit in ("pairs", "images")]
    note = f"({rates['batch'][1]:.0f} and {rates['independent'][1]:.0f} images/s)"
    yield format_comparison("training, full-size ReSeND", rates["batch"][0], rates["independent"][0], "pairs/s", note)


def _measure_learning_curve(
    data_directory: Path, run_directory: Path, steps: int, overrides: dict[str, Any]
) -> np.ndarray:
    """Return rows of (training seconds, held-out pair AUROC), averaged over seeds and three validations."""
    schedule = {"trainer.max_steps": steps, "trainer.val_check_interval": VALIDATION_INTERVAL, "data.val_images": 512}
    curves = []
    for seed in range(3):
        keys = schedule | overrides | {"seed": seed}
        rows = _train_and_read_metrics("small-tuned", data_directory, run_directory / str(seed), keys)
        curves.append([(row["seconds"], row["pair_auroc"]) for row in rows if row["seconds"] and row["pair_auroc"]])
    mean_curve = np.array(curves, float).mean(0)
    return sliding_window_view(mean_curve, 3, axis=0).mean(2)


def benchmark_time_to_quality(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Compare the times at which the learning curves first reach the baseline's best pair AUROC."""
    baseline = _measure_learning_curve(
        data_directory,
        work_directory / "independent",
        BASELINE_STEPS,
        {"data.pairing": "independent", **TUNED_OVERRIDES["independent"]},
    )
    baseline_seconds, target_auroc = baseline[baseline[:, 1].argmax()]
    for name, overrides in {"batch pairing with replay": {"model.replay": 4096}, "batch pairing alone": {}}.items():
        # Each iteration resumes the previous one's runs.
        for steps in range(8 * VALIDATION_INTERVAL, BASELINE_STEPS + 1, 2 * VALIDATION_INTERVAL):
            curve = _measure_learning_curve(
                data_directory, work_directory / name, steps, TUNED_OVERRIDES["batch"] | overrides
            )
            if curve[:, 1].max() >= target_auroc:
                break
        seconds = min(curve[curve[:, 1] >= target_auroc, 0], default=math.inf)
        yield format_comparison(f"to a pair AUROC of {target_auroc:.3f}, {name}", seconds, baseline_seconds)


def benchmark_loading(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time one core against torchvision with the published augmentation on the full-size files."""
    (directory := work_directory / "full").mkdir()
    for label in range(4):
        (directory / f"class{label}").symlink_to(data_directory / "imagenet-fullsize")
    shards = relood.shrink(directory, work_directory / "shards", shards=True)
    baseline_loader = DataLoader(datasets.ImageFolder(directory, PUBLISHED_AUGMENTATION), batch_size=32, shuffle=True)
    steps, thread_count = itertools.count(), torch.get_num_threads()

    def create_workload(source: Path, on_device: bool) -> Callable[[], Any]:
        samples = load_image_list(source)
        batches = TrainingBatchDataset(
            samples, ShuffledBatchSampler(32), Augmentation(), 224, BatchContext(0, 0), defer_augmentation=on_device
        )
        return lambda: [len(batches[step].labels) for step in itertools.islice(steps, len(baseline_loader))]

    contents = [read_image(path)[1] for path in load_image_list(shards).paths]
    workloads = {
        "shrunk shards, decoding alone": lambda: [Image.open(io.BytesIO(jpeg)).load() and 0 for jpeg in contents],
        "shrunk shards, augment_on device": create_workload(shards, on_device=True),
        "shrunk shards, augment_on host": create_workload(shards, on_device=False),
        "full-size files, augment_on device": create_workload(directory, on_device=True),
        "full-size files, augment_on host": create_workload(directory, on_device=False),
    }
    torch.set_num_threads(1)
    durations = measure_interleaved(
        lambda: [len(pixels) for pixels, _ in baseline_loader], *workloads.values(), rounds=21
    )
    torch.set_num_threads(thread_count)
    baseline_rate, *rates = (len(baseline_loader.dataset) / duration for duration in durations)
    for name, rate in zip(workloads, rates, strict=True):
        yield format_comparison(name, rate, baseline_rate, "images/s")


def benchmark_against_release(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time whole `relood train` commands on the CPU against the same commands of the last release."""
    project, release = Path(__file__).parents[2], work_directory / "release"
    archive = subprocess.run(["git", "archive", _RELEASE_COMMIT], cwd=project, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(release, filter="data")
    (release / "configs").rename(release / "relood/configs")
    run_indices = itertools.count()

    def run_training(source_directory: Path, arguments: str) -> None:
        output_directory = work_directory / f"run{next(run_indices)}"
        options = [
            f"--out={output_directory}",
            f"--data.root={data_directory / 'tiny-imagenet/train'}",
            "--trainer.limit_val_batches=0",
        ]
        command = [sys.executable, "-m", "relood", "train", "--trainer.accelerator=cpu", *options, *arguments.split()]
        environment = os.environ | {"PYTHONPATH": str(source_directory)}
        subprocess.run(command, cwd=work_directory, env=environment, check=True, capture_output=True)

    for name, arguments in _CPU_RUNS.items():
        workloads = (partial(run_training, directory, arguments) for directory in (project, release))
        yield format_comparison(
            f"train {name}, against release {_RELEASE_COMMIT}", *measure_interleaved(*workloads, rounds=3)
        )


def benchmark_compilation(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time the published network with and without `model.compile`, after the first two steps."""
    keys = {"data.batch_size": 64, "data.pairs_per_step": 512, "trainer.max_steps": 10}
    keys |= {"trainer.limit_val_batches": 0, "trainer.log_every_n_steps": 1}
    compiled_rows, eager_rows = (
        _train_and_read_metrics(
            "resend-batch", data_directory, work_directory / str(enabled), keys | {"model.compile": enabled}
        )
        for enabled in (True, False)
    )
    rates = (fmean(float(row["images_per_second"]) for row in rows[2:]) for rows in (compiled_rows, eager_rows))
    note = f"(the first step takes {float(compiled_rows[0]['seconds']):.0f} s)"
    yield format_comparison("compiled training", *rates, "images/s", note)
