"""Writing downscaled images as WebDataset shards."""

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple

from relood.data.readers.directory import walk_images
from relood.data.readers.registry import SHARD_READERS
from relood.data.readers.webdataset import CLASS_NAME_KEY
from relood.data.samples import UNLABELED
from relood.data.writers.jpeg import ShrinkTask, encode_jpeg
from relood.data.writers.pool import map_tasks
from relood.errors import UserError, require
from relood.files import atomic_write
from relood.files.writers import remove_partial_files

IMAGES_PER_SHARD = 2500
_COMMENT_PATTERN = re.compile(rb"comment=relood shrink (\w+) (\w+) (\w+);")
# A tar's PAX global header lies within this many bytes of its start, and its end marker has as many zeros.
_HEADER_BYTES = _END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE


class _ShardProvenance(NamedTuple):
    """What a shard was made from, stored in its PAX global header.

    Attributes:
        source_id: A hash that identifies the image set.
        content_id: A hash of the images' names, classes and file sizes, which survives moving the source.
        version: A hash that changes whenever an image or the requested size does.
    """

    source_id: str
    content_id: str
    version: str

    @classmethod
    def from_tasks(cls, tasks: Sequence[ShrinkTask], classes: Sequence[str]) -> _ShardProvenance:
        content = [(task.name, task.label, classes[task.label], task.provenance.byte_count) for task in tasks]
        version = _hash_json([task.provenance for task in tasks])
        return cls(tasks[0].provenance.source_id, _hash_json(content), version)

    @classmethod
    def from_file(cls, path: Path) -> _ShardProvenance | None:
        with suppress(OSError), path.open("rb") as file:
            if match := _COMMENT_PATTERN.search(file.read(_HEADER_BYTES)):
                return cls(*(group.decode() for group in match.groups()))
        return None

    def to_comment(self) -> str:
        return f"relood shrink {self.source_id} {self.content_id} {self.version};"


def write_shards(
    tasks: Sequence[ShrinkTask], classes: Sequence[str], output_directory: Path, source: object
) -> dict[str, str]:
    """Write the shards that are missing or outdated. Return the unreadable images' reasons."""
    groups = list(batched(tasks, IMAGES_PER_SHARD, strict=False))
    # With the shard count in each name, a reader detects an incomplete set.
    tasks_by_shard = {
        output_directory / f"shard-{index:05d}-of-{len(groups):05d}.tar": group for index, group in enumerate(groups)
    }
    provenances = {path: _ShardProvenance.from_tasks(group, classes) for path, group in tasks_by_shard.items()}
    if output_directory.is_dir():
        _delete_outdated_shards(output_directory, provenances, source)

    missing_shards = {path: group for path, group in tasks_by_shard.items() if not path.exists()}
    task_count = sum(len(group) for group in missing_shards.values())
    failures: dict[str, str] = {}
    jpegs = map_tasks(encode_jpeg, chain.from_iterable(missing_shards.values()), task_count, failures)
    for path, group in missing_shards.items():
        samples = [(task, jpeg) for task, jpeg in zip(group, islice(jpegs, len(group)), strict=True) if jpeg]
        provenance = provenances[path]
        if len(samples) < len(group):  # the next run must retry this shard, and report its failures again
            provenance = provenance._replace(version="incomplete")
        _write_shard(path, provenance, samples, classes)
    next(jpegs, None)  # exhausting the generator shuts the workers down
    return failures


def _write_shard(
    path: Path, provenance: _ShardProvenance, samples: Iterable[tuple[ShrinkTask, bytes]], classes: Sequence[str]
) -> None:
    pax_headers = {"comment": provenance.to_comment()}
    with atomic_write(path) as file, tarfile.open(fileobj=file, mode="w", pax_headers=pax_headers) as archive:
        for task, jpeg in samples:
            members = {"jpg": jpeg}
            if classes[task.label] != UNLABELED:
                members["cls"] = str(task.label).encode()
                members["json"] = json.dumps({"label": task.label, CLASS_NAME_KEY: classes[task.label]}).encode()
            for suffix, content in members.items():
                header = tarfile.TarInfo(f"{task.name}.{suffix}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))


def _delete_outdated_shards(output_directory: Path, provenances: dict[Path, _ShardProvenance], source: object) -> None:
    """Delete the shards that are truncated or differ from `provenances`, unless any has another origin."""
    other_files: list[str] = []
    if image := next(walk_images(output_directory, other_files), None):
        raise UserError(
            f"{image} is an image, so the shards beside it would not be read; set `out` to another directory."
        )
    source_id = next(iter(provenances.values())).source_id
    shard_paths = [Path(file) for file in other_files if file.lower().endswith(tuple(SHARD_READERS))]
    outdated_paths = []
    for path in shard_paths:
        actual = _ShardProvenance.from_file(path)
        expected = provenances.get(path)
        # A source that was moved has another ID, and is recognized by its content.
        is_from_source = actual and (
            actual.source_id == source_id or (expected and actual.content_id == expected.content_id)
        )
        require(
            is_from_source and path.parent == output_directory,
            f"{path} is not a shard that `relood data shrink` made from {source}; set `out` to another directory.",
        )
        if actual != expected or not _has_end_marker(path):
            outdated_paths.append(path)
    remove_partial_files(output_directory)
    for path in outdated_paths:
        path.unlink()


def _has_end_marker(path: Path) -> bool:
    """Return whether the tar ends in its end-of-archive marker, which a truncated copy does not."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _END_MARKER_BYTES))
        return not any(file.read())


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
