import ntpath
import os
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from relood.files import paths


@pytest.fixture
def windows_paths(monkeypatch):
    """Windows path semantics, with the working directory on drive C."""
    monkeypatch.setenv("USERPROFILE", r"C:\Users\ada")
    monkeypatch.setattr(ntpath, "abspath", lambda path: ntpath.normpath(ntpath.join(r"C:\work", path)))
    monkeypatch.setattr(paths, "os", SimpleNamespace(path=ntpath, curdir=os.curdir))
    monkeypatch.setattr(paths, "Path", PureWindowsPath)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"D:\photos\a.jpg", r"D:\photos\a.jpg"),
        (r"\\server\share\photos\a.jpg", r"\\server\share\photos\a.jpg"),
        (r"C:\work\photos\a.jpg", r"..\photos\a.jpg"),
    ],
)
def test_make_paths_portable_keeps_other_drive_absolute(windows_paths, path, expected):
    base_directory = PureWindowsPath(r"C:\work\results")
    assert paths.make_paths_portable([path], base_directory) == [expected]
    assert paths.resolve_portable_paths([expected], base_directory) == [path]
