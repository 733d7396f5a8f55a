import pytest

import relood


@pytest.fixture(scope="session")
def detector_file(color_dataset, make_tiny_model, tmp_path_factory):
    """A saved `auto` detector for the images of ant, bee and cat."""
    path = tmp_path_factory.mktemp("fitted") / "detector"
    relood.fit(color_dataset / "support", path, make_tiny_model())
    return path


@pytest.fixture(scope="session")
def feature_detector(make_gaussian_features):
    """An `auto` detector for the Gaussian features of ant, bee and cat."""
    return relood.fit(make_gaussian_features(["ant", "bee", "cat"], 200))
