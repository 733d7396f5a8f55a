"""The options of feature extraction, and the choice of its precision."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from relood.data.datasets import ImageBatch, ImageBatchDataset
from relood.data.loader import create_dataloader
from relood.data.samples import PackedPaths
from relood.data.transforms import ImageTransform
from relood.detectors import Detector
from relood.errors import require, require_choice
from relood.models.loading import DEFAULT_MODEL
from relood.models.model import Model
from relood.utils.device import get_default_device, get_default_worker_count, has_fast_bfloat16

PRECISIONS = ("auto", "float32", "bfloat16", "float16")

_DEFAULT_GPU_BATCH_SIZE = 128
# On a CPU, the fastest batch is one whose activations fit in the cache.
_DEFAULT_CPU_BATCH_PIXELS = 8 * 224**2
# The only input size at which the default model's metrics were verified in bfloat16.
_BFLOAT16_IMAGE_SIZE = 224


@dataclass(frozen=True)
class ExtractionOptions:
    """The devices, precision and data loading of feature extraction.

    Args:
        devices: The number of processes that divide the images: one for each GPU, or several on the CPU.
        precision: The encoder's precision: `float32`, `bfloat16`, `float16`, or `auto`, which is bfloat16 where that
            is fast and verified to keep the metrics. Detectors never score in half precision.
        batch_size: Images per batch on each device. The default depends on the device.
        workers: Data loader processes for each device. The default depends on the CPU count.

    Raises:
        UserError: If a value is out of range.
    """

    devices: int = 1
    precision: str = "auto"
    batch_size: int | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, PRECISIONS)
        require(self.devices >= 1, f"`devices` must be at least 1, got {self.devices}.")
        if self.batch_size is not None:
            require(self.batch_size >= 1, f"`batch_size` must be at least 1, got {self.batch_size}.")
        if self.workers is not None:
            require(self.workers >= 0, f"`workers` must be at least 0, got {self.workers}.")
        if gpu_count := torch.cuda.device_count():
            require(
                self.devices <= gpu_count,
                f"`devices` must be at most the number of GPUs, {gpu_count}, got {self.devices}.",
            )

    def adjust_for_detectors(self, detectors: Iterable[Detector]) -> ExtractionOptions:
        """Return these options with `auto` replaced by float32, unless all `detectors` support bfloat16."""
        if self.precision == "auto" and not all(detector.supports_bfloat16 for detector in detectors):
            return replace(self, precision="float32")
        return self

    def load_batches(self, paths: PackedPaths, transform: ImageTransform, device: torch.device) -> Iterator[ImageBatch]:
        """Yield the images at `paths` in order, in batches that are sized for `device` but remain on the host."""
        batch_size = self.batch_size or _get_default_batch_size(transform.size, device)
        dataset = ImageBatchDataset(paths, transform, batch_size)
        worker_count = get_default_worker_count(device.type, self.devices) if self.workers is None else self.workers
        yield from create_dataloader(dataset, min(worker_count, len(dataset) - 1), device)


def resolve_precision(model: Model, precision: str) -> str:
    """Return `precision`, with `auto` resolved for `model` on this machine."""
    if precision != "auto":
        return precision
    # Of the models that docs/performance.md compares in both precisions, only the default keeps its metrics.
    supports_bfloat16 = (
        model.encoder_name == DEFAULT_MODEL
        and all(member.has_published_weights for member in model.members)
        and model.size == _BFLOAT16_IMAGE_SIZE
    )
    return select_supported_precision("bfloat16" if supports_bfloat16 else "float32")


def select_supported_precision(precision: str) -> str:
    """Return `precision`, with bfloat16 replaced by float32 unless the default device is a CPU with native bfloat16.

    Emulated bfloat16 is slower than float32, and its metrics on a GPU are not verified.
    """
    has_native_bfloat16 = get_default_device().type == "cpu" and has_fast_bfloat16("cpu")
    if precision == "bfloat16" and not has_native_bfloat16:
        return "float32"
    return precision


def _get_default_batch_size(image_size: int, device: torch.device) -> int:
    if device.type == "cuda":
        return _DEFAULT_GPU_BATCH_SIZE
    return max(1, _DEFAULT_CPU_BATCH_PIXELS // image_size**2)
