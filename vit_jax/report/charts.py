"""How runs learnt, and what they answered."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vit_jax.models.card import ImageCard
from vit_jax.report.drawing import canvas, colour, dashes, label
from vit_jax.report.records import Group
from vit_jax.tasks.scores import MOST_IN_A_MATRIX

_MOST_CLASSES = 20  # that are named in a figure
_AXES = {
    "step": ("step", 1),
    "train_flops": ("training FLOPs", 1),
    "seconds": ("minutes", 1 / 60),
    "train_loss": ("training loss", 1),
    "val_accuracy": ("validation accuracy, %", 100),
}


def curves(groups: Sequence[Group], x: str, y: str) -> Figure | None:
    """One line per run, in its group's colour."""
    figure, axes = canvas(height=3.1 + 0.1 * len(groups))
    (x_name, x_scale), (y_name, y_scale), legend = _AXES[x], _AXES[y], {}
    for number, group in enumerate(groups):
        for record in group.records:
            rows = [row for row in record.rows if "seconds" in row and y in row]  # not a probe's
            if rows:
                (legend[group.name],) = axes.plot(
                    [row[x] * x_scale for row in rows],
                    [row[y] * y_scale for row in rows],
                    dashes(number),
                    color=colour(number),
                    linewidth=1.2,
                    marker="." if len(rows) < 30 else "",
                )
    axes.set(xlabel=x_name, ylabel=y_name, xlim=(0, None))
    axes.grid(alpha=0.25)
    _add_legend(figure, legend)
    return figure if legend else None


def by_class(groups: Sequence[Group]) -> Figure:
    """For groups with the same test set. Of many classes, it shows the hardest."""
    recalls = np.array([_recalls(group) for group in groups])
    present = np.flatnonzero(np.isfinite(recalls).all(axis=0))
    hardest = present[np.argsort(recalls[:, present].mean(axis=0), kind="stable")][:_MOST_CLASSES]
    figure, axes = canvas(height=1.2 + 0.22 * len(hardest) + 0.1 * len(groups))
    legend = {}
    for number, (group, recall) in enumerate(zip(groups, recalls, strict=True)):
        (legend[group.name],) = axes.plot(
            100 * recall[hardest],
            range(len(hardest)),
            "osD^v"[number % 5],
            color=colour(number),
            alpha=0.8,
        )
    axes.set_yticks(range(len(hardest)), [label(_classes(groups[0])[n]) for n in hardest])
    some = (
        f", the {len(hardest)} hardest of {len(present):,}" if len(present) > len(hardest) else ""
    )
    axes.set(xlabel=f"test accuracy by class, %{some}", ylim=(-0.6, len(hardest) - 0.4))
    axes.grid(alpha=0.25)
    _add_legend(figure, legend)
    return figure


def confusion(group: Group) -> Figure | None:
    if len(_classes(group)) > MOST_IN_A_MATRIX:
        return None
    shares, names = np.nan_to_num(100 * _confusion(group)), _classes(group)
    figure, axes = canvas(height=4.4)
    axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=10)  # the root lets small shares show
    axes.set(xlabel="predicted", ylabel="true", title=f"{label(group.name, 30)}: % of each row")
    if len(names) > _MOST_CLASSES:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        return figure
    ticks = range(len(names)), [label(name, 14) for name in names]
    axes.set_xticks(*ticks, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(*ticks)
    for row, column in np.argwhere(shares.round() > 0):
        share = shares[row, column]
        style = {"color": "white" if share > 40 else "black", "size": min(9, 90 / len(names))}
        axes.text(column, row, f"{share:.0f}", style, ha="center", va="center")
    return figure


def mistakes(group: Group) -> Figure | None:
    answers, names = group.answers[0], _classes(group)
    if not len(answers.mistakes):
        return None
    rows = -(-len(answers.mistakes) // 4)
    figure = Figure((4.6, 0.35 + 1.5 * rows), layout="constrained")
    figure.suptitle(f"{label(group.name, 30)}: the most confident mistakes", size=10)
    for place, (n, picture) in enumerate(zip(answers.mistakes, answers.pictures, strict=True)):
        axes = figure.add_subplot(rows, 4, place + 1, xticks=[], yticks=[], frame_on=False)
        axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
        guess, truth = (label(names[x[n]], 12) for x in (answers.guesses, answers.labels))
        axes.set_xlabel(f"predicted\n{guess} ({answers.confidence[n]:.0%}),\ntrue {truth}", size=7)
    return figure


def _classes(group: Group) -> tuple[str, ...]:
    assert isinstance(group.first.card, ImageCard)
    return group.first.card.class_names


def _recalls(group: Group) -> np.ndarray:
    """Over all seeds. NaN for a class without test images."""
    labels, guesses = np.concatenate([(x.labels, x.guesses) for x in group.answers], axis=1)
    count = len(_classes(group))
    with np.errstate(invalid="ignore"):
        return np.bincount(labels, labels == guesses, count) / np.bincount(labels, minlength=count)


def _confusion(group: Group) -> np.ndarray:
    """Shares of each true class, over all seeds. NaN for a class without test images."""
    counts = np.zeros((len(_classes(group)),) * 2, np.float32)
    for answers in group.answers:
        np.add.at(counts, (answers.labels, answers.guesses), 1)
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=1, keepdims=True)


def _add_legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    if len(lines) > 1:
        names = [label(name, 28) for name in lines]
        figure.legend(lines.values(), names, loc="outside lower center", ncols=2)
