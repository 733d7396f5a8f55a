import dataclasses

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import relood
from relood import UserError
from relood.detectors import DETECTORS

# `mcm` needs a text encoder, and the default subspace of `vim` is too large for the tiny model.
SPECS = [*sorted(DETECTORS.keys() - {"mcm", "vim"}), "vim:dim=4", "react:head=constant"]


@pytest.fixture(scope="module")
def calibrated(make_gaussian_features):
    """A detector whose feature bank has outliers, unlabeled features and calibration features."""
    classes = ["ant", "bee", "cat"]
    features, labels = make_gaussian_features(classes, 20)
    outliers, _ = make_gaussian_features(["wasp"], 2)
    support = np.concatenate([features, outliers]), [*labels, "ant", "ant"]
    fitted = relood.fit(support, unlabelled=make_gaussian_features(classes, 9, seed=1)[0])
    return relood.calibrate(fitted, make_gaussian_features(classes, 10, seed=2)[0])


@pytest.mark.parametrize("spec", SPECS)
def test_loaded_detector_scores_as_evaluate_does(color_dataset, make_tiny_model, tmp_path, spec):
    support, test = color_dataset / "support", color_dataset / "test"
    relood.fit(support, tmp_path / "detector", make_tiny_model(), spec)
    scores = {prediction.path: prediction.score for prediction in relood.load(tmp_path / "detector").score(test)}

    results = relood.evaluate(make_tiny_model(), detector=spec, support=support, test=test)

    (expected,) = results.scores
    actual = [scores[results.images[index]] for index in expected.images]
    assert actual == pytest.approx(expected.scores, rel=2e-3, abs=2e-3)


def test_save_keeps_released_tensor_names(calibrated, tmp_path):
    calibrated.save(tmp_path / "detector")
    tensors = load_file(tmp_path / "detector")
    assert {key: len(tensor) for key, tensor in tensors.items() if key.startswith("memory.")} == {
        "memory.means": 3,
        "memory.sizes": 3,
        "memory.deviations": 60,
        "memory.labels": 60,
        "memory.digests": 60,
        "memory.unlabelled": 27,
        "memory.known": 30 - len(calibrated.strays),
        "memory.strays": 2,
        "memory.stray_labels": 2,
        "memory.stray_digests": 2,
        "memory.signatures": 0,
    }
    assert tensors["rates.rejected"][-1] == 1
    assert tensors["threshold"] in tensors["rates.levels"]


def test_load_restores_feature_bank_calibration_and_metadata(calibrated, tmp_path):
    calibrated.save(tmp_path / "detector")
    loaded = relood.load(tmp_path / "detector")
    assert loaded.metadata == calibrated.metadata
    torch.testing.assert_close(loaded.calibration.state_dict(), calibrated.calibration.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        dataclasses.asdict(loaded.feature_bank), dataclasses.asdict(calibrated.feature_bank), rtol=0, atol=0
    )


def test_saved_file_contains_no_image_path(detector_file, color_dataset):
    assert str(color_dataset).encode() not in detector_file.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        pytest.param('"format": 3', '"format": 9', "format 9", id="newer-format"),
        pytest.param('"auto"', '"this.Detector"', r"this\.Detector.* import", id="unimported-class"),
        pytest.param("{", "", "edited is not a valid detector", id="invalid-json"),
    ],
)
def test_load_rejects_unsupported_header(detector_file, tmp_path, old, new, expected_message):
    with safe_open(detector_file, "pt") as file:
        header = file.metadata()["relood"].replace(old, new)
    save_file(load_file(detector_file), tmp_path / "edited", {"relood": header})
    with pytest.raises(UserError, match=expected_message):
        relood.load(tmp_path / "edited")
