import csv
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import relood
from relood import UserError
from tests.helpers.predictions import compute_acceptance_rate, compute_scores

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(color_dataset, make_tiny_model, tmp_path_factory):
    """A `detector`, its export `detector.onnx`, an unreadable `broken.jpg` and a blank `black.png`."""
    directory = tmp_path_factory.mktemp("exported")
    relood.fit(color_dataset / "support", directory / "detector", make_tiny_model(), accept=0.6, view="crop")
    relood.export(directory / "detector", directory / "detector.onnx")
    (directory / "broken.jpg").write_text("not an image")
    Image.new("RGB", (50, 40)).save(directory / "black.png")
    return directory


@pytest.fixture(scope="module")
def feature_detector(make_gaussian_features):
    """A detector for embeddings that record the fingerprint of their model."""
    return relood.fit(create_embeddings(make_gaussian_features, "first"), detector="prototype")


@pytest.fixture(scope="module")
def feature_onnx_file(feature_detector, tmp_path_factory):
    return relood.export(feature_detector, tmp_path_factory.mktemp("exported") / "features.onnx")


def create_embeddings(make_gaussian_features, fingerprint):
    features, labels = make_gaussian_features(["ant", "bee", "cat"], 10)
    return {"features": features, "labels": labels, "relood": json.dumps({"model": "network", "weights": fingerprint})}


@pytest.mark.parametrize("options", [[], ["--accept", 0.9, "--top-k", 2]], ids=["stored-rate", "other-rate"])
def test_onnx_score_matches_torch_output(directory, color_dataset, run_cli, options):
    arguments = [directory / "broken.jpg", color_dataset / "test", directory / "black.png", *options]
    expected_status, expected_stdout, expected_stderr = run_cli("score", directory / "detector", *arguments)

    status, stdout, stderr = run_cli("score", directory / "detector.onnx", *arguments)

    assert (status, stderr) == (expected_status, expected_stderr)
    expected_rows = list(csv.DictReader(expected_stdout.splitlines()))
    assert {row["known"] for row in expected_rows[1:]} == {"true", "false"}
    for row, expected_row in zip(csv.DictReader(stdout.splitlines()), expected_rows, strict=True):
        for column in row.keys() & {"score", "p_value", "class_probability", "class_probability_2"}:
            assert float(row.pop(column) or 0) == pytest.approx(float(expected_row.pop(column) or 0), abs=2e-3)
        assert row == expected_row


def test_onnx_score_reports_batch_of_only_unreadable_files(directory):
    (prediction,) = relood.score(directory / "detector.onnx", directory / "broken.jpg")
    assert prediction.error and not prediction.known


def test_onnx_score_avoids_heavy_imports_and_disables_telemetry(directory):
    program = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
from relood.cli import main
import relood
main(sys.argv[1:])
relood.load(sys.argv[2]).score(sys.argv[3])
assert not {"torch", "scipy", "jinja2"} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    command = [sys.executable, "-c", program, "score", directory / "detector.onnx", directory / "black.png"]
    assert ",false," in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_onnx_score_is_same_for_paths_images_tensors_and_arrays(directory, color_dataset):
    path = color_dataset / "test/dog/0.png"
    image = Image.open(path)
    inputs = [path, path.read_bytes(), image, np.array(image), torch.tensor(np.array(image)).permute(2, 0, 1) / 255]
    scores = [prediction.score for prediction in relood.score(directory / "detector.onnx", inputs)]
    assert len(scores) == 5 and np.ptp(scores) < 1e-5


def test_onnx_score_of_embeddings_matches_torch(feature_detector, feature_onnx_file, make_gaussian_features):
    features, _ = make_gaussian_features(["ant", "dog"], 50, seed=1)
    scores = [prediction.score for prediction in relood.score(feature_onnx_file, features)]
    assert scores == pytest.approx(compute_scores(feature_detector, features), abs=1e-4)


def test_onnx_model_of_embeddings_rejects_other_weights(feature_onnx_file, make_gaussian_features):
    detector = relood.load(feature_onnx_file)
    assert len(detector.score(create_embeddings(make_gaussian_features, "first"))) == 30
    with pytest.raises(UserError, match=r"network.*features\.onnx.*other weights"):
        detector.score(create_embeddings(make_gaussian_features, "second"))


def test_onnx_model_with_four_outputs_has_no_class_probability(feature_onnx_file, make_gaussian_features, tmp_path):
    model = onnx.load(feature_onnx_file)
    del model.graph.output[4:]
    keys = ("classes", "size", "view", "asked_acceptance", "calibration_images")
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props if entry.key in keys})
    onnx.save(model, tmp_path / "previous.onnx")
    features, _ = make_gaussian_features(["ant", "dog"], 3, seed=1)

    detector = relood.load(tmp_path / "previous.onnx")

    expected = relood.load(feature_onnx_file).score(features)
    assert detector.score(features) == [replace(prediction, class_probability=None) for prediction in expected]
    with pytest.raises(UserError, match="`top_k`"):
        detector.score(features, top_k=2)


def test_loaded_onnx_model_changes_acceptance_rate(feature_detector, feature_onnx_file, make_gaussian_features):
    features, _ = make_gaussian_features(["ant"], 40, seed=1)
    detector = relood.load(feature_onnx_file)
    strict_rate = compute_acceptance_rate(detector.accepting(0.5), features)
    assert strict_rate == compute_acceptance_rate(feature_detector.accepting(0.5), features)
    assert strict_rate < compute_acceptance_rate(detector, features)
    assert detector.classes == ["ant", "bee", "cat"]


def test_onnx_model_of_images_rejects_matrix_of_features(directory):
    with pytest.raises(UserError, match=r"\(96, 96\)"):
        relood.load(directory / "detector.onnx").score(np.ones((96, 96), np.float32))


def test_onnx_model_of_embeddings_rejects_image(feature_onnx_file, color_dataset):
    with pytest.raises(UserError, match=r"features\.onnx takes only embeddings"):
        list(relood.score(feature_onnx_file, color_dataset / "test/dog/0.png"))


def test_onnx_model_of_images_rejects_embeddings(directory):
    with pytest.raises(UserError, match=r"detector\.onnx takes only images"):
        list(relood.score(directory / "detector.onnx", {"features": np.ones((2, 32), np.float32)}))


@pytest.mark.parametrize(
    "command",
    [
        "score {onnx} {test} --html {out}",
        "calibrate {onnx} --known {test} --out {out}",
        "fit --from {onnx} --support {test} --out {out}",
        "evaluate --model {onnx} --test {test}",
        "export {onnx} --onnx {out}",
    ],
)
def test_command_that_needs_detector_file_rejects_onnx(directory, color_dataset, tmp_path, run_cli, command):
    paths = {"onnx": directory / "detector.onnx", "test": color_dataset / "test", "out": tmp_path / "output"}
    status, _, stderr = run_cli(*(word.format(**paths) for word in command.split()))
    assert status == 2 and "detector.onnx" in stderr and "pass the detector file" in stderr


def test_function_that_needs_detector_file_rejects_loaded_onnx(feature_onnx_file, make_gaussian_features, tmp_path):
    detector = relood.load(feature_onnx_file)
    embeddings = make_gaussian_features(["ant"], 5)
    for call in (
        lambda: relood.calibrate(detector, embeddings[0]),
        lambda: relood.fit(embeddings, from_=detector),
        lambda: relood.evaluate(detector, test=embeddings),
        lambda: relood.export(detector, tmp_path / "output.onnx"),
    ):
        with pytest.raises(UserError, match=r"features\.onnx.*pass the detector file"):
            call()
