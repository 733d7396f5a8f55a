"""A user's own head and objective, from a module in the working directory."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

import relood
from relood import UserError
from relood.cli import main
from relood.training import PairModule
from tests.helpers.training import NO_VALIDATION, assert_identical, format_flags, read_metrics

pytestmark = pytest.mark.slow

CUSTOM_MODULE = """
import pathlib, torch
from relood.training import Objective, PairModule

pathlib.Path("imported").touch()

class Head(torch.nn.Module):
    def __init__(self, features, outputs, hidden: int = 4):
        super().__init__()
        self.embed = torch.nn.Linear(features, hidden)
        self.output = torch.nn.Linear(hidden, outputs)

    def forward(self, features, pairs):
        embeddings = self.embed((features[pairs[:, 0]] - features[pairs[:, 1]]).abs())
        return self.output(embeddings.relu()), embeddings

class CosineObjective(Objective):
    def __init__(self, weight: float = 1.0, **options):
        super().__init__(**options)
        self.weight = weight

    def training_step(self, batch, batch_idx):
        features = torch.nn.functional.normalize(self(batch.inputs))
        self.log("custom_metric", self.weight)
        return self.weight * (features @ features.T - (batch.labels[:, None] == batch.labels).float()).square().mean()

class DoubledLossModule(PairModule):
    def loss_of(self, batch):
        return 2 * super().loss_of(batch)
"""
HEAD_OVERRIDES = {"model.head": "custom.Head", "model.head.hidden": 12}
# The content of a configuration file, and the overrides.
VARIANTS = {
    "head": ({"base": "demo"}, HEAD_OVERRIDES),
    "objective": ({}, {"objective": "custom.CosineObjective", "model.weight": 0.5, "model.optimizer.name": "adamw"}),
    "both": ({"base": "demo"}, HEAD_OVERRIDES | {"objective": "custom.DoubledLossModule", "model.loss": "SCE"}),
}


@contextmanager
def enter_project(directory):
    """Work in `directory`, with `custom` not yet imported and the directory not yet on `sys.path`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", [entry for entry in sys.path if entry])
        try:
            yield directory
        finally:
            unload_custom_module()


def create_project(color_dataset, directory):
    shutil.copytree(color_dataset, directory)
    (directory / "custom.py").write_text(CUSTOM_MODULE)
    return directory


def unload_custom_module():
    sys.modules.pop("custom", None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture
def project(color_dataset, tmp_path):
    with enter_project(create_project(color_dataset, tmp_path / "project")) as directory:
        yield directory


@pytest.fixture(scope="module", params=VARIANTS)
def trained_project(request, color_dataset, fast_training_overrides, tmp_path_factory):
    """A project with the runs `uninterrupted` and `run`, which was resumed after two of its four steps."""
    content, overrides = VARIANTS[request.param]
    with enter_project(create_project(color_dataset, tmp_path_factory.mktemp("custom") / "project")) as directory:
        Path("config.yaml").write_text(json.dumps(content | {"name": request.param}))
        for out, steps in (("uninterrupted", 4), ("run", 2), ("run", 4)):
            flags = format_flags(fast_training_overrides | overrides | {"trainer.max_steps": steps})
            assert main(["train", "--config=config.yaml", f"--out={out}", *flags]) == 0
    return SimpleNamespace(
        directory=directory, objective=overrides.get("objective"), has_head="model.head" in overrides
    )


@pytest.fixture
def variant(trained_project):
    with enter_project(trained_project.directory):
        yield trained_project


@pytest.fixture
def custom_module(variant, monkeypatch):
    monkeypatch.syspath_prepend(variant.directory)
    return __import__("custom")


def test_custom_run_resumes_exactly(custom_module):
    assert_identical(relood.load_model("run").state_dict(), relood.load_model("uninterrupted").state_dict())


def test_custom_run_resumes_from_stored_config(variant):
    assert relood.train("run/config.yaml", "run")["steps"] == 4


def test_custom_class_receives_its_keys(variant, custom_module):
    last_row = read_metrics("run")[-1]
    if variant.has_head:
        assert relood.load_model("run").relation.embed.out_features == 12
        assert "custom_metric" not in last_row
    else:
        assert float(last_row["custom_metric"]) == 0.5


def test_custom_run_loads_as_lightning_module(variant, custom_module):
    module_class = getattr(custom_module, variant.objective.partition(".")[2]) if variant.objective else PairModule
    module = module_class.load_from_checkpoint("run/last.ckpt")
    assert_identical(module.model.state_dict(), relood.load_model("run").state_dict())


def test_commands_need_import_option_only_for_custom_head(variant, run_cli):
    detector = "resend" if variant.has_head else "whitened"
    for command in (
        f"evaluate --model run --support support --test test --detector {detector}",
        "r2 --model run --data train --pairs 60",
        f"fit --model run --support support --detector {detector} --out detector",
        "export detector --onnx detector.onnx",
    ):
        unload_custom_module()
        status, _, stderr = run_cli(*command.split())
        assert not Path("imported").exists()
        if variant.has_head:
            assert status == 2 and "--import custom" in stderr
            status, _, stderr = run_cli(*command.split(), "--import", "custom")
        assert status == 0, stderr

    pixels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = [prediction.score for prediction in relood.load("detector").score(pixels)]
    (scores,) = onnxruntime.InferenceSession("detector.onnx").run(["score"], {"pixels": pixels.numpy()})
    assert scores == pytest.approx(expected, abs=1e-3)


def test_sweep_trains_and_reports_custom_classes(project, fast_training_overrides):
    Path("suite.yaml").write_text("tasks: [{support: support, test: test}]")
    variants = {"custom": VARIANTS["both"][1]}
    sweep = {"base": "demo", "set": fast_training_overrides, "benchmark": "suite.yaml", "variants": variants}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert [result.state for result in relood.sweep("sweep.yaml", "out")] == ["finished"]
    assert "custom, resend" in relood.report("out", "report.html").read_text()


def test_resume_rejects_published_head_for_custom_head(project, fast_training_overrides):
    relood.train("demo", "run", overrides=fast_training_overrides | NO_VALIDATION | HEAD_OVERRIDES)
    with pytest.raises(UserError, match=r"model\.head = custom\.Head"):
        relood.train("demo", "run", overrides=fast_training_overrides)


def test_load_from_checkpoint_never_imports_custom_head(project, fast_training_overrides):
    relood.train("demo", "run", overrides=fast_training_overrides | NO_VALIDATION | HEAD_OVERRIDES)
    unload_custom_module()
    with pytest.raises(UserError, match=r"custom\.Head.*import"):
        PairModule.load_from_checkpoint("run/last.ckpt")
    assert not Path("imported").exists()


@pytest.mark.parametrize("key", ["model.head", "model.loss", "objective"])
@pytest.mark.parametrize(
    ("class_path", "message"), [("broken.Missing", "broken.*'no_such_library'"), ("custom.Missing", "custom.*Missing")]
)
def test_failed_import_error_gives_cause(project, fast_training_overrides, key, class_path, message):
    Path("broken.py").write_text("import no_such_library")
    with pytest.raises(UserError, match=message):
        relood.train("demo", "run", overrides=fast_training_overrides | {key: class_path})
