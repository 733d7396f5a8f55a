"""Reuse, invalidation and eviction of cached features."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import relood
from relood.data import datasets
from relood.data.sources import load_image_list
from relood.data.transforms import EvaluationTransform
from relood.features import feature_set
from relood.features.extraction import extract_features
from relood.features.options import ExtractionOptions
from tests.helpers.evaluation import TINY_TRANSFORM, compute_reference_features, copy_image_sets, record_decoded_paths


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def image_sets(color_dataset, tmp_path):
    return copy_image_sets(color_dataset, tmp_path)


@pytest.fixture
def paths(image_sets):
    return load_image_list(image_sets["test"]).paths


@pytest.fixture
def decoded_paths(monkeypatch):
    return record_decoded_paths(monkeypatch)


@pytest.fixture
def model(make_tiny_model):
    return make_tiny_model()


def get_features(model, paths, transform=TINY_TRANSFORM, **options):
    return extract_features(model, paths, transform, ExtractionOptions(**options))


def assert_features_are_current(model, paths, transform=TINY_TRANSFORM):
    expected = compute_reference_features(model, paths, transform)
    torch.testing.assert_close(get_features(model, paths, transform)[:], expected, atol=1e-5, rtol=1e-4)


def test_evaluate_decodes_each_image_once(image_sets, make_tiny_model, decoded_paths):
    first = relood.evaluate(make_tiny_model(), detector=["knn", "energy", "resend", "auto"], **image_sets)
    assert len(decoded_paths) == len(set(decoded_paths)) == 60
    second = relood.evaluate(make_tiny_model(), detector="knn", **image_sets)
    assert len(decoded_paths) == 60
    assert second.results[0] == first.results[0]


def test_evaluate_decodes_only_test_images_again_for_odin(image_sets, model, paths, decoded_paths):
    relood.evaluate(model, detector="knn", **image_sets)
    decoded_paths.clear()
    relood.evaluate(model, detector="odin", **image_sets)
    assert sorted(decoded_paths) == sorted(paths)


def test_evaluate_rejects_nan_features_without_caching(image_sets, model, cache_directory):
    model.encoder.bn1.running_var.fill_(torch.nan)
    with pytest.raises(relood.UserError, match="NaN"):
        relood.evaluate(model, **image_sets)
    assert list(cache_directory.rglob("*.npy")) == []


def test_cache_misses_for_other_precision(model, paths):
    get_features(model, paths, precision="bfloat16")
    assert_features_are_current(model, paths)


def test_cache_misses_for_replaced_image_with_same_mtime(model, paths):
    get_features(model, paths)
    previous_stat = Path(paths[0]).stat()
    shutil.copyfile(paths[20], paths[0])
    os.utime(paths[0], ns=(previous_stat.st_atime_ns, previous_stat.st_mtime_ns))
    assert_features_are_current(model, paths)


def test_cache_misses_for_other_resize_mode(model, paths):
    get_features(model, paths)
    assert_features_are_current(model, paths, EvaluationTransform("crop", 32))


@pytest.mark.parametrize(("buffer_name", "offset"), [("encoder.bn1.running_mean", 0.5), ("mean", 0.2)])
def test_cache_misses_for_modified_buffer(model, paths, buffer_name, offset):
    get_features(model, paths)
    model.get_buffer(buffer_name).add_(offset)
    assert_features_are_current(model, paths)


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: content[:-40], id="truncated"),
        pytest.param(lambda content: content[:-1] + bytes([content[-1] ^ 1]), id="flipped-bit"),
        pytest.param(lambda content: b"", id="empty"),
    ],
)
def test_cache_rebuilds_corrupt_shard(model, paths, cache_directory, corrupt):
    expected = get_features(model, paths)[:]
    (shard,) = cache_directory.rglob("*.npy")
    shard.write_bytes(corrupt(shard.read_bytes()))
    assert torch.equal(get_features(model, paths)[:], expected)


def test_cache_keeps_features_of_interrupted_extraction(model, paths, decoded_paths, monkeypatch):
    read_image = datasets.read_image

    def read_or_interrupt(path, *arguments):
        if path == paths[20]:
            raise KeyboardInterrupt
        return read_image(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(datasets, "read_image", read_or_interrupt)
        get_features(model, paths, batch_size=10)
    get_features(model, paths)
    assert decoded_paths == list(paths)


def test_cache_reads_across_shards_without_loading_them(model, paths, cache_directory, monkeypatch):
    get_features(model, paths.take(np.arange(20)))
    in_memory = get_features(model, paths)
    assert len(list(cache_directory.rglob("*.npy"))) == 2
    monkeypatch.setattr(feature_set, "_MAX_IN_MEMORY_BYTES", 0)
    indices = np.array([29, 0, 21, 3, 3])
    assert torch.equal(get_features(model, paths)[indices], in_memory[indices])


def test_cache_evicts_least_recently_used_entry(make_tiny_model, paths, decoded_paths, cache_directory, monkeypatch):
    models = [make_tiny_model(seed) for seed in range(3)]

    def is_cache_hit(model_index):
        decoded_paths.clear()
        get_features(models[model_index], paths)
        return not decoded_paths

    get_features(models[0], paths)
    (shard,) = cache_directory.rglob("*.npy")
    monkeypatch.setenv("RELOOD_CACHE_GB", str(2.5 * shard.stat().st_size / 1e9))
    assert [is_cache_hit(index) for index in (1, 0, 2, 0, 2, 1)] == [False, True, False, True, True, False]


def test_cache_evicts_all_but_entries_in_use(make_tiny_model, paths, cache_directory, monkeypatch):
    get_features(make_tiny_model(0), paths)
    monkeypatch.setenv("RELOOD_CACHE_GB", "0")
    monkeypatch.setattr(feature_set, "_MAX_IN_MEMORY_BYTES", 0)
    features_in_use = [get_features(make_tiny_model(seed), paths) for seed in (1, 2)]
    assert [len(features[:]) for features in features_in_use] == [30, 30]
    assert len(list(cache_directory.rglob("*.npy"))) == 2


def test_cache_command_lists_and_clears_only_own_files(image_sets, model, cache_directory, run_cli):
    relood.evaluate(model, **image_sets)
    features_directory = cache_directory / "features"
    (store_directory,) = features_directory.iterdir()
    user_files = {
        features_directory / "user/a.npy",
        features_directory / ("0" * 32) / "about.json",
        store_directory / "user.npy",
    }
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    relood.evaluate(model, **image_sets)

    assert "test_resnet" in run_cli("cache")[1]
    assert run_cli("cache", "clear")[0] == 0
    assert {path for path in cache_directory.rglob("*") if path.is_file()} == user_files
