"""Code-free serialization of a module: a JSON-compatible list of core ATen operations, and its interpreter."""

import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any, TypedDict

import torch
from torch import Tensor, fx, nn

from relood.errors import UserError
from relood.models.layers import encode_padded

# The Python operators that a graph applies to shapes and to tuples of outputs.
_PYTHON_OPERATORS = {
    function.__name__: function
    for function in (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)
}
# ATen operators outside the core set that are also allowed, since they have no side effects.
_EXTRA_ATEN_OPERATORS = re.compile(
    r"(scaled_dot_product_attention|adaptive_max_pool\dd|_?upsample_\w+)\.(default|vec)",
)
# The types of the `torch.*` constants that can be arguments.
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
# The name of the graph's input. All other values are named by number.
_INPUT_NAME = "images"


class Step(TypedDict):
    """One operation of a program.

    Attributes:
        name: The name of the result.
        op: The operator, such as "convolution.default".
        args: The positional arguments, in the format of `_encode_argument`.
        kwargs: The keyword arguments, in the same format.
    """

    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any]


class Program(TypedDict):
    """A traced module without its weights. The keys are stored in detector files.

    Attributes:
        tensors: The shape and the dtype of each weight, by name.
        steps: The operations in execution order. The last one computes the output.
    """

    tensors: dict[str, list[Any]]
    steps: list[Step]


class TracedGraph(nn.Module):
    """Interprets a `Program`. Its weights are uninitialized buffers until `load_state_dict` is called.

    Raises:
        UserError: If the program contains an operator or a dtype that is not allowed.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.steps = program["steps"]
        for name, (shape, dtype) in program["tensors"].items():
            self.register_buffer(name, torch.empty(shape, dtype=_resolve_constant(dtype)))
        self._last_uses = _find_last_uses(self.steps)
        for step in self.steps:
            _resolve_operator(step["op"])  # reject a forbidden operator on loading, not on the first call
        # `squeeze()` would remove the batch dimension of a single image.
        self._min_batch_size = 2 if any(map(_squeezes_first_dimension, self.steps)) else 1

    def forward(self, images: Tensor) -> Tensor:
        return encode_padded(self._run_steps, images, self._min_batch_size)

    def _run_steps(self, images: Tensor) -> Tensor:
        values = dict(self.named_buffers(remove_duplicate=False)) | {_INPUT_NAME: images}
        for step, last_used_names in zip(self.steps, self._last_uses, strict=True):
            args = _decode_argument(step["args"], values, images.device)
            kwargs = {key: _decode_argument(value, values, images.device) for key, value in step["kwargs"].items()}
            values[step["name"]] = _resolve_operator(step["op"])(*args, **kwargs)
            for name in last_used_names:  # free activations as early as possible
                del values[name]
        return values[self.steps[-1]["name"]]


def trace_module(network: nn.Module, example_images: Tensor) -> tuple[Program, dict[str, Tensor]]:
    """Trace `network` with a dynamic batch size, and return the program and the state dict of a `TracedGraph`.

    Values that do not depend on the images, such as resampled position embeddings, are constant-folded into weights.
    """
    exported = _export_to_core_aten(network, example_images)
    signature = exported.graph_signature
    exported_tensors = exported.state_dict | exported.constants
    tensor_keys = {spec.arg.name: spec.target for spec in signature.input_specs}

    constants: dict[fx.Node, Any] = {}
    value_names: dict[fx.Node, str] = {}
    state_dict: dict[str, Tensor] = {}
    steps = []
    for node in _find_live_nodes(exported.graph, signature.user_outputs):
        if node.name in signature.user_inputs:
            value_names[node] = _INPUT_NAME
        elif node.op == "placeholder":
            constants[node] = exported_tensors[tensor_keys[node.name]].detach()
        elif all(input_node in constants for input_node in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*args, **kwargs)
        else:
            for input_node in node.all_input_nodes:
                name = value_names.setdefault(input_node, str(len(value_names)))
                if input_node in constants:
                    state_dict[name] = constants[input_node]
            value_names[node] = str(len(value_names))
            steps.append(_encode_step(node, value_names))
    tensors = {name: [list(tensor.shape), str(tensor.dtype)] for name, tensor in state_dict.items()}
    return {"tensors": tensors, "steps": steps}, state_dict


def _export_to_core_aten(network: nn.Module, example_images: Tensor) -> torch.export.ExportedProgram:
    decompositions = torch.export.default_decompositions()
    decompositions.pop(torch.ops.aten.scaled_dot_product_attention.default)  # keeps its fused kernels
    dynamic_batch = {0: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(network, (example_images,), dynamic_shapes=(dynamic_batch,))
        return exported.run_decompositions(decompositions)


def _find_live_nodes(graph: fx.Graph, output_names: Collection[object]) -> list[Any]:
    """Return the nodes that the output depends on, in execution order, and therefore with the output last."""
    live_nodes = {node for node in graph.nodes if node.name in output_names}
    for node in reversed(graph.nodes):
        if node in live_nodes:
            live_nodes.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in live_nodes]


def _squeezes_first_dimension(step: Step) -> bool:
    return step["op"] == "squeeze.dims" and 0 in step["args"][1]


def _find_last_uses(steps: list[Step]) -> list[list[str]]:
    """Return, for each step, the names of the values that no later step reads."""
    last_use_indices = {name: index for index, step in enumerate(steps) for name in _iterate_value_names(step)}
    last_uses: list[list[str]] = [[] for _ in steps]
    for name, index in last_use_indices.items():
        last_uses[index].append(name)
    return last_uses


def _iterate_value_names(encoded: Any) -> Iterator[str]:
    """Yield the names of the values that a step or an encoded argument refers to."""
    if isinstance(encoded, dict) and isinstance(encoded.get("value"), str):
        yield encoded["value"]
    elif isinstance(encoded, dict):
        yield from _iterate_value_names(list(encoded.values()))
    elif isinstance(encoded, list):
        for item in encoded:
            yield from _iterate_value_names(item)


@cache
def _resolve_operator(name: str) -> Callable[..., Any]:
    """Return an allowed operator. Core ATen operators have no side effects, while others read and write files."""
    if name in _PYTHON_OPERATORS:
        return _PYTHON_OPERATORS[name]
    if name == "view.default":  # the strides can differ from those during tracing
        return torch.reshape
    packet_name, _, overload_name = name.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    overload = getattr(packet, overload_name, None)
    is_allowed = torch.Tag.core in getattr(overload, "tags", ()) or _EXTRA_ATEN_OPERATORS.fullmatch(name)
    if overload is None or not is_allowed:
        raise UserError(f"The operation {name} is not one of PyTorch's core tensor operations.")
    return overload


def _resolve_constant(name: str) -> Any:
    constant = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(constant, _CONSTANT_TYPES):
        raise UserError(f"{name} is not a PyTorch dtype, layout or memory format.")
    return constant


def _encode_step(node: Any, value_names: dict[fx.Node, str]) -> Step:
    return {
        "name": value_names[node],
        "op": node.target.__name__,
        "args": _encode_argument(node.args, value_names),
        "kwargs": {key: _encode_argument(value, value_names) for key, value in node.kwargs.items()},
    }


def _encode_argument(argument: Any, value_names: dict[fx.Node, str]) -> Any:
    """Convert an argument to JSON-compatible values. Nodes, devices and torch constants become one-key dicts."""
    if isinstance(argument, list | tuple):
        return [_encode_argument(item, value_names) for item in argument]
    if isinstance(argument, fx.Node):
        return {"value": value_names[argument]}
    if isinstance(argument, torch.device):
        return {"device": None}  # the input's device at run time
    if isinstance(argument, _CONSTANT_TYPES):
        return {"constant": str(argument)}
    if argument is None or isinstance(argument, int | float | str):
        return argument
    raise UserError(f"An argument of the type {type(argument).__name__} cannot be serialized.")


def _decode_argument(encoded: Any, values: dict[str, Tensor], device: torch.device) -> Any:
    if isinstance(encoded, list):
        return [_decode_argument(item, values, device) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if "value" in encoded:
        return values[encoded["value"]]
    if "constant" in encoded:
        return _resolve_constant(encoded["constant"])
    return device
