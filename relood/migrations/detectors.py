"""Upgrade stored detectors to the current format."""

import re

from relood.files import StrPath
from relood.migrations.checkpoints import upgrade_model_config
from relood.migrations.versions import DETECTOR_FORMAT, Content, read_version


def upgrade_detector(header: Content, tensor_groups: Content, path: StrPath) -> Content:
    """Upgrade a detector file's `header` and its tensors, grouped by prefix, in place, and return the header."""
    version = read_version(header, DETECTOR_FORMAT, path)
    metadata = header["about"]
    if version < 2:
        upgrade_model_config(header["model"])
        _upgrade_format_1_metadata(metadata, tensor_groups["detector"])
        _upgrade_format_1_auto_detector(metadata, tensor_groups["detector"])
    if version < 3:
        metadata["class_temperature"] = None
        if rates := tensor_groups["rates"]:
            rates["offsets"] = rates["levels"].new_zeros(len(metadata["classes"]))
    return header


def upgrade_detector_spec(spec: str) -> str:
    """Return the current equivalent of a format-1 detector `spec`, in which `auto` meant `whitened`."""
    return re.sub(r"(?i)^\s*auto\s*(?=:|$)", "whitened", spec)


def _upgrade_format_1_metadata(metadata: Content, buffers: Content) -> None:
    if "search.bank" in buffers:
        comparison_count = len(buffers["search.bank"])
    else:
        comparison_count = len(metadata["classes"])
        if "background" in buffers:
            comparison_count += 1
    metadata.update(
        least_contrast=0,  # format 1 had no check for blank images, and their scores must not change
        support_classes=metadata["classes"],
        comparisons=comparison_count,
        precision="float32",
    )


def _upgrade_format_1_auto_detector(metadata: Content, buffers: Content) -> None:
    """Convert `auto` to `whitened` with a single encoder."""
    spec = upgrade_detector_spec(metadata["detector"])
    if spec == metadata["detector"]:
        return
    metadata["detector"] = spec
    for name in ("centre", "whiten", "prototypes"):
        buffers[f"spaces.0.{name}"] = buffers.pop(name)
    buffers["weights"] = buffers["spaces.0.centre"].new_ones(1)
