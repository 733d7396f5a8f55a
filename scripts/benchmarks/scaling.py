"""The time and peak memory of each command, at a typical input size and at ten times that."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import RESNET, measure_time
from relood.files import write_json

CLASS_COUNT = 100
IMAGES_PER_CLASS = 100
STEP_COUNT = 20
# Images are tiny, so that the encoder does not hide what else grows.
IMAGE_SIZE = 32
# A child inherits its parent's peak memory, so a small intermediate process starts the command.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def benchmark_scaling(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """Compare 10,000 images of 100 classes with 100,000 of 1,000, and ten times the steps and sweep runs."""
    base, large = (dict(_measure_commands(work_directory / str(scale), scale)) for scale in (1, 10))
    for name, (seconds, peak) in base.items():
        yield f"{name:30}{seconds:6.1f} to {large[name][0]:6.1f} s   {peak:5.2f} to {large[name][1]:5.2f} GB"


def _measure_commands(directory: Path, scale: int) -> Iterator[tuple[str, tuple[float, float]]]:
    _write_dataset(directory, CLASS_COUNT * scale)
    model_options = (
        f"--model.encoder {RESNET} --model.size {IMAGE_SIZE} --data.root tree/test --trainer.limit_val_batches 0"
    )
    task = "--model run --support tree/support --test tree/test"
    variants = {f"variant {index}": {"trainer.max_steps": 1 + index} for index in range(scale)}
    write_json(directory / "sweep.yaml", {"base": "small-tuned", "benchmark": "few.yaml", "variants": variants})
    write_json(directory / "few.yaml", {"tasks": [{"name": "few", "support": "few/support", "test": "few/test"}]})
    _write_dataset(directory, 4, "few")
    commands = {
        "train": f"train --config small-tuned --out run {model_options} --trainer.max_steps {STEP_COUNT * scale}",
        "evaluate, cold": f"evaluate {task}",
        "evaluate, three detectors": f"evaluate {task} --detector auto mahalanobis knn --out evaluation",
        "report": "report evaluation --out report.html",
        "r2": "r2 --model run --data tree/test",
        "fit": "fit --model run --support tree/test --out detector",
        "fit --unlabelled": "fit --model run --support tree/support --unlabelled tree/test --out adapted",
        "audit": "audit --model run --support tree/test --csv findings.csv --html audit.html",
        "calibrate": "calibrate detector --known tree/support --out calibrated",
        "score --html": "score adapted tree --csv scores.csv --html review.html --support tree/support",
        "export": "export detector --onnx detector.onnx",
        "data suite": "data suite tree --out suite",
        "data shrink": "data shrink tree --out shrunk --side 16",
        "data shrink --shards": "data shrink tree/test --out shards --side 16 --shards",
        "cache": "cache",
        "sweep": f"sweep --config sweep.yaml --out sweep {model_options.replace('tree', 'few')}",
    }
    for name, command in commands.items():
        yield name, _measure_command(command.split(), directory)


def _write_dataset(directory: Path, class_count: int, name: str = "tree") -> None:
    """Write noise around a pattern per class. Half the classes are known, with half their images as support."""
    rng = np.random.default_rng(0)
    for label in range(class_count):
        pattern = rng.uniform(60, 200, (4, 4, 3)).repeat(IMAGE_SIZE // 4, 0).repeat(IMAGE_SIZE // 4, 1)
        for index in range(IMAGES_PER_CLASS):
            split = "support" if label % 2 and index % 2 else "test"
            (parent := directory / name / split / f"class{label}").mkdir(parents=True, exist_ok=True)
            pixels = pattern + rng.uniform(-50, 50, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(parent / f"{index}.jpg")


def _measure_command(arguments: list[str], directory: Path) -> tuple[float, float]:
    """Return the seconds and the peak memory in GB."""
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, sys.executable, "-m", "relood", *arguments]
    seconds, process = measure_time(lambda: subprocess.run(command, cwd=directory, capture_output=True, text=True))
    if process.returncode:
        raise RuntimeError(process.stderr)
    return seconds, int(process.stdout.split()[-1]) / 2**20
