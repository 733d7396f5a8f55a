"""CIFAR batches and SVHN .mat files, read as they are distributed. An image's path is `FILE#INDEX`."""

import pickle
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from relood.data.readers.base import Reader
from relood.errors import UserError, summarize_error

ARRAY_FILE_NAME = r"(?:data_batch_\d|test_batch|train|test|[^/\\]*\.mat)"
_CIFAR_IMAGE_SHAPE = (3, 32, 32)
_ALLOWED_PICKLE_GLOBALS = ("numpy._core.multiarray._reconstruct", "numpy.ndarray", "numpy.dtype", "_codecs.encode")


class ArrayReader(Reader):
    """A member is an image's index in a CIFAR batch or an SVHN .mat file."""

    def read(self, member: str) -> np.ndarray:
        pixels, _ = _load_array_file(Path(self.path))
        return pixels[int(member)]


def find_array_files(source: Path) -> list[Path]:
    """Return `source` if it is an array file, the training files if it is a CIFAR directory, and otherwise []."""
    if source.is_dir():
        if (source / "meta").is_file() and (source / "train").is_file():
            return [source / "train"]
        return sorted(source.glob("data_batch_[0-9]"))
    # CIFAR-100's file names are too common to identify it without its `meta` file.
    if source.name in ("train", "test") and not (source.parent / "meta").is_file():
        return []
    return [source] if re.fullmatch(ARRAY_FILE_NAME, source.name) else []


def list_members(files: list[Path]) -> tuple[list[str], list[str]]:
    """Return the path and the class name of each image in the array `files`."""
    paths, class_names = [], []
    for file in files:
        _, file_class_names = _load_array_file(file)
        paths += [f"{file}#{index}" for index in range(len(file_class_names))]
        class_names += file_class_names
    return paths, class_names


def _load_array_file(file: Path) -> tuple[np.ndarray, list[str]]:
    """Return uint8 pixels of shape (images, height, width, 3), and each image's class name."""
    try:
        return _load_cached(file, file.stat().st_ctime_ns)
    except Exception as error:  # a damaged pickle or .mat file can raise anything
        raise UserError(f"Cannot read {file} as CIFAR or SVHN: {summarize_error(error)}.") from error


@lru_cache(maxsize=8)
def _load_cached(file: Path, ctime_ns: int) -> tuple[np.ndarray, list[str]]:
    """Load `file`. `ctime_ns` is only part of the cache key."""
    return _load_svhn(file) if file.suffix == ".mat" else _load_cifar_batch(file)


def _load_svhn(file: Path) -> tuple[np.ndarray, list[str]]:
    from scipy.io import loadmat

    arrays = loadmat(file)
    pixels = np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2))
    return pixels, [str(label % 10) for label in arrays["y"].flat]  # SVHN stores the digit 0 as 10


def _load_cifar_batch(file: Path) -> tuple[np.ndarray, list[str]]:
    batch = _load_pickle(file)
    if "fine_labels" in batch:  # CIFAR-100
        labels = batch["fine_labels"]
        classes = _load_pickle(file.with_name("meta"))["fine_label_names"]
    else:
        labels = batch["labels"]
        classes = _load_pickle(file.with_name("batches.meta"))["label_names"]
    pixels = np.ascontiguousarray(batch["data"].reshape(-1, *_CIFAR_IMAGE_SHAPE).transpose(0, 2, 3, 1))
    return pixels, [classes[label] for label in labels]


def _load_pickle(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return _ArrayUnpickler(stream, encoding="latin1").load()


class _ArrayUnpickler(pickle.Unpickler):
    """Constructs only NumPy arrays, so that a data file cannot execute code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if f"{module}.{name}" not in _ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"loading it would execute code ({module}.{name})")
        return super().find_class(module, name)
