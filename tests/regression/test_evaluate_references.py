"""`relood.evaluate` with a published ResNet-18, against independent implementations."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import relood
from relood.data.transforms import EvaluationTransform
from relood.detectors import Support, create_detector

RESNET = "resnet18.tv_in1k"


@pytest.fixture(scope="module")
def numbered_results(real_data_directory):
    """The results on ImageNet images whose labels are the classifier's output indices, by detector."""
    detectors = ["energy", "react:head=constant", "knn"]
    results = relood.evaluate(RESNET, real_data_directory / "posthoc.yaml", detectors).results
    return {result.detector: result for result in reversed(results)}  # each detector's first task


@pytest.mark.parametrize(
    ("suite_name", "reference_name", "tolerance"),
    [("suite.yaml", "expected.json", 0.002), ("posthoc.yaml", "posthoc-expected.json", 0.003)],
)
def test_evaluate_matches_reference_aurocs(real_data_directory, suite_name, reference_name, tolerance):
    reference = json.loads((real_data_directory / reference_name).read_text())[RESNET]
    expected = {(detector, group): auroc for detector, aurocs in reference.items() for group, auroc in aurocs.items()}
    group_means = relood.evaluate(RESNET, real_data_directory / suite_name, list(reference)).groups
    assert {(mean.detector, mean.group): mean.auroc for mean in group_means} == pytest.approx(expected, abs=tolerance)


def test_evaluate_reports_accuracy_of_trained_classifier(numbered_results):
    assert 0.6 < numbered_results["energy"].accuracy < 0.9
    assert numbered_results["react:head=constant"].accuracy == numbered_results["energy"].accuracy


def test_evaluate_accuracy_is_equal_for_named_and_numbered_classes(numbered_results, real_data_directory, tmp_path):
    paths = [line.split()[0] for line in (real_data_directory / "lists/imagenet_known.txt").read_text().splitlines()]
    wordnet_ids = [path.split("/")[1].split(".")[0] for path in paths]
    lines = [f"{path} {wordnet_id}\n" for path, wordnet_id in zip(paths, wordnet_ids, strict=True)]
    (tmp_path / "named.txt").write_text("".join(lines))
    (tmp_path / "suite.yaml").write_text("{view: crop, tasks: [{support: named.txt, known: named.txt, unknown: dtd}]}")
    (result,) = relood.evaluate(RESNET, tmp_path / "suite.yaml", "energy", data_root=real_data_directory).results
    assert result.accuracy == numbered_results["energy"].accuracy


@pytest.mark.slow
def test_evaluate_odin_on_fused_network_matches_unfused_network(write_class_images, tmp_path):
    support = write_class_images(tmp_path / "support", ["ant"], count=2)
    test = write_class_images(tmp_path / "test", ["ant", "bee"], count=2, seed=1)
    model = relood.load_model(RESNET)
    results = relood.evaluate(model, detector="odin:temperature=1", support=support, test=test)

    transform = EvaluationTransform("squash", 224)
    pixels = torch.stack([transform(Image.open(results.images[index])) for index in results.scores[0].images])
    detector = create_detector("odin:temperature=1", model).fit(Support(torch.ones(1, 512), torch.zeros(1).long()))
    with torch.no_grad():
        expected, features = detector.score_pixels(model, pixels)
        perturbation_effect = (expected - detector(features)).abs().numpy()
    np.testing.assert_array_less(np.abs(results.scores[0].scores - expected.numpy()), 0.02 * perturbation_effect)
