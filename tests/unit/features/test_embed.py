import numpy as np
import pytest

import relood
from relood import UserError
from tests.helpers.synthetic_images import GRAY_GRADIENT, write_samples


@pytest.fixture(autouse=True)
def working_directory(color_dataset, monkeypatch):
    monkeypatch.chdir(color_dataset)


@pytest.fixture(scope="module")
def model(make_tiny_model):
    return make_tiny_model()


def test_embed_does_not_overwrite_foreign_npz(model, tmp_path):
    np.savez(tmp_path / "foreign.npz", features=np.ones((2, 2)))
    with pytest.raises(UserError, match=r"foreign\.npz exists"):
        relood.embed("test", tmp_path / "foreign.npz", model)
    assert np.load(tmp_path / "foreign.npz")["features"].shape == (2, 2)


def test_embed_overwrites_previous_output(model, tmp_path):
    relood.embed("test", tmp_path / "out.npz", model)
    relood.embed("test/bee/0.png", tmp_path / "out.npz", model)
    assert np.load(tmp_path / "out.npz")["features"].shape == (1, model.feature_dim)


def test_embed_stores_relative_paths(model, tmp_path):
    relood.embed(["test/bee/0.png", "support"], tmp_path / "out.npz", model)
    assert np.load(tmp_path / "out.npz")["paths"][:2].tolist() == ["test/bee/0.png", "support/ant/0.png"]


def test_embed_stores_labels_only_if_all_images_have_one(model, tmp_path):
    relood.embed("support", tmp_path / "labeled.npz", model)
    relood.embed(["test/bee/0.png", "support"], tmp_path / "mixed.npz", model)
    assert np.load(tmp_path / "labeled.npz")["labels"].tolist() == ["ant"] * 10 + ["bee"] * 10 + ["cat"] * 10
    assert "labels" not in np.load(tmp_path / "mixed.npz")


def test_embed_rejects_output_without_npz_suffix(model, tmp_path):
    with pytest.raises(UserError, match=r"`out`.*\.npz.*features\.bin"):
        relood.embed("test", tmp_path / "features.bin", model)


def test_embed_gives_thermal_images_the_features_of_their_twins(model, tmp_path):
    twins = [GRAY_GRADIENT // 2, GRAY_GRADIENT]
    expected = relood.embed(write_samples(tmp_path / "twins", twins), model=model)["features"]
    paths = write_samples(tmp_path / "thermal", [twin + np.uint16(29300) for twin in twins])
    relood.embed(paths[0], model=model)  # caches the features of another window
    np.testing.assert_allclose(relood.embed(paths, model=model)["features"], expected, atol=1e-5)
    alone = relood.embed(paths[0], model=model, intensity_window=(29300, 29555))
    np.testing.assert_allclose(alone["features"], expected[:1], atol=1e-5)


def test_embed_rejects_embeddings_of_different_windows(model, tmp_path):
    paths = write_samples(tmp_path, [GRAY_GRADIENT + np.uint16(offset) for offset in (29300, 29400)])
    embeddings = [relood.embed(path, model=model) for path in paths]
    with pytest.raises(UserError, match=r"29400 to 29655.*29300 to 29555"):
        relood.embed(embeddings, model=model)


@pytest.mark.parametrize("window", [(1, 1), (0, np.inf), (np.nan, 1), (1,), 5])
def test_embed_rejects_invalid_intensity_window(model, window):
    with pytest.raises(UserError, match="intensity_window"):
        relood.embed("test", model=model, intensity_window=window)
