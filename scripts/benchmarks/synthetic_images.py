"""Generated JPEGs that cost as much to decode as ImageNet's, for benchmarks that need no data."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

# ImageNet's commonest sizes. Its files average about 110 KB.
_SIZES = (500, 375), (500, 375), (500, 333), (375, 500)
_QUALITY = 95
# The amplitude of each octave of noise, over that of the next coarser one.
_OCTAVE_DECAY = 0.74


def write_images(directory: Path, class_count: int, images_per_class: int, seed: int = 0) -> Path:
    """Write `directory/<class>/<index>.jpg`: noise with a photograph's spectrum, in a color that the class decides."""

    def write_class(label: int) -> None:
        (directory / f"class{label:04}").mkdir(parents=True)
        color = np.random.default_rng(label).uniform(70, 185, 3).astype(np.float32)
        for index in range(images_per_class):
            rng = np.random.default_rng([seed, label, index])
            size = _SIZES[rng.integers(len(_SIZES))]
            pixels = (
                color + _create_noise(size, rng)[..., None] + 0.3 * _create_noise(size, rng)[..., None] * [1, 0, -1]
            )
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(directory / f"class{label:04}/{index:04}.jpg", quality=_QUALITY)

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(write_class, range(class_count)))
    return directory


def link_copies(source: Path, directory: Path, copy_count: int) -> Path:
    """Mirror the class directories of `source` with `copy_count` hard links to each file."""
    for class_directory in source.iterdir():
        (directory / class_directory.name).mkdir(parents=True)
        for file in class_directory.iterdir():
            for copy_index in range(copy_count):
                (directory / class_directory.name / f"{copy_index}-{file.name}").hardlink_to(file)
    return directory


def _create_noise(size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    noise = np.zeros((2, 2), np.float32)
    for octave in range(8):
        width, height = (length >> (7 - octave) for length in size)
        noise = np.array(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR))
        noise += 55 * _OCTAVE_DECAY**octave * rng.standard_normal((height, width), np.float32)
    return noise
