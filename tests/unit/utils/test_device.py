import os

import pytest
import torch

from relood.utils.device import get_default_worker_count, get_srun_task_counts, has_fast_bfloat16
from tests.helpers.slurm import create_srun_variables


def test_has_fast_bfloat16_is_false_without_private_torch_function(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    assert not has_fast_bfloat16("cpu")


@pytest.mark.parametrize("task_counts", [[1], [4], [2, 1], [12, 12, 12, 3, 1, 1]])
def test_get_srun_task_counts_parses_layout(restored_environment, task_counts):
    restored_environment.update(create_srun_variables(task_counts))
    assert get_srun_task_counts() == task_counts


@pytest.mark.parametrize(("step_id", "expected"), [("0", [4, 4]), ("4294967290", [])], ids=["srun", "salloc's shell"])
def test_get_srun_task_counts_needs_only_job_layout(restored_environment, step_id, expected):
    restored_environment.update(SLURM_STEP_ID=step_id, SLURM_NTASKS="8", SLURM_NNODES="2")
    assert get_srun_task_counts() == expected


@pytest.mark.parametrize(
    ("has_terminal", "is_task_process", "expected"),
    [(True, False, []), (True, True, [2]), (False, False, [2])],
    ids=["command in the shell", "the task itself", "srun in the shell"],
)
def test_get_srun_task_counts_under_pty(
    restored_environment, monkeypatch, tmp_path, has_terminal, is_task_process, expected
):
    task_pid = os.getpid() if is_task_process else os.getppid()
    restored_environment.update(create_srun_variables([2], PTY_PORT=40000, TASK_PID=task_pid))
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull if has_terminal else str(tmp_path / "missing"))
    assert get_srun_task_counts() == expected


@pytest.mark.parametrize(
    ("variables", "visible_cores", "process_count", "expected"),
    [
        pytest.param({}, 48, 4, 12, id="no scheduler"),
        pytest.param(create_srun_variables([4] * 4, CPUS_PER_TASK=12), 12, 4, 12, id="bound cores"),
        pytest.param(create_srun_variables([4] * 4, CPUS_PER_TASK=6), 128, 4, 6, id="unbound cores"),
        pytest.param(create_srun_variables([4] * 4, CPUS_ON_NODE=32), 32, 4, 8, id="cores for the node"),
        pytest.param(create_srun_variables([4] * 4, CPUS_ON_NODE=32), 32, 1, 8, id="one GPU for each task"),
        pytest.param(create_srun_variables([1] * 4, CPUS_PER_TASK=24), 24, 4, 6, id="torchrun in srun"),
        pytest.param(create_srun_variables([1], CPUS_PER_TASK=24), 24, 4, 6, id="one task"),
        pytest.param(create_srun_variables([3, 1], CPUS_ON_NODE=12), 12, 3, 4, id="larger node"),
        pytest.param(create_srun_variables([3, 1], 3, CPUS_ON_NODE=12), 12, 1, 12, id="smaller node"),
        pytest.param({"SLURM_NTASKS": "4", "SLURM_CPUS_PER_TASK": "3"}, 12, 1, 12, id="salloc without srun"),
    ],
)
def test_get_default_worker_count_divides_cores(
    restored_environment, monkeypatch, variables, visible_cores, process_count, expected
):
    restored_environment.update(variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(visible_cores))
    assert get_default_worker_count("cuda", process_count) == expected
