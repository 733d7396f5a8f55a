"""Check that a user's module maps each image to one feature, whatever its batch and however often it runs."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from relood.errors import UserError, require, summarize_error
from relood.models.encoders.classifier import are_outputs_close

# A module that draws random numbers runs this often, since a random choice such as a flip can repeat by chance.
_RANDOM_MODULE_RUN_COUNT = 32
# The probe images have equal statistics. This scale and this shift give one of them another mean, variance and range.
_COMPANION_SCALE = 2
_COMPANION_SHIFT = 1


def require_deterministic(network: nn.Module, name: str, images: Tensor, features: Tensor) -> None:
    """Raise a `UserError` unless `network` reproduces the `features` of `images`, also in another batch."""
    if not features.isfinite().all():  # the probes may lie outside the module's domain; real images are checked later
        return
    for _ in range(_RANDOM_MODULE_RUN_COUNT):
        generator_state = torch.get_rng_state()
        require(
            are_outputs_close(network(images.clone()), features),
            f"The module {name} returns different features each time that it encodes an image; "
            "disable its dropout, masking, noise or running state in evaluation mode.",
        )
        if torch.equal(torch.get_rng_state(), generator_state):
            break

    other_batch = torch.stack([_COMPANION_SCALE * images[1] + _COMPANION_SHIFT, images[0]])
    try:
        other_features = network(other_batch)
    except Exception as error:  # a user's module can raise anything
        raise UserError(
            f"The module {name} fails on a batch of {len(other_batch)} images ({summarize_error(error)}); "
            "make it accept any batch size."
        ) from error
    require(
        are_outputs_close(other_features[1], features[0]),
        f"The features that the module {name} returns for an image depend on the other images in its batch; "
        f"{_describe_batch_dependence(network)}.",
    )


def supports_single_image(network: nn.Module, images: Tensor, features: Tensor) -> bool:
    """Return whether `network` reproduces `features` in a batch of one, which `squeeze()` would turn into no batch."""
    try:
        return are_outputs_close(network(images[:1].clone()), features[:1])
    except Exception:
        return False


def _describe_batch_dependence(network: nn.Module) -> str:
    for module in network.modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            return f"make its {type(module).__name__} layers use running statistics in evaluation mode"
    return "remove its operations over the batch dimension"
