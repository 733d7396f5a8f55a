"""Adapting `auto` to unlabeled images, through `evaluate`, `fit` and `export`."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import relood
from relood import UserError
from relood.evaluation.results import Results


@pytest.fixture(scope="module")
def model(make_tiny_model):
    return make_tiny_model()


@pytest.fixture
def run_evaluate(run_cli, color_dataset, ensemble_spec, tmp_path):
    checkpoint = ensemble_spec.split("+")[0]
    data_options = ("--support", color_dataset / "support", "--test", color_dataset / "test")
    return lambda *options: run_cli("evaluate", "--model", checkpoint, *data_options, "--out", tmp_path, *options)


def test_evaluate_marks_only_adapted_rows(run_evaluate):
    _, plain_stdout, _ = run_evaluate()
    _, adapted_stdout, _ = run_evaluate("--adapt")
    assert "auto" in plain_stdout and "adapted" not in plain_stdout
    assert "auto (adapted)" in adapted_stdout


def test_evaluate_stores_and_reports_adapted_results_separately(run_evaluate, tmp_path):
    run_evaluate()
    run_evaluate("--adapt")
    means = [Results.load(path).means[0] for path in tmp_path.glob("results*.json")]
    assert sorted((mean.detector, mean.adapted) for mean in means) == [("auto", False), ("auto", True)]
    assert "auto (adapted)" in relood.report(tmp_path, tmp_path / "page.html").read_text()


def test_evaluate_rejects_detector_that_cannot_adapt(run_evaluate):
    status, _, stderr = run_evaluate("--adapt", "--detector", "knn")
    assert status == 2
    assert "knn" in stderr and "--adapt" in stderr


@pytest.fixture(scope="module")
def fit_detector(color_dataset, model):
    return lambda **options: relood.fit(color_dataset / "support", model=model, **options)


@pytest.fixture(scope="module")
def score_queries(color_dataset):
    return lambda detector: [prediction.score for prediction in detector.score(color_dataset / "train")]


@pytest.fixture(scope="module")
def unadapted_scores(fit_detector, score_queries):
    return score_queries(fit_detector())


@pytest.fixture(scope="module")
def adapted_scores(fit_detector, score_queries, color_dataset):
    return score_queries(fit_detector(unlabelled=color_dataset / "test"))


def test_fit_changes_scores_with_unlabeled_images(adapted_scores, unadapted_scores):
    assert adapted_scores != pytest.approx(unadapted_scores, abs=1e-3)


def test_fit_ignores_duplicate_and_unreadable_unlabeled_images(
    fit_detector, score_queries, adapted_scores, color_dataset, tmp_path, caplog
):
    pool_directory = shutil.copytree(color_dataset / "test", tmp_path / "pool")
    shutil.copytree(color_dataset / "support", pool_directory / "x-support")
    shutil.copytree(color_dataset / "test/ant", pool_directory / "x-duplicates")
    (pool_directory / "broken.jpg").write_text("")

    fit_detector(out=tmp_path / "detector", unlabelled=[pool_directory, pool_directory / "ant/0.png"])

    detector = relood.load(tmp_path / "detector")
    assert detector.metadata["unlabelled_images"] == 30
    assert "broken.jpg" in caplog.text
    assert score_queries(detector) == pytest.approx(adapted_scores, abs=1e-3)


def test_fit_warns_and_does_not_adapt_with_too_few_images(
    fit_detector, score_queries, unadapted_scores, color_dataset, caplog
):
    detector = fit_detector(unlabelled=color_dataset / "test/ant")
    assert score_queries(detector) == unadapted_scores
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert any("adapt" in warning.lower() and " 16" in warning for warning in warnings)


def test_fit_rejects_missing_unlabeled_directory(fit_detector, tmp_path):
    with pytest.raises(UserError, match="missing does not exist"):
        fit_detector(unlabelled=tmp_path / "missing")


@pytest.fixture(scope="module")
def ensemble_detector(color_dataset, ensemble_spec):
    return relood.fit(color_dataset / "support", model=ensemble_spec, unlabelled=color_dataset / "test", accept=0.6)


@pytest.fixture(scope="module")
def onnx_session(ensemble_detector, tmp_path_factory):
    onnx_path = relood.export(ensemble_detector, tmp_path_factory.mktemp("onnx") / "detector.onnx")
    return onnxruntime.InferenceSession(onnx_path)


@pytest.fixture(scope="module")
def predictions(ensemble_detector, color_dataset):
    return ensemble_detector.score(color_dataset / "train")


@pytest.fixture(scope="module")
def pixels(ensemble_detector, predictions):
    return np.stack([ensemble_detector.transform(Image.open(prediction.path)).numpy() for prediction in predictions])


@pytest.mark.slow
def test_export_of_adapted_ensemble_preserves_scores(onnx_session, pixels, predictions):
    (scores,) = onnx_session.run(["score"], {"pixels": pixels})
    assert scores == pytest.approx([prediction.score for prediction in predictions], abs=5e-3)


@pytest.mark.slow
def test_export_of_adapted_ensemble_preserves_classes(onnx_session, pixels, predictions):
    (labels,) = onnx_session.run(["class"], {"pixels": pixels})
    class_names = json.loads(onnx_session.get_modelmeta().custom_metadata_map["classes"])
    assert [class_names[label] for label in labels] == [prediction.nearest_class for prediction in predictions]


@pytest.mark.slow
def test_export_of_adapted_ensemble_accepts_batch_of_one(onnx_session, pixels):
    (batch_scores,) = onnx_session.run(["score"], {"pixels": pixels})
    (single_score,) = onnx_session.run(["score"], {"pixels": pixels[:1]})
    assert single_score == pytest.approx(batch_scores[:1], abs=1e-4)
