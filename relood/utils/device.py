"""The default device, its precision support, and thread and worker counts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_MAX_WORKER_COUNT = 16
# When the network runs on the CPU, it needs most of the cores itself.
_CORES_PER_WORKER_ON_CPU = 8
# SLURM numbers its own steps, such as the shell of salloc, from here up. A batch script has no step number.
_FIRST_RESERVED_STEP_ID = 0xFFFFFFF0


def get_default_device() -> torch.device:
    """Return this process's current GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_fast_bfloat16(device_type: str) -> bool:
    """Return whether the device has native bfloat16 instructions. Emulated, bfloat16 is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # This function is private. If a torch release removes it, float32 is the safe choice.
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device_type == "cpu" and is_supported()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE float32 on CUDA. TF32 has 10 mantissa bits, so features would differ from those of a CPU."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one intra-op thread."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def get_default_worker_count(device_type: str, process_count: int = 1) -> int:
    """Return the number of DataLoader workers for each of this node's `process_count` processes."""
    core_count = os.process_cpu_count() or 1
    task_counts = get_srun_task_counts()
    # SLURM has already divided the cores among the tasks, whether or not it has bound the tasks to them.
    if sum(task_counts) > 1:
        local_task_count = task_counts[int(os.environ.get("SLURM_NODEID", 0))]
        node_core_count = int(os.environ.get("SLURM_CPUS_ON_NODE", core_count * local_task_count))
        task_core_count = int(os.environ.get("SLURM_CPUS_PER_TASK", node_core_count // local_task_count))
        core_count = min(core_count, task_core_count)
        process_count = max(1, process_count // local_task_count)
    cores_per_worker = _CORES_PER_WORKER_ON_CPU if device_type == "cpu" else 1
    return min(_MAX_WORKER_COUNT, core_count // process_count // cores_per_worker)


def get_srun_task_counts() -> list[int]:
    """Return the task count on each node of the srun step that this process is a rank of, or [] if it is not a rank."""
    if int(os.environ.get("SLURM_STEP_ID", _FIRST_RESERVED_STEP_ID)) >= _FIRST_RESERVED_STEP_ID:
        return []
    task_count = int(os.environ.get("SLURM_NTASKS", 1))
    node_count = int(os.environ.get("SLURM_NNODES", 1))
    # A job that is submitted from a step inherits that step's variables.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", task_count)) != task_count or _is_in_srun_shell():
        return []
    # A container may be passed only the variables that Lightning reads, which imply equal nodes.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", f"{task_count // node_count}(x{node_count})")
    task_counts = []
    for count, repeat_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):  # "2(x3),1"
        task_counts += [int(count)] * int(repeat_count or 1)
    return task_counts


def _is_in_srun_shell() -> bool:
    """Return whether this is a command in the shell of `srun --pty`, which that step's other tasks do not run."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:  # the tasks of an srun in that shell inherit the variable, but not the controlling terminal
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
