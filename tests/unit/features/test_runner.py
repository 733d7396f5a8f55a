"""Encoders that OpenVINO compiles. The tests share one cache, so that each encoder is compiled once."""

import copy
import logging
import shutil
import sys
from unittest import mock

import pytest
import timm
import torch
from PIL import Image

import relood
from relood.data.samples import PackedPaths
from relood.data.transforms import EvaluationTransform
from relood.features import openvino_backend, options, runner
from relood.features.cache import clear_cache, list_cache_entries
from relood.features.options import ExtractionOptions
from relood.features.runner import EncoderRunner
from relood.files.paths import get_cache_directory
from relood.models.encoders.factory import create_encoder
from relood.models.model import HeadsConfig, Model
from relood.models.optimization import optimize_for_inference
from relood.utils.device import has_fast_bfloat16

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def create_transformer(**timm_options):
    torch.manual_seed(0)
    encoder = create_encoder("test_vit", pretrained=False, size=32)
    encoder.network = timm.create_model("test_vit", img_size=32, num_classes=0, depth=2, **timm_options)
    return Model(encoder, HeadsConfig()).eval()


def encode_with_runner_and_torch(model, paths, precision="bfloat16", size=None):
    """Return the runner's features of the readable `paths`, and those of the unmodified model in float32."""
    size = size or model.size
    transform = EvaluationTransform("squash", size)
    batches = list(
        ExtractionOptions(batch_size=2, workers=0).load_batches(PackedPaths(map(str, paths)), transform, CPU)
    )
    results = list(EncoderRunner(model, size, precision, CPU).encode_batches(batches, len(paths)))
    with torch.no_grad():
        actual = torch.cat([model.project_encoder_outputs(outputs) for _, outputs in results if outputs])
        return actual, model(torch.cat([batch.pixels for batch in batches]))


def list_cached_precisions(encoder_name):
    entries = [entry.metadata for entry in list_cache_entries()]
    return sorted(metadata["precision"] for metadata in entries if metadata["model"] == encoder_name)


def get_scores(detector, images):
    return [prediction.score for prediction in detector.score(images)]


@pytest.fixture(scope="module", autouse=True)
def forced_compilation(tmp_path_factory):
    """Compile for any workload. On a CPU without native bfloat16, OpenVINO substitutes float32."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (openvino_backend, options):
            patch.setattr(module, "has_fast_bfloat16", lambda device_type: True)
        if not has_fast_bfloat16("cpu"):
            patch.setitem(openvino_backend._OPENVINO_PRECISIONS, "bfloat16", "f32")
        for name in ("_MIN_WORKLOAD_TO_LOAD", "_MIN_WORKLOAD_TO_COMPILE"):
            patch.setattr(runner, name, {"float32": 0, "bfloat16": 0})
        patch.setenv("RELOOD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def runner_log(caplog):
    caplog.set_level(logging.INFO, logger=runner.__name__)
    return caplog


@pytest.fixture(scope="module")
def image_paths(color_dataset):
    """Five images, and between them enough missing files to leave one batch empty."""
    paths = sorted(color_dataset.glob("test/*/0.png"))
    return paths[:2] + [color_dataset / "missing.png"] * 3 + paths[2:]


@pytest.fixture(scope="module")
def ensemble(ensemble_spec):
    """A 32 px transformer and a 48 px ResNet."""
    return create_transformer() + relood.load_model(ensemble_spec).members[1]


@pytest.fixture(scope="module")
def ensemble_features(ensemble, image_paths):
    """The result of the first run, which compiles both encoders in bfloat16."""
    with mock.patch.object(runner.log, "info") as log_info:
        features = encode_with_runner_and_torch(ensemble, image_paths)
    assert [call.args[0].split()[0] for call in log_info.call_args_list] == ["Compiling"] * 2
    return features


@pytest.fixture
def copied_cache(ensemble_features, tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOD_CACHE", str(shutil.copytree(get_cache_directory(), tmp_path / "cache")))


@pytest.mark.parametrize("timm_options", [{}, {"global_pool": "avg"}, {"reg_tokens": 2, "init_values": 0.5}], ids=str)
def test_optimized_transformer_matches_original(timm_options):
    model = create_transformer(**timm_options)
    pixels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(optimize_for_inference(model)(pixels), model(pixels), atol=1e-5, rtol=1e-4)


def test_compiled_encoders_match_torch_in_input_order(ensemble_features):
    actual, expected = ensemble_features
    assert torch.cdist(actual, expected).argmin(1).tolist() == list(range(5))
    assert torch.cosine_similarity(actual, expected).min() > 0.999


def test_compilation_disables_openvino_telemetry(ensemble_features):
    assert sys.modules["openvino_telemetry"] is None


def test_runner_loads_compiled_encoders_from_cache(ensemble, ensemble_features, image_paths, runner_log):
    actual, _ = encode_with_runner_and_torch(ensemble, image_paths)
    assert torch.equal(actual, ensemble_features[0])
    assert not runner_log.messages


def test_runner_recompiles_corrupt_encoder(ensemble, ensemble_features, image_paths, copied_cache, runner_log):
    (entry,) = (
        entry
        for entry in list_cache_entries()
        if (entry.metadata["model"], entry.metadata["precision"]) == ("test_vit", "bfloat16")
    )
    (shard_path,) = entry.directory.glob("*.npy")
    shard_path.write_bytes(shard_path.read_bytes()[:-8] + b"corrupt!")
    actual, _ = encode_with_runner_and_torch(ensemble, image_paths)
    assert torch.equal(actual, ensemble_features[0])
    assert runner_log.text.count("Compiling") == 1


def test_clear_cache_deletes_compiled_encoders(copied_cache):
    byte_count = sum(path.stat().st_size for path in get_cache_directory().rglob("*.npy"))
    assert clear_cache() == byte_count > 0
    assert not list_cache_entries()


def test_runner_compiles_float32_separately_from_bfloat16(ensemble_features, image_paths):
    actual, expected = encode_with_runner_and_torch(create_transformer(), image_paths, "float32")
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert list_cached_precisions("test_vit") == ["bfloat16", "float32"]


@pytest.mark.parametrize("size", [32, 64])
def test_runner_keeps_input_size_of_single_encoder(make_tiny_model, image_paths, size):
    actual, expected = encode_with_runner_and_torch(make_tiny_model(), image_paths, "float32", size)
    torch.testing.assert_close(actual, expected)


def test_runner_falls_back_to_torch_when_compilation_fails(image_paths, runner_log, tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path))
    model = create_transformer()
    # torch.export cannot trace data-dependent control flow.
    model.encoder.register_forward_hook(lambda module, inputs, output: output if output.isfinite().all() else None)
    actual, expected = encode_with_runner_and_torch(model, image_paths)
    assert torch.cosine_similarity(actual, expected).min() > 0.999
    assert "test_vit runs in torch" in runner_log.text


@pytest.fixture(scope="module")
def detector_paths(make_tiny_model, color_dataset, tmp_path_factory):
    """One detector's file for each precision."""
    directory = tmp_path_factory.mktemp("detectors")
    paths = {precision: directory / precision for precision in ("float32", "bfloat16")}
    for precision, path in paths.items():
        relood.fit(color_dataset / "support", path, make_tiny_model(), "prototype-cosine", precision=precision)
    return paths


def test_bfloat16_detector_scores_match_float32(detector_paths, color_dataset):
    images = [Image.open(path) for path in sorted(color_dataset.glob("test/*/*"))]
    expected = get_scores(relood.load(detector_paths["float32"]), color_dataset / "test")
    assert get_scores(relood.load(detector_paths["bfloat16"]), images) == pytest.approx(expected, abs=0.01)


def test_detector_can_be_copied_after_compilation(detector_paths, color_dataset):
    detector = relood.load(detector_paths["bfloat16"])
    expected = get_scores(detector, [Image.open(path) for path in sorted(color_dataset.glob("test/*/*"))])
    assert get_scores(copy.deepcopy(detector), color_dataset / "test") == pytest.approx(expected, abs=1e-3)


def test_detector_stream_restores_thread_count_before_yielding(detector_paths, color_dataset):
    detector = relood.load(detector_paths["bfloat16"])
    detector.score(color_dataset / "test/ant")  # loads the compiled encoder with the real thread count
    with mock.patch("torch.set_num_threads") as set_num_threads, mock.patch("torch.get_num_threads", return_value=3):
        predictions = detector.stream(color_dataset / "test")
        next(predictions)
        assert set_num_threads.mock_calls == [mock.call(1), mock.call(3)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fit_from_detector_inherits_precision(detector_paths, color_dataset, precision):
    assert relood.fit(color_dataset / "test", from_=detector_paths[precision]).precision == precision


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_evaluate_uses_precision_of_detector(detector_paths, color_dataset, precision):
    results = relood.evaluate(detector_paths[precision], test=color_dataset / "test")
    assert [record["precision"] for record in results.models.values()] == [precision]


def test_bfloat16_detector_uses_float32_without_native_bfloat16(detector_paths, monkeypatch):
    detector = relood.load(detector_paths["bfloat16"])
    monkeypatch.setattr(options, "has_fast_bfloat16", lambda device_type: False)
    assert detector.precision == "float32"
