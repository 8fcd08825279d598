#!/usr/bin/env bash
# Rewrites requirements.lock from pyproject.toml. Pass --upgrade to move every pin forward.
# The tpu extra needs no pins: jax names its own libtpu.
set -euo pipefail
cd "$(dirname "$0")/.."
uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-annotate \
  --extra cuda --extra cuda12 --extra test --extra lint --extra docs \
  --custom-compile-command launch/lock.sh --output-file launch/requirements.lock "$@"
