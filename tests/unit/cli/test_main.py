import errno
import logging

import pytest

from relood import UserError
from relood.cli import detectors
from relood.reports.console import print_table

NAME = "a\x1b]0;title\x07b"
ESCAPED_NAME = r"a\x1b]0;title\x07b"


def test_main_escapes_control_characters_in_all_output(run_cli, monkeypatch):
    def run():
        print(NAME)
        print_table(["class"], [[NAME]])
        logging.getLogger("relood.test").info("%s", NAME)
        logging.getLogger("relood.test").warning("Files:\n  %s", f"{NAME}\nc")
        raise UserError(f"{NAME}\nc")

    monkeypatch.setattr(detectors, "run", run)
    _, stdout, stderr = run_cli("detectors")
    assert "\x1b" not in stdout and stdout.count(r"a\x1b]0;title") == 2
    assert stderr.splitlines() == [
        ESCAPED_NAME,
        "Warning: Files:",
        rf"  {ESCAPED_NAME}\nc",
        rf"relood: {ESCAPED_NAME}\nc",
    ]


@pytest.mark.parametrize(
    ("error", "expected"), [(OSError(errno.EMFILE, "Too many open files", "a.jpg"), "a.jpg"), (MemoryError(), "memory")]
)
def test_main_reports_system_error_in_one_line(run_cli, monkeypatch, error, expected):
    def run():
        raise error

    monkeypatch.setattr(detectors, "run", run)
    status, _, stderr = run_cli("detectors")
    assert (status, stderr.count("\n")) == (2, 1) and expected in stderr
