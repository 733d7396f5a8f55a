"""The optimizer and learning rate schedule of every objective."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from timm.optim import Lars
from torch import nn

from relood.errors import require

# The trust coefficient of LARS (You et al. 2017), as in ReSeND.
_LARS_TRUST_COEFFICIENT = 0.001
_LARS_EPSILON = 1e-8
# The `steps` schedule multiplies the learning rate by this at each milestone.
_MILESTONE_DECAY = 0.1


@dataclass
class OptimizerConfig:
    """The optimizer and its learning rate schedule. The defaults are ReSeND's.

    Args:
        name: `lars`, `sgd` or `adamw`.
        lr: The learning rate after the warm-up.
        encoder_lr_scale: The encoder's learning rate, as a multiple of `lr`.
        momentum: The momentum of LARS and SGD.
        weight_decay: The weight decay coefficient.
        decay_vectors: Whether weight decay and LARS's scaling also apply to biases and normalization layers.
        warmup: The number of linear warm-up steps or, below 1, their fraction of the run.
        schedule: After the warm-up: `constant`, `cosine`, or `steps`, which divides by 10 at each milestone.
        milestones: Fractions of the run, for the `steps` schedule.
        nesterov: Whether to use Nesterov momentum.

    Raises:
        UserError: If a value is negative, or `nesterov` is set without a `momentum`.
    """

    name: Literal["lars", "sgd", "adamw"] = "lars"
    lr: float = 0.008
    encoder_lr_scale: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 5e-4
    decay_vectors: bool = True
    warmup: float = 500
    schedule: Literal["constant", "cosine", "steps"] = "constant"
    milestones: tuple[float, ...] = (1 / 3, 2 / 3)
    nesterov: bool = False

    def __post_init__(self) -> None:
        for key in ("lr", "encoder_lr_scale", "momentum", "weight_decay", "warmup"):
            value = getattr(self, key)
            require(value >= 0, f"model.optimizer.{key} must be at least 0, got {value}.")
        require(
            self.momentum or not self.nesterov, "model.optimizer.nesterov needs a model.optimizer.momentum above 0."
        )

    def build(
        self, module: nn.Module, encoder: nn.Module, total_steps: int, fused: bool = True
    ) -> OptimizerLRSchedulerConfig:
        """Build the optimizer and its scheduler.

        Args:
            module: The module whose trainable parameters are optimized.
            encoder: The submodule to which `encoder_lr_scale` applies.
            total_steps: The number of optimizer steps in the run.
            fused: Whether AdamW uses its fused implementation.

        Returns:
            The return value for `LightningModule.configure_optimizers`.
        """
        optimizer = self._create_optimizer(self._group_parameters(module, encoder), fused)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.compute_lr_multiplier(step, total_steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def compute_lr_multiplier(self, step: int, total_steps: int) -> float:
        """Compute the schedule's value for one update.

        Args:
            step: The number of completed optimizer steps.
            total_steps: The number of optimizer steps in the run.

        Returns:
            The learning rate of the next update, as a multiple of `lr`.
        """
        warmup_steps = round(self.warmup if self.warmup >= 1 else self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        if self.schedule == "cosine":
            progress = min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))
            return (1 + math.cos(math.pi * progress)) / 2
        if self.schedule == "steps":
            passed_count = sum(step >= milestone * total_steps for milestone in self.milestones)
            return _MILESTONE_DECAY**passed_count
        return 1.0

    def _group_parameters(self, module: nn.Module, encoder: nn.Module) -> list[dict[str, Any]]:
        """Return one parameter group for each combination of learning rate and weight decay."""
        encoder_parameters = set(encoder.parameters())
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in module.parameters():
            if parameter.requires_grad:
                lr = self.lr * (self.encoder_lr_scale if parameter in encoder_parameters else 1)
                weight_decay = self.weight_decay if self.decay_vectors or parameter.ndim > 1 else 0
                groups.setdefault((lr, weight_decay), []).append(parameter)
        return [
            {"params": parameters, "lr": lr, "weight_decay": weight_decay}
            for (lr, weight_decay), parameters in groups.items()
        ]

    def _create_optimizer(self, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
        if self.name == "lars":
            return Lars(
                groups,
                self.lr,
                self.momentum,
                nesterov=self.nesterov,
                trust_coeff=_LARS_TRUST_COEFFICIENT,
                eps=_LARS_EPSILON,
                always_adapt=self.decay_vectors,
                foreach=True,
            )
        if self.name == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.nesterov)
        return torch.optim.AdamW(groups, self.lr, fused=fused)
