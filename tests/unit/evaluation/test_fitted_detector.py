import json

import numpy as np
import pytest

import relood
from relood import UserError
from relood.evaluation.results import Results
from tests.helpers.fake_cuda import fake_cuda
from tests.helpers.predictions import compute_acceptance_rate


@pytest.fixture(scope="module")
def fitted(make_gaussian_features):
    return relood.fit(make_gaussian_features(["ant", "bee"], 40, noise_std=3), detector="prototype")


@pytest.fixture(scope="module")
def test_set(make_gaussian_features):
    """30 images each of the two known classes, and then of an unknown one."""
    return make_gaussian_features(["ant", "bee", "cat"], 30, seed=1, noise_std=3)


def test_evaluate_reports_rates_that_each_accept_gives(fitted, test_set):
    features, _ = test_set
    (result,) = relood.evaluate(fitted, test=test_set, accept=0.7).results
    assert [point["asked_acceptance"] for point in result.thresholds] == [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99]
    for point in result.thresholds:
        detector = fitted.accepting(point["asked_acceptance"])
        assert point["known_accepted"] == compute_acceptance_rate(detector, features[:60])
        assert point["unknown_accepted"] == compute_acceptance_rate(detector, features[60:])
    assert result.thresholds[1]["known_accepted"] == result.known_accepted < result.thresholds[-1]["known_accepted"]


def test_evaluate_reports_accuracy_on_known_images(fitted, test_set):
    features, labels = test_set
    is_correct = np.array([prediction.nearest_class for prediction in fitted.score(features)]) == labels
    (result,) = relood.evaluate(fitted, test=test_set).results
    assert result.accuracy == is_correct[:60].mean() < 1
    expected = [is_correct[:30].mean(), is_correct[30:60].mean(), None]
    assert [class_result["accuracy"] for class_result in result.classes.values()] == expected


def test_evaluate_accepts_only_unknown_images(fitted, test_set, tmp_path, run_cli):
    features, labels = (array[60:] for array in test_set)
    np.savez(tmp_path / "test.npz", features=features, labels=labels)
    fitted.save(tmp_path / "detector")
    options = ["--test", tmp_path / "test.npz", "--accept", 0.8, "--json", tmp_path / "results.json"]

    status, stdout, stderr = run_cli("evaluate", "--model", tmp_path / "detector", *options)

    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    expected = compute_acceptance_rate(fitted.accepting(0.8), features)
    assert status == 0 and f"accepts {expected:.1%} of the unknown" in stdout and "'cat'" in stderr
    assert [result[key] for key in ("unknown_accepted", "known_accepted", "auroc")] == [expected, None, None]


def test_evaluate_rejects_out_without_known_images(fitted, test_set, tmp_path):
    with pytest.raises(UserError, match=r"requires known.*`out`"):
        relood.evaluate(fitted, test=tuple(array[60:] for array in test_set), out=tmp_path)


def test_stored_results_keep_thresholds(fitted, test_set, tmp_path):
    results = relood.evaluate(fitted, test=test_set, out=tmp_path)
    assert Results.load(tmp_path).results == results.results


def test_evaluate_keeps_fitted_detector_on_its_device(fitted, test_set):
    with fake_cuda():
        relood.evaluate(fitted, test=test_set, accept=0.8)
        assert not any(tensor.is_cuda for tensor in fitted.state_dict().values())
