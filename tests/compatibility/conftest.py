"""Fixtures that run a released commit, so that the repository needs no stored binaries."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import relood


@pytest.fixture(scope="session")
def run_release(color_dataset, write_class_images, fast_training_overrides, tmp_path_factory):
    """A function that runs a script with the code of a commit, and returns the script's working directory."""

    def run_script(commit, script, arguments):
        archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True)
        if archive.returncode:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this checkout lacks the commit {commit}")
        source_directory = tmp_path_factory.mktemp("source")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(source_directory, filter="data")
        (source_directory / "configs").rename(source_directory / "relood/configs")

        directory = shutil.copytree(color_dataset, tmp_path_factory.mktemp(commit) / "files")
        write_class_images(directory / "other-test", ["ant", "bee", "cat", "dog", "eel"], seed=7)
        # The style objective loads images at 64 px or more, and would resize those of `train`.
        write_class_images(directory / "train-64", ["ant", "bee", "cat", "dog"], count=8, image_size=64)
        (directory / "suite.yaml").write_text("tasks: [{support: support, test: test}]")
        sweep = {"base": "demo", "set": fast_training_overrides, "benchmark": "suite.yaml", "variants": {"only": {}}}
        (directory / "sweep.yaml").write_text(json.dumps(sweep))
        environment = os.environ | {"PYTHONPATH": str(source_directory), "RELOOD_CACHE": str(directory / "cache")}
        command = [sys.executable, Path(__file__).with_name(script), json.dumps(arguments)]
        subprocess.run(command, cwd=directory, env=environment, check=True)
        return directory

    return run_script


@pytest.fixture(scope="session")
def identity_augmentation():
    """Overrides that leave square images of the input size unchanged. Only an augmentation's distribution is stable."""
    values = {"crop_scale": 1, "flip": 0, "jitter_probability": 0, "greyscale": 0, "blur": 0, "rand_augment": 0}
    return {f"data.augmentation.{key}": value for key, value in values.items()}


@pytest.fixture
def resume_run(tmp_path):
    """A function that resumes a copy of a 4-step run to step 7, checks its history and counts, and returns it."""

    def read_metrics(directory):
        with Path(directory, "metrics.csv").open() as file:
            return [(row["step"], row["loss"]) for row in csv.DictReader(file)]

    def resume(name, preset, overrides):
        directory = shutil.copytree(name, tmp_path / "run")
        (directory / "metrics.csv").unlink()  # the history must come from the checkpoint
        for max_steps in (5, 7):  # the second start reads a checkpoint that the current code saved
            summary = relood.train(preset, directory, overrides=overrides | {"trainer.max_steps": max_steps})
        expected = json.loads(Path(f"{name}-uninterrupted/summary.json").read_text())
        for key in ("steps", "images", "pairs"):
            assert summary[key] == expected[key]
        metrics = read_metrics(directory)
        assert [step for step, _ in metrics] == list("01234567")
        assert metrics[:5] == read_metrics(name)
        return directory

    return resume


@pytest.fixture(scope="session")
def assert_same_weights():
    """A function that compares a resumed run with the release's uninterrupted run of the same `name`."""

    def compare_weights(directory, name):
        initial, expected, actual = (
            relood.load_model(path).state_dict() for path in (name, f"{name}-uninterrupted", directory)
        )
        assert any(not torch.equal(initial[key], expected[key]) for key in expected)
        config = torch.load(directory / "last.ckpt", weights_only=True)["relood"]["config"]
        # Implementations of LARS sum its norms in different orders.
        rtol, atol = (1e-4, 1e-6) if config["model"]["optimizer"]["name"] == "lars" else (0, 0)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)

    return compare_weights
