"""`torch.compile` for the parts of a training step, with a fallback to eager execution."""

import logging
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._functorch import config as functorch_config

from relood.errors import summarize_error

# Compiling takes about a minute on a GPU and saves a few milliseconds per batch, so shorter runs would lose time.
_MIN_BATCHES_TO_COMPILE = 10_000

log = logging.getLogger(__name__)


class StepCompiler(pl.Callback):
    """Runs functions compiled while a trainer computes gradients, and eagerly at all other times.

    The modules themselves are never wrapped, so checkpoints, copies and validation's other shapes are unaffected.

    Args:
        enabled: Whether to compile; with None, only for long runs on CUDA.
    """

    def __init__(self, enabled: bool | None) -> None:
        self.enabled = enabled
        self._is_active = False
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        batch_count = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
        is_worthwhile = module.device.type == "cuda" and batch_count >= _MIN_BATCHES_TO_COMPILE
        self._is_active = is_worthwhile if self.enabled is None else self.enabled
        if self._is_active and trainer.is_global_zero:
            log.info("Compiling the model in the first step; set model.compile to false to disable that.")

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._is_active = False
        self._compiled = {}

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function or module, as one compiled graph if possible.

        Args:
            function: The function or module. It is compiled at its first call, and cached by identity.
            *arguments: Its positional arguments.

        Returns:
            `function(*arguments)`.
        """
        if not (self._is_active and torch.is_grad_enabled()):
            return function(*arguments)
        if function not in self._compiled:
            self._compiled[function] = _compile_function(function)
        try:
            # By default the backward graph compiles inside `backward`, where it is too late to fall back.
            with functorch_config.patch(force_non_lazy_backward_lowering=True):
                return self._compiled[function](*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            name = getattr(function, "__name__", type(function).__name__)
            cause = summarize_error(getattr(error, "inner_exception", error))
            log.warning("Cannot compile %s, so it runs uncompiled: %s.", name, cause)
        self._compiled[function] = function
        return function(*arguments)


def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    owner = getattr(function, "__self__", function)
    layers = owner.modules() if isinstance(owner, nn.Module) else ()
    # SyncBatchNorm's collectives and data-dependent indexing do not trace into one graph.
    if any(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in layers):
        rank_zero_only(log.info)("The encoder is not compiled; to compile it, set trainer.sync_batchnorm to false.")
        return function
    # With `fullgraph`, a failure precedes all of the function's side effects, so it can be run again.
    return torch.compile(function, fullgraph=True)


def mark_variable_length(*tensors: torch.Tensor) -> None:
    """Declare that the first dimension differs between batches, so that one compiled graph serves them all."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
