"""Atomic writes, file locks, and JSON, YAML and CSV output."""

import codecs
import csv
import errno
import glob
import io
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import yaml

from relood.errors import UserError
from relood.files.paths import StrPath
from relood.files.terminal import EscapingStream, escape_control_characters

# How a file system reports that it has no locks, as many cluster file systems do.
_LOCKS_UNSUPPORTED_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
# Without locks, a partial file that has not changed for this long is assumed to have no writer.
_STALE_SECONDS = 3600
_PARTIAL_ID_LENGTH = 8

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-][\d.]+")


@contextmanager
def atomic_write(path: StrPath, sync: bool = True) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path`, with its permissions, when the context exits without an error.

    Args:
        path: The file to write. A character device or FIFO is written to directly.
        sync: Whether to flush to disk before the rename. Without it, the write is still atomic if the process is
            killed, but a power failure may leave the file incomplete.

    Yields:
        The binary file.

    Raises:
        UserError: If the file cannot be written.
    """
    target = Path(os.path.realpath(path))
    partial_path = target.with_name(f".{target.name}.{uuid4().hex[:_PARTIAL_ID_LENGTH]}.partial")
    try:
        if is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            _try_lock(file)
            if target.exists():
                _copy_permissions(target, partial_path)
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # other systems can rename an open file, so it stays locked until then
                file.close()
            partial_path.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/stdout, which is written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


def remove_partial_files(directory: Path, name: str | None = None) -> None:
    """Delete the temporary files that killed writers left in `directory`, for the output `name` or for any.

    A running `atomic_write` holds a lock on its file, which is therefore kept.
    """
    name_pattern = glob.escape(name) if name else "*"
    id_pattern = "[0-9a-f]" * _PARTIAL_ID_LENGTH
    for partial_path in directory.glob(f".{name_pattern}.{id_pattern}.partial"):
        with suppress(OSError), partial_path.open("ab") as file:
            is_abandoned = _try_lock(file)
            if is_abandoned is None:  # without locks, only its age shows that another output's file is abandoned
                is_abandoned = bool(name) or time.time() - partial_path.stat().st_mtime > _STALE_SECONDS
            if is_abandoned:
                partial_path.unlink()


def _try_lock(file: IO[bytes]) -> bool | None:
    """Return True if `file` was locked, False if another writer holds the lock, or None if locks are unsupported."""
    if sys.platform != "win32":  # Windows needs no lock, since it does not delete an open file
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return None if error.errno in _LOCKS_UNSUPPORTED_ERRORS else False
    return True


def _copy_permissions(source: Path, target: Path) -> None:
    # Each step may fail alone: only root may change the owner, and some file systems have no permissions.
    status = source.stat()
    with suppress(OSError, AttributeError):
        os.chown(target, -1, status.st_gid)
    with suppress(OSError, AttributeError):
        os.chown(target, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, target)


@contextmanager
def acquire_lock(file: Path, timeout: float = -1) -> Iterator[None]:
    """Hold an exclusive lock, or continue without one on a file system that does not support locks.

    Args:
        file: The lock file. It is created, with its directory, if it is missing.
        timeout: The maximum wait in seconds. A negative value means no limit.

    Raises:
        UserError: If the wait times out, or if `file` cannot be created.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            # A soft lock's marker file would outlive a killed job, and block its successor on another node.
            stack.enter_context(FileLock(file, timeout, fallback_to_soft=False))
        except Timeout as error:
            raise UserError(f"Another run is using {file.parent}; wait for it, or choose another `out`.") from error
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED_ERRORS:
                raise UserError(f"Cannot write in {file.parent}: {error.strerror}.") from error
        yield


def write_text(path: StrPath, text: str) -> None:
    """Write UTF-8 text atomically.

    Args:
        path: The file to write.
        text: The content. Lone surrogates, which stand for a file name's undecodable bytes, are backslash-escaped.

    Raises:
        UserError: If the file cannot be written.
    """
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: StrPath, content: Any) -> None:
    """Write indented JSON atomically.

    Args:
        path: The file to write.
        content: A JSON-serializable value without NaN or infinity.

    Raises:
        UserError: If the file cannot be written.
    """
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def format_yaml(content: Any) -> str:
    """Serialize plain values as YAML.

    Args:
        content: Dictionaries, lists and scalars.

    Returns:
        The YAML text, with keys in insertion order.
    """
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


@contextmanager
def open_csv(output: StrPath | IO[str]) -> Iterator[Callable[[Iterable[object]], None]]:
    """Write CSV one row at a time, with LF line endings.

    Strings are escaped so that a spreadsheet does not evaluate them as formulas, and lone surrogates so that they
    encode as UTF-8. Control characters are escaped only on a terminal, so that a program reads the exact names. None
    is written as an empty cell.

    Args:
        output: A file, which is written atomically, or an open text stream.

    Yields:
        A function that writes one row.

    Raises:
        UserError: If the file cannot be written.
    """
    with ExitStack() as stack:
        stream: Any = output.stream if isinstance(output, EscapingStream) else output
        if isinstance(output, str | os.PathLike):
            stream = codecs.getwriter("utf-8")(stack.enter_context(atomic_write(output)))
        writer = csv.writer(stream, lineterminator="\n")
        is_terminal = stream.isatty()

        def write_row(row: Iterable[object]) -> None:
            writer.writerow([_escape_csv_cell(cell, is_terminal) if isinstance(cell, str) else cell for cell in row])

        yield write_row


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Serialize rows as `open_csv` does.

    Args:
        rows: The rows, starting with the header if there is one.

    Returns:
        The CSV text.
    """
    text = io.StringIO()
    with open_csv(text) as write_row:
        for row in rows:
            write_row(row)
    return text.getvalue()


def _escape_csv_cell(text: str, is_terminal: bool) -> str:
    if is_terminal:
        text = escape_control_characters(text)
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    is_formula = text.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
