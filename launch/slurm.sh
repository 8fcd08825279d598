#!/usr/bin/env bash
# Submits a Slurm job that saves before its time is up, and requeues itself until it has finished.
# Usage: launch/slurm.sh [--dry-run] [sbatch options] -- --config=FILE [more flags]
# For example: --nodes=2 --gpus-per-node=4 --cpus-per-task=64 --time=4:00:00
# A node's tasks share its GPUs equally. A task gets 16 cores for decoding unless you say otherwise.
# The project and the workdir must be on a shared file system. A login node seldom has a GPU, so
# set VIT_JAX_EXTRAS=cuda. This script has not met a real cluster.
set -euo pipefail
if [ "${1-}" = --in-job ]; then # Slurm runs a copy of this file, so it is told the project's place
  launch=$2/launch
else
  launch=$(dirname "$0")
fi
# shellcheck source=launch/environment.sh
source "$launch/environment.sh"

if [ "${1-}" = --in-job ]; then
  shift 2
  trap 'scancel --signal=TERM "$SLURM_JOB_ID"; is_due=1' USR1
  # Some versions of srun do not inherit the job's cores.
  srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "$python" -m vit_jax.main "$@" --cluster=slurm &
  step=$! status=0
  wait_for "$step" || status=$?
  if [ "$status" = 75 ] && [ -n "${is_due-}" ]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
  exit "$status"
fi

if [ "${1-}" = --dry-run ]; then dry_run=1 && shift; fi
options=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  options+=("$1")
  shift
done
[ $# -gt 1 ] || fail "usage: $0 [--dry-run] [sbatch options] -- --config=FILE [more flags]"
shift
[[ " ${options[*]-}" =~ \ (-c|--cpus-per-|--exclusive) ]] || options+=(--cpus-per-task=16)
[ -n "$dry_run" ] || prepare ""
become sbatch --job-name=vit_jax --requeue --open-mode=append --signal=B:USR1@180 \
  ${options[@]+"${options[@]}"} "$root/launch/slurm.sh" --in-job "$root" "$@"
