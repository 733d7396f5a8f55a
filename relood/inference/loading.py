"""`relood.load`: load a detector file or an ONNX export. For an ONNX export, torch is not imported."""

from typing import TYPE_CHECKING, cast

from relood.files import StrPath
from relood.inference.file_types import ONNX_FILE
from relood.inference.onnx_detector import OnnxDetector

if TYPE_CHECKING:
    from relood.inference.fitted_detector import FittedDetector

# Type aliases are evaluated lazily, so `inspect.signature` works without importing torch.
type LoadedDetector = FittedDetector | OnnxDetector
type DetectorSource = StrPath | LoadedDetector


def load(path: DetectorSource) -> LoadedDetector:
    """Load a fitted detector or its ONNX export. This needs no network, and runs no code from the file.

    Args:
        path: A file that `relood.fit`, `relood.calibrate` or `relood.export` wrote. A loaded detector is returned
            unchanged.

    Returns:
        A `FittedDetector` on the default device, or an `OnnxDetector`. Both have `score`, `stream`, `accepting` and
        `classes`.

    Raises:
        UserError: If the file is missing, is not a valid detector file or export, has a newer format, or names a class
            whose module has not been imported.
    """
    if isinstance(path, OnnxDetector):
        return path
    if ONNX_FILE.matches(path):
        return OnnxDetector(cast(StrPath, path))

    from relood.inference import fitted_detector

    return fitted_detector.load(path)
