"""The environment of a SLURM task, as recorded under SLURM 22.05."""

from itertools import groupby


def create_srun_variables(task_counts, rank=0, **overrides):
    """Return the variables of `srun --ntasks` inside `salloc`, with `task_counts[i]` tasks on node i + 1."""
    tasks = [(node, local_rank) for node, count in enumerate(task_counts) for local_rank in range(count)]
    runs = [(count, len(list(nodes))) for count, nodes in groupby(task_counts)]
    layout = ",".join(f"{count}(x{repeats})" if repeats > 1 else str(count) for count, repeats in runs)
    nodes = f"node[1-{len(task_counts)}]"
    job = {"JOB_ID": 7, "JOB_NAME": "interactive", "NTASKS": len(tasks), "NNODES": len(task_counts), "NODELIST": nodes}
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": len(tasks), "STEP_TASKS_PER_NODE": layout, "STEP_NODELIST": nodes}
    task = {"PROCID": rank, "NODEID": tasks[rank][0], "LOCALID": tasks[rank][1]}
    return {f"SLURM_{name}": str(value) for name, value in (job | step | task | overrides).items()}
