import copy
import shutil

import pytest
import torch

import relood
from relood import UserError
from relood.fingerprints import compute_model_fingerprint
from tests.helpers.networks import CLASS_NAMES, create_small_resnet, round_trip_model


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("timm:test_resnet", r"timm:resnet50:weights\.pt"),
        ("torchvision:resnet18:none.pt", r"none\.pt does not exist"),
        ("facebook/dinov2-small", "hf:ID"),
        (3, "`model`.*int"),
    ],
)
def test_load_model_rejects_invalid_source(source, pattern):
    with pytest.raises(UserError, match=pattern):
        relood.load_model(source)


@pytest.fixture
def named_weights_spec():
    """The name of a model whose file has the class names y, z and x."""
    torch.save({"model": create_small_resnet().state_dict(), "class_to_idx": {"x": 2, "y": 0, "z": 1}}, "w.pt")
    return "timm:test_resnet:w.pt"


def test_load_model_reads_class_names_from_checkpoint(named_weights_spec):
    assert relood.load_model(named_weights_spec).heads.classes == ["y", "z", "x"]


def test_load_model_prefers_classes_argument_to_saved_names(named_weights_spec):
    assert relood.load_model(named_weights_spec, classes=["x", "y", "z"]).heads.classes == ["x", "y", "z"]


def test_load_model_reads_class_names_from_directory(named_weights_spec, color_dataset):
    assert relood.load_model(named_weights_spec, classes=color_dataset / "support").heads.classes == CLASS_NAMES


def test_load_model_rejects_wrong_number_of_class_names(named_weights_spec):
    with pytest.raises(UserError, match=r"has 3 .*`classes` has 2"):
        relood.load_model(named_weights_spec, classes=["ant", "bee"])


def test_load_model_copies_model_before_applying_overrides(make_tiny_model):
    original = make_tiny_model()
    original_mean = original.mean.clone()
    assert relood.load_model(original, mean=0.25).mean.flatten().tolist() == [0.25] * 3
    assert torch.equal(original.mean, original_mean)


def test_load_model_applies_size_to_each_weights_file_in_ensemble():
    for file_name in ("a.pt", "b+c.pt"):
        torch.save(create_small_resnet().state_dict(), file_name)
    ensemble = relood.load_model("timm:test_resnet:a.pt+timm:test_resnet:b+c.pt", size=32)
    first, second = round_trip_model(ensemble).members
    assert first.size == second.size == 32
    assert compute_model_fingerprint(first).encoder != compute_model_fingerprint(second).encoder


def test_load_model_accepts_plus_sign_in_member_path(ensemble_spec, tmp_path):
    checkpoint = ensemble_spec.split("+")[0]
    path_with_plus = shutil.copy(checkpoint, tmp_path / "a+b.ckpt")
    assert relood.load_model(f"{checkpoint}+{path_with_plus}").feature_dims == [96, 96]


def test_load_model_names_unknown_ensemble_member(ensemble_spec):
    with pytest.raises(UserError, match="resnet19"):
        relood.load_model(f"{ensemble_spec}+resnet19")


def test_load_model_leaves_model_in_training_mode(make_tiny_model):
    model = copy.deepcopy(make_tiny_model()).train()
    assert not relood.load_model(model).training
    assert model.training
