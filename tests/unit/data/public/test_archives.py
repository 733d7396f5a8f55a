import os
import shutil
import stat
import tarfile
import zipfile

import pytest

from relood.data.public import archives
from relood.data.public.archives import extract_archive
from relood.errors import UserError
from tests.helpers.file_trees import read_tree
from tests.helpers.public_data import create_tar, create_zip

parametrize_formats = pytest.mark.parametrize(("name", "create"), [("a.tar.gz", create_tar), ("a.zip", create_zip)])


def assert_rejected(directory, name, content, message):
    """Check that extraction fails, and that it leaves no file inside or outside the destination."""
    (directory / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        extract_archive(directory / name, directory / "parent" / "out")
    assert sorted(path.name for path in directory.rglob("*")) == [name, "out", "parent"]


@parametrize_formats
def test_extract_archive_adds_only_missing_files(tmp_path, name, create):
    (tmp_path / name).write_bytes(create({"set/a/1.jpg": b"1", "set/a/2.jpg": b"2", "set/b/3.jpg": b"3"}))
    for file in ("set/a/1.jpg", "set/notes.txt", f".{name}.unpacking/set/left-by-a-killed-run.jpg"):
        (tmp_path / "out" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / file).write_bytes(b"old")
    extract_archive(tmp_path / name, tmp_path / "out")
    expected = {"set/a/1.jpg": b"old", "set/notes.txt": b"old", "set/a/2.jpg": b"2", "set/b/3.jpg": b"3"}
    assert read_tree(tmp_path / "out") == expected


def test_extract_archive_ignores_stored_modes_and_empty_directories(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(create_tar({"empty": {"type": tarfile.DIRTYPE}, "1.jpg": {"mode": 0o4700}}))
    previous_umask = os.umask(0o002)
    try:
        extract_archive(tmp_path / "a.tar.gz", tmp_path / "out")
    finally:
        os.umask(previous_umask)
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {"1.jpg": 0o664}


@parametrize_formats
@pytest.mark.parametrize("member", ["../file", "a/../../../file", "..\\file", "{absolute}/file", "C:file"])
def test_extract_archive_rejects_path_outside_destination(tmp_path, name, create, member):
    content = create({"valid": b"1", member.format(absolute=tmp_path): b"2"})
    assert_rejected(tmp_path, name, content, "file' is outside")


@pytest.mark.parametrize("member_type", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_extract_archive_rejects_tar_link_or_device(tmp_path, member_type):
    content = create_tar({"special": {"type": member_type, "linkname": str(tmp_path)}, "special/file": b"1"})
    assert_rejected(tmp_path, "a.tar.gz", content, "'special' is a link or a device")


def test_extract_archive_rejects_zip_link(tmp_path):
    link = zipfile.ZipInfo("special")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert_rejected(tmp_path, "a.zip", create_zip({link: str(tmp_path)}), "'special' is a link or a device")


@parametrize_formats
def test_extract_archive_rejects_excessive_compression_ratio(tmp_path, name, create):
    content = create({"zeros": bytes(2_000_000)})
    assert_rejected(tmp_path, name, content, f"limit of {100 * len(content):,} bytes")


@parametrize_formats
@pytest.mark.parametrize(("limit", "unit"), [("MAX_MEMBERS", "members"), ("MAX_EXTRACTED_BYTES", "bytes")])
def test_extract_archive_enforces_limit(tmp_path, monkeypatch, name, create, limit, unit):
    monkeypatch.setattr(archives, limit, 2)
    assert_rejected(tmp_path, name, create({"a": b"1", "b": b"2", "c": b"3"}), f"limit of 2 {unit}")


@parametrize_formats
def test_extract_archive_rejects_truncated_archive(tmp_path, name, create):
    content = bytes(range(250)) * 4
    assert_rejected(tmp_path, name, create({"a": content, "b": content[::-1]})[:400], f"Cannot extract .*{name}")


def test_extract_archive_exposes_no_file_when_interrupted(tmp_path, monkeypatch):
    (tmp_path / "a.zip").write_bytes(create_zip({"set/1.jpg": b"1", "set/2.jpg": b"2"}))
    visible_files = []

    def interrupt_second_file(source, target):
        if target.name.endswith("2.jpg"):
            visible_files.extend(tmp_path.glob("set/*"))
            raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfileobj", interrupt_second_file)
    with pytest.raises(KeyboardInterrupt):
        extract_archive(tmp_path / "a.zip", tmp_path)
    assert visible_files == []
    assert list(read_tree(tmp_path)) == ["a.zip"]
