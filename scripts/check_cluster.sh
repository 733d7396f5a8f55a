#!/usr/bin/env bash
# Run the launchers on a SLURM cluster with two nodes, in a few minutes and on one CPU of each:
#   scripts/check_cluster.sh [SHARED_DIRECTORY]
# SBATCH_PARTITION, SALLOC_PARTITION, SBATCH_ACCOUNT and the like are passed on.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
cd "$(mktemp -d -p "${1:-${TMPDIR:-/tmp}}")"
echo "Working in $PWD"
export OMP_NUM_THREADS=1 RELOOD_CACHE=$PWD/cache

python - <<'PYTHON'
import numpy as np
from relood import make_suite
from relood.files.outputs import ManagedFileSet
from relood.workflows.synthetic_dataset import CLASS_NAMES, generate_images

ManagedFileSet("images", "demo", dict(generate_images(CLASS_NAMES[:12], "painted", 10, np.random.default_rng(0)))).write()
make_suite("images", "suite", rotations=1)
PYTHON
keys=(--data.root images --data.batch_size 16 --data.val_images 16 --model.size 32 --model.replay 64
  --trainer.accelerator cpu --trainer.devices auto --trainer.max_steps 300 --trainer.val_check_interval 50)
job_options=(--parsable --gres=none --cpus-per-task=1 --time=20)
two_nodes=(--nodes=2 --ntasks-per-node=1)

wait_until() { # DESCRIPTION COMMAND...: poll until the command succeeds
  for _ in {1..3000}; do "${@:2}" && return; sleep 0.2; done
  echo "Failed: $1" >&2
  tail -n 20 slurm-*.out >&2
  exit 1
}
is_finished() { [ -z "$(squeue --noheader --jobs "$1" 2>/dev/null)" ]; }
is_requeued() { scontrol show job "$1" | grep -q 'JobState=PENDING' && scontrol show job "$1" | grep -q 'Restarts=1'; }
is_training() { [ -f "$1/metrics.csv" ] && [ "$(wc -l < "$1/metrics.csv")" -gt 4 ]; }

simulate_time_limit() { # JOB RUN_DIRECTORY
  wait_until "$2 trains" is_training "$2"
  scancel --batch --signal=USR1 "$1" # as SLURM does five minutes before the limit
  wait_until "$2 is queued again" is_requeued "$1"
  grep -q '"finished": false' "$2/summary.json"
  sleep 3 # a node rejects a job in the second in which it revoked it
  scontrol update jobid="$1" StartTime=now
}

assert_runs_equal() { # WORLD_SIZE RUN_DIRECTORY...
  python - "$@" <<'PYTHON'
import csv, json, sys, torch

world_size, *runs = sys.argv[1:]
first, *others = (torch.load(f"{run}/last.ckpt")["state_dict"] for run in runs)
for other in others:
    torch.testing.assert_close(other, first, rtol=0, atol=0)
for run in runs:
    assert json.load(open(f"{run}/summary.json"))["images"] == 300 * 16 * int(world_size), run
    assert [int(row["step"]) for row in csv.DictReader(open(f"{run}/metrics.csv"))] == list(range(0, 301, 10)), run
PYTHON
}

job=$(sbatch "${job_options[@]}" "${two_nodes[@]}" "$scripts/slurm_train.sh" --config demo --out uninterrupted "${keys[@]}")
wait_until "the uninterrupted run ends" is_finished "$job"
job=$(sbatch "${job_options[@]}" "${two_nodes[@]}" "$scripts/slurm_train.sh" --config demo --out requeued "${keys[@]}")
simulate_time_limit "$job" requeued
wait_until "the requeued run ends" is_finished "$job"
assert_runs_equal 2 uninterrupted requeued
echo "Works: two nodes train, save on the time limit's signal, requeue, and end with the uninterrupted run's weights."

first_node=${MASTER_ADDR:-$(sinfo --noheader --Node --states=idle --format=%N | head -n 1)}
NODES=2 DEVICES=1 RENDEZVOUS=$first_node:29531 srun "${two_nodes[@]}" --quiet \
  "$scripts/torchrun.sh" --config demo --out torchrun "${keys[@]}" > slurm-torchrun.out 2>&1
assert_runs_equal 2 uninterrupted torchrun
echo "Works: torchrun on two nodes ends with the same weights."

salloc --quiet "${two_nodes[@]}" --time=20 \
  srun python -m relood train --config demo --out salloc "${keys[@]}" > slurm-salloc.out 2>&1
assert_runs_equal 2 uninterrupted salloc
echo "Works: the tasks of srun inside salloc form one run."

echo '{base: demo, benchmark: suite/suite.yaml, variants: {a: {}, b: {}}}' > sweep.yaml
job=$(sbatch "${job_options[@]}" --array=0-1 "$scripts/slurm_sweep.sh" --config sweep.yaml --out sweep "${keys[@]}")
simulate_time_limit "${job}_0" sweep/a/seed-0
wait_until "the array ends" is_finished "$job"
assert_runs_equal 1 sweep/{a,b}/seed-0
[ "$(python -m relood sweep --config sweep.yaml --out sweep --list "${keys[@]}" | grep -c finished)" = 2 ]
echo "Works: an array sweep, of which one task is requeued."

job=$(sbatch "${job_options[@]}" --ntasks=1 --wrap "python -m relood train --config demo --out one-task ${keys[*]} --trainer.devices 2")
wait_until "the job with one task ends" is_finished "$job"
assert_runs_equal 2 uninterrupted one-task
echo "Works: one task trains on all of its devices."
