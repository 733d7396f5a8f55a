"""Uncompressed tar files: WebDataset shards, class directories, and ImageNet's tar of class tars."""

import os
import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterator
from hashlib import blake2b
from typing import BinaryIO, NamedTuple

import numpy as np

from relood.data.readers.base import (
    IGNORED_PREFIXES,
    IMAGE_SUFFIXES,
    MAX_IMAGE_BYTES,
    Catalog,
    ShardReader,
    format_file_version,
)
from relood.data.readers.descriptors import close_pooled_file, open_pooled_file
from relood.data.readers.index_cache import IndexEntry, load_or_build_index
from relood.data.readers.split_columns import select_categorical_columns
from relood.data.readers.tar_headers import TarEntry, scan_tar
from relood.data.readers.webdataset import METADATA_SUFFIXES, LabelTable
from relood.errors import UserError

_IGNORED_COMPONENT = re.compile("/(?:" + "|".join(map(re.escape, IGNORED_PREFIXES)) + ")")
_INNER_TAR_SUFFIX = re.compile(r"\.tar(?=/)", re.IGNORECASE)
# A larger .cls, .json or .txt member is not a sample's metadata, and is not read.
_MAX_METADATA_BYTES = 1 << 20


class _OffsetTable(NamedTuple):
    """Members in the order of their names' hashes: 20 bytes each, and no Python object for a worker to copy."""

    version: str
    hashes: memoryview
    offsets: memoryview
    sizes: memoryview

    def get_extent(self, member: str) -> tuple[int, int]:
        """Return the member's offset and size."""
        name_hash = _hash_name(member)
        index = bisect_left(self.hashes, name_hash)
        if index == len(self.hashes) or self.hashes[index] != name_hash:
            raise UserError("the tar file has no such image")
        return self.offsets[index], self.sizes[index]


class TarReader(ShardReader):
    """A member is a path in the archive, such as `n01440764.tar/n01440764_18.JPEG` for one in an inner tar."""

    label_remedy = (
        'add KEY.cls, or KEY.json with a "label", beside each KEY.jpg, or pack the images in class directories'
    )

    _table: _OffsetTable | None = None
    _failure: tuple[str, str] | None = None  # the version that could not be scanned, and the error message

    def read(self, member: str) -> bytes:
        file = open_pooled_file(self.path)
        table = self._table
        # Overwriting, replacing or deleting the shard changes the ctime of the open file.
        if table is None or table.version != format_file_version(os.fstat(file.descriptor)):
            close_pooled_file(self.path)
            file = open_pooled_file(self.path)
            table = self._load_table(format_file_version(os.fstat(file.descriptor)))
        offset, size = table.get_extent(member)
        if size > MAX_IMAGE_BYTES:
            raise UserError(f"it exceeds the limit of {MAX_IMAGE_BYTES >> 30} GB")
        return os.pread(file.descriptor, size, offset)

    def get_size(self, member: str) -> int:
        table = self._table or self._load_table(self.refresh())
        _, size = table.get_extent(member)
        return size

    def refresh(self) -> str:
        version = super().refresh()
        if self._table and self._table.version != version:
            self._table = None
        return version

    def preload(self) -> None:
        self._load_table(self.refresh())

    def load_catalog(self) -> Catalog:
        version = self.refresh()
        scan = self._load_scan(version)
        self._load_table(version, scan)  # from this scan, which an unwritable cache would not keep
        metadata = scan.metadata
        file_names = [_INNER_TAR_SUFFIX.sub("", member) for member in metadata["members"]]
        return Catalog(file_names=file_names, **metadata)

    def _load_scan(self, version: str) -> IndexEntry:
        return load_or_build_index(["tar members", self.path], version, lambda: _scan_shard(self.path))

    def _load_table(self, version: str, scan: IndexEntry | None = None) -> _OffsetTable:
        if (table := self._table) and table.version == version:
            return table
        if self._failure and self._failure[0] == version:  # a damaged shard is scanned once, not for each member
            raise UserError(self._failure[1])
        try:
            entry = load_or_build_index(
                ["tar offsets", self.path], version, lambda: _sort_by_hash(scan or self._load_scan(version))
            )
        except UserError as error:
            self._failure = version, str(error)
            raise
        arrays = entry.arrays
        table = self._table = _OffsetTable(version, arrays["hashes"].data, arrays["offsets"].data, arrays["sizes"].data)
        return table


def _hash_name(member: str) -> int:
    return int.from_bytes(blake2b(member.encode(errors="surrogateescape"), digest_size=8).digest())


def _sort_by_hash(scan: IndexEntry) -> IndexEntry:
    hashes = np.fromiter(map(_hash_name, scan.metadata["members"]), np.uint64)
    order = np.argsort(hashes)
    return IndexEntry(None, {key: values[order] for key, values in (scan.arrays | {"hashes": hashes}).items()})


def _scan_shard(path: str) -> IndexEntry:
    """Return the images' names, labels, offsets and sizes. A repeated name uses its last member, as `tar -x` does."""
    images: dict[str, tuple[int, int]] = {}
    label_table = LabelTable()
    skipped = []
    with open(path, "rb", buffering=4096) as stream:  # noqa: PTH123
        for name, offset, size in _list_files(stream, 0, os.fstat(stream.fileno()).st_size, path):
            key, _, suffix = name.rpartition(".")
            suffix = suffix.lower()
            if size >= 0 and f".{suffix}" in IMAGE_SUFFIXES:
                images[name] = offset, min(size, MAX_IMAGE_BYTES + 1)
            elif 0 <= size <= _MAX_METADATA_BYTES and suffix in METADATA_SUFFIXES:
                stream.seek(offset)
                label_table.add_member(key, suffix, stream.read(size))
            else:
                skipped.append(name)
    labels = dict(zip(images, label_table.match_images(list(images)), strict=True))
    members = [name for name, label in labels.items() if label is not None]
    metadata = {
        "members": members,
        "labels": [labels[name] for name in members],
        "has_metadata": 2 * len(label_table) > len(members),  # a few files, such as README.txt, do not count
        "skipped": skipped + [name for name, label in labels.items() if label is None],
        "columns": select_categorical_columns(label_table.get_columns(members)),
        "number_spellings": sorted(label_table.number_spellings),
    }
    extents = np.array([images[name] for name in members], np.int64).reshape(-1, 2)
    return IndexEntry(metadata, {"offsets": extents[:, 0].copy(), "sizes": extents[:, 1].astype(np.uint32)})


def _list_files(stream: BinaryIO, start: int, end: int, path: str, prefix: str = "") -> Iterator[tuple[str, int, int]]:
    """Yield the name, offset and size of each visible file, including those of inner tars one level down."""
    description = f"{path}#{prefix.removesuffix('/')}" if prefix else path
    for name, offset, size in _resolve_links(scan_tar(stream, start, end, description)):
        if _IGNORED_COMPONENT.search(f"/{name}"):
            continue
        if not prefix and size >= 0 and name[-4:].lower() == ".tar":
            yield from _list_files(stream, offset, offset + size, path, f"{name}/")
        else:
            yield prefix + name, offset, size


def _resolve_links(entries: Iterator[TarEntry]) -> Iterator[tuple[str, int, int]]:
    """Normalize the names, and give each link the extent of its target, or a size of -1 if that is not in the tar."""
    extents: dict[str, tuple[int, int]] = {}
    forward_links = []
    for name, offset, size, target in entries:
        name = _normalize_name(name)
        if target is not None:
            if (target := _normalize_name(target)) not in extents:
                forward_links.append((name, target))
                continue
            offset, size = extents[target]
        extents[name] = offset, size
        yield name, offset, size
    for name, target in forward_links:
        yield name, *extents.get(target, (0, -1))


def _normalize_name(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")
