"""Identify detector files and ONNX exports by their headers. This module does not import torch."""

from relood.files.outputs import FileType

DETECTOR_FILE = FileType.from_safetensors_metadata("a previous output of `relood fit`", "relood")
# These metadata keys distinguish an export from the user's own ONNX models.
ONNX_FILE = FileType.from_onnx_metadata("a previous output of `relood export`", ("size", "view"))
