"""Draws CIFAR-10 accuracy against training FLOPs: our recipes' results beside published runs.

python -m benchmarks.accuracy_figure [--out=FILE.png]

Where a published run states no FLOPs, they are counted as ours are, on our model of its shape, for
its epochs of 50,000 images. Each run is named after its paper or its repository on GitHub.
"""

import argparse
import json
import statistics

from etils import epath
from matplotlib.figure import Figure

from benchmarks.workers import ROOT
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import ImageCard
from vit_jax.models.family import ImageFamily
from vit_jax.models.resnet import ResNetConfig
from vit_jax.models.vit import ViTConfig
from vit_jax.report import drawing

Point = tuple[float, float]  # FLOPs, and test accuracy in per cent

OURS = {
    "ViT": "configs/vit_cifar.py",
    "hybrid": "configs/vit_cifar.py:conv",
    "ResNet": "configs/resnet_cifar.py",
    "deeper\nResNet": "configs/resnet_cifar.py:record",
}
PUBLISHED = {  # the model, its epochs and its accuracy
    "ViT (ViT-CIFAR)": (ViTConfig(384, 7, 12, 384), 200, 90.92),
    "ViT (SPT_LSA_ViT)": (ViTConfig(192, 9, 12, 384), 300, 93.58),
    "CCT-7 (Compact-Transformers)": (ViTConfig(256, 7, 4, 512, patch_size=2), 300, 96.53),
    "ResNet-20 (He et al.)": (ResNetConfig(depth=20), 164, 91.25),
    "ResNet-110 (He et al.)": (ResNetConfig(depth=110), 164, 93.57),
    "ResNet-18 (Cutout)": (ResNetConfig(depth=18), 200, 95.28),
}
STATED = {"airbench design\n(Hiverge)": (2.6e14, 93.16)}
LABELLED_RIGHT = ("ViT (SPT_LSA_ViT)", "ViT (ViT-CIFAR)")


def training_flops(model: ImageFamily, epochs: int) -> int:
    card = ImageCard(model, tuple("0123456789"), Preprocessing(32, 32, (0.5,) * 3, (0.5,) * 3))
    return 3 * card.flops(*card.example()) * 50_000 * epochs


def our_point(config: str) -> Point:
    """Returns the means over a recipe's seeds."""
    runs = json.loads((ROOT / "benchmarks" / "results" / "wall_time.json").read_text())["results"]
    flops, accuracy = (runs[config][name]["now"] for name in ("train_flops", "test_accuracy"))
    return statistics.fmean(flops), 100 * statistics.fmean(accuracy)


def draw(ours: dict[str, Point], theirs: dict[str, Point]) -> Figure:
    figure, axes = drawing.canvas(7.0, 3.6)
    colour = drawing.colour(1)
    axes.scatter(*zip(*ours.values(), strict=True), color=colour, label="vit_jax")
    axes.scatter(*zip(*theirs.values(), strict=True), color="grey", marker="s", label="published")
    text = {"textcoords": "offset points", "fontsize": 8, "va": "center"}
    for title, point in (ours | theirs).items():
        shift, side = (7, "left") if title in LABELLED_RIGHT else (-7, "right")
        ink = colour if title in ours else "black"
        axes.annotate(title, point, (shift, 0), ha=side, color=ink, **text)
    axes.set(xscale="log", xlim=(3e13, 2e17), ylim=(88, 97.5), xlabel="training FLOPs")
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.0e}".replace("+", ""))
    axes.set_ylabel("CIFAR-10 test accuracy (%)")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=ROOT / "docs" / "figures" / "accuracy-for-compute.png")
    out = parser.parse_args(argv).out
    ours = {title: our_point(name) for title, name in OURS.items()}
    theirs = {k: (training_flops(*run[:2]), run[2]) for k, run in PUBLISHED.items()} | STATED
    with drawing.styled():
        drawing.save_png(draw(ours, theirs), epath.Path(out))


if __name__ == "__main__":
    main()
