"""`relood data shrink`: write a downscaled copy of a training set, which decodes several times faster."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relood.data.decoding import UnreadableImagesError
from relood.data.readers import cifar_svhn
from relood.data.readers.directory import find_images
from relood.data.readers.embeddings import is_embedding
from relood.data.readers.registry import ImageStatCache, compute_read_order, resolve_member
from relood.data.readers.shards import find_shards
from relood.data.samples import UNLABELED, ImageList
from relood.data.sources import (
    Source,
    find_in_memory_source,
    load_image_list,
    resolve_input_paths,
    resolve_path,
    wrap_source,
)
from relood.data.writers.directory import write_directory
from relood.data.writers.jpeg import ImageProvenance, ShrinkTask
from relood.data.writers.webdataset import write_shards
from relood.errors import UserError, require
from relood.files import StrPath
from relood.files.outputs import validate_output_directory

_MIN_SIDE = 16
# An output name keeps at most this many final characters of the original file name.
_MAX_STEM_LENGTH = 60
# Separators, control characters, the escape character, and a prefix that would hide the directory.
_UNSAFE_IN_DIRECTORY_NAME = re.compile(r"[/\\%\x00-\x1f]|^(?:\.|_(?=_)|@|\$)")

type _Entry = tuple[str, str, int]
"""An image's path, its output name and its label."""


def shrink(root: Any, out: StrPath, side: int = 256, shards: bool = False) -> Path:
    """Copy an image set as downscaled JPEGs.

    Outputs that are up to date are kept, so an interrupted call resumes. Outputs of deleted images are removed.

    Args:
        root: A directory, a list file, tar or Parquet shards, a Dataset, or `(paths, labels)`.
        out: The output directory. It mirrors a directory of images, and has class directories for other sources.
        side: The maximum length of an image's short side, in pixels. Smaller images keep their size.
        shards: Whether to write WebDataset shards instead of image files.

    Returns:
        The output directory.

    Raises:
        UserError: If `out` overlaps `root` or contains images or shards of another origin, or, after the other images
            are written, if some are unreadable.
    """
    source = wrap_source(root)
    output_directory = resolve_path(out)
    require(side >= _MIN_SIDE, f"`side` must be at least {_MIN_SIDE}, got {side}.")
    _require_disjoint(source, output_directory)
    validate_output_directory(output_directory, {})

    source_path = resolve_path(str(source))
    if not shards and _is_image_directory(source_path):
        entries = _list_mirrored_entries(source_path)
        classes: tuple[str, ...] = ()
    else:
        samples = load_image_list(source, labels="all_or_none")
        require(not is_embedding(samples.paths[0]), f"{source} contains embeddings; specify the images instead.")
        entries = _list_numbered_entries(samples, use_class_directories=not shards)
        classes = samples.classes
    tasks = _create_tasks(entries, _compute_source_id(source), side)
    if shards:
        failures = write_shards(tasks, classes, output_directory, source)
    else:
        failures = write_directory(tasks, output_directory, source)
    if failures:
        raise UnreadableImagesError(failures)
    return output_directory


def _require_disjoint(source: Source, output_directory: Path) -> None:
    real_output = output_directory.resolve()
    for input_path in resolve_input_paths([source], None):
        real_input = input_path.resolve()
        is_nested = real_output.is_relative_to(real_input) or real_input.is_relative_to(real_output)
        require(not is_nested, f"{output_directory} and {input_path} overlap; set `out` to another directory.")


def _compute_source_id(source: Source) -> str:
    name = str(source) if find_in_memory_source(source) else os.path.realpath(resolve_path(str(source)))
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _is_image_directory(path: Path) -> bool:
    return path.is_dir() and not find_shards(path) and not cifar_svhn.find_array_files(path)


def _list_mirrored_entries(directory: Path) -> Iterator[_Entry]:
    """Name each image by its relative path, with its suffix, since a.png and a.gif must stay two files."""
    paths = find_images(directory)
    require(paths, f"{directory} contains no images.")
    prefix_length = len(str(directory)) + 1
    return ((path, path[prefix_length:], 0) for path in paths)


def _list_numbered_entries(samples: ImageList, use_class_directories: bool) -> Iterator[_Entry]:
    """Yield the images in read order. Each name starts with the image's index, which preserves the source's order."""
    prefixes = [
        _escape_directory_name(name) + os.sep if use_class_directories and name != UNLABELED else ""
        for name in samples.classes
    ]
    for index in compute_read_order(samples.paths).tolist():
        path = samples.paths[index]
        label = samples.labels.item(index)
        file_name = os.path.basename(path)  # noqa: PTH119 - this runs for each image
        # Dots are replaced too, since a WebDataset key ends at its first one.
        stem = re.sub(r"[^\w-]", "_", file_name, flags=re.ASCII)[-_MAX_STEM_LENGTH:]
        yield path, f"{prefixes[label]}{index:08d}_{stem}", label


def _escape_directory_name(name: str) -> str:
    return _UNSAFE_IN_DIRECTORY_NAME.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _create_tasks(entries: Iterable[_Entry], source_id: str, max_short_side: int) -> list[ShrinkTask]:
    stat_cache = ImageStatCache()
    tasks = []
    for path, name, label in entries:
        try:
            byte_count, version = _get_size_and_version(path, stat_cache)
        except OSError, UserError:  # reading the image will fail too, and report the reason
            byte_count = version = 0
        tasks.append(ShrinkTask(path, name, label, ImageProvenance(source_id, byte_count, version, max_short_side)))
    return tasks


def _get_size_and_version(path: str, stat_cache: ImageStatCache) -> tuple[int, int]:
    if not resolve_member(path):
        stat = os.stat(path)  # noqa: PTH116 - this runs for each image
        return stat.st_size, stat.st_ctime_ns
    digest = hashlib.sha256(os.fsencode(stat_cache.get_version(path) + path)).digest()
    return stat_cache.get_size(path), int.from_bytes(digest[:7])
