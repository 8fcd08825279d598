#!/usr/bin/env bash
# Trains in several processes on this machine, joined as if they were hosts.
# Usage: launch/local.sh [--dry-run] PROCESSES --config=FILE [more flags]
#   VIT_JAX_PORT  the coordinator's port on 127.0.0.1 (default: 29500)
# On GPUs, process I takes GPU I. One process already uses every local device, so this is
# mostly for trying out a run before it goes to a cluster.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
if [ "${1-}" = --dry-run ]; then dry_run=1 && shift; fi
[[ ${1-} =~ ^[1-9][0-9]*$ ]] || fail "usage: $0 [--dry-run] PROCESSES --config=FILE [more flags]"
count=$1
shift

[ -n "$dry_run" ] || prepare ""
pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null' INT TERM
for ((id = 0; id < count; id++)); do
  become env "JAX_NUM_CPU_DEVICES=${JAX_NUM_CPU_DEVICES:-1}" "JAX_LOCAL_DEVICE_IDS=$id" \
    "$python" -m vit_jax.main "$@" --coordinator="127.0.0.1:${VIT_JAX_PORT:-29500}" \
    --num-processes="$count" --process-id="$id" &
  pids+=($!)
done

status=0
for pid in "${pids[@]}"; do
  wait_for "$pid" || status=$?
done
exit "$status"
