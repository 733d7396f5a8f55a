"""A test double for one GPU. Values are real and on the CPU, but CUDA's rules about devices are enforced.

It cannot show anything of kernels, speed, memory, mixed precision, NCCL or FAISS; `pytest -m gpu` is for those.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import relood

CUDA = torch.device("cuda", 0)
_PACKAGE_DIRECTORY = str(Path(relood.__file__).parent)
_SYNCHRONIZING_FUNCTIONS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__format__",
    "unique",
    "nonzero",
    "bincount",
}
_IGNORED_FUNCTIONS = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "__reduce_ex__"}


def is_on_gpu(tensor):
    """The flag is on the storage, so views and parameters share it."""
    return not tensor.is_meta and getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark_on_gpu(result):
    for tensor in _list_tensors(result):
        tensor.untyped_storage().on_gpu = True
    return result


def _list_tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _is_cuda(device):
    return str(device).startswith("cuda")


class FakeCudaMode(TorchFunctionMode):
    """`synchronizations` counts, by calling function in relood, the calls that would block on the GPU."""

    def __init__(self):
        super().__init__()
        self.synchronizations = Counter()
        self.operation_count = 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if name in _IGNORED_FUNCTIONS:
            return function(*arguments, **options)
        if name == "__get__":
            return self._get_attribute(function, arguments[0])
        if name == "pin_memory":
            return arguments[0]
        if name in ("to", "cpu", "cuda"):
            return self._move(arguments[0], arguments[1:] if name == "to" else [name], options)
        if options.get("device") is not None:
            return self._create(function, name, arguments, options)
        on_gpu = self._check_devices(name, arguments, options)
        self.operation_count += on_gpu
        result = function(*arguments, **options)
        return _mark_on_gpu(result) if on_gpu else result

    def _get_attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if name in ("device", "is_cuda", "is_cpu", "grad") and is_on_gpu(tensor):
            cuda_attributes = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return cuda_attributes[name] if name in cuda_attributes else _mark_on_gpu(getter(tensor))
        return getter(tensor)

    def _move(self, tensor, arguments, options):
        copy = options.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        reference = next(iter(_list_tensors(arguments)), tensor if device is None else None)
        on_gpu = _is_cuda(device) if reference is None else is_on_gpu(reference)
        changes_device = on_gpu != is_on_gpu(tensor)
        if changes_device and not non_blocking:
            self._record_synchronization()
        result = tensor.to(
            dtype or tensor.dtype, copy=copy or changes_device, memory_format=layout or torch.preserve_format
        )
        return _mark_on_gpu(result) if on_gpu else result

    def _create(self, function, name, arguments, options):
        on_gpu = _is_cuda(options["device"])
        if on_gpu:
            options["device"] = "cpu"
        result = function(*arguments, **options)
        if name in ("tensor", "as_tensor") and on_gpu != is_on_gpu(result):
            self._record_synchronization()
            result = result.clone()
        return _mark_on_gpu(result) if on_gpu else result

    def _check_devices(self, name, arguments, options):
        """Return whether the result is on the GPU, or raise as CUDA would."""
        tensors = _list_tensors((arguments, options))
        if not any(map(is_on_gpu, tensors)):
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _SYNCHRONIZING_FUNCTIONS | {"new_tensor"}:
            self._record_synchronization()
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in _list_tensors(arguments[1]) if index.ndim]
            if not is_on_gpu(arguments[0]) and any(map(is_on_gpu, indices)):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            if any(index.dtype == torch.bool or not is_on_gpu(index) for index in indices):
                self._record_synchronization()
            is_copy = name == "__setitem__" and not indices
            tensors = [arguments[0], *([] if is_copy else _list_tensors(arguments[2:]))]
        elif name == "copy_":
            tensors = arguments[:1]
        on_gpu = any(map(is_on_gpu, tensors))
        if on_gpu and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors on the same device, but found cuda:0 and cpu")
        return on_gpu

    def _record_synchronization(self):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            frame = frame.f_back
        if frame:
            self.synchronizations[f"{Path(frame.f_code.co_filename).name}: {frame.f_code.co_name}"] += 1


@contextlib.contextmanager
def fake_cuda():
    def create_stub(value):
        return lambda *_, **__: value

    return_values = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": "fake"}
    return_values |= {"is_bf16_supported": True, "get_device_capability": (9, 0), "get_rng_state_all": []}
    return_values |= dict.fromkeys(
        ["set_device", "_lazy_init", "set_rng_state_all", "empty_cache", "is_current_stream_capturing"]
    )
    with (
        mock.patch.multiple(torch.cuda, **{name: create_stub(value) for name, value in return_values.items()}),
        mock.patch.multiple(torch.accelerator, is_available=create_stub(False), current_accelerator=create_stub(None)),
        mock.patch("torch._C._cuda_clearCublasWorkspaces", create=True),
        FakeCudaMode() as mode,
    ):
        yield mode
