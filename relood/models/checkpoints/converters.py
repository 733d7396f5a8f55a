"""Converters for the checkpoint layouts of other projects: ReSeND, SimCLR, SupCLR, CSI, and plain ResNets."""

import logging
import re
from collections.abc import Callable

import torch

from relood.errors import UserError, require
from relood.models.checkpoints.architectures import create_encoder_from_state_dict
from relood.models.checkpoints.state_dict import StateDict, add_prefix, load_state_dict_strict, pop_prefix
from relood.models.encoders.factory import CIFAR_IMAGE_SIZE, CIFAR_RESNETS, create_encoder
from relood.models.model import HeadsConfig, Model, ProjectionConfig
from relood.models.relation import HeadShape
from relood.models.spec import DEFAULT_IMAGE_SIZE

# Matches at the start of a key or after a dot.
_SEGMENT_START = r"(?<![^.])"
# The keys are whether the blocks are bottlenecks, and the number of blocks in the third stage.
_RESNET_NAMES = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}
_CIFAR_STEM_SHAPE = (64, 3, 3, 3)
_IMAGENET_STEM_SHAPE = (64, 3, 7, 7)
# CSI trains these layers beside its projection head. Detection does not use them.
_CSI_TRAINING_PREFIXES = ("shift_cls_layer.", "joint_distribution_layer.", "linear.")
# The indices of the linear layers in SimCLR's projection head. A batch norm follows each.
_SIMCLR_LINEAR_INDICES = (0, 3, 6)
# From the keys of SimCLRv2's PyTorch port to torchvision's. Its blocks alternate convolutions and norms in `net`.
_SIMCLR_V2_KEY_SUBSTITUTIONS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^net\.0\.0\.": "conv1.",
    r"^net\.0\.1\.0\.": "bn1.",
    r"^net\.(\d)\.blocks\.": r"layer\1.",
    r"\.projection\.shortcut\.": ".downsample.0.",
    r"\.projection\.bn\.0\.": ".downsample.1.",
    r"\.net\.([024])\.": lambda match: f".conv{int(match[1]) // 2 + 1}.",
    r"\.net\.([135])\.0\.": lambda match: f".bn{int(match[1]) // 2 + 1}.",
}

log = logging.getLogger(__name__)


def convert_state_dict(state_dict: StateDict, source: object) -> Model:
    """Detect the layout of `state_dict` from its keys, and build its model. `source` names the file in messages.

    Raises:
        UserError: If the layout is unknown, or a weight is missing, unexpected or of the wrong shape.
    """
    # DataParallel and DistributedDataParallel insert the segment "module".
    state_dict = {re.sub(rf"{_SEGMENT_START}module\.", "", key): tensor for key, tensor in state_dict.items()}
    for marker, converter in _CONVERTERS.items():
        wrapper_prefix = _find_wrapper_prefix(state_dict, marker)
        if wrapper_prefix is None:
            continue
        unwrapped = {key.removeprefix(wrapper_prefix): tensor for key, tensor in state_dict.items()}
        try:
            return converter(unwrapped, source)
        except KeyError as error:
            raise UserError(f"{source} is missing the weight {error.args[0]}.") from error
    return _convert_plain_resnet(state_dict, source)


def _find_wrapper_prefix(state_dict: StateDict, marker: str) -> str | None:
    """Return the text before the regular expression `marker` in the first key that contains it."""
    for key in state_dict:
        if match := re.search(_SEGMENT_START + marker, key):
            return key[: match.start()]
    return None


def _convert_plain_resnet(state_dict: StateDict, source: object) -> Model:
    state_dict = _rename_shortcuts(state_dict)
    remedy = f"specify its architecture, as in timm:ARCHITECTURE:{source} or torchvision:NAME:{source}"
    architecture = _infer_resnet_name(state_dict)
    if architecture is None:
        raise UserError(f"{source} contains weights in an unknown layout; {remedy}.")
    error_hint = f"; unless it is a plain {architecture}, {remedy}"
    size = _get_resnet_input_size(architecture)
    return Model.from_encoder(create_encoder_from_state_dict(architecture, state_dict, size, source, error_hint))


def _convert_resend(state_dict: StateDict, source: object) -> Model:
    """Convert `feature_extractor.*` and `cls_rel.*`."""
    resnet = pop_prefix(state_dict, "feature_extractor.")
    _remove_resend_duplicates(resnet, source)
    transformer = pop_prefix(state_dict, "cls_rel.")

    has_embedding_layer = "head.2.weight" in transformer or "head.0.bias" in transformer
    if has_embedding_layer:
        embedding_layer = pop_prefix(transformer, "head.0.")
        output_layer = pop_prefix(transformer, "head.2.")
    else:
        embedding_layer = {}
        output_layer = pop_prefix(transformer, "head.0.") or pop_prefix(transformer, "head.")
    require("weight" in output_layer, f"{source} is missing the last layer of cls_rel.head.")

    output_count = len(output_layer["weight"])
    if not has_embedding_layer:
        output_layer.setdefault("bias", torch.zeros(output_count))
    if output_count == 1:  # in the reference code, a positive score means different classes
        output_layer = {key: -tensor for key, tensor in output_layer.items()}

    width = len(transformer["proj.weight"])
    shape = HeadShape(
        width,
        depth=_count_blocks(transformer, r"blocks\.(\d+)\."),
        embedding=output_layer["weight"].shape[1] if has_embedding_layer else 0,
        mlp_ratio=len(transformer["blocks.0.mlp.fc1.weight"]) / width,
    )
    head_weights = (
        add_prefix(transformer, "relation.")
        | add_prefix(embedding_layer, "relation.embed.")
        | add_prefix(output_layer, "relation.output.")
    )
    heads = HeadsConfig(relation=shape, relation_outputs=output_count)
    return _build_resnet_model(resnet, heads, head_weights | state_dict, source)


def _remove_resend_duplicates(resnet: StateDict, source: object) -> None:
    """Remove `model_resnet.*`, where the reference code holds every layer a second time, and an unused classifier."""
    for key, tensor in pop_prefix(resnet, "model_resnet.").items():
        if not key.startswith("fc."):
            require(key in resnet, f"{source} is missing the weight feature_extractor.{key}.")
            require(torch.equal(resnet[key], tensor), f"In {source}, the two copies of {key} differ.")


def _convert_contrastive(state_dict: StateDict, source: object) -> Model:
    """Convert `base_model.*` and `contrastive_head.*`."""
    resnet = pop_prefix(state_dict, "base_model.")
    head = pop_prefix(state_dict, "contrastive_head.")
    return _build_projection_model(resnet, head, state_dict, source)


def _convert_csi(state_dict: StateDict, source: object) -> Model:
    """Convert CSI's flat layout, in which the heads are attributes of the ResNet."""
    head_prefixes = ("simclr_layer.", *_CSI_TRAINING_PREFIXES)
    head = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(head_prefixes)}
    model = _build_projection_model(_rename_shortcuts(state_dict), head, {}, source)
    _set_normalization(model, mean=0.5, std=0.5)
    return model


def _convert_resnet_and_head(state_dict: StateDict, source: object) -> Model:
    """Convert `resnet.*` and `head.*`, with the keys of either torchvision or SimCLRv2's PyTorch port."""
    resnet = pop_prefix(state_dict, "resnet.")
    head = pop_prefix(state_dict, "head.")
    is_simclr_v2 = "net.0.0.weight" in resnet
    if not is_simclr_v2:
        return _build_projection_model(resnet, head, state_dict, source)

    require(
        resnet["net.0.0.weight"].shape == _IMAGENET_STEM_SHAPE,
        f"{source} is a wide or selective-kernel SimCLRv2 network, and only 1x_sk0 networks load from a file; "
        "pass it in Python as an nn.Module.",
    )
    for pattern, replacement in _SIMCLR_V2_KEY_SUBSTITUTIONS.items():
        resnet = {re.sub(pattern, replacement, key): tensor for key, tensor in resnet.items()}
    if not head["layers.1.running_mean"].any():
        log.warning("The projection head in %s was never trained, so its features are a random projection.", source)
    model = _build_projection_model(resnet, head, state_dict, source)
    _set_normalization(model, mean=0.0, std=1.0)
    return model


# Each key is a regular expression that matches a state-dict key of that layout only, after any wrapper's prefix.
_CONVERTERS: dict[str, Callable[[StateDict, object], Model]] = {
    r"cls_rel\.": _convert_resend,
    r"feature_extractor\.model_resnet\.": _convert_resend,
    r"contrastive_head\.": _convert_contrastive,
    r"head\.(layers\.6|simclr_layer)\.": _convert_resnet_and_head,
    r"simclr_layer\.": _convert_csi,
}


def _build_projection_model(resnet: StateDict, head: StateDict, remaining: StateDict, source: object) -> Model:
    """Build a ResNet with CSI's or SimCLR's projection `head`. Any `remaining` key is reported as unexpected."""
    ignored_layers = []
    if pop_prefix(resnet, "fc."):
        ignored_layers.append("fc")
    for prefix in _CSI_TRAINING_PREFIXES:
        if pop_prefix(head, prefix):
            ignored_layers.append(prefix.removesuffix("."))

    if layers := pop_prefix(head, "simclr_layer."):
        projection = ProjectionConfig("csi", width=len(layers["2.weight"]), hidden=len(layers["0.weight"]))
    else:
        layers = pop_prefix(head, "layers.")
        projection = ProjectionConfig("simclr", width=len(layers["6.weight"]), hidden=len(layers["0.weight"]))
        for index in _SIMCLR_LINEAR_INDICES:  # a bias before batch norm is equivalent to a shift of the running mean
            mean_key = f"{index + 1}.running_mean"
            layers[mean_key] = layers[mean_key] - layers.pop(f"{index}.bias", 0)

    head_weights = add_prefix(layers, "projection.") | add_prefix(head, "head.") | remaining
    model = _build_resnet_model(resnet, HeadsConfig(projection=projection), head_weights, source)
    if ignored_layers:
        log.info("The features of %s are its projection head's output; ignoring %s.", source, ", ".join(ignored_layers))
    return model


def _build_resnet_model(resnet: StateDict, heads: HeadsConfig, head_weights: StateDict, source: object) -> Model:
    """Build a model from a ResNet's state dict, and from `head_weights` with the keys of `Model.state_dict`."""
    architecture = _infer_resnet_name(resnet)
    if architecture is None:
        raise UserError(f"The encoder in {source} is not a ResNet-18, -34, -50, -101 or -152.")
    encoder = create_encoder(architecture, pretrained=False, size=_get_resnet_input_size(architecture))
    model = Model(encoder, heads)
    normalization: StateDict = {"mean": model.mean, "std": model.std}
    load_state_dict_strict(model, normalization | add_prefix(resnet, "encoder.") | head_weights, source)
    return model


def _set_normalization(model: Model, mean: float, std: float) -> None:
    model.mean.fill_(mean)
    model.std.fill_(std)


def _rename_shortcuts(state_dict: StateDict) -> StateDict:
    """Rename `shortcut` to `downsample`, the only name in which common CIFAR ResNets differ from torchvision's."""
    return {key.replace(".shortcut.", ".downsample."): tensor for key, tensor in state_dict.items()}


def _infer_resnet_name(state_dict: StateDict) -> str | None:
    has_bottlenecks = any(".conv3." in key for key in state_dict)
    third_stage_depth = _count_blocks(state_dict, r"(?:.*\.)?layer3\.(\d+)\.")
    name = _RESNET_NAMES.get((has_bottlenecks, third_stage_depth))
    has_cifar_stem = any(
        key.endswith("conv1.weight") and tensor.shape == _CIFAR_STEM_SHAPE for key, tensor in state_dict.items()
    )
    if has_cifar_stem and f"{name}_cifar" in CIFAR_RESNETS:
        return f"{name}_cifar"
    return name


def _get_resnet_input_size(architecture: str) -> int:
    return CIFAR_IMAGE_SIZE if architecture in CIFAR_RESNETS else DEFAULT_IMAGE_SIZE


def _count_blocks(state_dict: StateDict, pattern: str) -> int:
    """Count the blocks whose keys match the regular expression `pattern`, whose first group is the block index."""
    indices = [int(match[1]) for key in state_dict if (match := re.match(pattern, key))]
    return max(indices, default=-1) + 1
