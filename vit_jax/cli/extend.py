"""`vit-jax extend`."""

from collections.abc import Mapping

from vit_jax.api.extending import longer
from vit_jax.api.training import digest_workdir, run_training


def command(run: str, overrides: Mapping[str, str], workdir: str | None) -> None:
    config = longer(run, overrides)
    run_training(config, workdir or digest_workdir(config, f"{config.extends}-longer-"))
