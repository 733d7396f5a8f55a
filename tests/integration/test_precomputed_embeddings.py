"""The commands on precomputed embeddings instead of images."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import relood
from relood import UserError

CLASS_NAMES = ["ant", "bee", "cat"]


def get_scores(predictions):
    return [prediction.score for prediction in predictions]


@pytest.fixture(scope="module")
def embeddings_directory(color_dataset, ensemble_spec, tmp_path_factory):
    directory = tmp_path_factory.mktemp("embeddings")
    for name in ("support", "test"):
        relood.embed(color_dataset / name, directory / f"{name}.npz", ensemble_spec)
    return directory


@pytest.fixture(scope="module")
def image_detector(color_dataset, ensemble_spec):
    return relood.fit(color_dataset / "support", model=ensemble_spec)


@pytest.fixture(scope="module")
def image_predictions(image_detector, color_dataset):
    return image_detector.score(color_dataset / "test")


@pytest.fixture
def embedding_detector_path(embeddings_directory, tmp_path, run_cli):
    status, _, _ = run_cli("fit", "--support", embeddings_directory / "support.npz", "--out", tmp_path / "detector")
    assert status == 0
    return tmp_path / "detector"


def test_fit_on_embeddings_matches_threshold_of_images(embedding_detector_path, image_detector):
    threshold = float(relood.load(embedding_detector_path).threshold)
    assert threshold == pytest.approx(float(image_detector.threshold), abs=1e-6)


def test_score_on_embeddings_matches_images(embedding_detector_path, embeddings_directory, image_predictions, run_cli):
    _, stdout, _ = run_cli("score", embedding_detector_path, embeddings_directory / "test.npz")
    rows = list(csv.DictReader(stdout.splitlines()))
    assert [float(row["score"]) for row in rows] == pytest.approx(get_scores(image_predictions), abs=1e-3)
    for row, prediction in zip(rows, image_predictions, strict=True):
        assert row["class"] == prediction.nearest_class
        assert row["path"].split("/")[-2:] == prediction.path.split("/")[-2:]


def test_detector_with_model_scores_images_and_embeddings(
    embeddings_directory, ensemble_spec, color_dataset, image_predictions
):
    detector = relood.fit(embeddings_directory / "support.npz", model=ensemble_spec)
    predictions = detector.score([color_dataset / "test", embeddings_directory / "test.npz"])
    assert get_scores(predictions) == pytest.approx(get_scores(image_predictions) * 2, abs=1e-3)


@pytest.fixture(scope="module")
def knn_task(make_gaussian_features):
    """A support set, a test set with a differently capitalized class name, and scikit-learn's 1-NN AUROC."""
    support_features, _ = support = make_gaussian_features(CLASS_NAMES, 20, noise_std=2)
    test_features, test_labels = test = make_gaussian_features(["Ant", "bee", "dog"], 30, seed=1, noise_std=2)
    distances, _ = NearestNeighbors(n_neighbors=1).fit(normalize(support_features)).kneighbors(normalize(test_features))
    return support, test, roc_auc_score(test_labels != "dog", -distances[:, 0])


def test_evaluate_on_arrays_matches_scikit_learn(knn_task):
    support, test, expected_auroc = knn_task
    assert relood.evaluate(support=support, test=test, detector="knn").means[0].auroc == pytest.approx(expected_auroc)


def test_evaluate_accepts_nonstandard_npz(knn_task, tmp_path, run_cli):
    """The file is compressed, and has a capitalized key, float64, trailing unit dimensions and byte strings."""
    support, test, expected_auroc = knn_task
    for name, (features, labels) in {"support": support, "test": test}.items():
        np.savez_compressed(tmp_path / name, Features=features.astype("f8")[..., None, None], labels=labels.astype("S"))
    inputs = ("--support", tmp_path / "support.npz", "--test", tmp_path / "test.npz")
    status, _, _ = run_cli("evaluate", *inputs, "--detector", "knn", "--json", tmp_path / "results.json")
    assert status == 0
    assert json.loads((tmp_path / "results.json").read_text())["results"][0]["auroc"] == pytest.approx(expected_auroc)


def test_report_accepts_results_of_embeddings(knn_task, tmp_path):
    support, test, _ = knn_task
    for name, (features, labels) in {"support": support, "test": test}.items():
        np.savez(tmp_path / name, features=features, labels=labels)
    relood.evaluate(support=tmp_path / "support.npz", test=tmp_path / "test.npz", detector="knn", out=tmp_path / "out")
    assert "embeddings" in relood.report(tmp_path / "out", tmp_path / "report.html").read_text()


def test_r2_on_arrays_matches_definition(make_gaussian_features):
    features, labels = make_gaussian_features(CLASS_NAMES, 10)
    distances = 1 - normalize(features) @ normalize(features).T
    expected = 1 - distances[labels[:, None] == labels].mean() / distances.mean()
    assert relood.r2(data=(features, labels))[0].r2 == pytest.approx(expected, abs=1e-4)


def test_r2_stores_different_arrays_separately(make_gaussian_features, tmp_path):
    for seed in (0, 1):
        relood.r2(data=make_gaussian_features(CLASS_NAMES, 10, seed=seed), out=tmp_path)
    assert len(list(tmp_path.glob("r2*.json"))) == 2


@pytest.fixture(scope="module")
def array_detector(make_gaussian_features, tmp_path_factory):
    """A detector without a model, and its file."""
    path = tmp_path_factory.mktemp("array_detector") / "detector"
    return relood.fit(make_gaussian_features(CLASS_NAMES, 20), path, detector="whitened"), path


@pytest.fixture(scope="module")
def query_features(make_gaussian_features):
    """Five features of each known class, and five of an unknown one."""
    return make_gaussian_features([*CLASS_NAMES, "dog"], 5, seed=1)[0]


@pytest.fixture(scope="module")
def array_predictions(array_detector, query_features):
    _, path = array_detector
    return relood.load(path).score(query_features)


def test_detector_without_model_classifies_arrays(array_predictions):
    assert [prediction.nearest_class for prediction in array_predictions[:15]] == np.repeat(CLASS_NAMES, 5).tolist()
    assert not any(prediction.known for prediction in array_predictions[15:])


@pytest.mark.parametrize("container", ["tensor", "list", "npy", "mapping"])
def test_detector_without_model_accepts_container(
    array_detector, query_features, array_predictions, tmp_path, container
):
    detector, _ = array_detector
    np.save(tmp_path / "queries.npy", query_features)
    inputs = {
        "tensor": torch.from_numpy(query_features),
        "list": list(query_features),
        "npy": tmp_path / "queries.npy",
        "mapping": {"features": query_features},
    }
    assert get_scores(detector.score(inputs[container])) == pytest.approx(get_scores(array_predictions), abs=1e-5)


@pytest.mark.slow
def test_detector_without_model_exports_to_onnx(array_detector, query_features, array_predictions, tmp_path):
    detector, _ = array_detector
    session = onnxruntime.InferenceSession(relood.export(detector, tmp_path / "detector.onnx"))
    (p_values,) = session.run(["p_value"], {"features": query_features})
    assert p_values == pytest.approx([prediction.p_value for prediction in array_predictions], abs=1e-3)


@pytest.mark.parametrize(
    ("arrays", "pattern"),
    [
        pytest.param({"x": np.ones((4, 2)), "y": np.arange(4)}, "no .features.*x, y", id="no features"),
        pytest.param({"features": np.ones((4, 2))}, "no .labels", id="no labels"),
        pytest.param({"features": np.ones((4, 2)), "labels": np.arange(3)}, "4 rows", id="too few labels"),
        pytest.param({"features": np.ones((4, 8, 8, 3)), "labels": np.arange(4)}, r"\(4, 8, 8, 3\)", id="pixels"),
        pytest.param({"features": np.array([[1], [np.nan]]), "labels": np.arange(2)}, "row 1", id="NaN"),
        pytest.param({"features": np.ones((2, 2)), "labels": np.array(["a", "b"], object)}, "objects", id="pickled"),
    ],
)
def test_fit_rejects_invalid_npz(tmp_path, arrays, pattern):
    np.savez(tmp_path / "invalid.npz", **arrays)
    with pytest.raises(UserError, match=rf"invalid\.npz.*{pattern}"):
        relood.fit(tmp_path / "invalid.npz")
