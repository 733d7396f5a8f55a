"""The acceptance rate of `fit`'s threshold on real images, including imperfect support sets."""

from itertools import chain

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import relood
from relood.data.samples import PackedPaths
from relood.data.suite import read_suite
from relood.features.extraction import extract_features
from relood.features.feature_set import EncodedDataset
from relood.features.options import ExtractionOptions
from tests.helpers.predictions import compute_acceptance_rate

SOLID_IMAGES = [Image.new("RGB", (640, 480), color) for color in ("black", "white", "gray", "red")]
DARK_NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(8, size=(480, 640, 3), dtype=np.uint8))


def list_class_files(directory):
    return [sorted(class_directory.iterdir()) for class_directory in sorted(directory.iterdir())]


def compute_cached_acceptance_rate(fitted, paths):
    """Compute the rate that `score` would give from the feature cache, which `score` itself does not use."""
    paths = PackedPaths(map(str, paths))
    features = extract_features(fitted.model, paths, fitted.transform, ExtractionOptions())
    dataset = EncodedDataset(fitted.model, paths, fitted.transform, features, ExtractionOptions())
    scores, _ = fitted.predict_dataset(dataset)
    return np.mean(scores >= float(fitted.threshold))


def compute_detector_scores(fitted, paths):
    """Compute the scores without class offsets."""
    features = extract_features(fitted.model, PackedPaths(map(str, paths)), fitted.transform, ExtractionOptions())
    return fitted.detector.score_all(features, fitted.threshold.device).numpy()


def shift_crop(image, step):
    return image.crop((2 * step, step, image.width - 8 + 2 * step, image.height - 4 + step))


def shrink_image(image, step):
    return image.resize((image.width * 4 // (4 + step), image.height * 4 // (4 + step)))


@pytest.fixture(scope="module")
def fit_classes(tmp_path_factory):
    """Fits a ResNet-18 detector on a list of each class's files."""
    model = relood.load_model("resnet18.tv_in1k")
    list_file = tmp_path_factory.mktemp("support") / "support.txt"

    def fit(class_files, **options):
        list_file.write_text("".join(f"{path}\t{label}\n" for label, paths in enumerate(class_files) for path in paths))
        return relood.fit(list_file, model=model, **options)

    return fit


@pytest.fixture(scope="module")
def caltech_classes(real_data_directory):
    return list_class_files(real_data_directory / "caltech")


@pytest.fixture(scope="module")
def dtd_classes(real_data_directory):
    return list_class_files(real_data_directory / "dtd")


@pytest.fixture(scope="module", params=[shift_crop, shrink_image], ids=["shifted", "resized"])
def near_duplicate_classes(request, caltech_classes, tmp_path_factory):
    """Three near-duplicates of each of the first eight images of Caltech classes 10 to 14."""
    directory = tmp_path_factory.mktemp("near-duplicates")
    class_files = []
    for label, source_paths in enumerate(caltech_classes[10:15]):
        paths = []
        for index, source_path in enumerate(source_paths[:8]):
            image = Image.open(source_path).convert("RGB")
            for step in range(3):
                paths.append(directory / f"{label}-{step}-{index}.jpg")
                request.param(image, step).save(paths[-1], quality=90 - 15 * step)
        class_files.append(paths)
    return class_files


@pytest.fixture(scope="module")
def texture_classes(dtd_classes):
    return [paths[:10] for paths in dtd_classes[:5]]


@pytest.fixture(scope="module")
def lenient_detector(fit_classes, texture_classes):
    """A texture detector whose thresholds are so low that only the check for blank images can reject anything."""
    fitted = fit_classes(texture_classes)
    fitted.threshold.sub_(9)
    fitted.calibration.thresholds.sub_(9)
    assert compute_acceptance_rate(fitted, texture_classes[0]) == 1
    return fitted


def compute_mean_task_rate(fit_classes, tasks):
    rates = []
    for task in tasks:
        support = task.support.samples
        class_files = [support.paths.take(support.indices_by_class[label]) for label in range(len(support.classes))]
        rates.append(compute_cached_acceptance_rate(fit_classes(class_files), task.known.samples.paths))
    return np.mean(rates)


def test_fit_reaches_acceptance_rate_on_suite_tasks(fit_classes, real_data_directory):
    tasks = [task for task in read_suite(real_data_directory / "suite.yaml").tasks if task.group != "pacs-cross"]
    assert compute_mean_task_rate(fit_classes, tasks[::2]) == pytest.approx(0.95, abs=0.03)


def test_fit_keeps_acceptance_rate_with_real_burst_shots(fit_classes, real_data_directory):
    tasks = [task for task in read_suite(real_data_directory / "field/suite.yaml").tasks if task.group == "grocery"]
    assert compute_mean_task_rate(fit_classes, tasks) >= 0.92


@pytest.mark.parametrize("spec", ["auto", "knn"])
def test_fit_keeps_acceptance_rate_with_near_duplicates(fit_classes, near_duplicate_classes, caltech_classes, spec):
    fitted = fit_classes(near_duplicate_classes, detector=spec)
    known_paths = chain.from_iterable(paths[8:] for paths in caltech_classes[10:15])
    assert compute_cached_acceptance_rate(fitted, known_paths) >= 0.92
    assert 36 <= fitted.metadata["calibration_images"] <= 44


def test_fit_excludes_outliers_and_keeps_rates(fit_classes, caltech_classes, dtd_classes, caplog):
    outliers = [paths[0] for paths in dtd_classes[:8]]
    class_files = [paths[:20] for paths in caltech_classes[3:8]]
    known_paths = [path for paths in caltech_classes[3:8] for path in paths[20:]]
    unknown_paths = [path for paths in caltech_classes[10:40] for path in paths[:3]]
    clean = fit_classes(class_files)

    contaminated = fit_classes([paths + outliers[label::5] for label, paths in enumerate(class_files)])

    assert set(contaminated.strays) >= set(map(str, outliers))
    assert all(str(path) in caplog.text for path in outliers)
    assert len(clean.strays) <= 2 and len(contaminated.strays) <= 12
    assert compute_cached_acceptance_rate(contaminated, known_paths) >= 0.92
    max_unknown_rate = compute_cached_acceptance_rate(clean, unknown_paths) + 0.1
    assert compute_cached_acceptance_rate(contaminated, unknown_paths) <= max_unknown_rate < 0.5


def test_fit_keeps_both_rates_with_long_tailed_support(fit_classes, caltech_classes):
    """The rates are means over five disjoint sets of classes, since one set's quantile is noisy."""
    class_sizes = [20, 20, 15, 12, 10, 6, 5, 3, 2, 1]
    weights = np.repeat(class_sizes, 10)
    rates = []
    for start in range(0, 50, 10):
        classes = caltech_classes[start : start + 10]
        fitted = fit_classes([paths[:size] for paths, size in zip(classes, class_sizes, strict=True)])
        known_paths = [path for paths in classes for path in paths[20:]]
        unknown_paths = [path for paths in caltech_classes if paths not in classes for path in paths[:5]]
        known_scores = compute_detector_scores(fitted, known_paths)
        best_threshold = np.quantile(known_scores, 0.05, weights=weights, method="inverted_cdf")
        class_rates = [compute_cached_acceptance_rate(fitted, paths[20:]) for paths in classes]
        unknown_rate = compute_cached_acceptance_rate(fitted, unknown_paths)
        best_unknown_rate = np.mean(compute_detector_scores(fitted, unknown_paths) >= best_threshold)
        rates.append((np.average(class_rates, weights=class_sizes), unknown_rate, best_unknown_rate))
    known_rate, unknown_rate, best_unknown_rate = np.mean(rates, axis=0)
    assert known_rate >= 0.92
    assert unknown_rate <= best_unknown_rate + 0.1 < 0.5


def test_fit_reaches_acceptance_rate_with_five_images_per_class(fit_classes, caltech_classes):
    rng = np.random.default_rng(0)
    rates = []
    for start in (0, 10, 20, 30, 40) * 2:
        class_files = [rng.permutation(paths) for paths in caltech_classes[start : start + 10]]
        fitted = fit_classes([paths[:5] for paths in class_files])
        rates.append(compute_cached_acceptance_rate(fitted, chain.from_iterable(paths[5:11] for paths in class_files)))
    assert np.mean(rates) == pytest.approx(0.95, abs=0.03)


def test_loaded_detector_rejects_blank_images(lenient_detector, tmp_path):
    lenient_detector.save(tmp_path / "detector")
    predictions = relood.load(tmp_path / "detector").score([*SOLID_IMAGES, DARK_NOISE_IMAGE])
    assert [prediction.known for prediction in predictions] == [False] * 5
    assert max(prediction.score for prediction in predictions) < lenient_detector.threshold


def test_onnx_export_rejects_blank_images(lenient_detector, texture_classes, tmp_path):
    images = [Image.open(texture_classes[0][0]).convert("RGB"), *SOLID_IMAGES, DARK_NOISE_IMAGE]
    pixels = torch.stack([lenient_detector.transform(image) for image in images])
    session = onnxruntime.InferenceSession(relood.export(lenient_detector, tmp_path / "detector.onnx"))
    (is_known,) = session.run(["known"], {"pixels": pixels.numpy()})
    assert is_known.tolist() == [True] + [False] * 5


def test_fit_accepts_blank_images_if_support_has_them(fit_classes, texture_classes, tmp_path):
    for offset in range(6):
        Image.fromarray(np.array(DARK_NOISE_IMAGE) + offset).save(tmp_path / f"{offset}.png")
    fitted = fit_classes([*texture_classes, sorted(tmp_path.iterdir())])
    assert compute_acceptance_rate(fitted, DARK_NOISE_IMAGE) == 1


def test_fit_warns_if_each_class_is_one_video(fit_classes, caltech_classes, tmp_path, caplog):
    class_files = []
    for label in range(2):
        image = Image.open(caltech_classes[label][0]).convert("RGB")
        paths = [tmp_path / f"{label}-{frame:02}.png" for frame in range(40)]
        for frame, path in enumerate(paths):
            image.rotate(frame / 2, Image.Resampling.BILINEAR).save(path, compress_level=0)
        class_files.append(paths)
    fitted = fit_classes(class_files)
    assert "Each class is one group of near-duplicates" in caplog.text
    assert compute_cached_acceptance_rate(fitted, chain.from_iterable(class_files)) == 1
