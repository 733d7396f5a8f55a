"""The commands that extract features, against handwritten loops on onnxruntime, OpenVINO and torch."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

import relood
from benchmarks import HELD_OUT_ENCODER, format_comparison, measure_interleaved, measure_time
from relood.data.readers.directory import find_images
from relood.data.samples import select_evenly_spaced
from relood.features.cache import clear_cache, list_cache_entries
from relood.features.options import select_supported_precision
from relood.models.loading import DEFAULT_MODEL, DINOV2_S
from relood.utils.device import has_fast_bfloat16
from relood.utils.telemetry import import_without_telemetry

# Each model, and the timm network that its baseline runs.
BASELINE_NETWORKS = {
    DINOV2_S: DINOV2_S,
    HELD_OUT_ENCODER: HELD_OUT_ENCODER,
    DEFAULT_MODEL: "vit_base_patch14_dinov2.lvd142m",
}
BATCH_SIZE = 8
SELECTION_IMAGE_COUNT = 48  # to select the fastest runtime
BASELINE_IMAGE_COUNT = 128
SMALL_JOB_IMAGE_COUNT = 50
_CLI_WITHOUT_OPENVINO = "import sys; sys.modules['openvino'] = None; from relood.cli import main; sys.exit(main())"
_MINIMAL_ONNX_SCRIPT = """
import sys, numpy as np, onnxruntime
from PIL import Image
pixels = np.asarray(Image.open(sys.argv[2]).convert("RGB").resize((224, 224), Image.BILINEAR)).transpose(2, 0, 1)
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"pixels": pixels[None]}))
"""

type EncodeFunction = Callable[[Iterator[np.ndarray]], Any]


def benchmark_runtimes(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time each command against the fastest runtime, with the models loaded and compiled on both sides."""
    files = find_images(data_directory / "dtd")
    baseline_files = [files[index] for index in select_evenly_spaced(len(files), BASELINE_IMAGE_COUNT)]
    for model_name, network_name in BASELINE_NETWORKS.items():
        runtimes = dict(_create_runtimes(network_name, work_directory))
        rates = {}
        for runtime, encode in runtimes.items():
            seconds, _ = measure_time(partial(_encode_files, encode, files[:SELECTION_IMAGE_COUNT]), 2)
            rates[runtime] = SELECTION_IMAGE_COUNT / seconds
        yield f"{network_name}, images/s: " + ", ".join(f"{runtime} {rate:.1f}" for runtime, rate in rates.items())

        workloads = _create_workloads(model_name, data_directory, files)
        run_baseline = partial(_encode_files, runtimes[max(rates, key=rates.__getitem__)], baseline_files)
        # The baseline runs before and after each command, because a shared machine's speed drifts.
        seconds_before, _ = measure_time(run_baseline)
        for command, (image_count, workload) in workloads.items():
            seconds, _ = measure_time(workload)
            seconds_after, _ = measure_time(run_baseline)
            baseline_rate = 2 * BASELINE_IMAGE_COUNT / (seconds_before + seconds_after)
            yield format_comparison(f"  {command}, {model_name[:32]}", image_count / seconds, baseline_rate, "images/s")
            seconds_before = seconds_after


def benchmark_small_jobs(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Time whole processes, with DINOv2-S in the machine's faster precision, against float32 in torch."""
    import_without_telemetry("onnxruntime")  # the minimal script inherits the environment that this sets
    support = data_directory / "dtd"
    files = find_images(support)
    detector, float32_detector, onnx_file = (work_directory / name for name in ("fast", "float32", "fast.onnx"))
    relood.fit(support, float32_detector, DINOV2_S, precision="float32")
    relood.export(relood.fit(support, detector, DINOV2_S, precision=select_supported_precision("bfloat16")), onnx_file)
    durations = measure_interleaved(
        partial(_run_python, "-m", "relood", "score", onnx_file, files[0]),
        partial(_run_python, "-c", _MINIMAL_ONNX_SCRIPT, onnx_file, files[0]),
        rounds=9,
    )
    yield format_comparison("one image with ONNX, against a minimal script", *durations)

    def measure_scoring(image_count: int) -> list[float]:
        return measure_interleaved(
            partial(_run_python, "-m", "relood", "score", detector, *files[:image_count]),
            partial(_run_python, "-c", _CLI_WITHOUT_OPENVINO, "score", float32_detector, *files[:image_count]),
            rounds=1 + 100 // image_count,
        )

    yield format_comparison(f"{SMALL_JOB_IMAGE_COUNT} images", *measure_scoring(SMALL_JOB_IMAGE_COUNT))
    clear_cache()
    yield format_comparison("  the same, with nothing compiled yet", *measure_scoring(SMALL_JOB_IMAGE_COUNT))
    yield format_comparison(f"{len(files)} images, including compilation", *measure_scoring(len(files)))


def _create_workloads(model_name: str, data_directory: Path, files: list[str]) -> dict[str, tuple[int, Callable]]:
    """Return the image count and the call of each command."""
    model = relood.load_model(model_name)
    images = data_directory / "dtd"
    splits = {split: data_directory / f"lists/dtd_0_{split}.txt" for split in ("support", "test")}
    task_size = sum(len(path.read_text().splitlines()) for path in splits.values())
    return {
        "score": (len(files), partial(relood.fit(images, model=model).score, files)),
        "fit": (len(files), partial(_run_uncached, relood.fit, images, model=model)),
        "embed": (len(files), partial(_run_uncached, relood.embed, images, model=model)),
        "evaluate": (task_size, partial(_run_uncached, relood.evaluate, model, data_root=data_directory, **splits)),
    }


def _run_python(*arguments: Any) -> None:
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)


def _run_uncached(command: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Delete the cached features, keep the compiled encoders, and call `command`."""
    for entry in list_cache_entries():
        if not entry.metadata["view"].startswith("compiled"):
            shutil.rmtree(entry.directory)
    command(*arguments, **options)


def _encode_files(encode: EncodeFunction, files: list[str]) -> None:
    def load_batch(start: int) -> np.ndarray:
        images = [Image.open(file).convert("RGB") for file in files[start : start + BATCH_SIZE]]
        pixels = np.stack([np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR)) for image in images])
        return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 64 - 2

    encode(map(load_batch, range(0, len(files), BATCH_SIZE)))


def _create_runtimes(network_name: str, work_directory: Path) -> Iterator[tuple[str, EncodeFunction]]:
    size_options = {"img_size": 224} if "vit" in network_name else {}
    network = timm.create_model(network_name, pretrained=True, num_classes=0, **size_options)
    network.eval().requires_grad_(False)
    onnx_file = work_directory / "network.onnx"
    torch.onnx.export(network, (torch.zeros(BATCH_SIZE, 3, 224, 224),), onnx_file, input_names=["x"], verbose=False)
    session = import_without_telemetry("onnxruntime").InferenceSession(onnx_file)
    yield "onnxruntime", lambda batches: [session.run(None, {"x": batch}) for batch in batches]

    openvino = import_without_telemetry("openvino")
    compiled = openvino.compile_model(onnx_file, "CPU")
    yield "OpenVINO", lambda batches: [compiled(batch) for batch in batches]
    queue = openvino.AsyncInferQueue(openvino.compile_model(onnx_file, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))

    def encode_asynchronously(batches: Iterator[np.ndarray]) -> None:
        for batch in batches:
            queue.start_async(batch)
        queue.wait_all()

    yield "OpenVINO's queue", encode_asynchronously

    dtype = torch.bfloat16 if has_fast_bfloat16("cpu") else torch.float32
    network = network.to(dtype, memory_format=torch.channels_last)
    yield "torch", lambda batches: [network(torch.from_numpy(batch).to(dtype)) for batch in batches]
