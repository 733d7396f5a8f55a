"""Recall and false positives of the audit's search for mirrored and rotated copies, which needs no model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from relood.data.readers.directory import find_images
from relood.data.samples import PackedPaths
from relood.data_quality.mirrored_copies import find_mirrored_pairs

DATASETS = (
    "caltech",
    "cifar10/train",
    "dtd",
    "field/flowers",
    "field/grocery/first",
    "field/mri",
    "field/office/amazon",
    "pacs/photo",
    "pacs/sketch",
    "specialist/blood-cells",
    "specialist/radar",
    "specialist/scenes",
)
COPY_COUNT = 40


def benchmark_mirrored_copies(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Add downscaled and recompressed copies to each dataset: half mirrored, and half in all seven orientations."""
    for dataset in DATASETS:
        paths = sorted(find_images(data_directory / dataset))
        original_indices = np.random.default_rng(0).choice(len(paths), COPY_COUNT, replace=False)
        copy_paths = [str(work_directory / f"{position}.jpg") for position in range(COPY_COUNT)]
        for position, index in enumerate(original_indices):
            orientation = Image.Transpose(position % 7 if position >= COPY_COUNT // 2 else 0)
            image = Image.open(paths[index]).convert("RGB").transpose(orientation)
            image.resize((image.width * 3 // 4, image.height * 3 // 4)).save(copy_paths[position], quality=85)
        pairs = find_mirrored_pairs(PackedPaths(paths + copy_paths))
        found_count = sum((index, len(paths) + position) in pairs for position, index in enumerate(original_indices))
        other_count = sum(second < len(paths) for _, second in pairs)
        yield f"mirrored, {dataset}: {len(paths)} images, {found_count}/{COPY_COUNT} found, {other_count} other pairs"
