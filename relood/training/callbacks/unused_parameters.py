"""DDP for encoders with parameters that get no gradient, such as DINOv2's mask token and CLIP's text tower."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.seed import isolate_rng
from torch import nn

from relood.models.model import Model


class UnusedParameterExclusion(pl.Callback):
    """Excludes the encoder's unused parameters from DDP's reducer, which would wait for their gradients.

    They are frozen only while DDP wraps the module. The optimizer keeps them, so its state has the same layout on any
    number of devices.
    """

    def __init__(self) -> None:
        self._parameters: list[nn.Parameter] = []

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if stage != "fit" or not isinstance(trainer.strategy, DDPStrategy):
            return
        if getattr(trainer.strategy, "_ddp_kwargs", {}).get("find_unused_parameters"):
            return  # the set may differ between ranks and steps, and DDP searches it each time
        self._parameters = find_unused_parameters(module.model)  # type: ignore[arg-type]
        for parameter in self._parameters:
            parameter.requires_grad_(False)

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not self._parameters:
            return
        strategy = trainer.strategy
        for parameter in self._parameters:
            parameter.requires_grad_(True)
            # A loss may still use it, such as a user's on CLIP's text tower, and the ranks must not diverge then.
            parameter.register_hook(lambda gradient: strategy.reduce(gradient.clone(), reduce_op="mean"))
        self._parameters = []
        strategy.setup_optimizers(trainer)  # Lightning restores a checkpoint's optimizer state after this hook


def find_unused_parameters(model: Model) -> list[nn.Parameter]:
    """Return the encoder's trainable parameters that its output does not depend on, without changing any state."""
    parameters = [parameter for parameter in model.encoder.parameters() if parameter.requires_grad]
    if not parameters:
        return []
    training_modes = {layer: layer.training for layer in model.modules()}
    pixels = torch.zeros(1, 3, model.size, model.size, dtype=torch.uint8, device=model.mean.device)
    try:
        with isolate_rng(include_cuda=False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            output = model.eval().encode(pixels)
            if not output.requires_grad:
                return parameters
            gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
    finally:
        for layer, mode in training_modes.items():
            layer.training = mode
    return [parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is None]
