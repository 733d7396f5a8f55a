"""The stored values that rebuild an encoder whose architecture its name does not determine."""

from typing import Any, TypedDict

from relood.models.encoders.traced_graph import Program


class EncoderOptions(TypedDict, total=False):
    """JSON-compatible values that, with an encoder's name and size, rebuild it without any download.

    The keys are stored in files and hashed into model fingerprints. An unmodified library architecture has none.

    Attributes:
        width: The feature dimension.
        architecture: For `hf-hub:`, and for a weights file that changes a ViT's pooling, the timm architecture.
        arguments: The keyword arguments of that architecture.
        config: For `hf:`, the transformers configuration.
        removed: For `hf:`, the paths of the submodules that were removed: the pooler or the classifier.
        bgr: For `hf:`, whether the network expects the channel order BGR.
        program: For a user's module, its traced graph.
        behaviour: For a user's module that cannot be traced, a hash of its structure and output.
    """

    width: int
    architecture: str
    arguments: dict[str, Any]
    config: dict[str, Any]
    removed: list[str]
    bgr: bool
    program: Program
    behaviour: str
