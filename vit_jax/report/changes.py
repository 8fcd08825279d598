"""What changed between two runs on one dataset: in its photos, and in the models' answers."""

import numpy as np

from vit_jax.data.own.pins import Pins
from vit_jax.report.significance import LEVEL, difference
from vit_jax.system import terminal
from vit_jax.tasks.images import Answered
from vit_jax.tasks.task import Metric

_MOST_ROWS = 5  # in each direction


def of_photos(before: Pins, after: Pins) -> str:
    old, new = (pins.present() for pins in (before, after))
    relabelled = sum(new[digest] != old[digest] for digest in old.keys() & new.keys())
    return (
        f"Photos: {len(new.keys() - old.keys()):,} added, {len(old.keys() - new.keys()):,} removed "
        f"and {relabelled:,} relabelled. The others kept their splits."
    )


def of_answers(metric: Metric, runs: tuple[str, str], before: Answered, after: Answered) -> str:
    old, new = before.predictions, after.predictions
    first, second = (x.scores()[metric.name] for x in (old, new))
    verdict = (
        "the same" if first == second else "better" if metric.is_better(second, first) else "worse"
    )
    lines = [
        f"On today's {len(new.labels):,} test photos, the {metric.title} is {verdict}: "
        f"{metric.number(first)} for {runs[0]}, and {metric.number(second)} for {runs[1]}."
    ]
    if new.certainty is not None and (changed := old.is_right != new.is_right).any():
        is_clear = difference(*(np.array([x.is_right]) for x in (old, new))).p < LEVEL
        lines.append(
            f"Answers: {(changed & new.is_right).sum():,} became right and "
            f"{(changed & old.is_right).sum():,} became wrong, which is "
            f"{'more than chance' if is_clear else 'within chance'}."
        )
    scores = old.by_name(before.names), new.by_name(after.names)
    shown = [{name: metric.number(score) for name, score in side.items()} for side in scores]
    moved = [name for name, text in shown[1].items() if text != shown[0].get(name, text)]
    moved.sort(key=lambda name: -abs(scores[1][name] - scores[0][name]))
    better = [name for name in moved if metric.is_better(scores[1][name], scores[0][name])]
    worse = [name for name in moved if name not in better]
    rows = [
        [word, name, *(side[name] for side in shown)]
        for word, names in (("better", better), ("worse", worse))
        for name in names[:_MOST_ROWS]
    ]
    table = [terminal.table([["", "", "before", "after"], *rows], left=2)] if rows else []
    return "\n\n".join([terminal.printable_lines("\n".join(lines)), *table])
