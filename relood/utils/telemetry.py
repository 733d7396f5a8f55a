"""Import ONNX Runtime or OpenVINO without the telemetry that each starts on import."""

import os
import sys
from importlib import import_module
from typing import Any


def import_without_telemetry(module_name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO has no such variable, but falls back to a stub if this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return import_module(module_name)
