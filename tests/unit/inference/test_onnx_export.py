import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import relood
from relood import UserError
from relood.models.encoders.factory import Encoder
from relood.models.model import Model

pytestmark = pytest.mark.slow

SPECS = ["auto", "knn:k=2", "resend", "rmds", "react:head=constant", "msp", "gen", "ash"]


@pytest.fixture(scope="module")
def model(make_tiny_model):
    """The tiny model's heads on one convolution, since export time grows with the number of operators."""
    heads = make_tiny_model().heads
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 24, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Model(Encoder("convolution", network, feature_dim=24, size=32), heads).eval()


@pytest.fixture(scope="module", params=SPECS)
def exported(request, model, color_dataset, tmp_path_factory):
    """An ONNX file and its session, with the test images' pixels and the torch detector's predictions of them."""
    fitted = relood.fit(color_dataset / "support", model=model, detector=request.param, accept=0.6)
    path = relood.export(fitted, tmp_path_factory.mktemp("onnx") / "detector.onnx")
    predictions = fitted.score(color_dataset / "test")
    pixels = np.stack([np.array(Image.open(prediction.path)).transpose(2, 0, 1) for prediction in predictions])
    return SimpleNamespace(path=path, session=onnxruntime.InferenceSession(path), pixels=pixels, expected=predictions)


def test_export_matches_torch_predictions(exported):
    output_names = ["score", "known", "class", "p_value"]
    scores, is_known, labels, p_values = exported.session.run(output_names, {"pixels": exported.pixels})
    classes = json.loads(exported.session.get_modelmeta().custom_metadata_map["classes"])
    assert scores == pytest.approx([prediction.score for prediction in exported.expected], rel=2e-3, abs=1e-4)
    assert is_known.tolist() == [prediction.known for prediction in exported.expected]
    assert set(is_known.tolist()) == {True, False}
    assert [classes[label] for label in labels] == [prediction.nearest_class for prediction in exported.expected]
    assert p_values == pytest.approx([prediction.p_value for prediction in exported.expected], abs=0.01)


def test_export_appends_class_probabilities(exported):
    names = [output.name for output in exported.session.get_outputs()]
    assert names == ["score", "known", "class", "p_value", "class_probability", "class_probabilities"]
    probabilities, all_probabilities = exported.session.run(names[4:], {"pixels": exported.pixels})
    assert probabilities == pytest.approx([prediction.class_probability for prediction in exported.expected], abs=0.01)
    assert probabilities.tolist() == all_probabilities.max(1).tolist()


def test_export_has_dynamic_batch_size(exported):
    (batch_scores,) = exported.session.run(["score"], {"pixels": exported.pixels})
    (single_score,) = exported.session.run(["score"], {"pixels": exported.pixels[:1]})
    assert single_score == pytest.approx(batch_scores[:1], rel=1e-3, abs=1e-4)


def test_export_omits_source_paths(exported):
    assert b"site-packages" not in exported.path.read_bytes()


def test_export_rejects_perturbing_detector(model, color_dataset, tmp_path):
    fitted = relood.fit(color_dataset / "support", model=model, detector="mahalanobis:eps=0.01")
    with pytest.raises(UserError, match=r"mahalanobis:eps=0\.01.* ONNX"):
        relood.export(fitted, tmp_path / "detector.onnx")
