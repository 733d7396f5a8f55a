"""State-dict utilities: strict loading, and key prefixes."""

from collections.abc import Collection

from torch import Tensor, nn

from relood.errors import UserError

type StateDict = dict[str, Tensor]


def load_state_dict_strict(network: nn.Module, state_dict: StateDict, source: object, error_hint: str = "") -> None:
    """Load `state_dict` into `network`. Only batch norm's `num_batches_tracked` may be missing.

    Args:
        network: The module to load into.
        state_dict: The weights.
        source: The file to name in error messages.
        error_hint: Text to append to error messages, starting with "; ".

    Raises:
        UserError: If a weight is missing or unexpected, or has the wrong shape.
    """
    expected = network.state_dict()
    missing_keys = [key for key in expected if key not in state_dict and not key.endswith("num_batches_tracked")]
    if missing_keys:
        raise UserError(f"{source} is missing the weight {summarize_keys(missing_keys)}{error_hint}.")
    unexpected_keys = [key for key in state_dict if key not in expected]
    if unexpected_keys:
        raise UserError(f"{source} has the unexpected weight {summarize_keys(unexpected_keys)}{error_hint}.")
    for key, tensor in state_dict.items():
        if tensor.shape != expected[key].shape:
            raise UserError(
                f"In {source}, {key} has the shape {tuple(tensor.shape)}, "
                f"expected {tuple(expected[key].shape)}{error_hint}."
            )
    network.load_state_dict(expected | state_dict)


def pop_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    """Remove the entries whose keys start with `prefix` from `state_dict`, and return them without the prefix."""
    return {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}


def add_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def summarize_keys(keys: Collection[str]) -> str:
    """Format one or more `keys` for a message, such as "fc.weight and 3 more"."""
    first_key = next(iter(keys))
    return f"{first_key} and {len(keys) - 1} more" if len(keys) > 1 else first_key
