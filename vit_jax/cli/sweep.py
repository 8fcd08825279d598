"""`vit-jax sweep`."""

import logging
import shlex
from collections.abc import Mapping, Sequence

from vit_jax.api import sweeping
from vit_jax.api.trials import attempt, best_of, metric_of
from vit_jax.cli.train import default_workdir
from vit_jax.config.loading import load_config
from vit_jax.config.sweep import MOST_TRIALS, Space
from vit_jax.data.source import checksum
from vit_jax.report import drawing, sweeps
from vit_jax.storage.sweep import Entry, Sweep
from vit_jax.system import files, runtime, terminal
from vit_jax.system.errors import UserError
from vit_jax.tasks.task import task_named

log = logging.getLogger(__name__)


def command(
    config: str,
    overrides: Mapping[str, str],
    vary: Sequence[str],
    trials: int | None,
    workdir: str | None,
) -> None:
    space = Space.parse(load_config(config), overrides, vary)
    if (trials or 0) > MOST_TRIALS:
        raise UserError(f"--trials is at most {MOST_TRIALS:,}.")
    which = checksum(ascii((sorted(overrides.items()), [*space.fields], bool(trials))).encode())
    sweep = Sweep.open(files.resolve(workdir or default_workdir(config, f"sweep-{which[:6]}")))
    if trials:
        sweeping.search(space, sweep, trials)
    else:
        sweeping.grid(space, sweep)
    runs = {n: sweep.run(x) for n, x in enumerate(sweep.entries) if x.state == "finished"}
    if not runs:
        raise UserError("No trial finished. Their errors are above.")
    winner = sweep.entries[best := best_of(runs)]
    for number in runs.keys() - {best}:
        runs[number].withdraw_test()
    if attempt("The winner is tested", space.config(winner.values), runs[best]) != "finished":
        raise UserError("The winner could not be tested. Run the same command again.")
    if len({run.record()["data"]["val"] for run in runs.values()}) > 1:
        log.warning("The trials have different validation data, so their scores do not compare.")
    _present(space, sweep, winner)
    flags = [f"--config.{name}={text}" for name, text in {**overrides, **winner.values}.items()]
    print(f"To train it: {runtime.program()} {shlex.join(['train', f'--config={config}', *flags])}")


def _present(space: Space, sweep: Sweep, winner: Entry) -> None:
    run, figures = sweep.run(winner), sweep.folder / "figures"
    ranked = sweeps.ranked(sweep, winner, metric := metric_of(run))
    figures.mkdir(exist_ok=True)
    with drawing.styled():
        for name, field in space.fields.items():
            figure = sweeps.plot(ranked, name, field.values, metric)
            drawing.save_png(figure, figures / f"{name}.png")
    table = sweeps.table(ranked, metric, has_names=bool(sweep.ranges))
    tested = task_named(run.card().task).metric
    score = tested.text((run.result() or {})[f"test_{tested.name}"])
    print(
        f"\n{terminal.table(table, left=len(table[0]) - 2)}\n\n"
        f"The winner has test {score}, and is in {run.folder}\nA plot for each field: {figures}"
    )
