"""`relood demo`: pre-training, evaluation and a report, on synthetic images."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relood.data.readers.directory import walk_images
from relood.data.suite_generator import make_suite
from relood.errors import UserError
from relood.evaluation.class_separation import r2
from relood.evaluation.evaluate import evaluate
from relood.evaluation.results import Results, SeparationResult
from relood.evaluation.results_store import validate_results_directory
from relood.files import StrPath, expand_path
from relood.files.outputs import ManagedFileSet, validate_output_path
from relood.reports.report import REPORT_FILE, report
from relood.training.run_directory import validate_run_directory
from relood.training.train import train
from relood.workflows.synthetic_dataset import STYLES, TRAINING_CLASS_NAMES, UNSEEN_CLASS_NAMES, generate_images

# The training overrides of each run, by run name.
_RUN_OVERRIDES: dict[str, dict[str, Any]] = {
    "untrained": {"trainer.max_steps": 0},
    "bce": {"model.loss": "BCE"},
    "mse": {"model.loss": "CompressedMSE"},
}
# The number of images of each training class in each style.
_TRAINING_IMAGES_PER_CLASS = 20
# The number of images of each unseen class in each style.
_UNSEEN_IMAGES_PER_CLASS = 40

log = logging.getLogger(__name__)


class DemoResult(NamedTuple):
    """The return value of `relood.demo`.

    Attributes:
        results: The evaluation of the three runs.
        separations: Their R² class separations.
        page: The path of the HTML report.
    """

    results: Results
    separations: list[SeparationResult]
    page: Path


def demo(out: StrPath = "relood-demo") -> DemoResult:
    """Pre-train with two losses, evaluate on unseen classes within and across domains, and write a report.

    The images are generated, so nothing is downloaded.

    Args:
        out: The output directory.

    Returns:
        The evaluation results, the R² results and the path of the report.

    Raises:
        UserError: If the demo would overwrite a file in `out` that it did not create.
    """
    directory = Path(out)
    image_directory = directory / "images"
    results_directory = directory / "results"
    log.info("Generating images in %s.", image_directory)
    image_files = _generate_image_files()
    _validate_outputs(directory, set(image_files))
    ManagedFileSet(image_directory, "demo", image_files).write()
    make_suite(image_directory / "unseen", directory / "suite", rotations=4, known=6)

    training_directory = image_directory / "train"
    for name, overrides in _RUN_OVERRIDES.items():
        log.info("Run: %s.", name)
        train("demo", directory / name, overrides={"name": name, "data.root": training_directory, **overrides})
    run_directories = [directory / name for name in _RUN_OVERRIDES]
    results = evaluate(run_directories, directory / "suite" / "suite.yaml", ["resend", "auto"], out=results_directory)
    separations = r2(run_directories, training_directory, out=results_directory)
    return DemoResult(results, separations, report([results_directory], directory / "report.html"))


def _generate_image_files() -> dict[str, bytes]:
    """Generate the PNG files, by their paths relative to the image directory."""
    rng = np.random.default_rng(0)
    files = {}
    for style in STYLES:
        for name, content in generate_images(TRAINING_CLASS_NAMES, style, _TRAINING_IMAGES_PER_CLASS, rng):
            files[f"train/{name}"] = content
        for name, content in generate_images(UNSEEN_CLASS_NAMES, style, _UNSEEN_IMAGES_PER_CLASS, rng):
            files[f"unseen/{style}/{name}"] = content
    return files


def _validate_outputs(directory: Path, image_names: set[str]) -> None:
    """Check, before anything is written, that the demo's outputs would replace nothing of the user's."""
    existing_image_names = _list_image_names(expand_path(directory / "images"))
    if existing_image_names:
        conflicts = [directory / "images" / name for name in sorted(existing_image_names - image_names)]
    else:  # no demo has run here, so none of its other outputs may exist
        outputs = [directory / name for name in ("suite", *_RUN_OVERRIDES, "results", "report.html")]
        conflicts = [path for path in outputs if expand_path(path).exists()]
    if conflicts:
        raise UserError(f"{conflicts[0]} exists and was not created by `relood demo`; set `out` to another directory.")
    for name in _RUN_OVERRIDES:
        validate_run_directory(directory / name, [])
    validate_results_directory(directory / "results")
    validate_output_path(directory / "report.html", REPORT_FILE)


def _list_image_names(image_directory: Path) -> set[str]:
    if not image_directory.is_dir():
        return set()
    return {Path(path).relative_to(image_directory).as_posix() for path in walk_images(image_directory)}
