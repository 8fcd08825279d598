"""A report's tables, as rows of text. The first row of each holds the headings."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from vit_jax.data.own.names import some
from vit_jax.report.records import Group
from vit_jax.report.significance import LEVEL, difference
from vit_jax.tasks.scores import wilson_interval

Table = list[list[str]]

_MOST_PAIRED = 5  # with more groups, each is tested against the first only
_ALIKE = 1.1  # the factor within which two runs' FLOPs count as equal


def results(groups: Sequence[Group]) -> Table:
    titles = {group.first.metric.title for group in groups}
    score = f"test {min(titles) if len(titles) == 1 else 'score'}"
    heading = ["run", "seeds", score, "95% interval", "parameters", "FLOPs", "time"]
    return [[*heading, "examples/s"], *(_result(group, len(titles) > 1) for group in groups)]


def notes(groups: Sequence[Group]) -> list[str]:
    """What a reader must know before comparing the rows."""
    lines, by_data = [], dict[str, list[Group]]()
    for group in groups:
        by_data.setdefault(group.first.data["test"], []).append(group)
        for record in group.records:
            if not record.result:
                step = record.rows[-1]["step"] if record.rows else 0
                lines.append(f"{record.folder.name} is unfinished, at step {step:,}.")
            elif shortfall := record.validation_metric.shortfall(record.result):
                lines.append(f"{record.folder.name}: {shortfall}")
    lines += _inequalities(groups)
    if len(by_data) > 1:
        lines.append("These runs have different test data, so their scores do not compare.")
        for data, alike in by_data.items():
            names = ", ".join(group.name for group in alike)
            lines.append(f"{names}: tested on {alike[0].first.settings['dataset']} ({data}).")
    return lines


def _inequalities(groups: Sequence[Group]) -> list[str]:
    """What would explain a difference, if it is not the thing compared."""

    def augmentation(group: Group) -> str:
        fields = {n: x for n, x in group.first.settings.items() if n.startswith("augment.")}
        differing = (n for n in fields if any(g.first.settings.get(n) != fields[n] for g in groups))
        return ", ".join(f"{name.removeprefix('augment.')}={fields[name]}" for name in differing)

    aspects: dict[str, Callable[[Group], str]] = {
        "training data": lambda group: group.first.data["train"],
        "augmentation": lambda group: augmentation(group) or "none",
        "pretraining": lambda group: group.first.settings.get("pretrained") or "none",
    }
    flops = [x for group in groups if (x := group.mean("train_flops"))]
    if flops and max(flops) > _ALIKE * min(flops):
        aspects = {"training FLOPs": lambda g: f"{g.mean('train_flops') or 0:.1e}", **aspects}
    lines = []
    for aspect, describe in aspects.items():
        kinds: dict[str, list[str]] = {}
        for group in (group for group in groups if group.finished):
            kinds.setdefault(describe(group), []).append(group.name)
        if len(kinds) > 1:
            each = "; ".join(f"{some(names, 3)}: {kind}" for kind, names in kinds.items())
            lines.append(f"The runs differ in {aspect} ({each}).")
    return [*lines, "Any of that can explain a difference in their scores."] if lines else []


def differences(groups: Sequence[Group]) -> Table:
    """A paired test for groups that answered the same test set."""
    scored = [group for group in groups if group.has_classes]
    pairs = list(itertools.combinations(scored, 2))
    pairs = pairs if len(scored) <= _MOST_PAIRED else pairs[: len(scored) - 1]
    rows = [_difference(a, b) for a, b in pairs if a.first.data["test"] == b.first.data["test"]]
    return [["runs", "verdict", "difference", "p"], *rows] if rows else []


def settings(groups: Sequence[Group]) -> Table:
    """Those that differ; for a single run, all."""
    each = [group.first.settings for group in groups]
    rows = [
        [name, *(str(fields.get(name, "-")) for fields in each)]
        for name in dict.fromkeys(itertools.chain(*each))
    ]
    rows = [row for row in rows if len(groups) == 1 or len(set(row[1:])) > 1]
    return [["setting", *(group.name for group in groups)], *rows] if rows else []


def _result(group: Group, is_mixed: bool) -> list[str]:
    rows = [row for record in group.records for row in record.rows if "examples_per_second" in row]
    speed = statistics.harmonic_mean([r["examples_per_second"] for r in rows]) if rows else None
    latest = rows[-1] if rows else {}
    flops = group.mean("train_flops") or latest.get("train_flops")
    seconds = group.mean("total_seconds") or latest.get("seconds")
    return [
        group.name,
        str(len(group.finished) or len(group.records)),
        *_score(group, is_mixed),
        f"{group.first.parameters:,}",
        f"{flops:.2e}" if flops else "-",
        tqdm.format_interval(seconds) if seconds else "-",
        f"{speed:,.0f}" if speed else "-",
    ]


def _score(group: Group, is_mixed: bool) -> tuple[str, str]:
    """The mean with the seeds' standard deviation, and the interval from the test set's size."""
    if not group.finished:
        return "unfinished", "-"
    if "test_examples" not in group.first.result:
        return "not tested", "-"
    metric = group.first.metric
    values = [(100 if metric.is_share else 1) * x for x in group.values(f"test_{metric.name}")]
    mean, examples = statistics.fmean(values), group.first.result["test_examples"]
    spread = f" ± {statistics.stdev(values):{metric.format}}" if len(values) > 1 else ""
    if not metric.is_share:
        return f"{(metric.text if is_mixed else metric.number)(mean)}{spread}", "-"
    low, high = wilson_interval(round(mean / 100 * examples), examples)
    return f"{mean:.2f}%{spread}", f"{100 * low:.2f} to {100 * high:.2f}"


def _difference(a: Group, b: Group) -> list[str]:
    found = difference(*(np.array([x.guesses == x.labels for x in g.answers]) for g in (a, b)))
    verdict = f"{(a if found.points > 0 else b).name} is better"
    if found.p >= LEVEL:
        verdict = "cannot tell them apart"
    elif not found.counts_seeds:
        verdict += ", for this one seed"
    p = "< 0.001" if found.p < 0.001 else f"{found.p:.3f}"
    return [f"{a.name} against {b.name}", verdict, f"{found.points:+.2f} points", p]
