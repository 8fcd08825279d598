#!/usr/bin/env bash
# Builds the manual as a site, into site/. `launch/docs.sh serve` shows it in a browser instead.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
prepare docs
NO_MKDOCS_2_WARNING=1 exec "$python" -m mkdocs "${@:-build}" --strict --config-file="$root/launch/mkdocs.yml"
