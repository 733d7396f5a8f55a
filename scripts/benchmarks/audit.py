"""Recall and false positive rate of `audit` on injected outliers, label errors and near-duplicates."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import relood
from benchmarks import RESNET, silence_warnings
from relood.data.samples import ImageList
from relood.data.sources import load_image_list
from relood.data_quality.audit import Finding
from relood.models.loading import DEFAULT_MODEL, DINOV2_S
from relood.models.model import Model

MODELS = {"the default": DEFAULT_MODEL, "DINOv2-S": DINOV2_S, "ResNet-18": RESNET}
# The directory of each support set, and the directory that its outliers come from.
DATASETS = {
    "objects": ("caltech", "dtd"),
    "textures": ("dtd", "caltech"),
    "photos": ("pacs/photo", "dtd"),
    "sketches": ("pacs/sketch", "caltech"),
    "flowers": ("field/flowers", "caltech"),
    "office goods": ("field/office/amazon", "dtd"),
    "vegetables, correlated": ("field/grocery/first", "caltech"),
    "brain MRI": ("field/mri", "caltech"),
}
MAX_IMAGE_COUNT = 450
INJECTED_COUNT = 10  # of outliers, and of label errors
DUPLICATE_COUNT = 20  # within a class, and across classes
TRIAL_COUNT = 3


def benchmark_audit(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Yield the injected issues that are found, and the clean images that are flagged, as means over trials."""
    silence_warnings()
    for model_name, model_spec in MODELS.items():
        model = relood.load_model(model_spec)
        for dataset_name, directories in DATASETS.items():
            samples, outlier_pool = (load_image_list(data_directory / directory) for directory in directories)
            trials = [_run_trial(model, samples, outlier_pool, work_directory, seed) for seed in range(TRIAL_COUNT)]
            yield f"audit, {model_name}, {dataset_name}: " + (
                "{:.0f} images; of 10 outliers {:.1f}, of 10 label errors {:.1f}, with the true class {:.1f}; "
                "of the rest, flagged {:.1%}, near-duplicates {:.1%}"
            ).format(*np.mean(trials, axis=0))
        within, across = _measure_duplicate_recall(model, load_image_list(data_directory / "dtd"), work_directory)
        yield f"audit, {model_name}: of near-duplicates in the same class {within:.0%}, in another {across:.0%}"


def _run_trial(
    model: Model, samples: ImageList, outlier_pool: ImageList, work_directory: Path, seed: int
) -> tuple[float, ...]:
    """Audit random classes of `samples` with injected issues, and return the values of one output line."""
    rng = np.random.default_rng(seed)
    inlier_count = MAX_IMAGE_COUNT - INJECTED_COUNT
    label_order = rng.permutation(len(samples.classes))
    cumulative_sizes = samples.indices_by_class.sizes[label_order].cumsum()
    labels = label_order[: np.searchsorted(cumulative_sizes, inlier_count) + 1]
    indices = rng.permutation(np.flatnonzero(np.isin(samples.labels, labels)))[:inlier_count]
    class_names = [samples.classes[label] for label in labels]

    true_classes = {samples.paths[index]: samples.classes[samples.labels[index]] for index in indices}
    mislabeled = {
        path: rng.choice([name for name in class_names if name != true_classes[path]])
        for path in list(true_classes)[:INJECTED_COUNT]
    }
    outlier_indices = rng.choice(len(outlier_pool), INJECTED_COUNT, replace=False)
    outliers = {outlier_pool.paths[index]: rng.choice(class_names) for index in outlier_indices}

    findings = _run_audit(model, true_classes | mislabeled | outliers, work_directory)
    flagged = {path for path, finding in findings.items() if finding.finding != "near-copy"}
    duplicates = findings.keys() - flagged
    clean = true_classes.keys() - mislabeled.keys()
    return (
        len(true_classes) + len(outliers),
        len(flagged & outliers.keys()),
        len(flagged & mislabeled.keys()),
        sum(findings[path].likelier_class == true_classes[path] for path in flagged & mislabeled.keys()),
        len(flagged & clean) / len(clean),
        len(duplicates & clean) / len(clean),
    )


def _measure_duplicate_recall(model: Model, samples: ImageList, work_directory: Path) -> tuple[float, float]:
    """Return the recall within and across classes. Each duplicate is downscaled by a quarter and recompressed."""
    classes = {path: samples.classes[label] for path, label in zip(samples.paths, samples.labels, strict=True)}
    indices = np.random.default_rng(0).choice(len(samples), 2 * DUPLICATE_COUNT, replace=False)
    originals = {}
    for position, index in enumerate(indices):
        duplicate_path = str(work_directory / f"{position}.jpg")
        image = Image.open(samples.paths[index]).convert("RGB")
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(duplicate_path, quality=85)
        label_offset = position % 2  # every second duplicate goes to the next class
        classes[duplicate_path] = samples.classes[(samples.labels[index] + label_offset) % len(samples.classes)]
        originals[duplicate_path] = samples.paths[index]
    findings = _run_audit(model, classes, work_directory)
    is_found = [path in findings and findings[path].copy_of == original for path, original in originals.items()]
    return float(np.mean(is_found[::2])), float(np.mean(is_found[1::2]))


def _run_audit(model: Model, classes: dict[str, str], work_directory: Path) -> dict[str, Finding]:
    list_file = work_directory / "support.txt"
    list_file.write_text("".join(f"{path}\t{name}\n" for path, name in classes.items()))
    return {finding.path: finding for finding in relood.audit(list_file, model)}
