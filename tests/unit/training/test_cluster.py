"""Each launcher's variables go through a real Trainer, so that Lightning's own validation runs."""

from unittest import mock

import pytest
import pytorch_lightning as pl
import torch

import relood
from relood.training.cluster import detect_cluster_environment, resolve_device_options, start_ranks
from tests.helpers.fake_cuda import fake_cuda
from tests.helpers.slurm import create_srun_variables

pytestmark = pytest.mark.usefixtures("restored_environment")


def build_trainer(gpu_count=0, devices="auto", num_nodes=1):
    with fake_cuda(), mock.patch("torch.cuda.device_count", return_value=gpu_count):
        options = {"devices": devices, "num_nodes": num_nodes}
        options |= resolve_device_options(options, detect_cluster_environment(), on_cuda=gpu_count > 0)
        trainer = pl.Trainer(accelerator="cuda" if gpu_count else "cpu", logger=False, **options)
    if trainer.world_size > 1:
        trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    return trainer


@pytest.mark.parametrize("task_counts", [[2], [1, 1], [2, 2], [2, 1]])
@pytest.mark.parametrize("job_name", ["interactive", "bash", "job"])
def test_srun_tasks_form_one_run(restored_environment, task_counts, job_name):
    for rank in range(sum(task_counts)):
        restored_environment.update(create_srun_variables(task_counts, rank, JOB_NAME=job_name))
        trainer = build_trainer(gpu_count=4)
        assert (trainer.global_rank, trainer.world_size) == (rank, sum(task_counts))
        assert trainer.strategy.root_device == torch.device("cuda", int(restored_environment["SLURM_LOCALID"]))


@pytest.mark.parametrize("devices", ["auto", 1, [0], 4])
def test_srun_task_with_bound_gpu_uses_first_device(restored_environment, devices):
    restored_environment.update(create_srun_variables([4, 4], 6, NTASKS_PER_NODE=4))
    trainer = build_trainer(gpu_count=1, devices=devices, num_nodes=2)
    assert (trainer.global_rank, trainer.world_size) == (6, 8)
    assert trainer.strategy.root_device == torch.device("cuda", 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_NAME": "name", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NNODES": "1"},
        create_srun_variables([1, 1], NTASKS=1, NNODES=1, JOB_NAME="job"),
    ],
    ids=["salloc without srun", "sbatch from a step"],
)
def test_job_without_srun_starts_its_own_ranks(restored_environment, variables):
    restored_environment.update(variables)
    trainer = build_trainer(gpu_count=3)
    assert trainer.world_size == 3 and not trainer.strategy.cluster_environment.creates_processes_externally


def test_srun_steps_use_their_own_first_node_and_port(restored_environment):
    endpoints = []
    for step_id, nodes in enumerate(["node[1-2]", "node[3-4]"]):
        with mock.patch.dict(restored_environment, create_srun_variables([1, 1], STEP_ID=step_id, STEP_NODELIST=nodes)):
            cluster = detect_cluster_environment()
            endpoints.append((cluster.main_address, cluster.main_port))
    assert [address for address, _ in endpoints] == ["node1", "node3"] and endpoints[0][1] != endpoints[1][1]


def test_torchrun_accepts_unequal_nodes(restored_environment):
    restored_environment.update(TORCHELASTIC_RUN_ID="job", RANK="1", LOCAL_RANK="1", GROUP_RANK="0")
    restored_environment.update(WORLD_SIZE="3", LOCAL_WORLD_SIZE="2", GROUP_WORLD_SIZE="2")
    trainer = build_trainer()
    assert (trainer.global_rank, trainer.world_size, trainer.num_nodes) == (1, 3, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 1}, "2 processes on this node, but trainer.devices is 1"),
        ({"devices": "0,1,2"}, "2 processes on this node, but trainer.devices is 0,1,2"),
        ({"num_nodes": 3}, "2 nodes, but trainer.num_nodes is 3"),
    ],
)
def test_resolve_device_options_rejects_other_layout(restored_environment, options, message):
    restored_environment.update(create_srun_variables([2, 2]))
    with pytest.raises(relood.UserError, match=message):
        build_trainer(gpu_count=4, **options)


def test_start_ranks_explains_shared_gpu(restored_environment):
    restored_environment.update(create_srun_variables([2]))
    trainer = build_trainer(gpu_count=1)
    error = torch.distributed.DistBackendError("NCCL error\nDuplicate GPU detected : rank 0 and rank 1 both on 1000")
    with (
        mock.patch.object(trainer.strategy, "setup_environment", side_effect=error),
        pytest.raises(relood.UserError, match="share one GPU"),
    ):
        start_ranks(trainer, mock.Mock())


def test_train_rejects_spawned_ranks(train):
    with pytest.raises(relood.UserError, match=r"spawn.*trainer\.strategy"):
        train({"trainer.devices": 2, "trainer.strategy": "ddp_spawn"})
