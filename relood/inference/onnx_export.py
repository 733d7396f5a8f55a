"""`relood export`: write a fitted detector as one ONNX model."""

import contextlib
import copy
import io
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from relood.errors import require
from relood.files import StrPath, atomic_write
from relood.files.outputs import validate_output_path
from relood.inference.file_types import ONNX_FILE
from relood.inference.fitted_detector import FittedDetector, load
from relood.inference.onnx_detector import OUTPUT_NAMES
from relood.models.model import PrecomputedFeaturesModel
from relood.utils.process_state import set_log_level

_MAX_PROTOBUF_BYTES = 2**31
# torch.export specializes a dimension of size 1, so the example batch needs two inputs.
_EXAMPLE_BATCH_SIZE = 2


def export(detector: StrPath | FittedDetector, onnx: StrPath) -> Path:
    """Export a fitted detector, including its encoder and threshold, as one ONNX model.

    The input is uint8 `pixels` (n, 3, size, size), or float32 `features` (n, size) for a detector without a model.
    The outputs are `score`, `known`, `class`, `p_value` and `class_probability`, each (n,), and `class_probabilities`
    (n, classes) if the detector has them. The metadata has `classes`, `size`, `view` (the resize mode),
    `asked_acceptance`, `calibration_images`, `intensity_windows`, `feature_dim` and, for embeddings from
    `relood.embed`, `weights`.

    Args:
        detector: A fitted detector or its file.
        onnx: The file to write.

    Returns:
        The path of the written file.

    Raises:
        UserError: If the `onnx` extra is not installed, if the detector perturbs its input or exceeds 2 GB, or if
            `onnx` exists and is not a previous export.
    """
    require(find_spec("onnxscript"), "Export needs the `onnx` extra: pip install '.[onnx]'.")
    output_path = validate_output_path(onnx, ONNX_FILE, [detector])
    # Copy the caller's detector, since `cpu` moves a module in place.
    fitted = copy.deepcopy(detector) if isinstance(detector, FittedDetector) else load(detector)
    _validate_exportable(fitted.cpu())

    input_name, example = _create_example_input(fitted)
    program = _trace_pipeline(fitted, input_name, example)
    program.model.metadata_props.update(
        classes=json.dumps(fitted.classes),
        size=str(example.shape[-1]),
        view=fitted.transform.mode,
        asked_acceptance=json.dumps(fitted.metadata["asked_acceptance"]),
        calibration_images=json.dumps(fitted.metadata["calibration_images"]),
        intensity_windows=json.dumps(fitted.transform.decode_spec.to_json()),
        feature_dim=str(fitted.model.feature_dim),
    )
    if isinstance(fitted.model, PrecomputedFeaturesModel) and fitted.model.source_fingerprint:
        program.model.metadata_props["weights"] = fitted.model.source_fingerprint
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain this machine's paths
    with atomic_write(output_path) as file:
        file.write(program.model_proto.SerializeToString())
    return output_path


def _validate_exportable(fitted: FittedDetector) -> None:
    spec = fitted.metadata["detector"]
    require(
        not fitted.detector.eps,
        f"The detector {spec} perturbs its input with gradients, which ONNX does not compute; fit another detector.",
    )
    byte_count = sum(tensor.nbytes for tensor in (*fitted.parameters(), *fitted.buffers()))
    require(
        byte_count < _MAX_PROTOBUF_BYTES,
        f"The detector {spec} needs {byte_count / 2**30:.1f} GB, and ONNX allows 2 GB in one file; "
        "fit a detector that stores no neighbors.",
    )


def _create_example_input(fitted: FittedDetector) -> tuple[str, Tensor]:
    if isinstance(fitted.model, PrecomputedFeaturesModel):
        return "features", torch.ones(_EXAMPLE_BATCH_SIZE, fitted.model.feature_dim)
    size = fitted.transform.size
    return "pixels", torch.zeros(_EXAMPLE_BATCH_SIZE, 3, size, size, dtype=torch.uint8)


def _trace_pipeline(fitted: FittedDetector, input_name: str, example: Tensor) -> torch.onnx.ONNXProgram:
    """Convert `fitted.forward` to ONNX with a dynamic batch size, suppressing the exporter's progress output."""
    output_names = OUTPUT_NAMES[:-1] if fitted.class_temperature is None else OUTPUT_NAMES
    with (
        torch.no_grad(),
        set_log_level(logging.ERROR, "torch.onnx"),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        program = torch.onnx.export(
            fitted,
            (example,),
            input_names=[input_name],
            output_names=output_names,
            dynamic_shapes=({0: "images"},),
            dynamo=True,
        )
    assert program is not None
    return program
