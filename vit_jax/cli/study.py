"""`vit-jax study`."""

import logging
from collections.abc import Mapping

import jax

from vit_jax.api.reports import described
from vit_jax.api.training import located, run_training
from vit_jax.cli.train import default_workdir
from vit_jax.config.loading import load_config
from vit_jax.config.study import freeze_study
from vit_jax.report import page, records
from vit_jax.storage.run import Run
from vit_jax.system import files, runtime
from vit_jax.system.errors import UserError

log = logging.getLogger(__name__)


def command(config: str, overrides: Mapping[str, str], workdir: str | None) -> int:
    """Returns 1 if some run failed, after training and comparing all the others."""
    study = freeze_study(load_config(config), overrides)
    folder = files.resolve(workdir or default_workdir(config))
    runs = {
        name: [(one, Run(folder / f"{name}-seed{one.seed}")) for one in configs]
        for name, configs in study.variants.items()
    }
    everything, failed = [pair for pairs in runs.values() for pair in pairs], []
    for one, run in everything:
        run.require_config(run.own_settings(located(one)))
    for number, (one, run) in enumerate(everything, start=1):
        is_done = run.exists() and run.result() is not None
        log.info(f"\nRun {number} of {len(everything)}: {run.folder.name}{', finished' * is_done}")
        try:
            if not is_done:
                run_training(one, run.folder)
        except UserError as error:
            log.warning(f"{run.folder.name} failed: {error}")
            failed.append(run.folder.name)
        jax.clear_caches()  # compiled steps would pile up

    def groups(names: list[str]) -> list[records.Group]:
        return records.read_groups(r.folder for n in names for _, r in runs[n] if r.exists())

    taken = {"report"}
    pages = {page.unique_stem(t.lower(), taken): (t, names) for t, names in study.questions.items()}
    for name, (title, variants) in (pages | {"report": (folder.name, list(runs))}).items():
        if found := groups(variants):
            if name != "report" or not pages:
                print(f"\n{title}\n{described(found)}")
            figures = folder / "figures" / name
            figures.mkdir(parents=True, exist_ok=True)
            page.write(found, folder / f"{name}.html", figures, title)
            log.info(f"Wrote {folder / name}.html")
    if failed:
        log.warning(
            f"Unfinished: {', '.join(failed)}. `{runtime.program()} study` tries them again."
        )
    return 1 if failed else 0
