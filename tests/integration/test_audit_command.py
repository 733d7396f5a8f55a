"""`relood audit` from end to end."""

import csv
import io
import shutil
from pathlib import Path

import pytest
from PIL import Image

import relood

MODEL = "resnet18.tv_in1k"


@pytest.fixture(scope="module")
def support_directory(real_data_directory, tmp_path_factory):
    """Real images with two label errors and a resized duplicate, in classes whose names need escaping."""
    directory = tmp_path_factory.mktemp("audit") / "photos"
    for class_name, source_class in {"=ant": "dog", "<b>bee": "guitar", "cat": "house"}.items():
        (directory / class_name).mkdir(parents=True)
        for index, path in enumerate(sorted((real_data_directory / "pacs/photo" / source_class).iterdir())[:12]):
            shutil.copy(path, directory / class_name / f"{index}.jpg")
    (directory / "cat/0.jpg").rename(directory / "=ant/wrong.jpg")
    shutil.copy(directory / "=ant/wrong.jpg", directory / "=ant/wrong too.jpg")
    Image.open(directory / "<b>bee/1.jpg").resize((200, 200)).save(directory / "<b>bee/again.jpg", quality=90)
    return directory


@pytest.fixture(scope="module")
def output_directory(support_directory, tmp_path_factory):
    """A directory with the `audit.csv` and `audit.html` of `support_directory`."""
    directory = tmp_path_factory.mktemp("outputs")
    relood.audit(support_directory, MODEL, csv=directory / "audit.csv", html=directory / "audit.html")
    return directory


@pytest.fixture(scope="module")
def rows_by_file_name(output_directory):
    rows = csv.reader(io.StringIO((output_directory / "audit.csv").read_text()))
    return {Path(row[0]).name: row[1:] for row in rows}


@pytest.fixture(scope="module")
def page(output_directory):
    return (output_directory / "audit.html").read_text()


def test_audit_csv_starts_with_header(output_directory):
    assert (output_directory / "audit.csv").read_text().startswith("path,class,finding,likelier_class,copy_of\n")


@pytest.mark.parametrize("file_name", ["wrong.jpg", "wrong too.jpg"])
def test_audit_csv_reports_label_error_with_escaped_formula(rows_by_file_name, file_name):
    assert rows_by_file_name[file_name][:3] == ["'=ant", "mislabelled", "cat"]


def test_audit_csv_reports_resized_duplicate(rows_by_file_name, support_directory):
    assert rows_by_file_name["again.jpg"] == ["<b>bee", "near-copy", "", str(support_directory / "<b>bee/1.jpg")]


def test_audit_page_embeds_thumbnails(page):
    assert page.count("data:image/jpeg") == page.count("<figure") > 0


def test_audit_page_escapes_names(page):
    assert "&lt;b&gt;bee/again.jpg" in page
    assert "<b>bee" not in page


def test_audit_page_omits_parent_directories(page, support_directory):
    assert str(support_directory.parent) not in page


def test_audit_command_prints_csv_without_csv_option(run_cli, support_directory, output_directory, tmp_path):
    status, stdout, _ = run_cli(
        "audit", "--model", MODEL, "--support", support_directory, "--html", tmp_path / "a.html"
    )
    assert (status, stdout) == (0, (output_directory / "audit.csv").read_text())
    assert (tmp_path / "a.html").read_text() == (output_directory / "audit.html").read_text()


def test_audit_command_replaces_previous_outputs(run_cli, support_directory, output_directory, tmp_path):
    shutil.copytree(output_directory, tmp_path, dirs_exist_ok=True)
    expected_csv = (tmp_path / "audit.csv").read_text()
    (tmp_path / "audit.csv").write_text(expected_csv + "deleted.jpg,cat,stray,,\n")
    outputs = ("--csv", tmp_path / "audit.csv", "--html", tmp_path / "audit.html")
    status, stdout, _ = run_cli("audit", "--model", MODEL, "--support", support_directory, *outputs)
    assert (status, stdout) == (0, "")
    assert (tmp_path / "audit.csv").read_text() == expected_csv


def test_audit_command_prints_relative_paths_for_relative_support(run_cli, support_directory, monkeypatch):
    monkeypatch.chdir(support_directory.parent)
    _, stdout, _ = run_cli("audit", "--model", MODEL, "--support", "photos")
    assert "photos/<b>bee/again.jpg,<b>bee,near-copy,,photos/<b>bee/1.jpg" in stdout.splitlines()


@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_audit_command_rejects_unrelated_output_file_before_reading_inputs(run_cli, tmp_path, option):
    (tmp_path / "notes").write_text("the user's notes")
    invalid_inputs = ("--model", "no-such-model", "--support", tmp_path / "missing")
    status, _, stderr = run_cli("audit", *invalid_inputs, option, tmp_path / "notes")
    assert status == 2
    assert "notes exists and is not" in stderr


def test_audit_command_rejects_same_path_for_both_outputs_before_reading_inputs(run_cli, tmp_path):
    invalid_inputs = ("--model", "no-such-model", "--support", tmp_path / "missing")
    status, _, stderr = run_cli("audit", *invalid_inputs, "--csv", tmp_path / "shared", "--html", tmp_path / "shared")
    assert status == 2
    assert str(tmp_path / "shared") in stderr


def test_audit_names_unreadable_image(write_class_images, make_tiny_model, tmp_path):
    write_class_images(tmp_path, ["cat"])
    (tmp_path / "cat/broken.png").write_text("not an image")
    with pytest.raises(relood.UserError, match=r"broken\.png"):
        relood.audit(tmp_path, make_tiny_model())
