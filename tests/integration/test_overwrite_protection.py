"""No command replaces a file other than its own previous output."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import relood
from relood import UserError
from relood.cli import main
from relood.evaluation.results import Results
from relood.files import atomic_write
from tests.helpers.file_trees import read_tree

EVALUATE = "evaluate --model run --detector knn --support support --test test"
TRAIN = "train --config demo --data.root train"
COMMANDS_BY_OUTPUT = {
    "detector": "fit --model run --detector prototype --support support --out {}",
    "predictions.csv": "score detector test --csv {}",
    "graph.onnx": "export feature-detector --onnx {}",
    "metrics.json": EVALUATE + " --json {}",
    "separation.json": "r2 --model run --data test --pairs 60 --json {}",
    "page.html": "report results --out {}",
}
OTHER_FILES = ["test/ant/0.png", "run/last.ckpt", "run/config.yaml", "results/results.json", "list.csv", "user.onnx"]


def read_working_directory():
    return read_tree(Path())


@pytest.fixture(scope="module")
def project_template(color_dataset, fast_training_overrides, make_gaussian_features, tmp_path_factory):
    """A directory with one output of every type, and user files that resemble them."""
    directory = shutil.copytree(color_dataset, tmp_path_factory.mktemp("outputs") / "project")
    with chdir(directory):
        relood.train("demo", "run", overrides=fast_training_overrides)
        relood.evaluate("run", support="support", test="test", detector="knn", out="results")
        # Without an encoder, the graph is quick to export.
        relood.fit(make_gaussian_features(["ant", "bee"], 10), "feature-detector", detector="prototype")
        for output, command in COMMANDS_BY_OUTPUT.items():
            assert main(command.format(output).split()) == 0
        Path("list.csv").write_text("path,label\ntest/ant/0.png,ant\n")
        Path("user.onnx").write_bytes(Path("graph.onnx").read_bytes().replace(b"\x04view", b"\x04note"))
    return directory


@pytest.fixture(autouse=True)
def project(project_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_template, tmp_path / "project"))


@pytest.mark.parametrize("output", COMMANDS_BY_OUTPUT)
def test_command_rejects_file_of_other_type(run_cli, output):
    Path("link").symlink_to(OTHER_FILES[0])
    initial_files = read_working_directory()
    for path in sorted({*COMMANDS_BY_OUTPUT, *OTHER_FILES, "link"} - {output}):
        status, _, stderr = run_cli(*COMMANDS_BY_OUTPUT[output].format(path).split())
        assert (status, stderr.count("\n")) == (2, 1)
        assert path in stderr
    assert read_working_directory() == initial_files


@pytest.mark.parametrize("output", COMMANDS_BY_OUTPUT)
def test_command_atomically_replaces_previous_output(run_cli, output):
    initial_names = read_working_directory().keys()
    Path(output).chmod(0o640)
    Path(f".{output}.0123abcd.partial").write_text("left by a killed process")
    previous_inode = Path(output).stat().st_ino
    assert run_cli(*COMMANDS_BY_OUTPUT[output].format(output).split())[0] == 0
    assert Path(output).stat().st_ino != previous_inode
    assert Path(output).stat().st_mode & 0o777 == 0o640
    assert read_working_directory().keys() == initial_names


@pytest.mark.parametrize("output", ["empty.png", "hard-link", "symbolic-link"])
def test_command_rejects_input_as_output(run_cli, output):
    Path("empty.png").touch()
    os.link("empty.png", "hard-link")
    Path("symbolic-link").symlink_to("empty.png")
    assert f"{output} is one of this command's inputs" in run_cli("score", "detector", "empty.png", "--csv", output)[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{EVALUATE} --out new --json new/results.json", "new/results.json conflicts"),
        (f"{EVALUATE} --out support/results", "support/results is inside"),
        (f"{TRAIN} --out train/run", "train/run is inside"),
        ("report results --out tables --export tables", "tables conflicts"),
        ("report results --out tables/1.1-summary.csv --export tables", "1.1-summary.csv conflicts"),
        ("data suite test --out test", "--out is the input directory"),
    ],
)
def test_command_rejects_overlapping_paths(run_cli, command, message):
    initial_files = read_working_directory()
    status, _, stderr = run_cli(*command.split())
    assert status == 2
    assert message in stderr
    assert read_working_directory() == initial_files


@pytest.mark.parametrize(
    ("command", "user_file"),
    [
        (f"{TRAIN} --out new", "config.yaml"),
        (f"{TRAIN} --out new", "metrics.csv"),
        (f"{TRAIN} --out new", "summary.json"),
        (f"{TRAIN} --out new", "last.ckpt"),
        (f"{EVALUATE} --out new", "results.json"),
        ("r2 --model run --data test --out new", "r2.json"),
        ("data suite test --out new", "suite.yaml"),
        ("data suite test --out new", "lists/test_test.csv"),
        ("data shrink test --out new", "holiday.jpg"),
        ("report results --out new.html --export new", "1.1-summary.csv"),
    ],
)
def test_command_rejects_directory_with_conflicting_user_file(run_cli, command, user_file):
    Path("new", user_file).parent.mkdir(parents=True)
    Path("new", user_file).write_text("step,loss\n1,2\n")
    initial_files = read_working_directory()
    status, _, stderr = run_cli(*command.split())
    assert status == 2
    assert user_file in stderr
    assert read_working_directory() == initial_files


def test_train_accepts_its_stored_configuration_as_input():
    assert relood.train("run/config.yaml", "run", overrides={"trainer.max_steps": 5})["steps"] == 5


def test_train_keeps_edited_configuration(fast_training_overrides):
    Path("run/config.yaml").write_text("# my notes\n" + Path("run/config.yaml").read_text())
    initial_files = read_working_directory()
    with pytest.raises(UserError, match=r"config\.yaml exists"):
        relood.train("demo", "run", overrides=fast_training_overrides)
    assert read_working_directory() == initial_files


def test_train_keeps_checkpoint_of_other_program(fast_training_overrides):
    Path("other").mkdir()
    torch.save({"state_dict": {}}, "other/last.ckpt")
    initial_files = read_working_directory()
    with pytest.raises(UserError, match=r"last\.ckpt .*`relood train`"):
        relood.train("demo", "other", overrides=fast_training_overrides)
    assert read_working_directory() == initial_files


def test_evaluate_replaces_only_identical_measurement():
    for detector in ("auto", "knn"):  # the project already has a result of knn
        relood.evaluate("run", detector=detector, support="support", test="test", out="results")
    result_files = sorted(Path("results").glob("results*.json"))
    assert [Results.load(file).means[0].detector for file in result_files] == ["auto", "knn"]
    assert len(list(Path("results").glob("scores-*"))) == 2


def test_r2_replaces_only_identical_measurement():
    for data in ("test", "train", "test"):
        relood.r2("run", data, pairs=60, out="results")
    result_files = sorted(Path("results").glob("r2*"))
    assert [json.loads(file.read_text())["data"] for file in result_files] == ["train", "test"]


def test_commands_expand_tilde(fast_training_overrides, run_cli, tmp_path, monkeypatch):
    home = shutil.copytree(Path(), tmp_path / "home")
    monkeypatch.setenv("HOME", str(home))
    initial_files = read_working_directory()
    relood.train("~/run/config.yaml", "~/new/run", overrides=fast_training_overrides)
    commands = [
        *(command.format(f"~/new/{output}") for output, command in COMMANDS_BY_OUTPUT.items() if output != "page.html"),
        "evaluate --model ~/run --detector knn --support ~/support --test ~/test --out ~/new/results",
        "report ~/new/results --out ~/new/page.html --export ~/new/tables",
        "score ~/detector ~/test",
        "data suite ~/test --out ~/new/suite",
        "data shrink ~/test --out ~/new/small",
    ]
    for command in commands:
        assert run_cli(*command.split())[0] == 0, command
    assert read_working_directory() == initial_files
    expected_names = {*COMMANDS_BY_OUTPUT, "run", "results", "tables", "suite", "small"}
    assert {file.name for file in (home / "new").iterdir()} == expected_names


def test_fit_keeps_partial_file_of_running_writer():
    with atomic_write("detector") as file:
        relood.fit("support", "detector", "run", detector="prototype")
        file.write(b"written last")
    assert Path("detector").read_bytes() == b"written last"
