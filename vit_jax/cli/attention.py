"""`vit-jax attention`."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from vit_jax.analysis import tensors
from vit_jax.config.models import ViTConfig
from vit_jax.data.decoding import Unreadable
from vit_jax.data.own.listing import expand
from vit_jax.report import drawing, overlays
from vit_jax.report.page import unique_stem
from vit_jax.storage.card import ModelCard
from vit_jax.storage.run import Run
from vit_jax.system import files, terminal
from vit_jax.system.errors import UserError
from vit_jax.text.interpreter import Interpreter
from vit_jax.training.evaluation import Runner

Drawn = Iterator[tuple[str, Figure | None]]  # by file name; None stands for an input that failed

log = logging.getLogger(__name__)


def command(model: str, inputs: Sequence[str], out: str) -> int:
    """Returns 1 if some file could not be read, after drawing all the others."""
    status, draw = 0, _sentences if Run.of_model(model).holds_text() else _images
    with drawing.styled():
        for name, figure in draw(model, inputs):
            if figure is None:
                status = 1
                continue
            files.resolve(out).mkdir(parents=True, exist_ok=True)
            with files.atomic_write(files.resolve(out) / f"{name}.png") as file:
                file.write(drawing.encoded(figure, "png"))
            print(f"{out.rstrip('/')}/{name}.png")
    return status


def _images(model: str, inputs: Sequence[str]) -> Drawn:
    paths, runner, taken = expand(inputs), Runner.open(model), set[str]()
    card, variables = runner.card, runner.variables
    if not isinstance(card.model, ViTConfig):
        runner.require_head()
    for path in paths:
        try:
            pixels = card.preprocessing.fit(path)
        except Unreadable as error:
            log.warning(terminal.printable(str(error)))
            yield path, None
            continue
        stem = unique_stem(Path(path).stem, taken)
        found = jax.device_get(tensors.trace(card, variables, pixels))
        yield from ((f"{stem}.{kind}", figure) for kind, figure in _figures(card, pixels, found))


def _figures(card: ModelCard, pixels: np.ndarray, found: dict[str, np.ndarray]) -> Drawn:
    answer = "the image"
    if card.class_names:
        odds = softmax(found["logits"])
        answer = f"{drawing.label(card.class_names[odds.argmax()], 30)}: {odds.max():.0%}"
    if not isinstance(card.model, ViTConfig):
        yield "gradcam", overlays.beside_image(pixels, found["grad_cam"], answer, "Grad-CAM")
        return
    who = "all patches, on average" if card.model.pool == "average" else "the class token"
    heats = np.asarray(tensors.read_by_head(found["attention"], card))
    yield "heads", overlays.by_head(pixels, heats, f"Attention of {who}")
    yield "rollout", overlays.beside_image(pixels, found["rollout"], answer, "attention rollout")


def _sentences(model: str, inputs: Sequence[str]) -> Drawn:
    (interpreter, variables), taken = Interpreter.open(model), set[str]()
    for line in inputs:
        if not line.strip() or (len(line) < 200 and Path(line).exists()):
            raise UserError(f"{model} translates text. Give it sentences in quotes, not {line!r}.")
        source, target, weights = interpreter.alignment(variables, line)
        yield unique_stem(line[:40], taken), overlays.word_map(source, target, weights.mean((0, 1)))
