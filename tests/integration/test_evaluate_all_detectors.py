"""`relood evaluate --detector all`, on embeddings of one support class."""

import json
import re

import numpy as np
import pytest

from relood.detectors import DETECTORS


@pytest.fixture
def outputs(make_gaussian_features, tmp_path, run_cli):
    """The command's stdout, and the content of its JSON file."""
    features, labels = make_gaussian_features(["ant"], 30, noise_std=3)
    np.savez(tmp_path / "support.npz", features=features, labels=labels)
    features, labels = make_gaussian_features(["ant", "bee", "cat"], 20, seed=1, noise_std=3)
    np.savez(tmp_path / "test.npz", features=features, labels=labels)
    inputs = ("--support", tmp_path / "support.npz", "--test", tmp_path / "test.npz")
    status, stdout, stderr = run_cli("evaluate", *inputs, "--detector", "all", "--json", tmp_path / "results.json")
    assert status == 0, stderr
    return stdout, json.loads((tmp_path / "results.json").read_text())


def test_evaluate_all_runs_each_detector_or_gives_reason(outputs):
    stdout, content = outputs
    reasons = {skipped["detector"]: skipped["reason"] for skipped in content["skipped"]}
    evaluated = [result["detector"] for result in content["results"]]
    assert sorted([*reasons, *evaluated]) == sorted(DETECTORS)
    assert "no classifier" in reasons["msp"]
    assert "classes" in reasons["rmds"] and reasons["rmds"] in stdout


def test_evaluate_all_ranks_detectors_by_auroc(outputs):
    stdout, _ = outputs
    aurocs = re.findall(r" all +(\d\.\d+)", stdout)
    assert aurocs == sorted(aurocs, reverse=True) and len(set(aurocs)) > 1
