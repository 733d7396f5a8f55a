"""List the images in class directories, and detect a dataset's train, validation and test splits."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from relood.data.readers.base import IGNORED_PREFIXES, IMAGE_SUFFIXES
from relood.data.samples import UNLABELED
from relood.errors import UserError, require

_SPLIT_PATTERNS = {
    "train": "train(?:ing)?",
    "val": "val|valid|validate|validation|dev|eval|evaluation",
    "test": "test(?:ing)?|holdout",
}
# A word of a snake_case, CamelCase or upper-case name.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

log = logging.getLogger(__name__)


def find_images(directory: Path) -> list[str]:
    """Return the image paths at any depth, in name order, and log how many other files were skipped."""
    skipped: list[str] = []
    paths = list(walk_images(directory, skipped))
    _log_skipped_files(directory, skipped, len(paths))
    return paths


def walk_images(
    directory: Path, skipped: list[str] | None = None, ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield the image paths at any depth, and append other files to `skipped`.

    Symbolic links are followed, except to one of the real paths in `ancestors`, which would be a cycle.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    for entry in _list_visible_entries(directory):
        if _is_directory(entry):
            yield from walk_images(Path(entry.path), skipped, ancestors | {real_path})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.path
        elif skipped is not None:
            skipped.append(entry.path)


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible subdirectories, except symbolic links to `directory` or to one of its ancestors."""
    real_path = directory.resolve()
    subdirectories = (Path(entry.path) for entry in _list_visible_entries(directory) if _is_directory(entry))
    return [path for path in subdirectories if not real_path.is_relative_to(path.resolve())]


def list_class_directories(
    directory: Path, require_labels: bool, split: str | None = None
) -> tuple[list[str], list[str]]:
    """Return each image's path and class name. Each subdirectory is a class; a directory without any is one class.

    With `require_labels`, only `split` is read from a directory that contains a dataset's splits.
    """
    if require_labels:
        directory = _find_class_parent(directory, split)
    class_directories = list_subdirectories(directory)
    if not class_directories:
        paths = find_images(directory)
        return paths, [directory.name if require_labels else UNLABELED] * len(paths)

    top_level_files = [entry.path for entry in _list_visible_entries(directory) if not _is_directory(entry)]
    paths = [path for path in top_level_files if path.lower().endswith(IMAGE_SUFFIXES)]
    skipped = [path for path in top_level_files if not path.lower().endswith(IMAGE_SUFFIXES)]
    if paths and require_labels:
        raise UserError(f"{paths[0]} is not in a class directory; move it into one, or out of {directory}.")
    class_names = [UNLABELED] * len(paths)
    ancestors = frozenset({os.path.realpath(directory)})
    for class_directory in class_directories:
        class_paths = list(walk_images(class_directory, skipped, ancestors))
        if require_labels and not class_paths:
            raise UserError(f"The class directory {class_directory} has no images; add some or remove it.")
        paths += class_paths
        class_names += [class_directory.name] * len(class_paths)
    _log_skipped_files(directory, skipped, len(paths))
    return paths, class_names


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as `Training`, `val2017` or `seg_test`, and otherwise None."""
    words = " ".join(_WORD.findall(name)).lower()
    for split, pattern in _SPLIT_PATTERNS.items():
        if re.search(rf"\b(?:{pattern})(?:set|data|images)?\b", words):
            return split
    return None


def is_exact_split_name(name: str) -> bool:
    """Return whether `name` is a split's name and nothing else, as `Training` is and `bullet train` is not."""
    return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in _SPLIT_PATTERNS.values())


def find_splits(names: Sequence[str], has_classes: Callable[[str], bool]) -> dict[str, str]:
    """Return the split of each of `names` that is one, training first, or {} if the names are classes.

    One name is not sufficient evidence, since `bullet train` and `test tube` can be classes.
    """
    splits = {name: split for name in names if (split := parse_split_name(name))}
    exactly_named = {split for name, split in splits.items() if is_exact_split_name(name)}
    are_majority = 2 * len(splits) >= len(names)
    are_distinct = len(set(splits.values())) > 1
    if len(exactly_named) > 1 or (are_majority and (are_distinct or any(map(has_classes, splits)))):
        return dict(sorted(splits.items(), key=lambda item: item[1] != "train"))
    return {}


def _find_class_parent(directory: Path, split: str | None) -> Path:
    """Return the parent of the class directories: `directory` itself, or its `split` if it contains splits."""
    content_directory, subdirectories = _skip_wrappers(directory, stop_at_splits=True)
    split_directories = _select_split_directories(subdirectories)
    if not split_directories:
        require(
            content_directory == directory or len(subdirectories) < 2,
            f"{directory} contains a single directory, which has subdirectories; "
            f"specify {content_directory} if those are the classes, or a list file if all are one class.",
        )
        return directory

    split_names = ", ".join(path.name for path in split_directories)
    description = f"{content_directory} contains a dataset's splits ({split_names}), not classes"
    matches = [path for path in split_directories if parse_split_name(path.name) == split]
    if len(matches) == 1:
        class_parent, class_directories = _skip_wrappers(matches[0])
        if len(class_directories) > 1:
            log.warning("%s, so only %s is read.", description, class_parent.relative_to(content_directory))
            return class_parent
    raise UserError(
        f"{description}; specify a directory of class directories, such as {split_directories[0]}, or a list file."
    )


def _skip_wrappers(directory: Path, stop_at_splits: bool = False) -> tuple[Path, list[Path]]:
    """Descend through single subdirectories, as archives have. Return the last directory and its subdirectories."""
    subdirectories = list_subdirectories(directory)
    while len(subdirectories) == 1:
        if stop_at_splits and _select_split_directories(subdirectories):
            break
        if not (next_level := list_subdirectories(subdirectories[0])):
            break
        directory, subdirectories = subdirectories[0], next_level
    return directory, subdirectories


def _select_split_directories(directories: list[Path]) -> list[Path]:
    by_name = {directory.name: directory for directory in directories}
    splits = find_splits(list(by_name), lambda name: len(list_subdirectories(by_name[name])) > 1)
    return [by_name[name] for name in splits]


def _log_skipped_files(directory: Path, skipped: list[str], image_count: int) -> None:
    if skipped:
        log.warning(
            "Skipped %d of the %d files in %s, which have no supported image extension; the first is %s.",
            len(skipped),
            len(skipped) + image_count,
            directory,
            os.path.relpath(skipped[0], directory),
        )


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or to an inaccessible path
        return False


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries in name order, without hidden ones and broken links."""
    try:
        with os.scandir(directory) as scanned:
            entries = [entry for entry in scanned if not entry.name.startswith(IGNORED_PREFIXES)]
    except OSError as error:
        raise UserError(f"Cannot read the directory {directory}: {error.strerror}.") from error
    # A broken link to an image is kept, so that it is reported as unreadable.
    valid_entries = (
        entry
        for entry in entries
        if not entry.is_symlink() or Path(entry).exists() or entry.name.lower().endswith(IMAGE_SUFFIXES)
    )
    return sorted(valid_entries, key=lambda entry: entry.name)
