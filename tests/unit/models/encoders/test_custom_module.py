import hashlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relood
from relood import UserError
from relood.fingerprints import compute_model_fingerprint
from relood.models.encoders.traced_graph import TracedGraph
from tests.helpers.networks import (
    CENTERED_INPUTS,
    CENTERED_OVERRIDES,
    CLASS_NAMES,
    PIXELS,
    assert_features_close,
    round_trip_model,
)


class CustomClassifier(nn.Module):
    """A user's module for 32 px images, with a `view` and a final log-softmax."""

    def __init__(self, activation=F.relu):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 8, 8)
        self.norm = nn.BatchNorm2d(4)
        self.out = nn.Linear(64, 3)
        self.activation = activation

    def forward(self, images):
        feature_maps = self.activation(self.norm(self.conv(images)))
        return self.out(feature_maps.view(feature_maps.size(0), -1)).log_softmax(1)


def apply_data_dependent_relu(feature_maps):
    """Branch on the input's values, which torch.export cannot trace."""
    return feature_maps.relu() if feature_maps.max() > 0 else feature_maps


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return CustomClassifier()


@pytest.fixture(scope="module")
def reloaded_detector(module, color_dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("custom") / "detector"
    model = relood.load_model(module, **CENTERED_OVERRIDES, classes=CLASS_NAMES)
    relood.fit(color_dataset / "support", path, model, "msp")
    return relood.load(path)


@pytest.fixture(scope="module")
def expected_log_probabilities(module):
    evaluation_copy = CustomClassifier().eval()
    evaluation_copy.load_state_dict(module.state_dict())
    return evaluation_copy(CENTERED_INPUTS).detach()


def test_loading_leaves_original_module_trainable(module, reloaded_detector):
    assert module.training
    assert module.out.weight.requires_grad


@torch.no_grad()
def test_saved_module_reloads_as_graph_with_same_output(reloaded_detector, expected_log_probabilities):
    model = reloaded_detector.model
    assert isinstance(model.encoder, TracedGraph)
    assert reloaded_detector.classes == CLASS_NAMES
    torch.testing.assert_close(model.classifier(model(PIXELS)).log_softmax(1), expected_log_probabilities)


@pytest.mark.slow
def test_saved_module_exports_to_onnx(reloaded_detector, expected_log_probabilities):
    import onnxruntime

    session = onnxruntime.InferenceSession(relood.export(reloaded_detector, "detector.onnx"))
    scores, labels = session.run(["score", "class"], {"pixels": PIXELS[:1].numpy()})
    assert scores == pytest.approx(reloaded_detector(PIXELS[:1])[0].detach().numpy(), abs=1e-4)
    assert labels == expected_log_probabilities[0].argmax().item()


@pytest.fixture(scope="module")
def equal_weight_modules():
    """Two modules that differ only in their activation."""
    torch.manual_seed(0)
    modules = [CustomClassifier(F.relu).eval(), CustomClassifier(torch.tanh).eval()]
    modules[1].load_state_dict(modules[0].state_dict())
    return modules


@pytest.fixture(scope="module")
def equal_weight_models(equal_weight_modules):
    return [relood.load_model(module, **CENTERED_OVERRIDES, classes=[]) for module in equal_weight_modules]


def test_modules_with_equal_weights_have_different_fingerprints(equal_weight_models):
    first, second = map(compute_model_fingerprint, equal_weight_models)
    assert first.encoder != second.encoder


def test_modules_form_serializable_ensemble(equal_weight_modules, equal_weight_models):
    expected = torch.cat([F.normalize(module(CENTERED_INPUTS)) for module in equal_weight_modules], 1).detach()
    first, second = equal_weight_models
    assert_features_close(round_trip_model(first + second), expected)


def test_untraceable_module_loads_without_output(capfd):
    relood.load_model(CustomClassifier(apply_data_dependent_relu), size=32)
    assert not capfd.readouterr().err


@pytest.fixture(scope="module")
def untraced_model():
    torch.manual_seed(0)
    return relood.load_model(CustomClassifier(apply_data_dependent_relu), size=32)


def test_untraceable_module_scores_in_memory(untraced_model, color_dataset):
    fitted = relood.fit(color_dataset / "support", None, untraced_model, "prototype")
    assert fitted.score(color_dataset / "test/ant")[0].nearest_class == "ant"


def test_untraceable_module_cannot_be_saved(untraced_model, color_dataset):
    with pytest.raises(UserError, match=r"CustomClassifier .*torch\.export"):
        relood.fit(color_dataset / "support", "detector", untraced_model, "prototype")
    assert not Path("detector").exists()


def test_untraceable_module_hash_is_independent_of_wrapper_class_name():
    class FirstPixel(nn.Module):
        def forward(self, images):
            return images[:, :, 0, 0] if images.max() > 0 else -images[:, :, 0, 0]

    features = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))[:, :, 0, 0].contiguous()
    expected = hashlib.sha256(b"_Features(\n  (network): FirstPixel()\n)" + features.numpy().tobytes()).hexdigest()
    assert relood.load_model(FirstPixel(), size=8).encoder_options == {"behaviour": expected}


def test_module_with_wrong_output_shape_is_rejected():
    with pytest.raises(UserError, match=r"\(3, 3, 64\)"):
        relood.load_model(nn.Flatten(2), size=8)


class Pooled(nn.Module):
    """Applies `finish` to a (n, 8, 1, 1) feature map."""

    def __init__(self, finish):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.finish = finish

    def forward(self, images):
        return self.finish(self.layers(images))


@pytest.mark.parametrize(
    "finish",
    [lambda maps: F.dropout(maps, training=True), lambda maps: -maps if torch.rand(()) < 0.2 else maps],
    ids=["dropout", "rare_branch"],
)
def test_random_module_is_rejected(finish):
    torch.manual_seed(0)
    with pytest.raises(UserError, match=r"Pooled .*different features each time"):
        relood.load_model(Pooled(finish), size=32)


@pytest.mark.parametrize(
    ("finish", "pattern"),
    [
        (nn.BatchNorm2d(8, track_running_stats=False), "BatchNorm2d"),
        (lambda maps: maps / maps.max(), "batch dimension"),
        (lambda maps: maps.view(3, 8), "batch of 2"),
    ],
    ids=["batch_norm", "global_maximum", "fixed_batch_size"],
)
def test_batch_dependent_module_is_rejected(finish, pattern):
    torch.manual_seed(0)
    with pytest.raises(UserError, match=f"Pooled .*{pattern}"):
        relood.load_model(Pooled(finish), size=32)


@torch.no_grad()
def test_saved_squeezing_module_encodes_single_image():
    module = Pooled(lambda maps: F.normalize(maps.squeeze(), dim=1))
    model = round_trip_model(relood.load_model(module, **CENTERED_OVERRIDES))
    assert_features_close(model, module(CENTERED_INPUTS)[:1], PIXELS[:1])


@torch.no_grad()
def test_untraceable_squeezing_module_encodes_single_image():
    module = Pooled(lambda maps: apply_data_dependent_relu(maps).squeeze())
    assert_features_close(relood.load_model(module, **CENTERED_OVERRIDES), module(CENTERED_INPUTS)[:1], PIXELS[:1])


@torch.no_grad()
def test_masked_autoencoder_encodes_all_patches(monkeypatch):
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    monkeypatch.setattr("relood.models.encoders.custom_module.trace_module", None)  # tracing takes seconds
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    decoder_sizes = {f"decoder_{key}": value for key, value in sizes.items()}
    module = ViTMAEForPreTraining(ViTMAEConfig(image_size=32, patch_size=8, **sizes, **decoder_sizes)).eval()
    model = relood.load_model(module, **CENTERED_OVERRIDES)
    assert module.config.mask_ratio == 0.75
    module.config.mask_ratio = 0.0
    assert_features_close(model, module.vit(CENTERED_INPUTS).last_hidden_state[:, 0])
