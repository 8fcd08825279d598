# shellcheck shell=bash
# Sourced by the other scripts: makes or updates the environment, and sets $python.
#   VIT_JAX_VENV    where it lives (default: .venv in the project)
#   VIT_JAX_PYTHON  the Python to build it on (default: the newest installed, or else uv fetches one)
#   VIT_JAX_EXTRAS  such as cuda, cuda12, tpu or tensorflow, separated by commas
#                   (default: the one that the GPU or TPU needs)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VIT_JAX_VENV:-$root/.venv}
case $venv in /*) ;; *) venv=$PWD/$venv ;; esac
python=$venv/bin/python

fail() {
  echo "Error: $*" >&2
  exit 1
}

# Replaces this shell by a command, or in a dry run prints it.
dry_run=
become() {
  [ -n "$dry_run" ] || exec "$@"
  local line
  printf -v line '%q ' "$@"
  echo "${line% }"
}

# Waits for a child and gives its status. A plain `wait` returns as soon as a signal is trapped.
wait_for() {
  while kill -0 "$1" 2>/dev/null; do wait "$1" || true; done
  wait "$1"
}

# Python 3.12 and later get a newer JAX, which is faster. The lock has wheels up to 3.14.
newest_python() {
  local minor candidate
  for minor in 13 14 12 11; do
    for candidate in "python3.$minor" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3."$minor".*/bin/python; do
      "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
  done
  python3 -c 'import sys; assert sys.version_info >= (3, 11); print(sys.executable)' 2>/dev/null
}

find_uv() {
  local home=$root/.venv-uv
  command -v uv && return
  if [ ! -x "$home/bin/uv" ]; then
    echo "Installing uv into $home" >&2
    { "$1" -m venv "$home" && "$home/bin/python" -m pip install --quiet uv; } >&2 ||
      "$1" -m pip install --quiet --upgrade --target "$home" uv >&2 || return 1
  fi
  echo "$home/bin/uv"
}

# CUDA 13 needs driver 580 and compute capability 7.5. Drivers before 510 cannot tell the latter.
hardware_extra() {
  if nvidia-smi -L 2>/dev/null | grep -q GPU; then
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader || true; } |
      LC_ALL=C awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print old || !NR ? "cuda12" : "cuda" }'
  elif grep -qsx 0x1ae0 /sys/class/accel/*/device/vendor /sys/bus/pci/drivers/vfio-pci/*/vendor; then
    echo tpu # 0x1ae0 is Google's PCI vendor number
  fi
}

# Usage: prepare EXTRAS. It does nothing when the last call installed the same.
prepare() {
  local extras wanted base uv
  extras=$(echo "$1,${VIT_JAX_EXTRAS-$(hardware_extra)}" | sed 's/^,//; s/,$//')
  wanted="$root $extras $(cat "$root/pyproject.toml" "$root/launch/requirements.lock" | cksum)"
  if [ -x "$python" ] && grep -qsxF "$wanted" "$venv/.installed"; then
    return
  fi
  base=${VIT_JAX_PYTHON:-$(newest_python || true)}
  uv=$(find_uv "${base:-python3}") || fail "cannot install uv. Install it (or python3-venv), and try again."
  echo "Installing vit_jax into $venv" >&2
  [ -x "$python" ] || "$uv" venv --quiet --allow-existing --python "${base:-3.13}" "$venv" ||
    fail "vit_jax needs Python 3.11 or newer, and uv cannot fetch it. Install one."
  (cd "$root" && "$uv" pip install --quiet --compile-bytecode --python "$python" \
    --constraints launch/requirements.lock --editable ".${extras:+[$extras]}") ||
    fail "the installation failed. Check the network and the free space, and try again."
  echo "$wanted" >>"$venv/.installed"
}
