"""Safe extraction of untrusted tar and zip archives."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from relood.errors import UserError, require, summarize_error
from relood.utils.progress import create_progress_bar

MAX_EXTRACTED_BYTES = 200 * 10**9
MAX_COMPRESSION_RATIO = 100
MAX_MEMBERS = 2_000_000
# zipfile raises RuntimeError for a member that is encrypted or has an unknown compression method.
_EXTRACTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError)


def extract_archive(archive: Path, directory: Path, nested: bool = False) -> None:
    """Add the files of `archive` to `directory`, without replacing any that exist.

    They are extracted into a hidden staging directory, and moved only after the whole archive has been read.
    If `nested`, each tar file in the archive is extracted in turn, into a directory named by its stem.
    """
    staging_directory = directory / f".{archive.name}.unpacking"
    shutil.rmtree(staging_directory, ignore_errors=True)  # a killed process may have left it
    try:
        staging_directory.mkdir(parents=True)
        if archive.suffix == ".zip":
            _extract_zip(archive, staging_directory)
        else:
            _extract_tar(archive, staging_directory)
        if nested:
            for inner_archive in sorted(staging_directory.glob("*.tar")):
                _extract_tar(inner_archive, inner_archive.with_suffix(""))
                inner_archive.unlink()
        _move_missing_files(staging_directory, directory)
    except _EXTRACTION_ERRORS as error:
        raise UserError(f"Cannot extract {archive}: {summarize_error(error)}.") from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _extract_tar(archive: Path, directory: Path) -> None:
    with tarfile.open(archive) as tar, create_progress_bar() as progress:
        task = progress.add_task(f"Extracting {archive.name}", total=None)
        _validate_members(archive, ((member.name, member.size, member.isfile() or member.isdir()) for member in tar))
        files = [member for member in tar.getmembers() if member.isfile()]
        tar.extractall(directory, progress.track(files, task_id=task), filter=_filter_tar_member)


def _filter_tar_member(member: tarfile.TarInfo, directory: str) -> tarfile.TarInfo:
    """Apply the `data` filter, and drop the stored mode and time, so that the umask determines the permissions."""
    return tarfile.data_filter(member, directory).replace(mode=None, mtime=None, deep=False)  # type: ignore[arg-type]


def _extract_zip(archive: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive) as zip_file, create_progress_bar() as progress:
        task = progress.add_task(f"Extracting {archive.name}", total=None)
        members = zip_file.infolist()
        _validate_members(archive, ((member.filename, member.file_size, not _is_link(member)) for member in members))
        files = [member for member in members if not member.is_dir()]
        zip_file.extractall(directory, progress.track(files, task_id=task))


def _is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)  # the upper half is the Unix mode


def _validate_members(archive: Path, members: Iterable[tuple[str, int, bool]]) -> None:
    """Check each (name, size, is a file or directory) before any member is written.

    The libraries have no size limits, and they rewrite or accept some paths and links that this rejects.
    """
    max_bytes = min(MAX_EXTRACTED_BYTES, MAX_COMPRESSION_RATIO * archive.stat().st_size)
    total_bytes = 0
    for count, (name, size, is_file_or_directory) in enumerate(members, 1):
        total_bytes += size
        require(count <= MAX_MEMBERS, f"{archive} exceeds the limit of {MAX_MEMBERS:,} members.")
        require(total_bytes <= max_bytes, f"{archive} exceeds the limit of {max_bytes:,} bytes when extracted.")
        path = PureWindowsPath(name)  # recognizes both separators, and drive letters
        is_inside = not path.anchor and ".." not in path.parts
        require(is_inside, f"Cannot extract {archive}: {name!r} is outside the destination directory.")
        require(is_file_or_directory, f"Cannot extract {archive}: {name!r} is a link or a device.")


def _move_missing_files(source_directory: Path, target_directory: Path) -> None:
    for source in list(source_directory.iterdir()):
        target = target_directory / source.name
        if not os.path.lexists(target):
            shutil.move(source, target)
        elif source.is_dir():
            _move_missing_files(source, target)
