"""`vit-jax study`."""

import logging
from collections.abc import Mapping

from etils import epath

from vit_jax.api import trials
from vit_jax.api.reports import described
from vit_jax.api.training import Trial
from vit_jax.cli.train import default_workdir
from vit_jax.config.loading import load_config
from vit_jax.config.schema import Config
from vit_jax.config.study import RateSearch, freeze_study, with_rates
from vit_jax.report import page, records
from vit_jax.storage.run import Run
from vit_jax.system import files, runtime

_FEW_STEPS = 100  # a shorter search ends while a rate that is too high still looks good

log = logging.getLogger(__name__)


def command(config: str, overrides: Mapping[str, str], workdir: str | None) -> int:
    """Returns 1 if some run failed, after training and comparing all the others."""
    study = freeze_study(load_config(config), overrides)
    folder = files.resolve(workdir or default_workdir(config))
    variants = study.variants | {
        name: _tuned(name, study.variants[name], search, folder / "rate-search")
        for name, search in study.rate_searches.items()
    }
    runs = {
        name: [(one, Run(folder / f"{name}-seed{one.seed}")) for one in configs]
        for name, configs in variants.items()
    }
    everything = [pair for pairs in runs.values() for pair in pairs]
    trials.require_free(everything)
    failed = [
        run.folder.name
        for number, (one, run) in enumerate(everything, start=1)
        if trials.attempt(f"Run {number} of {len(everything)}", one, run) != "finished"
    ]

    def groups(names: list[str]) -> list[records.Group]:
        return records.read_groups(r.folder for n in names for _, r in runs[n] if r.exists())

    taken = {"report"}
    pages = {page.unique_stem(t.lower(), taken): (t, names) for t, names in study.questions.items()}
    for name, (title, names) in (pages | {"report": (folder.name, list(runs))}).items():
        if found := groups(names):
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


def _tuned(
    name: str, configs: list[Config], search: RateSearch, folder: epath.Path
) -> list[Config]:
    """Every seed takes the rates that did best in the first one's short runs."""
    if configs[0].finetune.probe:
        return configs
    short = {
        factor: (
            with_rates(search.shortened(configs[0]), factor),
            Run(folder / f"{name}-x{factor:g}"),
        )
        for factor in search.factors
    }
    trials.require_free(short.values())
    finished = {
        factor: run
        for factor, (config, run) in short.items()
        if trials.attempt("Learning-rate search", config, run, Trial()) == "finished"
    }
    best = trials.best_of(finished) if finished else 1
    is_at_end = len(short) > 2 and best in (min(short), max(short))
    log.info(f"{name} takes {best:g} times its learning rate{', an end of the range' * is_at_end}.")
    steps = (finished[best].result() or {})["steps"] if finished else 0
    if best > 1 and search.share < 1 and steps < _FEW_STEPS:
        log.warning(
            f"Its search had only {steps} steps, and so few favour high rates. Give it a larger "
            "share in rate_search."
        )
    return [with_rates(config, best) for config in configs]
