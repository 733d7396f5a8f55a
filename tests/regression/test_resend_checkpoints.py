"""Checkpoints in the layout of ReSeND's reference code, compared with that code's outputs."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

import relood
from relood import UserError
from relood.files import read_yaml
from relood.metrics import compute_class_separation
from relood.models.checkpoints.converters import convert_state_dict
from tests.helpers.networks import add_prefix


@pytest.fixture(scope="module")
def reference_directory(real_data_directory):
    return real_data_directory / "authors-format"


@pytest.fixture(scope="module")
def reference_metrics(reference_directory):
    return json.loads((reference_directory / "expected.json").read_text())


@pytest.fixture(scope="module")
def reference_pairs(reference_directory):
    """The features of 64 pairs, their labels, and the reference code's outputs and embeddings."""
    return load_file(reference_directory / "pairs.safetensors")


@pytest.fixture(scope="module")
def state_dicts(reference_directory):
    """The state dicts of the reference code's two submodules, by name."""
    resnet = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    headless = {key: tensor for key, tensor in resnet.items() if not key.startswith("fc.")}
    return {
        "feature_extractor": headless | add_prefix("model_resnet.", resnet),
        "cls_rel": load_file(reference_directory / "cls_rel.safetensors"),
    }


def flatten_state_dicts(state_dicts):
    return {f"{name}.{key}": tensor for name, state_dict in state_dicts.items() for key, tensor in state_dict.items()}


@pytest.fixture(scope="module")
def converted_outputs(state_dicts, reference_pairs, tmp_path_factory):
    """The scores and the embeddings of the head that `load_model` reads from resend.pth."""
    path = tmp_path_factory.mktemp("resend") / "resend.pth"
    torch.save(flatten_state_dicts(state_dicts), path)
    features = torch.cat([reference_pairs["left"], reference_pairs["right"]])
    with torch.no_grad():
        return relood.load_model(path).relation(features, torch.arange(128).view(2, 64).T)


def test_converted_head_matches_reference_outputs(converted_outputs, reference_pairs):
    scores, embeddings = converted_outputs
    torch.testing.assert_close(scores, -reference_pairs["output"], atol=1e-4, rtol=0)
    torch.testing.assert_close(embeddings, reference_pairs["embedding"], atol=1e-4, rtol=0)


def test_converted_head_matches_reference_r2(converted_outputs, reference_pairs, reference_metrics):
    _, embeddings = converted_outputs
    r2 = compute_class_separation([(embeddings, reference_pairs["same"])], 2)
    assert r2 == pytest.approx(reference_metrics["r2"], abs=1e-5)


@pytest.fixture
def pickle_directory(state_dicts, tmp_path):
    """A directory with feature_extractor.pkl and cls_rel.pkl."""
    for name, state_dict in state_dicts.items():
        torch.save(state_dict, tmp_path / f"{name}.pkl")
    return tmp_path


def test_load_model_reads_both_files_of_directory(pickle_directory, state_dicts):
    model = relood.load_model(pickle_directory)
    assert torch.equal(model.encoder.conv1.weight, state_dicts["feature_extractor"]["conv1.weight"])
    assert torch.equal(model.relation.proj.weight, state_dicts["cls_rel"]["proj.weight"])


@pytest.mark.release
def test_converted_directory_matches_reference_aurocs(real_data_directory, pickle_directory, reference_metrics):
    expected = {name: metrics["auroc"] for name, metrics in reference_metrics["tasks"].items()}
    tasks = [task for task in read_yaml(real_data_directory / "suite.yaml")["tasks"] if task["name"] in expected]
    suite_path = pickle_directory / "suite.yaml"
    suite_path.write_text(json.dumps({"tasks": tasks}))
    results = relood.evaluate(pickle_directory, suite_path, "resend", data_root=real_data_directory).results
    assert {result.task: result.auroc for result in results} == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("prefix", "output_count", "bias"), [("head.", 1, True), ("head.0.", 1, False), ("head.", 2, True)]
)
def test_single_layer_head_is_negated_only_with_one_output(state_dicts, prefix, output_count, bias):
    torch.manual_seed(0)
    layer = nn.Linear(48, output_count, bias)
    transformer = {key: tensor for key, tensor in state_dicts["cls_rel"].items() if not key.startswith("head.")}
    state_dict = flatten_state_dicts(state_dicts | {"cls_rel": transformer | layer.state_dict(prefix=prefix)})
    head = convert_state_dict(state_dict, "resend.pth").relation
    scores, class_tokens = head(torch.rand(2, 512), torch.tensor([[0, 1]]))
    torch.testing.assert_close(scores, layer(class_tokens) if output_count == 2 else -layer(class_tokens)[:, 0])


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("cls_rel.norm.bias", r"norm\.bias"),
        ("cls_rel.proj.weight", r"proj\.weight"),
        ("cls_rel.head.2.weight", r"cls_rel\.head"),
        ("feature_extractor.layer2.0.bn1.weight", r"layer2\.0\.bn1\.weight"),
    ],
)
def test_converter_rejects_missing_key(state_dicts, key, pattern):
    state_dict = flatten_state_dicts(state_dicts)
    del state_dict[key]
    with pytest.raises(UserError, match=rf"resend\.pth .*missing .*{pattern}"):
        convert_state_dict(state_dict, "resend.pth")


@pytest.mark.parametrize("key", ["cls_rel.extra", "feature_extractor.model_resnet.extra"])
def test_converter_rejects_unexpected_key(state_dicts, key):
    with pytest.raises(UserError, match=r"resend\.pth .*\.extra"):
        convert_state_dict(flatten_state_dicts(state_dicts) | {key: torch.zeros(1)}, "resend.pth")
