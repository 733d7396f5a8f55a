import errno
import os

import pytest

from relood.files import atomic_write, format_csv, open_csv
from relood.files.writers import remove_partial_files


def test_remove_partial_files_removes_only_stale_files_without_locks(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    stale_file = tmp_path / ".old.0123abcd.partial"
    stale_file.touch()
    os.utime(stale_file, (0, 0))
    with atomic_write(tmp_path / "new"):
        remove_partial_files(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("=A1", "'=A1"), ("-x", "'-x"), ("-1.5", "-1.5"), (-1e-9, "-1e-09"), ("a,b", '"a,b"'), (None, "")],
)
def test_format_csv_escapes_cell(cell, expected):
    assert format_csv([("first", cell)]) == f"first,{expected}\n"


def test_open_csv_writes_undecodable_file_name_as_utf8(tmp_path):
    with open_csv(tmp_path / "out.csv") as write_row:
        write_row(["é\udcff.jpg", 1])
    assert (tmp_path / "out.csv").read_bytes() == "é\\udcff.jpg,1\n".encode()


def test_open_csv_keeps_previous_file_after_error(tmp_path):
    (tmp_path / "out.csv").write_text("previous")
    with pytest.raises(KeyboardInterrupt), open_csv(tmp_path / "out.csv") as write_row:
        write_row(["new"])
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]
