"""--size, --mean, --std and --classes on the command line."""

import json
from pathlib import Path

import pytest
import torch

import relood
from tests.helpers.networks import create_small_resnet

MODEL_NAME = "timm:test_resnet:w.pt"


@pytest.fixture
def r2_arguments(color_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.save(create_small_resnet().state_dict(), "w.pt")
    return ["r2", "--data", color_dataset / "support", "--model", MODEL_NAME, "--size", 32, "--std", 0.25]


def test_cli_overrides_match_load_model_arguments(run_cli, r2_arguments, color_dataset):
    Path("names.txt").write_text("ant\nbee\ncat\n")
    status, _, _ = run_cli(*r2_arguments, "--mean", "0.1,0.2,0.3", "--classes", "names.txt", "--json", "r2.json")
    assert status == 0
    (result,) = json.loads(Path("r2.json").read_text())["results"]
    assert result["model"] == f"{MODEL_NAME} [32 px, mean 0.1 0.2 0.3, std 0.25]"
    overridden = relood.load_model(MODEL_NAME, size=32, mean=(0.1, 0.2, 0.3), std=0.25)
    default = relood.load_model(MODEL_NAME, size=32)
    overridden_result, default_result = relood.r2([overridden, default], color_dataset / "support")
    assert result["r2"] == overridden_result.r2 != default_result.r2


def test_cli_does_not_overwrite_weights_of_model_with_overrides(run_cli, r2_arguments):
    status, _, stderr = run_cli(*r2_arguments, "--json", "w.pt")
    assert status == 2
    assert "one of this command's inputs" in stderr


def test_cli_error_names_override_as_flag(run_cli, r2_arguments):
    status, _, stderr = run_cli(*r2_arguments, "--classes", "ant,bee")
    assert status == 2
    assert "--classes has 2" in stderr
