"""`vit-jax export`, and `vit_jax.export`."""

import importlib
import logging
import os
import tempfile
from pathlib import Path

import jax
import numpy as np

from vit_jax.pretrained.sources import open_model
from vit_jax.storage import export as stored
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree
from vit_jax.system import files, runtime
from vit_jax.system.errors import UserError, suggestion
from vit_jax.training.evaluation import Runner

_TOLERANCE = 1e-3  # of the largest logit
_SUFFIXES = {"safetensors": "", "onnx": ".onnx", "stablehlo": ".stablehlo"}

log = logging.getLogger(__name__)


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    force: bool = False,
) -> None:
    """Writes a model for use elsewhere, after checking that it computes the same.

    Args:
      model: anything that `vit_jax.load` takes.
      out: a file, or for safetensors a folder.
      format: `safetensors`, `onnx` or `stablehlo`. By default it follows from the suffix of `out`.
      force: whether to replace an earlier export.
    """
    runtime.log_to_stderr()
    if format and format not in _SUFFIXES:
        raise UserError(f"There is no format {format!r}. {suggestion(format, _SUFFIXES)}")
    by_suffix = {suffix: name for name, suffix in _SUFFIXES.items()}
    format = format or by_suffix.get(Path(out or "").suffix, "safetensors")
    target = Path(out or f"model{_SUFFIXES[format]}").expanduser().resolve()
    _require_free(target, format, force)
    card, variables = open_model(model).fitted()
    if format != "safetensors" and not card.class_names:
        raise UserError(f"{model} has no head. Fine-tune it first, or use --format=safetensors.")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as staging:
        error = _write_and_compare(Path(staging, target.name), format, card, variables)
        if not error <= _TOLERANCE:
            raise UserError(
                f"The {format} export differs from the model by {error:.1e} of its largest output, "
                "so it was not kept. Try another --format."
            )
        written = [path for path in Path(staging).rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in written)
        for path in written:
            final = target.parent / path.relative_to(staging)
            final.parent.mkdir(exist_ok=True)
            path.replace(final)
    log.info(f"Wrote {target} ({size / 1e6:,.1f} MB). It matches the model within {error:.0e}.")


command = export


def _write_and_compare(path: Path, format: str, card: ModelCard, variables: Tree) -> float:
    """The largest difference between the model's outputs and the file's, relative to their size."""
    images = np.random.default_rng(0).integers(0, 256, (3, *card.preprocessing.shape), np.uint8)
    images[0], images[1] = np.sort(images[0], axis=0), np.sort(images[1], axis=1)  # some structure
    with jax.default_matmul_precision("highest"):
        expected = Runner(card, variables, "float32").outputs(images)
        if format == "safetensors":
            path.mkdir()
            stored.write(files.resolve(path), card, variables)
            again = Runner(*open_model(path).fitted(), "float32").outputs(images)
            ours, theirs = (np.concatenate(x, axis=1) for x in (expected, again))
        else:
            module = importlib.import_module(f"vit_jax.exporting.{format}")
            module.write(path, card, variables)
            ours, theirs = expected.logits, module.run(path, images)
    return float(np.abs(ours - theirs).max() / max(np.abs(ours).max(), 1e-6))


def _require_free(target: Path, format: str, force: bool) -> None:
    if not target.exists():
        return
    contents = {path.name for path in target.iterdir()} if target.is_dir() else None
    if (contents is not None) != (format == "safetensors") or (contents or set()) - set(
        stored.FILES
    ):
        raise UserError(f"{target} exists, and is not a {format} export. Choose another --out.")
    if contents != set() and not force:
        raise UserError(f"{target} exists. Choose another --out, or pass --force to replace it.")
