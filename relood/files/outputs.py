"""Overwrite protection: an output may replace only an empty file or a previous output of the same type."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relood.errors import UserError, require
from relood.files import headers
from relood.files.paths import StrPath, expand_path
from relood.files.readers import read_text
from relood.files.writers import atomic_write, is_stream, remove_partial_files, write_text


@dataclass(frozen=True)
class FileType:
    """A type of output file, identified by its content.

    Attributes:
        description: Completes the error message "PATH exists and is not …".
        predicate: Tests a non-empty file. Raising ValueError counts as false.
    """

    description: str
    predicate: Callable[[Path], object]

    @classmethod
    def from_csv_header(cls, description: str, *accepted_headers: Sequence[str]) -> FileType:
        """Match CSV files with exactly one of `accepted_headers`. One that a spreadsheet saved with CRLF does not."""

        def has_header(path: Path) -> bool:
            columns, ends_in_line_feed = headers.read_csv_header(path)
            return ends_in_line_feed and columns in map(list, accepted_headers)

        return cls(description, has_header)

    @classmethod
    def from_csv_leading_columns(cls, description: str, columns: Sequence[str]) -> FileType:
        """Match CSV files whose header starts with `columns`."""
        return cls(description, lambda path: _starts_with(headers.read_csv_header(path)[0], columns))

    @classmethod
    def from_json_keys(
        cls, description: str, leading_keys: Sequence[str], condition: Callable[[dict[str, Any]], object] | None = None
    ) -> FileType:
        """Match JSON objects that start with `leading_keys`, in that order, and that satisfy `condition`.

        A KeyError or TypeError in `condition` counts as false.
        """

        def has_keys(path: Path) -> bool:
            content = headers.read_json_object(path)
            with suppress(KeyError, TypeError):
                return _starts_with(list(content), leading_keys) and (condition is None or bool(condition(content)))
            return False

        return cls(description, has_keys)

    @classmethod
    def from_safetensors_metadata(cls, description: str, key: str) -> FileType:
        """Match safetensors files that have `key` in their metadata."""
        return cls(description, lambda path: key in headers.read_safetensors_metadata(path))

    @classmethod
    def from_onnx_metadata(cls, description: str, keys: Collection[str]) -> FileType:
        """Match ONNX models that have all `keys` in their metadata."""
        return cls(description, lambda path: set(keys).issubset(headers.read_onnx_metadata_keys(path)))

    @classmethod
    def from_zip_member(cls, description: str, first_member: str) -> FileType:
        """Match zip files, such as .npz files, that start with a member named `first_member`."""
        return cls(description, lambda path: _starts_with(headers.read_zip_member_names(path), [first_member]))

    @classmethod
    def from_html_title(cls, description: str, title: str) -> FileType:
        """Match HTML pages with this `title`."""
        return cls(description, lambda path: headers.read_html_title(path) == title)

    @classmethod
    def from_magic_bytes(cls, description: str, magic_bytes: bytes) -> FileType:
        """Match files that start with `magic_bytes`, for a format whose loader validates the rest."""

        def has_magic_bytes(path: Path) -> bool:
            with path.open("rb") as file:
                return file.read(len(magic_bytes)) == magic_bytes

        return cls(description, has_magic_bytes)

    def matches(self, source: object) -> bool:
        """Return whether `source`, which need not be a path, is a readable file of this type."""
        with suppress(OSError):
            for path in _select_existing_paths([source]):
                return path.is_file() and path.stat().st_size > 0 and self.matches_content(path)
        return False

    def matches_content(self, path: Path) -> bool:
        """Return whether the non-empty file at `path` is of this type. Raise OSError if it is unreadable."""
        try:
            return bool(self.predicate(path))
        except ValueError:
            return False


def validate_output_path(output: StrPath, file_type: FileType, inputs: Iterable[object] = ()) -> Path:
    """Return the expanded path of `output`, after checking that writing it will succeed and lose no data.

    Call it before any expensive work. It also removes the partial files that killed writers of `output` left.

    Args:
        output: The file to write.
        file_type: The type that an existing file must have to be replaced.
        inputs: What the command reads. Values that are not paths are ignored.

    Raises:
        UserError: If `output` is a directory, an input, a file of another type, or not writable.
    """
    path = expand_path(output)
    if is_stream(path):
        return path
    require(not path.is_dir(), f"{output} is a directory; specify a file name.")
    real_path = Path(os.path.realpath(path))
    _require_writable_directory(real_path.parent)
    if path.exists():
        is_input = any(path.samefile(input_path) for input_path in _select_existing_paths(inputs))
        require(not is_input, f"{output} is one of this command's inputs; choose another output path.")
        try:
            is_replaceable = path.stat().st_size == 0 or file_type.matches_content(path)
        except OSError as error:
            raise UserError(f"Cannot read {output}, so it is not replaced: {error.strerror}.") from error
        require(is_replaceable, f"{output} exists and is not {file_type.description}; move it, or choose another path.")
        require(os.access(path, os.W_OK), f"{output} is read-only; choose another output path.")
    remove_partial_files(real_path.parent, real_path.name)
    return path


def validate_output_directory(
    output: StrPath, file_types: Mapping[str, FileType], inputs: Iterable[object] = ()
) -> Path:
    """Return the expanded path of the directory `output`, after validating each file name in `file_types` under it.

    Raises:
        UserError: If `output` is not writable or is inside one of `inputs`, or if a file must not be replaced.
    """
    directory = expand_path(output)
    input_paths = _select_existing_paths(inputs)
    _require_writable_directory(directory)
    for input_path in input_paths:
        is_inside = directory.resolve().is_relative_to(input_path.resolve())
        require(not is_inside, f"{output} is inside the input {input_path}; choose a directory outside it.")
    for name, file_type in file_types.items():
        validate_output_path(Path(output, name), file_type, input_paths)
    return directory


def validate_distinct_outputs(output: StrPath | None, other_outputs: Iterable[StrPath]) -> None:
    """Raise UserError if the file `output` has the path of another output, or of a directory above one."""
    if not output:
        return
    path = expand_path(output).resolve()
    has_conflict = any(expand_path(other).resolve().is_relative_to(path) for other in other_outputs)
    require(not has_conflict, f"{output} conflicts with another output of this command; choose another path.")


class ManagedFileSet:
    """Files that one command writes into a directory. The constructor validates their paths.

    Their content does not identify them, so a hidden manifest lists their checksums. A later set replaces the
    previous one completely, and never changes a file that the user has added or edited.

    Args:
        directory: The output directory.
        command: The command's name, with hyphens for spaces. It names the manifest.
        files: The content of each file, by its POSIX path relative to `directory`.
    """

    def __init__(self, directory: StrPath, command: str, files: Mapping[str, bytes]) -> None:
        self.directory = expand_path(directory)
        self.files = files
        self._manifest = self.directory / f".relood-{command}"
        self._previous_entries = set(read_text(self._manifest).splitlines()) if self._manifest.is_file() else set()
        self._entries = {_format_manifest_entry(name, content) for name, content in files.items()}
        file_type = FileType(f"an unmodified output of `relood {command.replace('-', ' ')}`", self._is_managed)
        validate_output_directory(directory, dict.fromkeys(files, file_type))

    def write(self) -> None:
        """Write the files that differ, and delete the unmodified files that only the previous set had."""
        # If the process is killed part-way, the manifest must cover both sets.
        self._write_manifest(self._previous_entries | self._entries)
        for name, content in self.files.items():
            path = self.directory / name
            if not path.is_file() or path.read_bytes() != content:
                with atomic_write(path) as file:
                    file.write(content)
        self._remove_obsolete_files()
        self._write_manifest(self._entries)

    def _write_manifest(self, entries: set[str]) -> None:
        write_text(self._manifest, "\n".join(sorted(entries)))

    def _remove_obsolete_files(self) -> None:
        previous_names = {entry.partition(" ")[2] for entry in self._previous_entries}
        for name in previous_names - self.files.keys():
            # An edited manifest must not delete files outside the directory. An absolute name raises ValueError.
            with suppress(OSError, ValueError):
                if ".." not in Path(name).parts and self._is_managed(self.directory / name):
                    (self.directory / name).unlink()

    def _is_managed(self, path: Path) -> bool:
        entry = _format_manifest_entry(path.relative_to(self.directory).as_posix(), path.read_bytes())
        return entry in self._previous_entries or entry in self._entries


def _format_manifest_entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:16]} {name}"


def _starts_with(values: list[str], prefix: Sequence[str]) -> bool:
    return values[: len(prefix)] == list(prefix)


def _select_existing_paths(values: Iterable[object]) -> list[Path]:
    paths = (expand_path(value) for value in values if isinstance(value, str | os.PathLike) and value)
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - a model's name may be an invalid path


def _require_writable_directory(directory: Path) -> None:
    path = directory.absolute()
    nearest_existing = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    problem = f"Cannot write in {directory}: {nearest_existing}"
    require(nearest_existing.is_dir(), f"{problem} is a file, not a directory.")
    require(os.access(nearest_existing, os.W_OK), f"{problem} is read-only.")
