"""`relood evaluate` with a fitted detector in place of a model."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import relood
from relood import UserError


@pytest.fixture(scope="module")
def detector_file(color_dataset, make_tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("fitted") / "detector"
    relood.fit(color_dataset / "support", path, make_tiny_model(), accept=0.6)
    return path


@pytest.fixture(scope="module")
def predictions(detector_file, color_dataset):
    """The predictions of six images each of three known classes, and then of two unknown ones."""
    return relood.load(detector_file).score(color_dataset / "test")


@pytest.fixture(scope="module")
def class_rates(predictions):
    return np.array([prediction.known for prediction in predictions]).reshape(5, 6).mean(1)


def test_evaluate_reports_rates_at_stored_threshold(
    detector_file, predictions, class_rates, color_dataset, tmp_path, run_cli
):
    known_rate, unknown_rate = class_rates[:3].mean(), class_rates[3:].mean()
    assert 0 < known_rate < 1

    status, stdout, _ = run_cli(
        "evaluate", "--model", detector_file, "--test", color_dataset / "test", "--json", tmp_path / "results.json"
    )

    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert status == 0 and f"accepts {known_rate:.1%} of the known" in stdout
    assert [result["known_accepted"], result["unknown_accepted"]] == pytest.approx([known_rate, unknown_rate])
    assert [class_result["accepted"] for class_result in result["classes"].values()] == pytest.approx(class_rates)
    expected_auroc = roc_auc_score(np.arange(30) < 18, [prediction.score for prediction in predictions])
    assert result["auroc"] == pytest.approx(expected_auroc)


def test_report_shows_results_of_fitted_detector(detector_file, color_dataset, tmp_path):
    (result,) = relood.evaluate(detector_file, test=color_dataset / "test", out=tmp_path / "results").results
    assert f"{result.auroc:.3f}" in relood.report(tmp_path / "results", tmp_path / "report.html").read_text()


def test_evaluate_omits_auroc_without_unknown_images(detector_file, class_rates, color_dataset, tmp_path):
    fitted = relood.load(detector_file)
    relood.evaluate(fitted, test=color_dataset / "test", json=tmp_path / "results.json")
    (result,) = relood.evaluate(fitted, test=color_dataset / "test/bee", json=tmp_path / "results.json").results
    assert result.known_accepted == pytest.approx(class_rates[1])
    assert result.auroc is None


def test_evaluate_rejects_support_for_fitted_detector(detector_file, color_dataset):
    with pytest.raises(UserError, match=r"fitted.*support"):
        relood.evaluate(detector_file, support=color_dataset / "support", test=color_dataset / "test")
