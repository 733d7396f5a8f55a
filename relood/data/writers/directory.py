"""Writing downscaled images as a directory tree of JPEG files."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from relood.data.plain_jpeg import JPEG_END
from relood.data.readers.directory import walk_images
from relood.data.writers.jpeg import JPEG_HEADER_BYTES, ImageProvenance, ShrinkTask, encode_jpeg
from relood.data.writers.pool import map_tasks
from relood.errors import require
from relood.files import atomic_write
from relood.files.writers import remove_partial_files


def write_directory(tasks: Sequence[ShrinkTask], output_directory: Path, source: object) -> dict[str, str]:
    """Write `NAME.jpg` for each outdated task and delete orphaned outputs. Return the unreadable images' reasons."""
    if output_directory.is_dir():
        tasks, orphans = _scan_outputs(tasks, output_directory, source)
        _delete_orphans(orphans, output_directory)
    failures: dict[str, str] = {}
    for _ in map_tasks(partial(_write_image, output_directory), tasks, len(tasks), failures):
        pass
    return failures


def _write_image(output_directory: Path, task: ShrinkTask) -> None:
    content = encode_jpeg(task)
    # An fsync commits the file system's journal, which can take longer than encoding the image.
    # `_scan_outputs` detects the files that a power failure has left incomplete.
    with atomic_write(output_directory / f"{task.name}.jpg", sync=False) as file:
        file.write(content)


def _scan_outputs(
    tasks: Sequence[ShrinkTask], output_directory: Path, source: object
) -> tuple[list[ShrinkTask], list[Path]]:
    """Return the outdated tasks, and the outputs that no task has. Raise UserError for an image of another origin."""
    source_id = tasks[0].provenance.source_id
    outdated_tasks = {f"{output_directory}{os.sep}{task.name}.jpg": task for task in tasks}
    orphans = []
    for path in walk_images(output_directory):
        header, trailer = _read_header_and_trailer(path)
        provenance = ImageProvenance.from_jpeg_header(header)
        task = outdated_tasks.get(path)
        if provenance:  # a source that was moved has another ID, and is recognized by its file sizes
            has_same_size = task is not None and provenance.byte_count == task.provenance.byte_count
            is_own_output = provenance.source_id == source_id or has_same_size
        else:
            is_own_output = task is not None and not header and _is_empty_file(Path(path))
        require(
            is_own_output,
            f"{path} is not a copy that `relood data shrink` made from {source}; set `out` to another directory.",
        )
        if task is None:
            orphans.append(Path(path))
        elif provenance == task.provenance and trailer == JPEG_END:
            del outdated_tasks[path]
    return list(outdated_tasks.values()), orphans


def _delete_orphans(orphans: list[Path], output_directory: Path) -> None:
    """Delete `orphans`, the directories that this empties, and the partial files of interrupted writes."""
    for directory, _, _ in os.walk(output_directory):
        remove_partial_files(Path(directory))
    for orphan in orphans:
        orphan.unlink()
        with suppress(OSError):  # an empty directory would be an empty class
            for parent in orphan.relative_to(output_directory).parents[:-1]:
                (output_directory / parent).rmdir()


def _read_header_and_trailer(path: str) -> tuple[bytes, bytes]:
    """Return the bytes that would hold the provenance and the end marker. Both are empty for an unreadable file."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - this runs for each image
        if header := file.read(JPEG_HEADER_BYTES):
            file.seek(-min(len(header), len(JPEG_END)), os.SEEK_END)
            return header, file.read()
    return b"", b""


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0
