"""`vit-jax train`."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from vit_jax.api.training import digest_workdir, run_training
from vit_jax.config.loading import freeze, load_config, split_spec
from vit_jax.config.schema import FREE_FIELDS
from vit_jax.system import hosts


def command(
    config: str, overrides: Mapping[str, str], workdir: str | None, profile: bool, **cluster: Any
) -> None:
    frozen = freeze(load_config(config), overrides)
    if not workdir:
        folder, is_changed = default_workdir(config), overrides.keys() - FREE_FIELDS
        workdir = str(digest_workdir(frozen, f"{folder}-")) if is_changed else folder
    with hosts.joined(**cluster):
        run_training(frozen, workdir, profile=profile)


def default_workdir(spec: str, variant: str = "") -> str:
    path, preset = split_spec(spec)
    return str(Path("runs", "-".join(filter(None, (PureWindowsPath(path).stem, preset, variant)))))
