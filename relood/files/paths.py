"""Path expansion, Unicode normalization, and portable paths for stored results."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path

from platformdirs import user_cache_path

type StrPath = str | os.PathLike[str]

TAR_MEMBER_PATH = re.compile(r"(?is)(.*?\.tar)#(.+)")
"""Splits `ARCHIVE.tar#MEMBER`. The member's name may contain slashes."""


def expand_path(path: StrPath) -> Path:
    """Expand `~`, and match the Unicode form on disk.

    Args:
        path: An input or output path, as the user typed it.

    Returns:
        The path to open. A relative path stays relative.
    """
    return Path(match_unicode_form(os.path.expanduser(path)))


def get_cache_directory() -> Path:
    return expand_path(os.environ.get("RELOOD_CACHE") or user_cache_path("relood"))


def match_unicode_form(path: str) -> str:
    """Compose or decompose accented characters to match the names on disk. macOS writes them decomposed.

    Args:
        path: A path, which need not exist.

    Returns:
        `path`, with each component that exists spelled as it is stored.
    """
    if path.isascii() or os.path.lexists(path):
        return path
    directory, name = os.path.split(path)
    if directory != path:
        directory = match_unicode_form(directory)
    try:
        stored_names = _list_non_ascii_names(os.path.abspath(directory), os.stat(directory or ".").st_mtime_ns)
    except OSError:
        return os.path.join(directory, name)
    return os.path.join(directory, stored_names.get(unicodedata.normalize("NFC", name), name))


@lru_cache(maxsize=1024)
def _list_non_ascii_names(directory: str, mtime_ns: int) -> dict[str, str]:
    """Return the stored names by their NFC form. `mtime_ns` is only part of the cache key."""
    return {unicodedata.normalize("NFC", name): name for name in os.listdir(directory) if not name.isascii()}


def get_parent_name(path: str) -> str:
    """Return the name of the directory that contains `path`. A tar file counts as a directory named by its stem."""
    if match := TAR_MEMBER_PATH.fullmatch(path):
        archive, member = match.groups()
        return Path(member).parent.name or Path(archive).stem
    return Path(path).parent.name


def make_relative(path: str, start: StrPath = os.curdir) -> str:
    """Return `path` relative to `start`, or absolute if it is on another Windows drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def make_paths_portable(paths: Iterable[str], base_directory: Path) -> list[str]:
    """Shorten absolute `paths`, for a file in `base_directory` that may be moved or shared.

    Each becomes relative to `base_directory`, the working directory or `~`, whichever names the fewest directories.
    """

    def shorten_directory(directory: str) -> str:
        candidates = [directory, make_relative(directory, os.path.realpath(base_directory)), make_relative(directory)]
        home = os.path.expanduser("~")
        if Path(directory).is_relative_to(home):
            candidates.append(os.path.join("~", os.path.relpath(directory, home)))
        return min(candidates, key=_count_named_components)

    return _map_directories(paths, shorten_directory)


def resolve_portable_paths(paths: Iterable[str], base_directory: Path) -> list[str]:
    """Convert the result of `make_paths_portable` back to absolute paths."""

    def resolve_directory(directory: str) -> str:
        under_base = os.path.normpath(os.path.join(os.path.realpath(base_directory), os.path.expanduser(directory)))
        if os.path.isdir(under_base) or not os.path.isdir(directory):
            return under_base
        return os.path.abspath(directory)

    return _map_directories(paths, resolve_directory)


def _count_named_components(path: str) -> int:
    return sum(component not in ("/", "..", "~") for component in Path(path).parts)


def _map_directories(paths: Iterable[str], convert: Callable[[str], str]) -> list[str]:
    """Apply `convert` to each path's directory. A member of an in-memory source has none, and is left unchanged."""
    convert = cache(convert)
    return [
        os.path.join(convert(directory), name) if directory else name for directory, name in map(_split_path, paths)
    ]


def _split_path(path: str) -> tuple[str, str]:
    """Split at the last directory on disk, which for a tar file's member is the one that contains the tar file."""
    if "#" in path and (match := TAR_MEMBER_PATH.fullmatch(path)):
        directory, archive_name = os.path.split(match[1])
        return directory, f"{archive_name}#{match[2]}"
    return os.path.split(path)
