"""The detectors against pytorch-ood, autograd and their formulas, on ResNet-18's features of real images."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_ood import detector as pytorch_ood
from scipy.stats import spearmanr
from torch import Tensor, nn

import relood
from relood.data.decoding import read_image
from relood.data.sources import load_image_list
from relood.data.transforms import EvaluationTransform
from relood.detectors import Support, create_detector
from relood.features.extraction import extract_features
from relood.features.options import ExtractionOptions
from relood.metrics import RankedScores
from relood.models.model import Model

TRANSFORM = EvaluationTransform("squash", 64)


@dataclass(frozen=True)
class RealTask:
    """CIFAR-10 as the support set and the known queries, and textures as the unknown queries."""

    model: Model
    features: Tensor
    labels: Tensor
    queries: Tensor
    is_known: np.ndarray
    known_pixels: Tensor

    def fit_detector(self, spec):
        return create_detector(spec, self.model).fit(Support(self.features, self.labels))

    def score_queries(self, spec):
        return self.fit_detector(spec).score_all(self.queries).numpy()


@pytest.fixture(scope="module")
def task(real_data_directory):
    model = relood.load_model("resnet18.tv_in1k").requires_grad_(False)

    def load_images(name, stride):
        images = load_image_list(real_data_directory / name)
        return images.take(np.arange(0, len(images), stride))

    def encode_images(images):
        return extract_features(model, images.paths, TRANSFORM, ExtractionOptions())[:]

    # The 1,000 support images outnumber the 512 feature dimensions, so the empirical covariance has full rank.
    support = load_images("cifar10/train", stride=2)
    known = load_images("cifar10/test", stride=4)
    unknown = load_images("dtd", stride=4)
    return RealTask(
        model,
        features=encode_images(support),
        labels=torch.from_numpy(support.labels),
        queries=torch.cat([encode_images(known), encode_images(unknown)]),
        is_known=np.repeat([True, False], [len(known), len(unknown)]),
        known_pixels=torch.stack([TRANSFORM(read_image(path)[0]) for path in list(known.paths)[::8]]),
    )


def compute_pytorch_ood_scores(spec, task):
    """Compute the scores of pytorch-ood's equivalent of `spec`, for which higher means unknown."""
    layer = task.model.classifier
    features, labels, queries = task.features, task.labels, task.queries
    feature_map_head = nn.Sequential(nn.Flatten(), layer)
    feature_maps = queries[..., None, None]
    match spec:
        case "msp":
            return pytorch_ood.MaxSoftmax(None).predict_logits(layer(queries))
        case "maxlogit":
            return pytorch_ood.MaxLogit(None).predict_logits(layer(queries))
        case "energy":
            return pytorch_ood.EnergyBased(None).predict_logits(layer(queries))
        case "kl-matching":
            return pytorch_ood.KLMatching(None).fit_logits(layer(features), labels).predict_logits(layer(queries))
        case "react":
            return pytorch_ood.ReAct(None, layer).fit_feature_maps(features, labels).predict_feature_maps(queries)
        case "scale":
            return pytorch_ood.SCALE(None, feature_map_head, 0.85).predict_feature_maps(feature_maps)
        case "ash:variant=s" | "ash:variant=b" | "ash:variant=p":
            return pytorch_ood.ASH(None, feature_map_head, f"ash-{spec[-1]}", 0.9).predict_feature_maps(feature_maps)
        case "dice":
            detector = pytorch_ood.DICE(None, layer.weight, layer.bias, 0.7).fit_features(features, labels)
        case "vim":
            detector = pytorch_ood.ViM(None, 256, layer.weight, layer.bias).fit_features(features, labels)
        case "fdbd":
            detector = pytorch_ood.fDBD(None, layer).fit_features(features)
        case "nci":
            detector = pytorch_ood.NCI(None, layer, 0.001).fit_features(features)
        case "nnguide":
            detector = pytorch_ood.NNGuide(None, layer).fit_features(features, labels)
        case "knn:k=5":
            detector = pytorch_ood.KNN(None, k=5).fit_features(F.normalize(features), labels)
            queries = F.normalize(queries)
        case "mahalanobis:shrinkage=0":
            detector = pytorch_ood.Mahalanobis(None).fit_features(features, labels)
        case "rmds:shrinkage=0":
            detector = pytorch_ood.RMD(None).fit_features(features, labels)
    return detector.predict_features(queries)


@pytest.mark.parametrize(
    "spec",
    [
        "msp",
        "maxlogit",
        "energy",
        "kl-matching",
        "react",
        "scale",
        "ash:variant=s",
        "ash:variant=b",
        "ash:variant=p",
        "dice",
        "vim",
        "fdbd",
        "nci",
        "nnguide",
        "knn:k=5",
        "mahalanobis:shrinkage=0",
        "rmds:shrinkage=0",
    ],
)
def test_detector_ranking_matches_pytorch_ood(task, spec):
    assert spearmanr(task.score_queries(spec), -compute_pytorch_ood_scores(spec, task)).statistic > 0.9999


def score_pixels_in_inference_mode(task, spec):
    """Return the scores of `known_pixels` with the input perturbation, and without it."""
    detector = task.fit_detector(spec)
    with torch.inference_mode():
        perturbed_scores, features = detector.score_pixels(task.model, task.known_pixels.clone())
        return perturbed_scores.numpy(), detector(features).numpy()


def test_odin_matches_pytorch_ood_in_inference_mode(task):
    model = task.model
    reference = pytorch_ood.ODIN(nn.Sequential(model.encoder, model.classifier), norm_std=model.std.flatten().tolist())
    expected = -reference.predict(model.normalize_pixels(task.known_pixels)).numpy()
    scores, unperturbed_scores = score_pixels_in_inference_mode(task, "odin")
    assert np.corrcoef(scores, expected)[0, 1] > 0.9999
    assert (scores > unperturbed_scores).all()
    assert scores - unperturbed_scores == pytest.approx(expected - unperturbed_scores, rel=0.01)


def test_perturbed_mahalanobis_matches_pytorch_ood_in_inference_mode(task):
    model = task.model
    reference = pytorch_ood.MahalanobisODIN(model.encoder, 0.001, model.std.flatten().tolist())
    expected = -reference.fit_features(task.features, task.labels).predict(model.normalize_pixels(task.known_pixels))
    scores, unperturbed_scores = score_pixels_in_inference_mode(task, "mahalanobis:shrinkage=0,eps=0.001")
    assert np.corrcoef(scores, expected)[0, 1] > 0.9999
    assert (scores > unperturbed_scores).all()


def test_gen_matches_formula_of_paper(task):
    probabilities = task.model.classifier(task.queries).double().softmax(1).topk(100).values
    expected = -((probabilities * (1 - probabilities)) ** 0.1).sum(1)
    assert task.score_queries("gen") == pytest.approx(expected.numpy(), rel=1e-3)


def test_gen_ranking_matches_pytorch_ood_where_no_probability_is_clamped(task):
    logits = task.model.classifier(task.queries).double()
    is_unclamped = logits.softmax(1).topk(100).values[:, -1] > 1e-7
    expected = -pytorch_ood.GEN(None, M=100).predict_logits(logits[is_unclamped])
    assert spearmanr(task.score_queries("gen")[is_unclamped], expected).statistic > 0.9999


def test_gradnorm_matches_autograd(task):
    layer = copy.deepcopy(task.model.classifier).requires_grad_()
    expected = []
    for query in task.queries[::25]:
        (gradient,) = torch.autograd.grad(-layer(query).log_softmax(0).sum(), layer.weight)
        expected.append(gradient.abs().sum().item())
    assert task.score_queries("gradnorm")[::25] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["energy", "react", "maxlogit", "vim"])
def test_constant_head_auroc_does_not_depend_on_alpha(task, name):
    specs = [f"{name}:head=constant,alpha={alpha}" for alpha in (1e-6, 0.01, 1, 100)]
    aurocs = [RankedScores(task.score_queries(spec), task.is_known).compute_auroc() for spec in specs]
    assert aurocs == pytest.approx([aurocs[0]] * len(specs), abs=1e-5)


def test_constant_head_energy_is_affine_in_feature_sum(task):
    expected = 0.01 * task.queries.double().sum(1) + np.log(1000)
    assert task.score_queries("energy:head=constant") == pytest.approx(expected.numpy())


def test_constant_head_predicts_classes_with_trained_layer(task):
    predicted_classes = task.fit_detector("react:head=constant").predict_classes(task.queries)
    assert torch.equal(predicted_classes, task.model.classifier(task.queries).argmax(1))


@pytest.fixture(scope="module")
def constant_layer_task(task):
    model = copy.deepcopy(task.model)
    nn.init.constant_(model.classifier.weight, 0.01)
    nn.init.zeros_(model.classifier.bias)
    return replace(task, model=model)


@pytest.mark.parametrize("name", ["energy", "scale", "ash", "dice", "nci", "nnguide", "react"])
def test_constant_head_equals_detector_on_constant_layer(task, constant_layer_task, name):
    expected = constant_layer_task.score_queries(name)
    assert task.score_queries(f"{name}:head=constant") == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", ["msp", "knn", "vim"])
def test_clip_option_equals_detector_on_clipped_features(task, name):
    ceiling = float(np.percentile(task.features, 95))
    clipped_task = replace(task, features=task.features.clamp(max=ceiling), queries=task.queries.clamp(max=ceiling))
    assert task.score_queries(f"{name}:clip=95") == pytest.approx(clipped_task.score_queries(name), rel=1e-4, abs=1e-4)
