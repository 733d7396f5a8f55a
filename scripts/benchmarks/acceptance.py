"""The error rates at the threshold that `fit` and `calibrate` set, on clean and on imperfect inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import relood
from benchmarks import silence_warnings
from benchmarks.audit import MODELS
from relood.data.samples import ImageList
from relood.data.sources import load_image_list
from relood.data.suite import Suite, Task, read_suite
from relood.inference.fitted_detector import FittedDetector
from relood.inference.predictions import Prediction
from relood.models.model import Model

type Classes = list[list[str]]
"""The image paths of each class."""

LONG_TAIL = (100, 60, 30, 10, 5, 2, 1)
SHORT_TAIL = (15, 15, 12, 10, 8, 6, 5, 3, 2, 1)


class _Case(NamedTuple):
    """A detector and its test images. The classes count equally, unless they have `class_weights`."""

    name: str
    detector: FittedDetector
    known: Classes
    unknown: list[str]
    class_weights: Sequence[int] | None = None


class _Embedder:
    """Fits and calibrates on one model's embeddings, which is faster than on images and gives the same detectors."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.features: dict[str, np.ndarray] = {}
        self.metadata = None

    def embed(self, paths: Sequence[str]) -> dict[str, np.ndarray]:
        if missing := sorted(set(paths) - self.features.keys()):
            arrays = relood.embed([(missing, ["image"] * len(missing))], model=self.model, precision="float32")
            self.features |= dict(zip(missing, arrays["features"], strict=True))
            self.metadata = arrays["relood"]
        return {"features": np.stack([self.features[path] for path in paths]), "relood": self.metadata}

    def fit(self, classes: Classes, first_label: int = 0, from_: FittedDetector | None = None) -> FittedDetector:
        labels = np.repeat(np.arange(len(classes)) + first_label, list(map(len, classes)))
        return relood.fit(self.embed(_flatten(classes)) | {"labels": labels}, from_=from_)

    def calibrate(self, detector: FittedDetector, paths: Sequence[str]) -> FittedDetector:
        return relood.calibrate(detector, self.embed(paths))


def benchmark_acceptance(
    data_directory: Path, work_directory: Path, models: Sequence[str] = tuple(MODELS)
) -> Iterator[str]:
    """Yield the acceptance rates at a requested 95%, as means over tasks. Only the first model runs every case."""
    silence_warnings()
    for name in models:
        embedder = _Embedder(relood.load_model(MODELS[name]))
        cases = _generate_burst_cases(embedder, data_directory)
        if name == models[0]:
            cases = chain(_generate_cases(embedder, data_directory, work_directory), cases)
        rates = defaultdict(list)
        for case in cases:
            rates[case.name].append(_measure_rates(embedder, case))
        for case_name, task_rates in rates.items():
            summary = (
                "known {:.1%}, the worst class {:.1%}, the last class {:.1%}, unknown {:.1%}, "
                "unknown at the best threshold {:.1%}, printed {:.1%}; accuracy {:.1%}, class probability {:.1%}"
            ).format(*np.mean(task_rates, axis=0))
            yield f"acceptance, {name}, {case_name} ({len(task_rates)} tasks): {summary}"


def _measure_rates(embedder: _Embedder, case: _Case) -> tuple[float, ...]:
    """Return the values of one output line. The best threshold accepts exactly 95% of the known test images."""
    sizes = list(map(len, case.known))
    features = embedder.embed([*_flatten(case.known), *case.unknown])["features"]
    predictions = case.detector.score(features)
    is_accepted = np.array([prediction.known for prediction in predictions])
    *class_rates, unknown_rate = (part.mean() for part in np.split(is_accepted, np.cumsum(sizes)))

    class_weights = np.ones(len(sizes)) if case.class_weights is None else np.array(case.class_weights)
    known_scores, unknown_scores = np.split(case.detector.detector.score_all(features).numpy(), [sum(sizes)])
    image_weights = np.repeat(class_weights / sizes, sizes)
    best_threshold = np.quantile(known_scores, 0.05, weights=image_weights, method="inverted_cdf")
    estimate = case.detector.performance_estimate
    return (
        np.average(class_rates, weights=class_weights),
        min(class_rates),
        class_rates[-1],
        unknown_rate,
        np.mean(unknown_scores >= best_threshold),
        estimate.unknown_accepted if estimate else np.nan,
        *_measure_classification(case, predictions[: sum(sizes)]),
    )


def _measure_classification(case: _Case, predictions: list[Prediction]) -> tuple[float, float]:
    """Return the accuracy and the mean class probability of the known images, if they cover every class."""
    if len(case.known) != len(case.detector.classes):
        return np.nan, np.nan
    true_classes = np.repeat(case.detector.classes, list(map(len, case.known)))
    accuracy = np.mean(true_classes == [prediction.nearest_class for prediction in predictions])
    return accuracy, np.mean([prediction.class_probability for prediction in predictions])


def _generate_cases(embedder: _Embedder, data_directory: Path, work_directory: Path) -> Iterator[_Case]:
    rng = np.random.default_rng(0)
    suite = read_suite(data_directory / "suite.yaml")
    outlier_pool = list(load_image_list(data_directory / "field/flowers").paths)[::8]
    for task in [task for task in suite.tasks if task.group != "pacs-cross"][::2]:
        support, known, unknown = _split_task(suite, task, rng)
        yield from _generate_fit_cases(embedder, support, known, unknown, outlier_pool, work_directory / task.name, rng)
        yield from _generate_calibration_cases(embedder, support, known, unknown)
    for task in [task for task in suite.tasks if task.group == "pacs-cross"][::5]:
        support, known, unknown = _split_task(suite, task, rng)
        detector = embedder.fit(support)
        calibration, test = _split_in_halves(known)
        yield _Case("another domain, before calibration", detector, test, unknown)
        yield _Case("another domain, calibrated", embedder.calibrate(detector, _flatten(calibration)), test, unknown)

    caltech = _list_classes(data_directory / "caltech")
    train, test = (_list_classes(data_directory / "cifar10" / split) for split in ("train", "test"))
    for _ in range(4):
        classes = [caltech[label] for label in rng.permutation(len(caltech))]
        support = [paths[:size] for paths, size in zip(classes, SHORT_TAIL, strict=False)]
        known = [paths[15:] for paths in classes[: len(support)]]
        yield _Case("15 to 1 images", embedder.fit(support), known, _flatten(classes[len(support) :]), SHORT_TAIL)
    for labels in (range(10), range(9, -1, -1)):
        support = [train[label][:size] for label, size in zip(labels, LONG_TAIL, strict=False)]
        classes = [test[label][:30] for label in labels]
        known, unknown = classes[: len(support)], _flatten(classes[len(support) :])
        yield _Case("100 to 1 images", embedder.fit(support), known, unknown, LONG_TAIL)


def _generate_fit_cases(
    embedder: _Embedder,
    support: Classes,
    known: Classes,
    unknown: list[str],
    outlier_pool: list[str],
    work_directory: Path,
    rng: np.random.Generator,
) -> Iterator[_Case]:
    five_shot = [paths[:5] for paths in support]
    hundred = [paths[: 100 // len(support)] for paths in support]
    contaminated = [list(paths) for paths in hundred]
    for path in rng.choice(outlier_pool, 8, replace=False).tolist():
        contaminated[rng.integers(len(support))].append(path)
    supports = {
        "clean": support,
        "up to 100 images": hundred,
        "those, and 8 outliers": contaminated,
        "five per class": five_shot,
        "five per class, as three near-duplicates each": _write_near_duplicates(five_shot, work_directory),
    }
    for name, classes in supports.items():
        yield _Case(name, embedder.fit(classes), known, unknown)


def _generate_calibration_cases(
    embedder: _Embedder, support: Classes, known: Classes, unknown: list[str]
) -> Iterator[_Case]:
    calibration, test = _split_in_halves(known)
    paths = _flatten(calibration)
    contamination, unknown = np.split(unknown, [round(len(paths) / 9)])
    unknown = unknown.tolist()
    detector = embedder.fit(support)
    calibrated = embedder.calibrate(detector, paths)
    detectors = {
        "calibrated": calibrated,
        "calibrated, with the support's images too": embedder.calibrate(detector, paths + _flatten(support)),
        "calibrated, a tenth unknown": embedder.calibrate(detector, paths + contamination.tolist()),
        "calibrated, then fit --from on the same images": embedder.fit(calibration, from_=calibrated),
    }
    for name, case_detector in detectors.items():
        yield _Case(name, case_detector, test, unknown)

    # The first class dominates the calibration, and the last is added afterwards.
    dominated = embedder.calibrate(embedder.fit(support[:-1]), known[0])
    yield _Case("calibrated on one class: the other classes", dominated, known[1:-1], unknown)
    extended = embedder.fit([support[-1][:3]], first_label=len(support), from_=dominated)
    yield _Case("then a last class of three images", extended, known[1:], unknown)


def _generate_burst_cases(embedder: _Embedder, data_directory: Path) -> Iterator[_Case]:
    suite = read_suite(data_directory / "field/suite.yaml")
    for task in suite.tasks:
        if task.group == "grocery":
            support, known, unknown = _split_task(suite, task, np.random.default_rng(0))
            yield _Case("real burst shots", embedder.fit(support), known, unknown)


def _split_task(suite: Suite, task: Task, rng: np.random.Generator) -> tuple[Classes, Classes, list[str]]:
    """Return the task's support images, known test images and unknown test images, each in a random order."""
    support, known = (_shuffle_classes(split.samples, rng) for split in (task.support, task.known))
    return support, known, rng.permutation(list(suite.image_paths.take(task.unknown_indices))).tolist()


def _shuffle_classes(images: ImageList, rng: np.random.Generator) -> Classes:
    class_index = images.indices_by_class
    return [list(images.paths.take(rng.permutation(class_index[label]))) for label in range(len(class_index))]


def _list_classes(directory: Path) -> Classes:
    return [sorted(map(str, class_directory.iterdir())) for class_directory in sorted(directory.iterdir())]


def _split_in_halves(classes: Classes) -> tuple[Classes, Classes]:
    return [paths[::2] for paths in classes], [paths[1::2] for paths in classes]


def _flatten(classes: Classes) -> list[str]:
    return list(chain.from_iterable(classes))


def _write_near_duplicates(classes: Classes, directory: Path) -> Classes:
    """Write each image as three crops that are 2 px apart, like consecutive video frames."""
    directory.mkdir(exist_ok=True)
    frames: Classes = [[] for _ in classes]
    for label, paths in enumerate(classes):
        for index, path in enumerate(paths):
            image = Image.open(path).convert("RGB")
            for shift in (0, 2, 4):
                frame_path = str(directory / f"{label}-{index}-{shift}.jpg")
                image.crop((shift, 0, image.width - 4 + shift, image.height)).save(frame_path, quality=92)
                frames[label].append(frame_path)
    return frames
