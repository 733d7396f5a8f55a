"""Image paths with their class labels, packed so that DataLoader workers share them without copying."""

import copy
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from relood.data.labels import normalize_number
from relood.data.readers.in_memory import in_memory_sources
from relood.files.paths import get_parent_name

UNLABELED = ""
"""The class name of an image that has no label."""


class PackedPaths:
    """A sequence of paths in a few arrays. A list's reference counts would make each forked worker copy it.

    A path is stored as a shared prefix and a name. `take` shares both, and stores only the selected indices.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        prefixes: dict[bytes, int] = {}
        names, prefix_indices = [], []
        for path in map(os.fsencode, paths):
            name_start = max(path.rfind(b"/"), path.rfind(b"#")) + 1
            prefix_indices.append(prefixes.setdefault(path[:name_start], len(prefixes)))
            names.append(path[name_start:])
        self._names, self._name_offsets = _pack_strings(names)
        self._prefixes, self._prefix_offsets = _pack_strings(prefixes)
        self._prefix_indices = np.array(prefix_indices, np.min_scalar_type(len(prefixes)))
        self._selection = np.arange(len(names), dtype=np.min_scalar_type(len(names)))
        # In-memory sources stay alive for as long as their paths do, and are pickled with them for a spawned process.
        if sources := [source for name, source in list(in_memory_sources.items()) if self.may_contain(f"{name}#")]:
            self._sources = sources

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> PackedPaths:
        """Restore the result of `to_arrays`, with no loop over the paths."""
        paths = cls([])
        paths._names = arrays["names"].tobytes()
        paths._name_offsets = arrays["ends"]
        paths._prefixes = arrays["prefixes"].tobytes()
        paths._prefix_offsets = arrays["prefix_ends"]
        paths._prefix_indices = arrays["prefix_indices"]
        paths._selection = arrays["rows"]
        return paths

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by the keys under which the index cache stores them."""
        return {
            "names": np.frombuffer(self._names, np.uint8),
            "ends": self._name_offsets,
            "prefixes": np.frombuffer(self._prefixes, np.uint8),
            "prefix_ends": self._prefix_offsets,
            "prefix_indices": self._prefix_indices,
            "rows": self._selection,
        }

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> str:
        name_index = self._selection.item(index)
        prefix_index = self._prefix_indices.item(name_index)
        prefix = self._prefixes[self._prefix_offsets.item(prefix_index) : self._prefix_offsets.item(prefix_index + 1)]
        name = self._names[self._name_offsets.item(name_index) : self._name_offsets.item(name_index + 1)]
        return os.fsdecode(prefix + name)

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def may_contain(self, text: str) -> bool:
        """Return whether a path may contain `text`, which must end in `#` or `/`. Paths that `take` dropped count."""
        return os.fsencode(text) in self._prefixes

    def list_prefixes(self) -> list[str]:
        """Return the distinct directories and containers, each with its final `/` or `#`."""
        return [os.fsdecode(self._prefixes[start:end]) for start, end in pairwise(self._prefix_offsets.tolist())]

    def take(self, indices: np.ndarray) -> PackedPaths:
        """Return the paths at `indices`."""
        paths = copy.copy(self)
        paths._selection = self._selection[np.asarray(indices, np.intp)]
        return paths


@dataclass(frozen=True, eq=False)
class ImageList:
    """Images and their classes.

    Attributes:
        paths: The path of each image.
        labels: Each image's index in `classes`, of shape (images,).
        classes: The class names, sorted with numbers first and by value.
        normalized_numbers: The number that each respelled class name stands for, such as `731` for `000731`.
    """

    paths: PackedPaths
    labels: np.ndarray
    classes: tuple[str, ...]
    normalized_numbers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_class_names(cls, paths: Sequence[str], class_names: Sequence[str]) -> ImageList:
        """Build the list from each image's path and class name."""
        return cls(PackedPaths(paths), *encode_class_names(class_names))

    @classmethod
    def from_unlabeled(cls, paths: PackedPaths) -> ImageList:
        return cls(paths, np.zeros(len(paths), np.int64), (UNLABELED,))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint_classes(self) -> tuple[str, ...]:
        """The class names as stored fingerprints hash them, which is before `respell_numbers`."""
        return tuple(self.normalized_numbers.get(name, name) for name in self.classes)

    def respell_numbers(self, spellings: Mapping[str, str]) -> ImageList:
        """Replace each class name that is a normalized number by its entry in `spellings`. The labels do not change."""
        classes = tuple(spellings.get(name, name) for name in self.classes)
        return replace(self, classes=classes, normalized_numbers={name: number for number, name in spellings.items()})

    @cached_property
    def indices_by_class(self) -> ClassIndex:
        return ClassIndex(self.labels)

    def take(self, indices: np.ndarray) -> ImageList:
        """Return the images at `indices`, with the remaining classes renumbered from zero."""
        remaining_labels, labels = np.unique(self.labels[indices], return_inverse=True)
        classes = tuple(self.classes[label] for label in remaining_labels)
        return replace(self, paths=self.paths.take(indices), labels=labels, classes=classes)

    def get_display_names(self) -> list[str]:
        """Return the class names, with each numeric one replaced by the directory name of the class's first image."""
        return [
            get_parent_name(self.paths[self.indices_by_class[label][0]]) if name.isdecimal() else name
            for label, name in enumerate(self.classes)
        ]

    def map_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return each image's index in `classes`, or -1. `Dog` matches `dog` unless this list has both."""
        exact_labels = {name: label for label, name in enumerate(classes)}
        present_names = set(self.classes)
        normalized_labels = {
            normalize_class_name(name): label for name, label in exact_labels.items() if name not in present_names
        }
        mapping = [
            exact_labels.get(name, normalized_labels.get(normalize_class_name(name), -1)) for name in self.classes
        ]
        return np.array(mapping)[self.labels]


class ClassIndex:
    """The image indices of each class, for labels that are numbered from zero without gaps.

    Attributes:
        sizes: The image count of each class.
        starts: The offset of each class in `indices`.
        indices: All image indices, sorted by label.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self.sizes = np.bincount(labels)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.indices = np.argsort(labels, kind="stable")

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, label: int | np.integer) -> np.ndarray:
        return self.indices[self.starts[label] : self.starts[label] + self.sizes[label]]

    def sample_class(self, label: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample `count` image indices of one class without replacement, or all of them if it has fewer."""
        return rng.choice(self[label], min(count, self.sizes[label]), replace=False)

    def sample_each_class(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Concatenate the results of `sample_class` for all classes."""
        return np.concatenate([self.sample_class(label, count, rng) for label in range(len(self))])


def encode_class_names(names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each name's integer label, and the sorted, NFC-normalized classes that the labels index."""
    composed_names = {name: unicodedata.normalize("NFC", name) for name in set(names)}
    classes = tuple(sorted(set(composed_names.values()), key=_get_sort_key))
    label_by_name = {name: label for label, name in enumerate(classes)}
    return np.array([label_by_name[composed_names[name]] for name in names], np.int64), classes


def normalize_class_name(name: str) -> str:
    """Remove the differences that matching ignores: letter case, separators and the notation of a number."""
    return re.sub(r"[\s_]+", " ", normalize_number(name).casefold()).strip()


def select_evenly_spaced(count: int, max_count: int) -> np.ndarray:
    """Return all indices below `count`, or `max_count` evenly spaced ones if there are more."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)


def _get_sort_key(class_name: str) -> tuple[bool, int, str]:
    """Sort numeric names first, by value, and then the others as strings."""
    return (False, int(class_name), class_name) if class_name.isdecimal() else (True, 0, class_name)


def _pack_strings(strings: Collection[bytes]) -> tuple[bytes, np.ndarray]:
    """Return the concatenation, and each string's start offset followed by the last one's end."""
    offsets = np.cumsum([0, *map(len, strings)])
    return b"".join(strings), offsets.astype(np.min_scalar_type(offsets[-1]))
