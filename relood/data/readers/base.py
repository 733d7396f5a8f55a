"""The interface of the readers of containers, which are files that store many images."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".hif"),
)
# Hidden files, and what operating systems and NAS devices add to a directory.
IGNORED_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
MAX_IMAGE_BYTES = 1 << 30


class Reader(ABC):
    """Random access to the images of one container. Safe to share between threads and across a fork."""

    reads_blocks: ClassVar[bool] = False
    """Whether members are row numbers that are cheap to read only in ascending order."""

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def read(self, member: str) -> bytes | np.ndarray:
        """Return the encoded image, uint8 RGB pixels of shape (height, width, 3), or high-bit-depth samples."""

    def get_size(self, member: str) -> int:
        """Return the size of the encoded image in bytes, or 0 if the container stores pixels."""
        return 0

    def refresh(self) -> str:
        """Drop any state that is out of date, and return a version that changes whenever a member does."""
        return format_file_version(os.stat(self.path))  # noqa: PTH116


@dataclass(frozen=True)
class Catalog:
    """The images of one shard, in storage order.

    Attributes:
        members: What follows `#` in each image's path.
        file_names: Each image's relative path if the shard were extracted, or "" if it has none.
        labels: Each image's class name according to the shard's metadata, or `UNLABELED`.
        has_metadata: Whether the shard has label fields, in which case its file name is not a class name.
        skipped: The members that are neither images nor their metadata.
        columns: Each image's value of the other metadata fields that could name its split.
        number_spellings: The distinct numbers in `labels`, as the metadata writes them, such as `007` for `7`.
    """

    members: list[str]
    file_names: list[str]
    labels: list[str]
    has_metadata: bool
    skipped: list[str] = field(default_factory=list)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    number_spellings: list[str] = field(default_factory=list)


class ShardReader(Reader):
    """A reader of a file that may be one of many in an image set."""

    label_remedy: ClassVar[str]
    """How to add a missing label, for error messages."""

    @abstractmethod
    def load_catalog(self) -> Catalog:
        """Return the shard's images and labels."""

    def preload(self) -> None:
        """Load what `read` needs, so that forked workers share it."""


def format_file_version(status: os.stat_result) -> str:
    """Return a string that changes whenever the file does: a program can restore an mtime, but not a ctime."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def disambiguate_class_names(names: Sequence[str]) -> list[str]:
    """Append the label to each name that is empty or repeated, as that of ImageNet's two `crane` classes is."""
    counts = Counter(names)
    return [name if name and counts[name] == 1 else f"{name} ({label})".lstrip() for label, name in enumerate(names)]
