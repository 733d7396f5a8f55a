from unittest import mock

import pytest

import relood
from relood.errors import UserError
from relood.features import options
from relood.features.options import ExtractionOptions, resolve_precision


@pytest.fixture(scope="module")
def default_model():
    return relood.load_model()


@pytest.fixture
def native_bfloat16():
    with mock.patch.object(options, "has_fast_bfloat16", return_value=True) as has_fast_bfloat16:
        yield has_fast_bfloat16


@pytest.mark.parametrize(("name", "value"), [("devices", 0), ("batch_size", 0), ("workers", -1)])
def test_extraction_options_reject_out_of_range_value(name, value):
    with pytest.raises(UserError, match=f"`{name}`.*got {value}"):
        ExtractionOptions(**{name: value})


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "expected"), [("auto", "bfloat16"), ("float32", "float32")])
def test_resolve_precision_selects_bfloat16_for_default_model(native_bfloat16, default_model, precision, expected):
    assert resolve_precision(default_model, precision) == expected


@pytest.mark.slow
def test_resolve_precision_selects_float32_for_other_model(native_bfloat16, default_model):
    assert resolve_precision(default_model.members[0], "auto") == "float32"


@pytest.mark.slow
def test_resolve_precision_selects_float32_for_modified_weights(native_bfloat16, default_model, monkeypatch):
    monkeypatch.setattr(default_model.members[2], "has_published_weights", False)
    assert resolve_precision(default_model, "auto") == "float32"


@pytest.mark.slow
def test_resolve_precision_selects_float32_without_native_bfloat16(native_bfloat16, default_model):
    native_bfloat16.return_value = False
    assert resolve_precision(default_model, "auto") == "float32"


@pytest.fixture
def tiny_default_model(native_bfloat16, ensemble_spec, monkeypatch):
    """A small ensemble that `resolve_precision` treats as the default model."""
    model = relood.load_model(ensemble_spec)
    for member in model.members:
        member.has_published_weights = True
    monkeypatch.setattr(options, "DEFAULT_MODEL", model.encoder_name)
    monkeypatch.setattr(options, "_BFLOAT16_IMAGE_SIZE", model.size)
    return model


@pytest.fixture(scope="module")
def image_sets(write_class_images, tmp_path_factory):
    return {
        "support": write_class_images(tmp_path_factory.mktemp("support"), ["ant"], count=2),
        "test": write_class_images(tmp_path_factory.mktemp("test"), ["ant", "cat"], count=1, seed=1),
    }


@pytest.mark.parametrize(("detector", "expected"), [("whitened", "bfloat16"), ("knn", "float32")])
def test_fit_uses_bfloat16_only_if_detector_supports_it(tiny_default_model, image_sets, detector, expected):
    assert relood.fit(image_sets["support"], model=tiny_default_model, detector=detector).precision == expected


@pytest.mark.parametrize(("detector", "expected"), [("whitened", "bfloat16"), ("knn", "float32")])
def test_evaluate_uses_bfloat16_only_if_all_detectors_support_it(tiny_default_model, image_sets, detector, expected):
    results = relood.evaluate(tiny_default_model, detector=["auto", detector], **image_sets)
    assert [record["precision"] for record in results.models.values()] == [expected]
