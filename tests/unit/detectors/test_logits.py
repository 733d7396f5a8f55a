import pytest
import torch

from relood.detectors import create_detector
from relood.models.model import HeadsConfig
from tests.helpers.feature_clusters import TINY_MODEL_FEATURE_DIM, make_anisotropic_task


@pytest.fixture(scope="module")
def model(make_tiny_model):
    return make_tiny_model()


def compute_max_softmax(model, features, temperature):
    return (model.classifier(features).double() / temperature).softmax(1).amax(1).detach()


def test_msp_does_not_saturate_at_large_logits(make_tiny_model):
    model = make_tiny_model(heads=HeadsConfig(classes=["a", "b"]))
    model.classifier.load_state_dict({"weight": torch.eye(2, TINY_MODEL_FEATURE_DIM), "bias": torch.zeros(2)})
    logit_differences = torch.tensor([0.0, 20, 21, 22])
    features = logit_differences[:, None] * torch.eye(1, TINY_MODEL_FEATURE_DIM)
    scores = create_detector("msp", model).score_all(features)
    torch.testing.assert_close(1 - scores, torch.sigmoid(-logit_differences.double()), rtol=1e-4, atol=0)


def test_odin_scores_features_by_softmax_at_temperature_1000(model):
    task = make_anisotropic_task(feature_dim=TINY_MODEL_FEATURE_DIM)
    expected = compute_max_softmax(model, task.queries, temperature=1000)
    # Every score is close to the uniform probability, so compare the differences from it.
    uniform = 1 / model.classifier.out_features
    torch.testing.assert_close(task.score_queries("odin", model) - uniform, expected - uniform, rtol=1e-4, atol=0)


def test_odin_scores_pixels_after_gradient_sign_step(model):
    pixels = torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs = model.normalize_pixels(pixels).requires_grad_()
    log_probabilities = (model.classifier(model.encoder(inputs)) / 1000).log_softmax(1)
    (gradient,) = torch.autograd.grad(log_probabilities.amax(1).sum(), inputs)
    perturbed_inputs = inputs + 0.0014 * gradient.sign() / model.std
    unperturbed = compute_max_softmax(model, model.encoder(inputs), temperature=1000)
    expected = compute_max_softmax(model, model.encoder(perturbed_inputs), temperature=1000)

    with torch.no_grad():
        scores, _ = create_detector("odin", model).score_pixels(model, pixels)

    assert (expected > unperturbed).all()
    torch.testing.assert_close(scores - unperturbed, expected - unperturbed, rtol=0.02, atol=0)
