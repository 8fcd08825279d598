#!/usr/bin/env bash
# Copies the project's last commit to every host of a Cloud TPU pod, and starts training there.
# Usage: launch/tpu_pod.sh [--dry-run] NAME ZONE --config=FILE --workdir=gs://BUCKET/RUN [more flags]
# Training outlives the connection, and logs to ~/vit_jax/train.log. This script has not met a real pod.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
if [ "${1-}" = --dry-run ]; then dry_run=1 && shift; fi
[ $# -gt 2 ] || fail "usage: $0 [--dry-run] NAME ZONE --config=FILE --workdir=gs://BUCKET/RUN"
name=$1 everywhere=(--zone="$2" --worker=all)
shift 2
[[ " $* " == *" --workdir"[=\ ]* ]] || fail "the hosts need one --workdir, such as gs://BUCKET/RUN."

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
(become git -C "$root" archive --prefix=vit_jax/ --output="$folder/vit_jax.tar" HEAD)
(become gcloud compute tpus tpu-vm scp "$folder/vit_jax.tar" "$name:" "${everywhere[@]}")
train="VIT_JAX_EXTRAS=tpu,gcs setsid -f launch/run.sh$(printf ' %q' "$@") --cluster=auto"
(become gcloud compute tpus tpu-vm ssh "$name" "${everywhere[@]}" \
  --command="tar -xf vit_jax.tar && cd vit_jax && $train </dev/null >>train.log 2>&1")
[ -n "$dry_run" ] || echo "Started. To watch: gcloud compute tpus tpu-vm ssh $name ${everywhere[0]}" \
  "--worker=all --command='tail -f vit_jax/train.log'"
