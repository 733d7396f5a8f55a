"""Resolve an image's path to the reader of its container, in any process."""

import os
import re

import numpy as np

from relood.data.readers.base import Reader, ShardReader, format_file_version
from relood.data.readers.cifar_svhn import ARRAY_FILE_NAME, ArrayReader
from relood.data.readers.in_memory import in_memory_sources
from relood.data.readers.parquet import ParquetReader
from relood.data.readers.tar import TarReader
from relood.data.samples import PackedPaths
from relood.errors import UserError
from relood.files.paths import TAR_MEMBER_PATH

SHARD_READERS: dict[str, type[ShardReader]] = {".tar": TarReader, ".parquet": ParquetReader}
_MEMBER_PATTERNS: dict[type[Reader], re.Pattern[str]] = {
    TarReader: TAR_MEMBER_PATH,
    ParquetReader: re.compile(r"(?is)(.*\.parquet)#(\d+)"),
    ArrayReader: re.compile(rf"(.*[/\\]{ARRAY_FILE_NAME})#(\d+)"),
}
_DATASET_MEMBER = re.compile(r"(?s)(?:.*[/\\])?([^/\\]+\.dataset)#(\d+)")

_readers: dict[str, Reader] = {}


class _MissingDataset(Reader):
    """A placeholder for a Dataset that stored results name, but that is not registered in this process."""

    def read(self, member: str) -> bytes:
        raise UserError("it was in a Dataset that is no longer in memory")


def open_shard(path: str) -> ShardReader:
    """Return this process's reader of a .tar or .parquet file."""
    reader = _open_reader(SHARD_READERS[os.path.splitext(path)[1].lower()], path)  # noqa: PTH122
    assert isinstance(reader, ShardReader)
    return reader


def resolve_member(path: str) -> tuple[Reader, str] | None:
    """Return the reader and the member that `CONTAINER#MEMBER` names, or None for an ordinary file."""
    if "#" not in path:
        return None
    container, _, member = path.partition("#")
    if reader := _readers.get(container):
        return reader, member
    if match := _DATASET_MEMBER.fullmatch(path):
        return in_memory_sources.get(match[1]) or _MissingDataset(match[1]), match[2]
    for reader_class, pattern in _MEMBER_PATTERNS.items():
        # A real file may have such a name too.
        if (match := pattern.fullmatch(path)) and (match[1] in _readers or not os.path.lexists(path)):
            return _open_reader(reader_class, match[1]), match[2]
    return None


def get_container_path(path: str) -> str:
    """Return the file that contains the image at `path`."""
    if resolved := resolve_member(path):
        reader, _ = resolved
        return reader.path
    return path


class ImageStatCache:
    """Sizes and versions of images, with one `stat` for each container. Use a new one for each pass over a set."""

    def __init__(self) -> None:
        self._versions: dict[Reader, str] = {}

    def get_version(self, path: str) -> str:
        """Return a string that changes whenever the image does. Raise OSError if its file is missing."""
        if not (resolved := resolve_member(path)):
            return format_file_version(os.stat(path))  # noqa: PTH116
        reader, _ = resolved
        return self._refresh_once(reader)

    def get_size(self, path: str) -> int:
        """Return the size of the encoded image in bytes. Raise OSError or UserError if it is missing."""
        if not (resolved := resolve_member(path)):
            return os.stat(path).st_size  # noqa: PTH116 - pathlib doubles the time
        reader, member = resolved
        self._refresh_once(reader)
        return reader.get_size(member)

    def _refresh_once(self, reader: Reader) -> str:
        if reader not in self._versions:
            self._versions[reader] = reader.refresh()
        return self._versions[reader]


def compute_read_order(paths: PackedPaths) -> np.ndarray:
    """Return the permutation of `paths` in which one pass loads each Parquet row group once.

    Images of other formats come first, in their original order.
    """
    rows = np.zeros(len(paths), np.int64)
    container_numbers = np.zeros(len(paths), np.int64)
    if paths.may_contain("#"):
        number_by_reader: dict[Reader, int] = {}
        for index, path in enumerate(paths):
            reader, member = resolve_member(path) or (None, "")
            if reader and reader.reads_blocks:
                rows[index] = int(member)
                container_numbers[index] = number_by_reader.setdefault(reader, len(number_by_reader) + 1)
    return np.lexsort((rows, container_numbers))


def _open_reader(reader_class: type[Reader], path: str) -> Reader:
    return _readers.get(path) or _readers.setdefault(path, reader_class(path))
