"""Encoder compilation and asynchronous inference with OpenVINO, which is faster than torch on a CPU."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from relood.models.model import Model
from relood.utils.device import has_fast_bfloat16
from relood.utils.telemetry import import_without_telemetry

_OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
# A compiled encoder is rejected if its features differ from torch's by more than this fraction of their norm.
_MAX_RELATIVE_ERROR = {"float32": 1e-4, "bfloat16": 0.1}

type PendingFeatures = Callable[[], Tensor]
"""Waits for a batch that was submitted to an encoder, and returns its features (n, feature_dim)."""


class OpenVINOEncoder:
    """A compiled encoder that runs `stream_count` batches concurrently, each on its own cores."""

    def __init__(self, compiled_model: Any, buffer: np.ndarray | None = None) -> None:
        self.stream_count = compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._buffer = buffer  # an imported model reads its weights from this memory
        self._compiled_model = compiled_model
        self._idle_requests: list[Any] = []

    @classmethod
    @torch.inference_mode(False)
    @torch.no_grad()
    def from_model(cls, model: Model, size: int, precision: str) -> Self:
        """Compile `model.encode` for images of `size` pixels, and raise ValueError if it disagrees with torch."""
        openvino = import_without_telemetry("openvino")
        module = _ChannelsLastEncoder(model).eval()
        image_shape = (size, size, 3)
        example = torch.randint(256, (2, *image_shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            graph = openvino.convert_model(program, input=[([-1, *image_shape], openvino.Type.u8)])
        encoder = cls(_get_core().compile_model(graph, "CPU", _build_config(precision)))

        wait_for_features = encoder.submit(example.permute(0, 3, 1, 2))
        actual = wait_for_features()
        expected = module(example)
        relative_error = (actual - expected).norm() / expected.norm()
        if not relative_error <= _MAX_RELATIVE_ERROR[precision]:  # also true for NaN
            raise ValueError(f"its features differ from torch's by {relative_error:.2%}")
        return encoder

    @classmethod
    def from_bytes(cls, buffer: np.ndarray, precision: str) -> Self:
        """Import the result of `to_bytes` without copying it."""
        tensor = import_without_telemetry("openvino").Tensor(buffer, shared_memory=True)
        return cls(_get_core().import_model(tensor, "CPU", _build_config(precision)), buffer)

    def to_bytes(self) -> np.ndarray:
        return np.frombuffer(self._compiled_model.export_model().getbuffer(), np.uint8)

    def submit(self, pixels: Tensor) -> PendingFeatures:
        """Start encoding the uint8 `pixels` (n, 3, size, size) asynchronously."""
        request = self._idle_requests.pop() if self._idle_requests else self._compiled_model.create_infer_request()
        request.start_async(pixels.permute(0, 2, 3, 1).contiguous().numpy())

        def wait_for_features() -> Tensor:
            request.wait()
            features = torch.tensor(request.get_output_tensor().data)
            self._idle_requests.append(request)
            return features

        return wait_for_features


def can_compile(precision: str) -> bool:
    """Return whether OpenVINO is installed, which it is only on x86, and runs `precision` natively.

    Its emulated bfloat16 is 40 times slower than float32.
    """
    is_native = precision == "float32" or (precision == "bfloat16" and has_fast_bfloat16("cpu"))
    return is_native and find_spec("openvino") is not None


def get_compiler_description() -> str:
    """Return the OpenVINO version and the CPU model. A compiled encoder is valid only for those."""
    version = import_without_telemetry("openvino").get_version()
    return f"OpenVINO {version}, {_get_core().get_property('CPU', 'FULL_DEVICE_NAME')}"


class _ChannelsLastEncoder(nn.Module):
    """Takes (n, size, size, 3), the memory layout of decoded images, so that the input needs no copy."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.encode(pixels.permute(0, 3, 1, 2))


@cache
def _get_core() -> Any:
    return import_without_telemetry("openvino").Core()


def _build_config(precision: str) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[precision],
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # other processes would be pinned to the same cores
    }
