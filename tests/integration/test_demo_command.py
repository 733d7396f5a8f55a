import json
import os
from pathlib import Path

import pytest

from relood.workflows import demo


@pytest.mark.slow
@pytest.mark.release
def test_demo_trains_evaluates_and_is_repeatable(tmp_path, run_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, stdout, _ = run_cli("demo", "--out", ".")
    assert status == 0
    assert "AUROC" in stdout and "R²" in stdout

    means = json.loads(Path("results/results.json").read_text())["means"]
    untrained_auroc, *trained_aurocs = (mean["auroc"] for mean in means if mean["detector"] == "resend")
    assert len(trained_aurocs) == 2
    assert min(trained_aurocs) > untrained_auroc + 0.15
    assert "R² against AUROC" in Path("report.html").read_text()
    for path in [*Path("results").iterdir(), Path("report.html")]:
        assert os.fsencode(tmp_path) not in path.read_bytes()
    assert run_cli("demo", "--out", ".")[:2] == (0, stdout)


@pytest.mark.parametrize("name", ["images/train/ant/1.png", "report.html", "results/notes.txt", "bce/config.yaml"])
def test_demo_rejects_directory_with_user_file(tmp_path, run_cli, monkeypatch, name):
    monkeypatch.setattr(demo, "_TRAINING_IMAGES_PER_CLASS", 1)
    monkeypatch.setattr(demo, "_UNSEEN_IMAGES_PER_CLASS", 1)
    user_file = tmp_path / name
    user_file.parent.mkdir(parents=True, exist_ok=True)
    user_file.write_text("user content")
    status, _, stderr = run_cli("demo", "--out", tmp_path)
    assert status == 2
    assert name.partition("/")[0] in stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [user_file]
