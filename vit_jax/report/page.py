"""Writes the report as one self-contained HTML file, which opens offline."""

import base64
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
from etils import epath
from matplotlib.figure import Figure

from vit_jax.data.labels import format_for
from vit_jax.models.card import ImageCard
from vit_jax.report import charts, drawing, maps, pictures, tables
from vit_jax.report.records import Group
from vit_jax.system import files
from vit_jax.system.errors import UserError
from vit_jax.system.terminal import printable

Figures = Iterator[tuple[str, Figure | None]]  # with their names


def write(
    groups: Sequence[Group],
    path: epath.Path,
    figures: epath.Path | None = None,
    title: str | None = None,
) -> None:
    """Writes the page, and into the folder `figures`, if one is given, each figure as a PNG."""
    require_replaceable(path)
    sections, taken = {}, set[str]()
    with drawing.styled():
        for section, drawn in {
            "learning": _learning,
            "answers": _answers,
            "analysis": _analysis,
        }.items():
            made = [(name, figure) for name, figure in drawn(groups) if figure]
            sections[section] = [_Picture(name, _address(figure)) for name, figure in made]
            for name, figure in made if figures else ():
                assert figures
                drawing.save_png(figure, figures / f"{unique_stem(name, taken)}.png")
    results = tables.results(groups)
    write_html(
        path,
        "page.html",
        title=title or (" against ".join(g.name for g in groups) if len(groups) < 4 else "Runs"),
        results=results,
        notes=tables.notes(groups),
        differences=tables.differences(groups),
        mistaken_files={group.name: tables.mistaken_files(group) for group in groups},
        settings=tables.settings(groups),
        is_single=len(groups) == 1,
        has_shares=any(group.first.metric.is_share for group in groups),
        **sections,
    )


def write_html(path: epath.Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vit_jax.report", "."), autoescape=True, trim_blocks=True
    )
    html = environment.get_template(template).render(**values)
    with files.atomic_write(path) as file:
        file.write(html.encode(errors="replace"))


def require_replaceable(path: epath.Path) -> None:
    """Refuses to overwrite anything but an earlier report or an empty file."""
    if not path.exists():
        return
    if not path.is_dir():
        with path.open("rb") as file:
            start = file.read(400)
        if not start or b'content="vit_jax"' in start:
            return
    raise UserError(f"{path} exists, and is not an earlier report. Move it, or write elsewhere.")


def unique_stem(name: str, taken: set[str]) -> str:
    """Returns a safe file name that is not yet in `taken`, and adds it there."""
    stem = re.sub(r"[^\w.]+", "-", printable(name)).strip("-.")[:80] or "figure"
    choices = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    stem = next(choice for choice in choices if choice.lower() not in taken)
    taken.add(stem.lower())
    return stem


@dataclasses.dataclass(frozen=True)
class _Picture:
    name: str
    address: str


def _address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.as_svg(figure)).decode()


def _learning(groups: Sequence[Group]) -> Figures:
    for metric in dict.fromkeys(group.first.validation_metric for group in groups):
        for x, name in {"step": "step", "train_flops": "FLOPs", "seconds": "time"}.items():
            yield f"{metric.title} by {name}", charts.curves(groups, x, f"val_{metric.name}")
    yield "loss by step", charts.curves(groups, "step", "train_loss")
    yield "accuracy for the compute", charts.by_compute(groups)


def _answers(groups: Sequence[Group]) -> Figures:
    scored = [group for group in groups if group.has_classes]
    by_test: dict[tuple, list[Group]] = {}
    for group in scored:
        by_test.setdefault((group.first.data["test"], charts.class_names(group)), []).append(group)
    for alike in by_test.values():
        yield "accuracy by class", charts.by_class(alike)
    yield from ((f"confusion, {group.name}", charts.confusion(group)) for group in scored)
    yield from ((f"mistakes, {group.name}", charts.mistakes(group)) for group in scored)
    yield from ((f"confused pairs, {g.name}", charts.confused_pairs(g)) for g in scored)
    for group in groups:
        if (stored := group.first.panels) and isinstance(card := group.first.card, ImageCard):
            drawn = maps.panels(stored, card.class_names)
            yield from ((f"{name}, {group.name}", figure) for name, figure in drawn)
        if group.answers and not group.has_classes:
            draw = charts.of_values if format_for(group.task).are_numbers else charts.of_labels
            yield from ((f"{name}, {group.name}", figure) for name, figure in draw(group))


def _analysis(groups: Sequence[Group]) -> Figures:
    models = {group.name: group.first.analysis for group in groups if group.first.analysis}
    if with_fields := {name: found for name, found in models.items() if len(found.blocks)}:
        yield "receptive fields", pictures.receptive_fields(with_fields)
    for name, analysis in models.items():
        if analysis.attention_distance is not None:
            yield (
                f"attention distance, {name}",
                pictures.attention_distance(name, analysis.attention_distance),
            )
        if analysis.position_similarity is not None:
            yield (
                f"positions, {name}",
                pictures.position_similarity(name, analysis.position_similarity),
            )
        if analysis.filters is not None:
            yield f"patch filters, {name}", pictures.patch_filters(name, analysis.filters)
