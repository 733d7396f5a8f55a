"""List tar or Parquet shards as the `ImageList` that the same images in class directories would give."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np

from relood.data.labels import is_negative_label, select_number_spellings, uses_legacy_labels
from relood.data.readers.base import Catalog
from relood.data.readers.directory import find_splits, parse_split_name, walk_images
from relood.data.readers.index_cache import IndexEntry, load_or_build_index
from relood.data.readers.registry import SHARD_READERS, open_shard
from relood.data.readers.split_columns import match_selector, select_split_rows
from relood.data.readers.tar_headers import build_compression_error
from relood.data.samples import UNLABELED, ImageList, PackedPaths, encode_class_names
from relood.errors import UserError, require
from relood.utils.progress import create_progress_bar

_COMPRESSED_SUFFIX = re.compile(r"\.(tar\.(gz|bz2|xz|zst|lz4)|tgz|tbz2?|txz)$", re.IGNORECASE)
# A stem such as `train-0001` or `part3`, which is not a class name.
_NUMBERED_STEM = re.compile(r"(.*[-_.]|shard|part)?\d{2,}|(shard|part|chunk)[-_]?\d+", re.IGNORECASE)
# The prefix and the total in a name such as `train-00001-of-00294`.
_SHARD_COUNT = re.compile(r"(.*?)\d+-of-(\d+)")
_CLASS_ORDERED_PREFIX = "shard-"  # as `relood data shrink --shards` names them
_DOCUMENTATION_SUFFIXES = (".json", ".md", ".txt", ".py", ".yaml", ".idx")

log = logging.getLogger(__name__)


class NoLabelsError(UserError):
    """No image of a packed source has a label."""


@dataclass(frozen=True)
class ShardSet:
    """The shard `files` at `path`, and the `selector` that follows `#` in a source such as `imagenet#val`."""

    path: Path
    files: list[str]
    selector: str | None
    other_files: list[str]


def split_selector(path: Path) -> tuple[Path, str | None]:
    """Split `SOURCE#SPLIT`, unless a file has that name."""
    source, separator, selector = str(path).rpartition("#")
    if separator and selector and not path.exists() and Path(source).exists():
        return Path(source), selector
    return path, None


def find_shards(source: Path) -> ShardSet | None:
    """Return the shards that `source` names, or None if it is another type of source.

    A directory that contains any image is a directory of images, even if archives are left beside them.
    """
    path, selector = split_selector(source)
    files: list[str] = []
    if path.is_file():
        files = [str(path)]
    elif not path.is_dir() or any(walk_images(path, files)):
        return None
    shards = [file for file in files if file.lower().endswith(tuple(SHARD_READERS))]
    _reject_compressed_shards(files, shards)
    other_files = [file for file in files if not file.lower().endswith((*SHARD_READERS, *_DOCUMENTATION_SUFFIXES))]
    return ShardSet(path, shards, selector, other_files) if shards else None


def load_shards(shard_set: ShardSet, require_labels: bool, split: str | None) -> ImageList:
    """Return the images ordered by class and file name, whatever their order in the shards."""
    entry = _load_listing(shard_set, require_labels, split)
    for file in entry.metadata["files"]:
        open_shard(file).preload()
    for warning in entry.metadata["warnings"]:
        log.warning("%s", warning)
    labels = entry.arrays["labels"].astype(np.int64)
    images = ImageList(PackedPaths.from_arrays(entry.arrays), labels, tuple(entry.metadata["classes"]))
    return images.respell_numbers(entry.metadata["spellings"])


def list_splits(shard_set: ShardSet) -> list[str]:
    """Return the splits that were found beside the training images, which must be loadable."""
    return _load_listing(shard_set, require_labels=True, split="train").metadata["splits"]


def _reject_compressed_shards(files: list[str], shards: list[str]) -> None:
    patterns = {_remove_digits(os.path.splitext(file)[0]) for file in shards}  # noqa: PTH122
    for file in filter(_COMPRESSED_SUFFIX.search, files):
        stem = _COMPRESSED_SUFFIX.sub("", file)
        # ImageNet's compressed devkit and the originals of decompressed shards are not part of the set.
        if not shards or (_remove_digits(stem) in patterns and f"{stem}.tar" not in shards):
            raise build_compression_error(file)


def _load_listing(shard_set: ShardSet, require_labels: bool, split: str | None) -> IndexEntry:
    key = ["samples", str(shard_set.path), shard_set.selector, require_labels, split, uses_legacy_labels()]
    try:
        version = [[(file, open_shard(file).refresh()) for file in shard_set.files], shard_set.other_files]
        return load_or_build_index(key, version, _ListingBuilder(shard_set, require_labels, split).build, lock=True)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or shard_set.path}: {error.strerror}.") from error


class _ListingBuilder:
    """Selects the split, finds the classes and orders the images. Its result is cached, so it may loop over members."""

    def __init__(self, shard_set: ShardSet, require_labels: bool, split: str | None) -> None:
        self.shard_set = shard_set
        self.require_labels = require_labels
        self.split = split
        self.source = shard_set.path
        self.selector = shard_set.selector  # None once it has been applied
        self.warnings: list[str] = []
        self.splits: list[str] = []

    def build(self) -> IndexEntry:
        files = self._select_shards()
        self._check_completeness(files)
        catalogs = self._load_catalogs(files)
        catalogs = self._select_rows(self._select_directory(catalogs))
        require(catalogs, f"{self.source} contains no images.")
        if _has_any_label(catalogs):
            self._check_one_directory(list(catalogs))
        else:
            catalogs = _label_by_directory(catalogs)
        if self.require_labels:
            _check_labels(catalogs)
        return self._create_entry(catalogs)

    def _load_catalogs(self, files: list[str]) -> dict[str, Catalog]:
        with create_progress_bar() as progress:
            catalogs = {file: open_shard(file).load_catalog() for file in progress.track(files, description="Indexing")}
        skipped_members = [f"{file}#{name}" for file, catalog in catalogs.items() for name in catalog.skipped]
        if skipped := self.shard_set.other_files + skipped_members:
            self.warnings.append(
                f"Skipped {len(skipped)} files in {self.source} that are not images; the first is {skipped[0]}."
            )
        return catalogs

    def _create_entry(self, catalogs: dict[str, Catalog]) -> IndexEntry:
        """Sort the images by class and file name, and pack their paths and labels."""
        paths = [f"{file}#{member}" for file, catalog in catalogs.items() for member in catalog.members]
        class_names = [label for catalog in catalogs.values() for label in catalog.labels]
        # NUL sorts before every character, so this is the order of a walk that sorts each directory's entries.
        file_names = (name.replace("/", "\0") for catalog in catalogs.values() for name in catalog.file_names)
        sort_keys = [f"{class_name}\0{name}" for class_name, name in zip(class_names, file_names, strict=True)]
        order = sorted(range(len(paths)), key=sort_keys.__getitem__)
        labels, classes = encode_class_names(class_names)
        arrays = PackedPaths(map(paths.__getitem__, order)).to_arrays()
        numbers = {number for catalog in catalogs.values() for number in catalog.number_spellings}
        metadata = {
            "classes": classes,
            "spellings": select_number_spellings(numbers, self.source, self.require_labels),
            "files": list(catalogs),
            "splits": self.splits,
            "warnings": self.warnings,
        }
        return IndexEntry(metadata, arrays | {"labels": labels[order].astype(np.int32)})

    def _select_shards(self) -> list[str]:
        """Return the shards of the requested split, according to their names."""
        if not self.source.is_dir():
            return self.shard_set.files
        groups: dict[str, list[str]] = defaultdict(list)
        for file in self.shard_set.files:
            name = Path(file).relative_to(self.source)
            groups[_remove_digits(name.with_suffix("").as_posix())].append(file)

        def has_classes(name: str) -> bool:
            catalog = open_shard(groups[name][0]).load_catalog()
            return any(catalog.labels) or len(_list_directories([catalog])) > 1

        selected_groups = self._select_split(list(groups), has_classes) or list(groups)
        files = [file for name in selected_groups for file in groups[name]]
        require(
            len({Path(file).suffix.lower() for file in files}) == 1,
            f"{self.source} contains both tar and Parquet files; use a separate directory for each format.",
        )
        return sorted(files)

    def _select_directory(self, catalogs: dict[str, Catalog]) -> dict[str, Catalog]:
        """Descend through wrapper directories and into the requested split, and drop shards with no image left."""
        while True:
            directories = _list_directories(list(catalogs.values()))
            has_top_level_images = any("/" not in name for catalog in catalogs.values() for name in catalog.file_names)
            has_classes = {name: len(children) > 1 for name, children in directories.items()}
            selected = self._select_split(list(directories), has_classes.__getitem__)
            if not selected and len(directories) == 1 and not has_top_level_images:
                # A leaf directory names the only class, unless several shards share it and may be classes themselves.
                selected = [name for name, children in directories.items() if children or len(catalogs) > 1]
            if not selected:
                break
            require(
                len(selected) == 1,
                f"{self.source} contains {', '.join(selected)}; specify one, as in {self.source}#{selected[0]}.",
            )
            catalogs = {file: _enter_directory(catalog, selected[0]) for file, catalog in catalogs.items()}
        return {file: catalog for file, catalog in catalogs.items() if catalog.members}

    def _select_rows(self, catalogs: dict[str, Catalog]) -> dict[str, Catalog]:
        """Keep the images of the requested split, according to a column of their metadata."""
        columns: dict[str, list[str]] = {title: [] for catalog in catalogs.values() for title in catalog.columns}
        for title, values in columns.items():
            for catalog in catalogs.values():
                values += catalog.columns.get(title) or [""] * len(catalog.members)
        selector = self.shard_set.selector
        # A selector that has matched the name of a shard or a directory need not match a column too.
        if selector and not self.selector and (uses_legacy_labels() or not match_selector(columns, selector)):
            selector = None
        selection = select_split_rows(columns, self.source, self.split if self.require_labels else None, selector)
        self.splits = self.splits or list(selection.splits)
        if selection.warning:
            self.warnings.append(selection.warning)
        if selection.mask is None:
            return catalogs
        mask = iter(selection.mask)
        selected = {
            file: _filter_catalog(catalog, list(islice(mask, len(catalog.members))))
            for file, catalog in catalogs.items()
        }
        return {file: catalog for file, catalog in selected.items() if catalog.members}

    def _select_split(self, names: list[str], has_classes: Callable[[str], bool]) -> list[str]:
        """Return those of `names` that belong to the requested split, or [] if all are to be read."""
        if self.selector:
            selected = [name for name in names if self.selector in (name, *re.split(r"[-_./]", name))]
            if not selected and (split := parse_split_name(self.selector)):
                selected = [name for name in names if parse_split_name(name) == split]
            if selected:
                self.selector = None
                return selected
        splits = find_splits(names, has_classes) if len(set(map(parse_split_name, names))) > 1 else {}
        if not splits:
            return []
        self.splits = list(dict.fromkeys(splits.values()))
        description = f"{self.source} contains a dataset's splits ({', '.join(self.splits)})"
        example = f"{self.source}#{self.splits[-1]}"
        if not self.require_labels:
            self.warnings.append(f"{description}, and all are read; to read one, specify it as in {example}.")
            return []
        if self.split not in self.splits:
            raise UserError(f"{description}, but no {self.split} split; specify one, as in {example}.")
        self.warnings.append(f"{description}, so only {self.split} is read.")
        return [name for name, split in splits.items() if split == self.split]

    def _check_one_directory(self, files: list[str]) -> None:
        """Reject several configurations of a Hugging Face repository, which are different datasets."""
        directories = sorted({Path(file).parent for file in files})
        if self.require_labels and len(directories) > 1:
            raise UserError(
                f"{self.source} contains shards in {len(directories)} directories, which may be different datasets; "
                f"specify one, such as {directories[0]}, or link the shards into one directory."
            )

    def _check_completeness(self, files: list[str]) -> None:
        """Compare the number of shards with the total in their names."""
        matches = filter(None, (_SHARD_COUNT.match(Path(file).name) for file in files))
        for (prefix, expected_count), count in Counter(match.groups() for match in matches).items():
            if count < int(expected_count) and self.source.is_dir():
                problem = f"{self.source} contains only {count} of the {int(expected_count)} shards {prefix}*"
                # Other tools shuffle their shards, so some of those are a usable subset.
                require(
                    prefix != _CLASS_ORDERED_PREFIX,
                    f"{problem}, so classes are missing; copy the rest, or run `relood data shrink` again to finish.",
                )
                self.warnings.append(f"{problem}.")


def _remove_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _list_directories(catalogs: Sequence[Catalog]) -> dict[str, set[str]]:
    """Return the top-level directories in name order, each with the names of its subdirectories."""
    directories: dict[str, set[str]] = defaultdict(set)
    for parent in {name.rpartition("/")[0] for catalog in catalogs for name in catalog.file_names} - {""}:
        top, *rest = parent.split("/")
        directories[top].update(rest[:1])
    return dict(sorted(directories.items()))


def _enter_directory(catalog: Catalog, directory: str) -> Catalog:
    """Return the images under `directory`, with file names relative to it."""
    inside = _filter_catalog(catalog, [name.startswith(f"{directory}/") for name in catalog.file_names])
    return replace(inside, file_names=[name[len(directory) + 1 :] for name in inside.file_names])


def _filter_catalog(catalog: Catalog, mask: Sequence[bool]) -> Catalog:
    return replace(
        catalog,
        members=list(compress(catalog.members, mask)),
        file_names=list(compress(catalog.file_names, mask)),
        labels=list(compress(catalog.labels, mask)),
        columns={title: list(compress(values, mask)) for title, values in catalog.columns.items()},
    )


def _label_by_directory(catalogs: dict[str, Catalog]) -> dict[str, Catalog]:
    """Label each image with its top-level directory. Of several flat tars, each is a class directory itself."""
    root = os.path.commonpath(catalogs)
    labeled_catalogs = {}
    for file, catalog in catalogs.items():
        names = catalog.file_names
        if len(catalogs) > 1 and not catalog.has_metadata and not any("/" in name for name in names):
            path = Path(file).relative_to(root).with_suffix("")
            is_shard_number = _NUMBERED_STEM.fullmatch(path.name) or _SHARD_COUNT.match(path.name)
            if len(path.parts) > 1 or not is_shard_number:
                names = [f"{path.as_posix()}/{name}" for name in names]
        labels = [name.partition("/")[0] if "/" in name else UNLABELED for name in names]
        labeled_catalogs[file] = replace(catalog, file_names=names, labels=labels)
    return labeled_catalogs


def _has_any_label(catalogs: dict[str, Catalog]) -> bool:
    """Return whether any image has a label. Hugging Face gives -1 to all images of a split with hidden labels."""
    return any(label and not is_negative_label(label) for catalog in catalogs.values() for label in set(catalog.labels))


def _check_labels(catalogs: dict[str, Catalog]) -> None:
    for file, catalog in catalogs.items():
        if UNLABELED in catalog.labels:
            member = catalog.members[catalog.labels.index(UNLABELED)]
            error_class = UserError if _has_any_label(catalogs) else NoLabelsError
            raise error_class(f"{file}#{member} has no label; {open_shard(file).label_remedy}.")
