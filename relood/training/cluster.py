"""Cluster environments: the layout of a job's ranks, whether Lightning, torchrun or SLURM starts them."""

import os
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher

from relood.errors import UserError, require
from relood.training.distributed import Watchdog
from relood.utils.device import get_srun_task_counts

# The default MASTER_PORT of a SLURM step. The port count is prime, so that consecutive jobs cover the whole range.
_FIRST_PORT = 15000
_PORT_COUNT = 9973
_PORTS_PER_JOB = 100


class TorchrunEnvironment(TorchElasticEnvironment):
    """torchrun, with any number of ranks on each node."""

    def __init__(self) -> None:
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size()))
        self.node_count = int(os.environ.get("GROUP_WORLD_SIZE", self.world_size() // self.local_world_size))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept unequal nodes, which Lightning rejects. `resolve_device_options` has checked the user's values."""


class SrunEnvironment(SLURMEnvironment):
    """A job step of srun, with any number of tasks on each node, and with or without --ntasks-per-node."""

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)  # Lightning's requeue would save elsewhere, in mid-step
        task_counts = get_srun_task_counts()
        self.local_world_size = task_counts[int(os.environ["SLURM_NODEID"])]
        self.node_count = len(task_counts)
        # Lightning's defaults come from the job, which may have more nodes than this step, and concurrent steps.
        if step_nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(step_nodes))
        port_offset = _PORTS_PER_JOB * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(_FIRST_PORT + port_offset % _PORT_COUNT))
        os.environ["MASTER_ADDR"] = self.main_address

    @staticmethod
    def _validate_srun_variables() -> None:
        """Accept --ntasks without --ntasks-per-node, which Lightning rejects."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept unequal nodes, which Lightning rejects. `resolve_device_options` has checked the user's values."""


class BoundGpuEnvironment(SrunEnvironment):
    """Tasks that each see only their own GPU, as with --gpus-per-task=1.

    Lightning indexes the visible GPUs by the local rank, so each task is presented as a node with one device.
    """

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()


type LauncherEnvironment = TorchrunEnvironment | SrunEnvironment


def detect_cluster_environment() -> LauncherEnvironment | None:
    """Return the environment of the launcher that has started every rank, or None if Lightning is to start them."""
    if TorchrunEnvironment.detect():
        return TorchrunEnvironment()
    return SrunEnvironment() if sum(get_srun_task_counts()) > 1 else None


def resolve_device_options(
    options: dict[str, Any], environment: LauncherEnvironment | None, on_cuda: bool
) -> dict[str, Any]:
    """Return the Trainer's `devices`, `num_nodes` and `plugins` for this job."""
    if environment is None:
        # Lightning assumes that a SLURM job has one task per device, and would train on the first device alone.
        return {"plugins": [LightningEnvironment()] if "SLURM_NTASKS" in os.environ else []}
    local_world_size = environment.local_world_size
    node_count = environment.node_count
    require(
        options["num_nodes"] in (1, node_count),
        f"This job has {node_count} nodes, but trainer.num_nodes is {options['num_nodes']}; leave it unset.",
    )
    devices = options["devices"]
    if str(devices) in ("auto", "-1"):
        devices = local_world_size
    has_bound_gpu = (
        on_cuda and isinstance(environment, SrunEnvironment) and torch.cuda.device_count() < local_world_size
    )
    device_count = _count_devices(devices)
    require(
        device_count == local_world_size or (has_bound_gpu and device_count == 1),
        f"This job has {local_world_size} processes on this node, but trainer.devices is {devices}; start one for each "
        "device, or set trainer.devices to auto.",
    )
    if has_bound_gpu:
        return {"devices": 1, "num_nodes": environment.world_size(), "plugins": [BoundGpuEnvironment()]}
    return {"devices": devices, "num_nodes": node_count, "plugins": [environment]}


def _count_devices(devices: int | str | list[int]) -> int | None:
    """Return how many devices a value of trainer.devices selects, or None if it is invalid."""
    if isinstance(devices, list):
        return len(devices)
    if "," in str(devices):
        return len(str(devices).strip(", ").split(","))
    return int(devices) if str(devices).isdigit() else None


def start_ranks(trainer: pl.Trainer, watchdog: Watchdog) -> None:
    """Start and connect the ranks as `trainer.fit` would, which then reuses them. Block until all have joined."""
    strategy = trainer.strategy
    if strategy.launcher is None:
        return
    require(
        isinstance(strategy.launcher, _SubprocessScriptLauncher),
        "`relood train` cannot fork or spawn its ranks; run it as a script or command, with trainer.strategy ddp.",
    )

    def connect_ranks() -> None:
        environment = strategy.cluster_environment  # type: ignore[attr-defined]
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        watchdog.connect(trainer.global_rank, trainer.world_size)
        try:
            strategy.setup_environment()
        except dist.DistBackendError as error:
            if "Duplicate GPU" not in str(error):
                raise
            raise UserError("Several ranks share one GPU; request one for each, as with --gpus-per-task=1.") from error

    strategy.launcher.launch(connect_ranks, trainer=trainer)
