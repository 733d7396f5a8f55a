"""The episodic head's training data, its ablation study, and its time and memory."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch

import relood
from benchmarks import HELD_OUT_ENCODER, TEST_SUITES, get_peak_gigabytes, measure_time, silence_warnings
from relood.data.suite import read_suite
from relood.detectors import Support, create_detector
from relood.models.episodic import EpisodicHead
from relood.models.loading import DEFAULT_MODEL
from relood.models.model import Model

type Datasets = list[str | list[str]]
"""Directories under the data directory. A nested list has the domains of one dataset."""

TRAINING_DATASETS: Datasets = [
    "tiny-imagenet/val",
    "pretraining/cifar100",
    "pretraining/flowers",
    "pretraining/scenes",
    "validation/field/aerial",
    "validation/field/leaves",
    [f"validation/field/grocery/{domain}" for domain in ("first", "later", "catalogue")],
    [f"validation/office/{domain}" for domain in ("Caltech", "dslr")],
    [f"validation/pacs/{domain}" for domain in ("photo", "art_painting", "cartoon", "sketch")],
]
SEEDS = (0, 1, 2)
STUDY_IMAGES_PER_DATASET = 1000  # the studies train many heads
_FULL_VARIANT = "all episode types"
# The datasets and the `data.variety` keys of each variant.
ABLATIONS: dict[str, tuple[Datasets, dict[str, float]]] = {
    _FULL_VARIANT: (TRAINING_DATASETS, {}),
    "no domain shift": (TRAINING_DATASETS, {"other_style": 0, "shifted": 0}),
    "no merged or similar classes": (TRAINING_DATASETS, {"merged": 0, "relatives": 0}),
    "Tiny ImageNet alone": (TRAINING_DATASETS[:1], {}),
}


def build_data_overrides(data_directory: Path, datasets: Datasets = TRAINING_DATASETS) -> dict[str, Any]:
    def resolve(dataset: str | list[str]) -> Any:
        return str(data_directory / dataset) if isinstance(dataset, str) else [resolve(domain) for domain in dataset]

    root, *others = map(resolve, datasets)
    return {"data.root": root, "data.sets": others}


def train_head(
    data_directory: Path, datasets: Datasets, run_directory: Path, seed: int = 0, **data_keys: Any
) -> EpisodicHead:
    relood.train("relood", run_directory, seed, build_data_overrides(data_directory, datasets) | {"data": data_keys})
    return relood.load_model(run_directory).episodic


def benchmark_ablation(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Yield the mean AUROC on both test suites, with its standard deviation over seeds."""
    silence_warnings()
    suites = [read_suite(data_directory / name) for name in TEST_SUITES]
    members = relood.load_model(DEFAULT_MODEL).members
    models = {
        "DINOv2-S": members[0],
        "DINOv2-S and CLIP": Model.from_ensemble(members[:2]),
        "the default": Model.from_ensemble(members),
        "ResNet-50": relood.load_model(HELD_OUT_ENCODER),
    }

    def compute_aurocs(name: str, detector: str, adapt: bool = False) -> list[float]:
        return [relood.evaluate(models[name], suite, detector, adapt=adapt).means[0].auroc for suite in suites]

    for name in models:
        yield f"{name}, whitened: " + "  ".join(f"{auroc:.4f}" for auroc in compute_aurocs(name, "whitened"))
    for index, (variant, (datasets, variety)) in enumerate(ABLATIONS.items()):
        aurocs = defaultdict(list)
        for seed in SEEDS:
            data_keys = {"variety": variety, "max_images": STUDY_IMAGES_PER_DATASET}
            head = train_head(data_directory, datasets, work_directory / f"{index}-{seed}", seed, **data_keys)
            for name in models if variant == _FULL_VARIANT else ["the default"]:
                models[name].episodic = head
                aurocs[name].append(compute_aurocs(name, "auto"))
            if variant == _FULL_VARIANT:
                aurocs["the default, adapted"].append(compute_aurocs("the default", "auto", adapt=True))
        for name, aurocs_by_seed in aurocs.items():
            cells = (f"{mean(values):.4f} ± {stdev(values):.4f}" for values in zip(*aurocs_by_seed, strict=True))
            yield f"{name}, the head on {variant}: " + "  ".join(cells)


class _SyntheticFeatures:
    """Features around a center for each class, generated on access so that they take no memory."""

    def __init__(self, labels: torch.Tensor, feature_dim: int) -> None:
        self.labels = labels
        self.centers = torch.randn(1000, feature_dim)
        self.noise = torch.randn(4099, feature_dim)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: Any) -> torch.Tensor:
        indices = torch.arange(*key.indices(len(self))) if isinstance(key, slice) else torch.as_tensor(key)
        return self.centers[self.labels[indices]] + self.noise[indices % len(self.noise)]


def benchmark_cost(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Measure `auto` on 1,000 classes of 1,000 images. Run this part first: the peak memory is the process's."""
    torch.manual_seed(0)
    model = relood.load_model(DEFAULT_MODEL)
    labels = torch.arange(1000).repeat_interleave(1000)
    features = _SyntheticFeatures(labels, model.feature_dim)
    detector = create_detector("auto", model)
    seconds, _ = measure_time(lambda: detector.fit(Support(features, labels)))
    yield (
        f"fitting a million features of dimensions {model.feature_dims}: "
        f"{seconds:.0f} s, and {get_peak_gigabytes():.2f} GB with the model"
    )
    detector.adapt(features[::500])
    with torch.no_grad():
        for batch_size in (1, 8):
            encoder_seconds, batch = measure_time(partial(model, torch.zeros(batch_size, 3, 224, 224)), 3)
            detector_seconds, _ = measure_time(partial(detector, batch), 10)
            fraction = detector_seconds / encoder_seconds
            yield f"scoring a batch of {batch_size} with a full unlabeled pool: {fraction:.1%} of the encoders' time"
