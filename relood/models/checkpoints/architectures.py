"""Load a user's state dict into a timm or torchvision architecture, under any key prefix and with any head."""

import logging
import math
from collections import Counter
from typing import Any, NamedTuple

import timm
from timm.layers import resample_abs_pos_embed
from torch import nn
from torchvision.models import SqueezeNet

from relood.errors import require
from relood.models.checkpoints.state_dict import StateDict, load_state_dict_strict, pop_prefix, summarize_keys
from relood.models.encoders.classifier import Classifier, create_classifier_from_state_dict, remove_timm_classifier
from relood.models.encoders.factory import Encoder, create_encoder, create_timm_network, override_timm_arguments

# Weights that only training uses: Inception's and GoogLeNet's auxiliary classifiers, and those of masked pre-training.
_AUXILIARY_PREFIXES = ("AuxLogits.", "aux1.", "aux2.", "decoder", "mask_token")
# Conventional attribute names of a classification head.
_HEAD_NAMES = ("fc", "head", "heads", "classifier", "classif", "last_linear", "linear")

log = logging.getLogger(__name__)


class _PositionGrid(NamedTuple):
    """The layout of a ViT's position embeddings: a square grid of patches after the class and register tokens."""

    size: int
    prefix_token_count: int


def create_encoder_from_state_dict(
    architecture: str, state_dict: StateDict, size: int | None, source: object, error_hint: str
) -> Encoder:
    """Create an encoder with a user's weights, and with their classifier if it is linear.

    Weights that belong to neither are ignored with a warning.

    Args:
        architecture: A timm name or `torchvision:NAME`.
        state_dict: The weights of the network, or of a wrapper around it.
        size: The input size. The default is inferred from a ViT's position embeddings, or is the architecture's.
        source: The file to name in messages.
        error_hint: Text to append to the error for weights that do not match, starting with "; ".

    Raises:
        UserError: If the weights do not match the architecture.
    """
    architecture = _select_mae_tag(architecture, state_dict)
    encoder = create_encoder(architecture, pretrained=False, size=size)
    wrapper_weights = dict(state_dict)
    network_weights = _pop_network_weights(wrapper_weights, encoder.network)
    require(network_weights, f"{source} contains no weights of {architecture}{error_hint}.")

    if not size and (training_size := _infer_training_size(encoder.network, network_weights)):
        encoder = create_encoder(architecture, pretrained=False, size=training_size)
    if pooling_arguments := _infer_pooling_arguments(encoder.network, network_weights):
        encoder = override_timm_arguments(encoder, pooling_arguments)
        log.info("The weights in %s imply global_pool=%s.", source, pooling_arguments["global_pool"])
    _resample_position_embeddings(encoder.network, network_weights)

    expected_keys = encoder.network.state_dict().keys()
    extra_keys = [key for key in network_weights if key not in expected_keys]
    head_weights = {key: network_weights.pop(key) for key in extra_keys if _is_head_key(key)}
    unused_weights = {key: network_weights.pop(key) for key in extra_keys if key.startswith(_AUXILIARY_PREFIXES)}
    load_state_dict_strict(encoder.network, network_weights, source, error_hint)

    if isinstance(encoder.network, SqueezeNet):
        encoder.classifier = None  # a ReLU follows its last layer, so its head is not linear
    elif head_weights:
        encoder.classifier = _load_head(encoder, network_weights, head_weights)
    else:
        encoder.classifier = _pop_wrapper_classifier(wrapper_weights, encoder.feature_dim)

    if encoder.classifier is None:
        unused_weights |= head_weights
    unused_weights |= wrapper_weights
    if unused_weights:
        consequence = "" if encoder.classifier else ", so the model has no classifier"
        log.warning("%s has weights that are ignored%s: %s.", source, consequence, summarize_keys(unused_weights))
    return encoder


def _select_mae_tag(architecture: str, state_dict: StateDict) -> str:
    """Add timm's tag of a masked autoencoder, whose normalization differs, if `state_dict` has MAE's decoder."""
    has_decoder = any(key.endswith("decoder_pred.weight") for key in state_dict)
    tagged_name = f"{architecture}.mae"
    return tagged_name if has_decoder and tagged_name in timm.list_pretrained(tagged_name) else architecture


def _infer_pooling_arguments(network: nn.Module, state_dict: StateDict) -> dict[str, Any]:
    """Return timm's arguments for the pooling that a ViT's `state_dict` implies, if `network` has another one."""
    if not hasattr(network, "fc_norm"):
        return {}
    expected_keys = network.state_dict().keys()
    extra_keys = state_dict.keys() - expected_keys
    missing_keys = expected_keys - state_dict.keys()
    arguments: dict[str, Any] = {}
    # timm normalizes each token before the pooling with `norm`, or their average after it with `fc_norm`.
    if "attn_pool.latent" in extra_keys:
        arguments["global_pool"] = "map"
    elif "fc_norm.weight" in extra_keys and "norm.weight" in missing_keys:
        arguments["global_pool"] = "avg"
    elif "norm.weight" in extra_keys and "fc_norm.weight" in missing_keys and "cls_token" in state_dict:
        arguments["global_pool"] = "token"
    if arguments and "cls_token" in missing_keys:
        arguments["class_token"] = False
    return arguments


def _pop_network_weights(state_dict: StateDict, network: nn.Module) -> StateDict:
    """Pop the entries under the prefix that matches the most keys of `network`, and return them with its keys."""
    expected_keys = set(network.state_dict())
    # Sequential(*network.children()), the common way to remove a head, replaces the children's names by indices.
    child_names = {str(index): name for index, (name, _) in enumerate(network.named_children())}

    def normalize_key(key: str) -> str:
        if key in expected_keys:
            return key
        unwrapped_key = key.replace(".module.", ".")  # DataParallel may wrap a single submodule
        child, dot, remainder = unwrapped_key.partition(".")
        return child_names.get(child, child) + dot + remainder

    match_counts: Counter[str] = Counter()
    for key in state_dict:
        segment_starts = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        match_counts.update(key[:start] for start in segment_starts if normalize_key(key[start:]) in expected_keys)
    if not match_counts:
        return {}
    best_prefix, _ = match_counts.most_common(1)[0]
    return {normalize_key(key): tensor for key, tensor in pop_prefix(state_dict, best_prefix).items()}


def _is_head_key(key: str) -> bool:
    """Return whether `key` belongs to the network's head, or to a distillation head such as `head_dist`."""
    return key.partition(".")[0].removesuffix("_dist") in _HEAD_NAMES


def _load_head(encoder: Encoder, network_weights: StateDict, head_weights: StateDict) -> Classifier | None:
    """Convert `head_weights` to a linear classifier, or return None if the head is not linear."""
    if classifier := create_classifier_from_state_dict(head_weights, encoder.feature_dim):
        return classifier

    # Some of timm's own heads have several layers and are still linear: distilled pairs, and those with batch norm.
    matrices = [tensor for tensor in head_weights.values() if tensor.ndim > 1]
    is_timm_network = hasattr(encoder.network, "reset_classifier")
    if not (is_timm_network and matrices):
        return None
    network = create_timm_network(encoder.name, pretrained=False, size=encoder.size, num_classes=len(matrices[-1]))
    state_dict = network_weights | head_weights
    if _get_shapes(network.state_dict()) != _get_shapes(state_dict):
        return None
    network.load_state_dict(state_dict)
    return remove_timm_classifier(network, encoder.size)


def _pop_wrapper_classifier(wrapper_weights: StateDict, feature_dim: int) -> Classifier | None:
    """Pop and return a linear classifier that a wrapper module holds beside the network."""
    head_weights = {key: tensor for key, tensor in wrapper_weights.items() if set(key.split(".")) & set(_HEAD_NAMES)}
    classifier = create_classifier_from_state_dict(head_weights, feature_dim)
    if classifier:
        for key in head_weights:
            del wrapper_weights[key]
    return classifier


def _get_shapes(state_dict: StateDict) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in state_dict.items()}


def _find_mismatched_position_grid(network: Any, state_dict: StateDict) -> _PositionGrid | None:
    """Return the grid of the saved position embeddings, if `network` is a timm ViT with another grid."""
    expected = getattr(network, "pos_embed", None)
    saved = state_dict.get("pos_embed")
    expected_grid = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    if expected is None or saved is None or not expected_grid:
        return None
    if saved.ndim != 3 or saved.shape[1] == expected.shape[1]:
        return None
    prefix_token_count = expected.shape[1] - math.prod(expected_grid)
    patch_count = saved.shape[1] - prefix_token_count
    grid_size = math.isqrt(max(0, patch_count))
    if grid_size == 0 or grid_size**2 != patch_count:
        return None
    return _PositionGrid(grid_size, prefix_token_count)


def _infer_training_size(network: Any, state_dict: StateDict) -> int | None:
    """Infer a ViT's input size from its saved position embeddings, or return None if the default size applies."""
    grid = _find_mismatched_position_grid(network, state_dict)
    if grid is None:
        return None
    size = grid.size * network.patch_embed.patch_size[0]
    # The default can differ from the published size on purpose, as DINOv2's 224 px does from 518 px.
    is_published_size = size == network.pretrained_cfg["input_size"][-1]
    return None if is_published_size else size


def _resample_position_embeddings(network: Any, state_dict: StateDict) -> None:
    if grid := _find_mismatched_position_grid(network, state_dict):
        state_dict["pos_embed"] = resample_abs_pos_embed(
            state_dict["pos_embed"], list(network.patch_embed.grid_size), num_prefix_tokens=grid.prefix_token_count
        )
