"""The gains of the packaged episodic head and of adaptation, on the suite of real images with ResNet-18."""

import pytest

import relood
from relood.data.suite import read_suite


@pytest.fixture(scope="module")
def mean_aurocs(real_data_directory):
    suite = read_suite(real_data_directory / "suite.yaml")
    model = relood.load_model("resnet18.tv_in1k")
    whitened, auto = relood.evaluate(model, suite, ["whitened", "auto"]).means
    (adapted,) = relood.evaluate(model, suite, adapt=True).means
    return {"whitened": whitened.auroc, "auto": auto.auroc, "adapted": adapted.auroc}


@pytest.mark.parametrize(("name", "expected"), [("whitened", 0.840), ("auto", 0.850)])
def test_detector_matches_documented_auroc(mean_aurocs, name, expected):
    assert mean_aurocs[name] == pytest.approx(expected, abs=0.002)


def test_episodic_head_improves_on_whitened(mean_aurocs):
    assert mean_aurocs["auto"] > mean_aurocs["whitened"] + 0.003


def test_adaptation_improves_on_episodic_head(mean_aurocs):
    assert mean_aurocs["adapted"] > mean_aurocs["auto"] + 0.01
