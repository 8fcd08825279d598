#!/usr/bin/env bash
# Installs what is needed, then passes its arguments to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
prepare test
cd "$root"
exec "$python" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"
