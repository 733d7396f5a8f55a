"""Memory of the training loader, of scoring and of fitting, at ImageNet's size."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import relood
from benchmarks import RESNET, get_peak_gigabytes, measure_time
from benchmarks.detectors import CLASS_COUNT, generate_features
from relood.data.augmentation import Augmentation
from relood.data.datasets import TrainingBatchDataset
from relood.data.loader import create_dataloader
from relood.data.samplers import BatchContext, InBatchPairSampler
from relood.data.samples import ImageList
from relood.detectors import DETECTORS, Support, create_detector
from relood.features.cache import KEY_DTYPE, FeatureStore
from relood.features.feature_set import LazyFeatures
from relood.models.encoders.factory import Encoder
from relood.models.model import HeadsConfig, Model


def benchmark_memory(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Run each measurement in a new process, because peak memory cannot be reset."""
    for measure in (_measure_loader_growth, _measure_scoring_peak, _measure_fitting_peak):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(measure, data_directory).result()


def _measure_loader_growth(data_directory: Path) -> str:
    paths = 128 * sorted(map(str, (data_directory / "tiny-imagenet/train").glob("*/*")))
    samples = ImageList.from_class_names(paths, [f"class{index % 1000}" for index in range(len(paths))])
    sampler = InBatchPairSampler(256, 4, 20)
    batches = TrainingBatchDataset(samples, sampler, Augmentation(jitter_probability=0), 32, BatchContext(0, 0))
    megabytes = []
    for step, _ in enumerate(create_dataloader(batches, 1, torch.device("cpu"), range(310))):
        if step in (10, 300):
            (worker,) = multiprocessing.active_children()
            lines = Path(f"/proc/{worker.pid}/smaps_rollup").read_text().splitlines()
            megabytes.append(next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024)
    first, last = megabytes
    return f"a loader worker on 1.28 million paths: {first:.0f} MB private at first, {last:.0f} MB after 75,000 images"


def _measure_scoring_peak(data_directory: Path) -> str:
    model = relood.load_model(RESNET)
    support = Support(*generate_features(10_000))
    queries, _ = generate_features(100_000)
    for name in DETECTORS.keys() - {"resend", "mcm"}:
        create_detector(name, model).fit(support).score_all(queries)
    return f"scoring 100,000 images against 1,000 classes with each detector: peak {get_peak_gigabytes():.2f} GB"


def _measure_fitting_peak(data_directory: Path) -> str:
    image_count, feature_dim, shard_size = 1_280_000, 2048, 8000
    store = FeatureStore({"model": "benchmark"})
    keys = np.arange(image_count).astype(KEY_DTYPE)
    shard = generate_features(shard_size, feature_dim=feature_dim)[0].numpy()
    for start in range(0, image_count, shard_size):
        store.add(keys[start : start + shard_size], shard)
    features = LazyFeatures.from_cache(store.look_up(keys), feature_dim, torch.clone)
    support = Support(features, torch.arange(image_count) % CLASS_COUNT)
    model = Model(Encoder("none", nn.Identity(), feature_dim, 224), HeadsConfig(classes=[""] * CLASS_COUNT))
    durations = []
    for name in ("prototype", "react", "fdbd", "vim", "mahalanobis"):
        seconds, _ = measure_time(lambda name=name: create_detector(name, model).fit(support))
        durations.append(f"{name} {seconds:.0f} s")
    peak = get_peak_gigabytes()
    return f"fitting {image_count:,} × {feature_dim} cached features: peak {peak:.2f} GB ({', '.join(durations)})"
