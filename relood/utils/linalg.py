"""Linear layers and top-k selection, with faster CPU implementations than torch's defaults."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN compiles a kernel for each shape. A single call repays that only above this many multiplications.
_ONEDNN_MIN_MULTIPLICATIONS = 1 << 28
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # private, and absent from some builds


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`. On AMD processors, oneDNN is twice as fast as torch's default, MKL."""
    if _ONEDNN_LINEAR and _supports_cpu_fast_path(inputs, weight) and not torch.is_autocast_enabled("cpu"):
        bias = None if bias is None else bias.contiguous()
        return _ONEDNN_LINEAR(inputs.contiguous(), weight.contiguous(), bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def compute_linear_uncached(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for shapes that are unlikely to be in oneDNN's kernel cache or to recur."""
    is_large = not torch.compiler.is_exporting() and len(inputs) * weight.numel() > _ONEDNN_MIN_MULTIPLICATIONS
    return compute_linear(inputs, weight) if is_large else F.linear(inputs, weight)


def select_top_k(values: Tensor, k: int) -> Tensor:
    """Return the `k` largest values of each row, unsorted. NumPy's vectorized partition is far faster than `topk`."""
    if _supports_cpu_fast_path(values):
        return torch.from_numpy(np.partition(values.detach().numpy(), -k)[:, -k:])
    return values.topk(k, sorted=False).values


def _supports_cpu_fast_path(*tensors: Tensor) -> bool:
    """Return whether all are non-empty float32 on the CPU, and neither autograd nor an exporter is recording."""
    return not torch.compiler.is_exporting() and all(
        tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.numel() > 0
        and not (tensor.requires_grad and torch.is_grad_enabled())
        for tensor in tensors
    )
