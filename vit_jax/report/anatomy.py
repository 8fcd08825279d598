"""Pictures of a model's `Analysis`."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vit_jax.report.drawing import bare, canvas, colour, label, mosaic
from vit_jax.storage.arrays import Analysis

_DECADES = 3  # of the receptive fields' colour scale


def receptive_fields(models: dict[str, Analysis]) -> Figure:
    """One row per model. Grey pixels have no effect at all."""
    columns = max(len(analysis.blocks) for analysis in models.values())
    figure = Figure((4.6, 0.7 + 1.45 * len(models)), layout="constrained")
    grid = figure.subplots(len(models), columns, squeeze=False)
    palette = colormaps["magma"].with_extremes(bad="#c8c8c8")
    for row, (name, analysis) in zip(grid, models.items(), strict=True):
        for axes in row:
            bare(axes)
        row[0].set_ylabel(label(name, 16))
        for axes, block, field in zip(
            row, analysis.blocks, analysis.receptive_fields, strict=False
        ):
            with np.errstate(divide="ignore", invalid="ignore"):
                shown = axes.imshow(np.log10(field / field.max()), palette, vmin=-_DECADES, vmax=0)
            axes.set_title(f"block {block}\nsees {(field > 0).mean():.0%}", size=9)
    bar = figure.colorbar(shown, ax=grid, location="bottom", shrink=0.7, aspect=35)
    bar.set_ticks(range(-_DECADES, 1), labels=[f"{10.0**n:g}" for n in range(-_DECADES, 1)])
    bar.set_label("a pixel's effect on the central feature; grey is none")
    return figure


def attention_distance(name: str, distances: np.ndarray) -> Figure:
    figure, axes = canvas()
    layers = np.arange(1, len(distances) + 1)
    axes.plot(layers, distances, "o", color=colour(0), alpha=0.45)
    axes.plot(layers, distances.mean(axis=1), color=colour(1))
    axes.set(xlabel="block (a dot is a head, and the line their mean)", ylabel="pixels")
    axes.set(title=f"{label(name)}: mean attention distance", ylim=(0, 1.1 * distances.max() + 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def position_similarity(name: str, cosines: np.ndarray) -> Figure:
    figure, axes = canvas(height=4.0)
    shown = axes.imshow(mosaic(cosines, 1, np.nan), "viridis", vmin=-1, vmax=1)
    figure.colorbar(shown, shrink=0.8, label="cosine")
    bare(axes)
    axes.set(title=f"{label(name)}: similarity of positions")
    axes.set(xlabel="each tile compares its own patch with all the others")
    return figure


def patch_filters(name: str, filters: np.ndarray) -> Figure:
    largest = np.abs(filters).max(axis=(1, 2, 3), keepdims=True)
    tiles = (0.5 + filters / (2 * largest)).repeat(4, axis=1).repeat(4, axis=2)
    tiles = np.pad(tiles, [(0, -len(tiles) % 6), (0, 0), (0, 0), (0, 0)], constant_values=1)
    figure, axes = canvas()
    picture = mosaic(tiles.reshape(-1, 6, *tiles.shape[1:]), max(1, tiles.shape[1] // 8), 1)
    axes.imshow(picture.clip(0, 1), "gray", vmin=0, vmax=1)
    bare(axes)
    axes.set(title=f"{label(name)}: patch filters", xlabel="principal components, strongest first")
    return figure
