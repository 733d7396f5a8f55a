"""The speed of the detectors against pytorch-ood, and of approximate against exact neighbor search."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from pytorch_ood import detector as peer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets

import relood
from benchmarks import RESNET, format_comparison, measure_interleaved, measure_time
from benchmarks.evaluation import TORCHVISION_TRANSFORM
from relood.data.samples import PackedPaths
from relood.data.transforms import EvaluationTransform
from relood.detectors import Detector, Support, create_detector
from relood.features.extraction import extract_features
from relood.features.feature_set import EncodedDataset
from relood.features.options import ExtractionOptions
from relood.metrics import RankedScores
from relood.models.model import Model
from relood.models.optimization import optimize_for_inference

SUPPORT_COUNT = 50_000
TEST_COUNT = 10_000
CLASS_COUNT = 1000
_LATENT_DIM = 64
_PEER_BATCH_SIZE = 2048


def generate_features(count: int, first_class: int = 0, feature_dim: int = 512) -> tuple[Tensor, Tensor]:
    """Return non-negative features of overlapping classes in a low-dimensional subspace, and their labels."""
    generator = torch.Generator().manual_seed(1)  # with the callers' seed, the noise would repeat the centers
    centers = torch.randn(2 * CLASS_COUNT, _LATENT_DIM, generator=generator)
    mixing = torch.randn(_LATENT_DIM, feature_dim, generator=generator) / _LATENT_DIM**0.5
    labels = torch.arange(count) % CLASS_COUNT
    latents = centers[labels + first_class] + 1.2 * torch.randn(count, _LATENT_DIM)
    return (latents @ mixing).add_(torch.randn(count, feature_dim), alpha=0.3).relu_(), labels


@torch.no_grad()
def benchmark_against_pytorch_ood(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time fitting on 50,000 features of 1,000 classes, and scoring 10,000."""
    torch.manual_seed(0)
    model = relood.load_model(RESNET)
    features, labels = generate_features(SUPPORT_COUNT)
    queries, _ = generate_features(TEST_COUNT)

    def fit_and_score(name: str) -> Tensor:
        return create_detector(name, model).fit(Support(features, labels)).score_all(queries)

    seconds, _ = measure_time(lambda: [model.classifier(batch).shape for batch in queries.split(_PEER_BATCH_SIZE)], 5)
    yield f"the last layer alone: {seconds:.3f} s"
    for name, run_peer in _create_peer_workloads(model.classifier, features, labels, queries).items():
        seconds, _ = measure_time(partial(fit_and_score, name), 2)
        peer_seconds, _ = measure_time(run_peer)
        if peer_seconds < 1:  # short times are noisy
            seconds = min(seconds, measure_time(partial(fit_and_score, name), 3)[0])
            peer_seconds = min(peer_seconds, measure_time(run_peer, 4)[0])
        yield format_comparison(name, seconds, peer_seconds)


def _create_peer_workloads(layer: nn.Linear, z: Tensor, y: Tensor, queries: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Return functions that fit pytorch-ood's detectors to features `z` and labels `y`, and score `queries`."""
    head = nn.Sequential(nn.Flatten(), layer)
    feature_maps = queries[..., None, None]
    weight, bias = layer.weight, layer.bias

    def score(predict: Callable[[Tensor], Tensor], inputs: Tensor = queries, size: int = _PEER_BATCH_SIZE) -> Tensor:
        return torch.cat([predict(batch) for batch in inputs.split(size)])

    def score_logits(detector: peer.MaxLogit) -> Tensor:
        return score(lambda batch: detector.predict_logits(layer(batch)))

    def score_gradnorm() -> Tensor:
        with torch.enable_grad():
            return peer.GradNorm(layer, lambda name: name == "weight").predict(queries)

    return {
        "mahalanobis": lambda: score(peer.Mahalanobis(None).fit_features(z, y).predict_features),
        "rmds": lambda: score(peer.RMD(None).fit_features(z, y).predict_features),
        "knn": lambda: peer.KNN(None).fit_features(F.normalize(z), y).predict_features(F.normalize(queries)),
        "nnguide": lambda: score(peer.NNGuide(None, layer).fit_features(z, y).predict_features),
        "msp": lambda: score_logits(peer.MaxSoftmax(None)),
        "maxlogit": lambda: score_logits(peer.MaxLogit(None)),
        "energy": lambda: score_logits(peer.EnergyBased(None)),
        "gen": lambda: score_logits(peer.GEN(None, M=100)),
        "kl-matching": lambda: score_logits(peer.KLMatching(None).fit_logits(layer(z), y)),
        "gradnorm": score_gradnorm,
        "react": lambda: score(peer.ReAct(None, layer).fit_feature_maps(z, y).predict_feature_maps),
        "scale": lambda: score(peer.SCALE(None, head, 0.85).predict_feature_maps, feature_maps),
        "ash": lambda: score(peer.ASH(None, head, "ash-s", 0.9).predict_feature_maps, feature_maps),
        "dice": lambda: score(peer.DICE(None, weight, bias, 0.7).fit_features(z, y).predict_features, size=8),
        "vim": lambda: score(peer.ViM(None, 256, weight, bias).fit_features(z, y).predict_features),
        "fdbd": lambda: score(peer.fDBD(None, layer).fit_features(z).predict_features),
        "nci": lambda: score(peer.NCI(None, layer, 0.001).fit_features(z).predict_features),
    }


def benchmark_input_perturbation(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time the detectors that perturb the input along a gradient, from files to scores."""
    torch.manual_seed(0)
    model = relood.load_model(RESNET)
    features, labels = generate_features(SUPPORT_COUNT)
    classifier = timm.create_model(RESNET, pretrained=True).eval()
    encoder = timm.create_model(RESNET, pretrained=True, num_classes=0).eval()
    std = model.std.flatten().tolist()
    peer_detectors = {
        "odin": peer.ODIN(classifier, norm_std=std),
        "mahalanobis:eps=0.001": peer.MahalanobisODIN(encoder, 0.001, std).fit_features(features, labels),
    }

    images = datasets.ImageFolder(data_directory / "dtd", TORCHVISION_TRANSFORM)
    indices = np.arange(96)
    loader = DataLoader(Subset(images, indices), batch_size=32)
    paths = PackedPaths(path for path, _ in images.samples)
    transform, options = EvaluationTransform("squash", 224), ExtractionOptions()
    test_features = extract_features(model, paths.take(indices), transform, options)
    dataset = EncodedDataset(model, paths, transform, test_features, options)

    def run_peer(spec: str) -> None:
        for pixels, _ in loader:
            peer_detectors[spec].predict(pixels)

    for spec in peer_detectors:
        detector = create_detector(spec, model).fit(Support(features, labels))
        durations = measure_interleaved(partial(dataset.score, detector, indices), partial(run_peer, spec), rounds=3)
        note = f"({_measure_overhead(detector, model):.0%} over its convolutions alone)"
        yield format_comparison(spec, *(len(indices) / seconds for seconds in durations), "images/s", note)


@torch.no_grad()
def _measure_overhead(detector: Detector, model: Model) -> float:
    """Return the time of `score_pixels` outside convolutions, as a fraction of the time inside them."""
    pixels = torch.randint(256, (8, 224, 224, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    score = partial(detector.score_pixels, optimize_for_inference(model), pixels)
    score()
    with torch.profiler.profile() as profile:
        seconds, _ = measure_time(lambda: [score() for _ in range(5)])
    convolutions = [entry for entry in profile.key_averages() if "convolution" in entry.key]
    return 1e6 * seconds / sum(entry.self_cpu_time_total for entry in convolutions) - 1


def benchmark_approximate_search(data_directory: Path, work_directory: Path) -> Iterator[str]:
    torch.manual_seed(0)
    support = Support(*generate_features(1_000_000))
    queries = torch.cat([generate_features(2000)[0], generate_features(2000, first_class=CLASS_COUNT)[0]])
    is_known = np.arange(4000) < 2000
    exact_seconds = None
    for spec in ("knn", "knn:probes=300", "knn:probes=100"):
        detector = create_detector(spec)
        build_seconds, _ = measure_time(lambda detector=detector: detector.fit(support).score_all(queries[:1]))
        search_seconds, scores = measure_time(partial(detector.score_all, queries))
        exact_seconds = exact_seconds or search_seconds
        note = f"(AUROC {RankedScores(scores, is_known).compute_auroc():.4f}; built in {build_seconds:.0f} s)"
        yield format_comparison(f"{spec} on a million features", search_seconds, exact_seconds, note=note)
