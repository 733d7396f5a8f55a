#!/usr/bin/env bash
# Train on every GPU of one machine, or of several:
#   scripts/torchrun.sh --config resend-h --out runs/resend-h --data.root imagenet
# For several machines, run it on each with NODES=N and RENDEZVOUS=first-machine:29500.
set -euo pipefail
NODES=${NODES:-1}
DEVICES=${DEVICES:-$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')}
RENDEZVOUS=${RENDEZVOUS:-localhost:0}
options=(--nnodes "$NODES" --nproc-per-node "$DEVICES")

# torchrun identifies a machine by its host name, which may resolve to loopback or be unknown to the other machines.
host=$(tr -d '[]' <<<"${RENDEZVOUS%:*}")
if ! [[ $host =~ ^(localhost$|127\.|::1$) ]]; then
  address=$(python -c 'import sys, relood.training.network as n; print(n.find_source_address(sys.argv[1]))' "$host")
  options+=(--local-addr "${address:-$host}")
  [ -n "$address" ] || options+=(--rdzv-conf is_host=1)
fi

exec python -m torch.distributed.run "${options[@]}" \
  --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" --rdzv-id "${SLURM_JOB_ID:-relood}" \
  -m relood train "$@"
