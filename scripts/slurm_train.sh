#!/usr/bin/env bash
# Train on several nodes, and resume after preemption or the time limit:
#   sbatch scripts/slurm_train.sh --config resend-h --out runs/resend-h --data.root imagenet
#SBATCH --job-name=relood
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail

# Five minutes before the limit, ask the ranks to save; queue the job again once they have.
time_limit_reached=
trap 'time_limit_reached=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In some versions of SLURM, such as 22.05, srun does not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" python -m relood train "$@" &
wait $!
status=$?
if [ -n "$time_limit_reached" ]; then
  wait
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
