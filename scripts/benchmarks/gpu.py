"""Pre-training and evaluation on one GPU, with random weights and generated images, so that anyone can run it."""

import csv
import itertools
import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import relood
from benchmarks import format_comparison, measure_interleaved
from benchmarks.gpu_baselines import evaluate_with_plain_loop, measure_published_training
from benchmarks.synthetic_images import link_copies, write_images
from relood.features.cache import clear_cache
from relood.models.encoders.factory import create_encoder
from relood.models.model import HeadsConfig, Model
from relood.training import PairDataModule, PairModule
from relood.training.config import TrainingConfig
from relood.utils.device import get_default_device, get_default_worker_count

_CLASS_COUNT = 128
# Untimed steps, which compile and drain the loader's queue, and then timed ones. `resend-batch` validates and saves
# every 3,000 steps, so its timed steps have their proportion of both.
_BATCH_STEPS, _RESIDENT_STEPS, _RESEND_STEPS = (300, 3000), (100, 400), (8, 20)
# Distinct images of each class, and hard links to each: 24,576 files in all.
_EVALUATION_SHAPE = 8, 128
_ENCODERS = "resnet18", "vit_small_patch14_dinov2"


class ResidentDataModule(PairDataModule):
    """Repeats two batches that are decoded and on the device already. Each step still augments them."""

    def train_dataloader(self) -> DataLoader:
        loader, module = super().train_dataloader(), self.trainer.lightning_module
        batches = [module.transfer_batch_to_device(loader.dataset[step], module.device, 0) for step in range(2)]
        repeated = list(itertools.islice(itertools.cycle(batches), len(loader)))
        return DataLoader(repeated, batch_size=None, collate_fn=lambda batch: batch)


class ResidentPairModule(PairModule):
    datamodule_class = ResidentDataModule


class StepTimer(pl.Callback):
    """Records when each step begins, with validation and checkpoints in between."""

    start_times: dict[int, float] = {}  # noqa: RUF012 - `relood.train` creates the instance

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self.start_times[trainer.global_step] = time.perf_counter()


def benchmark_gpu(data_directory: Path, work_directory: Path) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "There is no GPU."
        return
    logging.getLogger("relood").setLevel(logging.WARNING)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(work_directory / "inductor")  # so that the times include compiling
    worker_count = get_default_worker_count("cuda")
    yield f"{torch.cuda.get_device_name()}, {worker_count} loader workers, torch {torch.__version__}"
    yield from measure_rows(work_directory)


def measure_rows(work_directory: Path) -> Iterator[str]:
    image_directory = write_images(work_directory / "images", _CLASS_COUNT, images_per_class=8)
    shards = relood.shrink(image_directory, work_directory / "shards", shards=True)
    yield from _benchmark_resend_batch(shards, work_directory)
    yield from _benchmark_resend(image_directory, shards, work_directory)
    yield from _benchmark_evaluation(work_directory)


def _benchmark_resend_batch(shards: Path, work_directory: Path) -> Iterator[str]:
    """Time one of the preset's validation intervals, and scale it to the whole run."""
    warmup_steps, interval = _BATCH_STEPS
    started = time.perf_counter()
    timer = {"trainer.callbacks": [f"{__name__}.StepTimer"]}
    # Some more steps follow, as the loader has less to do during the last ones.
    rate, wait_fraction = _measure_training(
        "resend-batch", shards, work_directory / "batch", warmup_steps, interval + warmup_steps // 2, timer
    )
    startup = StepTimer.start_times[warmup_steps] - started
    interval_seconds = StepTimer.start_times[warmup_steps + interval] - StepTimer.start_times[warmup_steps]
    step_count = TrainingConfig("resend-batch").values["trainer"]["max_steps"]
    minutes = (startup + interval_seconds * (step_count - warmup_steps) / interval) / 60
    name = f"resend-batch, all {step_count:,} steps"
    yield f"{name:46}{minutes:8.1f} minutes ({startup:.0f} s to start, {interval_seconds:.0f} s for {interval:,} steps)"
    resident = {"objective": f"{__name__}.ResidentPairModule", "trainer.limit_val_batches": 0}
    resident_rate, _ = _measure_training(
        "resend-batch", shards, work_directory / "resident", *_RESIDENT_STEPS, resident
    )
    note = f"(waiting for data {wait_fraction:.0%})"
    yield format_comparison("resend-batch, shards against on the device", rate, resident_rate, "images/s", note)


def _benchmark_resend(image_directory: Path, shards: Path, work_directory: Path) -> Iterator[str]:
    keys = {"trainer.limit_val_batches": 0}
    rate, wait_fraction = _measure_training("resend", shards, work_directory / "resend", *_RESEND_STEPS, keys)
    published_rate = measure_published_training(image_directory, get_default_worker_count("cuda"), get_default_device())
    yield format_comparison("resend, against the published pipeline", rate, published_rate, "images/s")
    keys["objective"] = f"{__name__}.ResidentPairModule"
    resident_rate, _ = _measure_training("resend", shards, work_directory / "resend-resident", 2, 8, keys)
    note = f"(waiting for data {wait_fraction:.0%})"
    yield format_comparison("resend, shards against on the device", rate, resident_rate, "images/s", note)


def _measure_training(
    preset: str, root: Path, output_directory: Path, warmup_steps: int, timed_steps: int, overrides: dict[str, Any]
) -> tuple[float, float]:
    """Return images/s and the fraction of the time spent waiting for data, after `warmup_steps`."""
    keys = {"data.root": root, "model.pretrained": False, "trainer.devices": 1, "trainer.enable_progress_bar": False}
    keys |= {"trainer.max_steps": warmup_steps + timed_steps, "trainer.log_every_n_steps": min(50, warmup_steps // 2)}
    keys["model.compile"] = True  # as it is by default at the preset's own length
    summary = relood.train(preset, output_directory, overrides=keys | overrides)
    with (output_directory / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if int(row["step"]) >= warmup_steps]
    durations = [float(row["seconds"]) - float(previous["seconds"]) for previous, row in itertools.pairwise(rows)]
    wait_seconds = sum(
        seconds * float(row["data_wait_fraction"]) for seconds, row in zip(durations, rows[1:], strict=True)
    )
    return summary["images"] / summary["steps"] * timed_steps / sum(durations), wait_seconds / sum(durations)


def _benchmark_evaluation(work_directory: Path) -> Iterator[str]:
    """Time full-size files to the nearest class mean's AUROC, with default settings and an empty feature cache."""
    image_count, copy_count = _EVALUATION_SHAPE
    support, test = work_directory / "support", work_directory / "test"
    for directory, class_count, seed in ((support, 8, 1), (test, 16, 2)):
        originals = write_images(work_directory / f"{directory.name}-images", class_count, image_count, seed)
        link_copies(originals, directory, copy_count)

    torch.backends.cudnn.benchmark = False  # training has turned it on, and neither side gains from it

    def evaluate(architecture: str) -> None:
        clear_cache()
        model = Model(create_encoder(architecture, pretrained=False, size=224), HeadsConfig()).eval()
        relood.evaluate(model, support=support, test=test, detector="prototype")

    worker_count = get_default_worker_count("cuda")
    for architecture in _ENCODERS:
        baseline = partial(evaluate_with_plain_loop, architecture, support, test, worker_count, get_default_device())
        seconds = measure_interleaved(partial(evaluate, architecture), baseline, rounds=3)
        yield format_comparison(f"cold evaluate, {architecture}", *seconds)
