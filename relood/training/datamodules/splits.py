"""The split of a run's images into a training set and a validation set."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from relood.data.public import find_imagenet_split
from relood.data.readers.parquet import ROW_GROUP_CACHE_BYTES
from relood.data.readers.shards import find_shards, list_splits
from relood.data.samplers import sample_balanced_indices
from relood.data.samples import ImageList
from relood.data.sources import Source, load_image_list, resolve_path
from relood.errors import require
from relood.utils.collections import ensure_list

# A different-class pair needs this many classes, in training and in validation.
_MIN_CLASS_COUNT = 2

log = logging.getLogger(__name__)


def resolve_training_path(root: Source) -> Path:
    """Return the training split of `root` if it has ImageNet's layout, and otherwise `root` itself."""
    path = resolve_path(str(root))
    split_directory = find_imagenet_split(path, "train") if path.is_dir() else None
    return split_directory or path


def list_training_paths(data_keys: dict[str, Any]) -> list[Path]:
    """Return the paths of all training images in the `data` section of a configuration."""
    extra_sources = [source for entry in data_keys.get("sets") or [] for source in ensure_list(entry)]
    return [resolve_training_path(source) for source in (data_keys["root"], *extra_sources)]


def load_train_validation_split(root: Source, val: Source | None, held_out: float) -> tuple[ImageList, ImageList, int]:
    """Return the training images, the validation images, and the number of held-out classes.

    The validation images are the first of these that exists: `val`, the held-out classes, a validation split beside the
    training split of `root`, the training images.
    """
    train = validation = load_image_list(resolve_training_path(root))
    _warn_if_large_parquet(train, root)
    held_out_count = round(held_out * len(train.classes))
    if held_out_count < _MIN_CLASS_COUNT:
        held_out_count = _MIN_CLASS_COUNT if held_out and not val else 0
    if held_out_count:
        require(
            held_out_count + _MIN_CLASS_COUNT <= len(train.classes),
            f"{root} has {len(train.classes)} classes, too few to hold out {held_out_count} and train on two; "
            "set data.val, or set data.held_out to 0 to validate on training images.",
        )
        train, validation = _hold_out_classes(train, held_out_count)
    if val:
        validation = load_image_list(val, split="val")
    elif not held_out_count:
        split = _load_validation_split(str(root))
        if split is not None and can_form_pairs(split):
            validation = split
    require(can_form_pairs(validation), f"Validation needs two classes, and a class with two images, in {val or root}.")
    return train, validation, held_out_count


def can_form_pairs(images: ImageList) -> bool:
    """Return whether `images` has both a same-class pair and a different-class pair."""
    return len(images) > len(images.classes) >= _MIN_CLASS_COUNT


def take_balanced_subset(images: ImageList, max_count: int, min_per_class: int = 2) -> ImageList:
    """Return a class-balanced subset of at most `max_count` images, which is the same for every seed."""
    rng = np.random.default_rng(0)
    return images.take(sample_balanced_indices(images.indices_by_class, max_count, min_per_class, rng))


def _hold_out_classes(images: ImageList, class_count: int) -> tuple[ImageList, ImageList]:
    """Return the remaining and the held-out images. The classes are the same for every seed, so runs are comparable."""
    held_out_labels = np.random.default_rng(0).permutation(len(images.classes))[:class_count]
    is_held_out = np.isin(images.labels, held_out_labels)
    return images.take(np.flatnonzero(~is_held_out)), images.take(np.flatnonzero(is_held_out))


def _load_validation_split(root: str) -> ImageList | None:
    """Return the validation images beside the training images of `root`, in directories or in shards."""
    path = resolve_path(root)
    if resolve_training_path(root) != path:
        directory = find_imagenet_split(path, "val")
        return load_image_list(directory, labels="optional") if directory else None
    shard_set = find_shards(path)
    if shard_set and "val" in list_splits(shard_set):
        return load_image_list(f"{path}#val", labels="optional")
    return None


def _warn_if_large_parquet(images: ImageList, root: Source) -> None:
    prefixes = [prefix for prefix in images.paths.list_prefixes() if prefix.lower().endswith(".parquet#")]
    byte_count = sum(Path(prefix.removesuffix("#")).stat().st_size for prefix in prefixes)
    if byte_count > ROW_GROUP_CACHE_BYTES:
        log.warning(
            "%s is Parquet, so each random training image costs a read of its entire row group; for speed, "
            "run `relood data shrink %s --out DIR --shards` and train on DIR.",
            root,
            root,
        )
