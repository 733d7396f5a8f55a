"""Kill training at random times, rerun the same command, and compare with an uninterrupted run (Linux).

python scripts/kill_and_resume.py --kills 30
python scripts/kill_and_resume.py --kills 8 --ranks 2 --config resend-batch --data.root=SHARDS --model.compile=true

Training keys, written as --KEY=VALUE, override those of its small run on synthetic images.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from relood.files.outputs import ManagedFileSet
from relood.workflows.synthetic_dataset import CLASS_NAMES, generate_images

type Kill = tuple[signal.Signals, str]
"""A signal and its target. "checkpoint write" is rank 0 while it writes last.ckpt."""

KILLS: list[Kill] = [
    (signal.SIGKILL, "rank 0"),
    (signal.SIGKILL, "process group"),
    (signal.SIGKILL, "checkpoint write"),
    (signal.SIGTERM, "rank 0"),
    (signal.SIGTERM, "process group"),
    (signal.SIGINT, "process group"),
]
MULTI_RANK_KILLS: list[Kill] = [(signal.SIGKILL, "rank 1"), (signal.SIGTERM, "rank 1")]
# A kill comes at most half this many steps after the last checkpoint, so that the run cannot finish first.
STEPS_PER_KILL = 16


def build_train_command(
    image_directory: Path, output_directory: Path, steps: int, ranks: int, workers: int = 0, preset: str = "demo"
) -> list[str]:
    keys = {
        "config": preset,
        "out": output_directory,
        "model.encoder": "test_resnet",
        "model.size": 32,
        "data.root": image_directory,
        "data.batch_size": 16,
        "data.val_images": 16,
        "data.workers": workers,
        "monitor.checkpoint_every": 3,
        "trainer.accelerator": "cpu",
        "trainer.devices": ranks,
        "trainer.max_steps": steps,
        "trainer.log_every_n_steps": 1,
        "trainer.val_check_interval": 10,
    }
    if preset == "demo":
        keys["model.replay"] = 64  # the memory bank is per-rank state that a resume must restore
    return [sys.executable, "-m", "relood", "train", *(f"--{key}={value}" for key, value in keys.items())]


def check_resume_after_kills(
    image_directory: Path,
    directory: Path,
    ranks: int,
    kills: list[Kill],
    seed: int,
    preset: str = "demo",
    overrides: Sequence[str] = (),
) -> list[str]:
    """Return the failures of a run that is restarted after each of `kills`, with a random loader worker count."""
    rng = random.Random(seed)
    step_count = STEPS_PER_KILL * (len(kills) + 1)
    reference_run, killed_run = directory / "uninterrupted", directory / "killed"

    def build_command(output_directory: Path, workers: int) -> list[str]:
        return [*build_train_command(image_directory, output_directory, step_count, ranks, workers, preset), *overrides]

    subprocess.run(build_command(reference_run, workers=0), check=True, capture_output=True)
    failures = []
    for signal_number, target in kills:
        kill_step = read_saved_step(killed_run) + rng.randint(1, STEPS_PER_KILL // 2)
        command = build_command(killed_run, workers=rng.randint(0, 2))
        status = _run_and_kill(command, killed_run, (signal_number, target), kill_step, delay=rng.uniform(0, 0.03))
        description = f"{signal_number.name} to {target}"
        saved_step = read_saved_step(killed_run)
        print(f"{description} after step {kill_step}: status {status}, saved step {saved_step}")
        if status == 0:
            failures.append(f"{description} ended with status 0")
        if signal_number != signal.SIGKILL and saved_step != read_logged_step(killed_run):
            failures.append(f"{description} did not save a checkpoint first")
    subprocess.run(build_command(killed_run, workers=1), check=True, capture_output=True)
    return failures + _compare_runs(reference_run, killed_run, step_count)


def read_logged_step(run_directory: Path, modified_after: float = 0) -> int:
    """Return the last step in metrics.csv, or -1 if it has none or is older than the time `modified_after`."""
    path = run_directory / "metrics.csv"
    with contextlib.suppress(FileNotFoundError, ValueError):
        if path.stat().st_mtime > modified_after:
            last_row = path.read_text().splitlines()[-1]
            return int(last_row.partition(",")[0])
    return -1


def read_saved_step(run_directory: Path) -> int:
    path = run_directory / "last.ckpt"
    return torch.load(path)["global_step"] if path.exists() else 0


def _run_and_kill(command: list[str], run_directory: Path, kill: Kill, kill_step: int, delay: float) -> int:
    """Send `kill` to `command` `delay` seconds after it logs `kill_step`, and return its exit status."""
    signal_number, target = kill
    start_time = time.time()
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and read_logged_step(run_directory, start_time) < kill_step:
            time.sleep(0.002)
        time.sleep(delay)
        if target == "checkpoint write":
            while process.poll() is None and not any(run_directory.glob(".last.ckpt.*.partial")):
                pass  # no sleep, because the file exists for only milliseconds
        if target == "process group":
            os.killpg(process.pid, signal_number)
        else:
            os.kill(_find_rank_1_pid(process.pid) if target == "rank 1" else process.pid, signal_number)
        return process.wait(timeout=120)


def _find_rank_1_pid(parent_pid: int) -> int:
    children = Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split()
    return next(int(child) for child in children if b"LOCAL_RANK=1" in Path(f"/proc/{child}/environ").read_bytes())


def _compare_runs(reference_run: Path, killed_run: Path, step_count: int) -> list[str]:
    runs = (reference_run, killed_run)
    expected, actual = (torch.load(run / "last.ckpt")["state_dict"] for run in runs)
    differing = [key for key in expected if not torch.equal(expected[key], actual[key])]

    expected, actual = (_read_metrics(run) for run in runs)
    if actual != expected or [int(step) for step, *_ in actual] != list(range(step_count + 1)):
        differing.append("metrics.csv")

    expected, actual = (json.loads((run / "summary.json").read_text()) for run in runs)
    differing += [key for key in ("steps", "images", "pairs") if expected[key] != actual[key]]
    return [f"{name} differs" for name in differing]


def _read_metrics(run_directory: Path) -> list[tuple[str, ...]]:
    with (run_directory / "metrics.csv").open() as file:
        return [(row["step"], row["loss"], row["pair_auroc"]) for row in csv.DictReader(file)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30, help="without --ranks, a third of them on a two-rank run")
    parser.add_argument("--ranks", type=int, choices=(1, 2))
    parser.add_argument("--config", default="demo")
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    if options.ranks:
        kill_counts = {options.ranks: options.kills}
    else:
        kill_counts = {1: options.kills - options.kills // 3, 2: options.kills // 3}

    rng = random.Random(options.seed)
    failures = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "images")
        images = generate_images(CLASS_NAMES[:12], "painted", 10, np.random.default_rng(options.seed))
        ManagedFileSet(image_directory, "demo", dict(images)).write()
        for world_size, kill_count in kill_counts.items():
            choices = KILLS + MULTI_RANK_KILLS if world_size > 1 else KILLS
            kills = list(itertools.islice(itertools.cycle(choices), kill_count))
            rng.shuffle(kills)
            directory = Path(temporary_directory, str(world_size))
            failures += check_resume_after_kills(
                image_directory, directory, world_size, kills, options.seed, options.config, overrides
            )
    print("\n".join(failures) or f"After {options.kills} kills, weights and metrics equal those of uninterrupted runs.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
