"""Tells what kind of model a name or a path is, and reads it."""

import logging
import os
from pathlib import Path
from typing import Any

import jax

from vit_jax.models.card import for_images
from vit_jax.pretrained import hub, npz_format, timm_format, transformers_format
from vit_jax.pretrained.imported import Imported
from vit_jax.pretrained.tensors import Transfer, read_npz, read_safetensors
from vit_jax.storage import export
from vit_jax.storage.run import Run
from vit_jax.system import files
from vit_jax.system.errors import UserError

log = logging.getLogger(__name__)


def open_model(model: str | os.PathLike[str], module: Any = None) -> Imported:
    """`module` is the user's own, for a run or an export that was made from one."""
    name = os.fspath(model)
    if name.startswith("hf:"):
        return _foreign(name, hub.download(name.removeprefix("hf:")), module)
    path = files.resolve(name)
    if not path.exists():
        raise UserError(
            f"{name} does not exist. A model is a workdir, an export, hf:OWNER/NAME, "
            "a Hugging Face or timm folder, or a .npz file."
        )
    if (run := Run.of_model(path)).exists():
        card, variables = run.weights(module)
        return Imported(name, for_images(card, name), variables, calibration=run.calibration())
    if path.is_dir() and (path / export.WEIGHTS).exists():
        tensors = read_safetensors(Path(path / export.WEIGHTS))
        image_card, variables, calibration = export.read(path, tensors, module)
        return Imported(name, image_card, variables, calibration=calibration)
    if path.suffix == ".npz" or (path.is_dir() and (path / "config.json").exists()):
        return _foreign(name, Path(path), module)
    raise UserError(
        f"{name} holds no run or model that can be loaded. Give the workdir that training printed, "
        "a safetensors export, a Hugging Face or timm folder, or a .npz file."
    )


def located(model: str) -> str:
    """A name that means the same model from any folder."""
    is_path = not model.startswith("hf:") and files.resolve(model).exists()
    return os.fspath(files.resolve(model)) if is_path else model


def _foreign(name: str, path: Path, module: Any) -> Imported:
    if module is not None:
        raise UserError(f"{name} brings its own architecture. Leave out model=.")
    try:
        if path.is_dir():
            imported, weights = _from_folder(name, path)
        else:
            weights = Transfer(read_npz(path), name)
            imported = npz_format.convert(weights)
    except (
        KeyError,
        TypeError,
        ValueError,
        IndexError,
        AttributeError,
        ZeroDivisionError,
    ) as error:
        raise UserError(f"{name} is not laid out as its format requires: {error!r}.") from None
    card = imported.card
    size = sum(leaf.size for leaf in jax.tree.leaves(imported.variables["params"]))
    head = f"{len(card.class_names):,} classes" if card.class_names else "no head"
    unused = f" Not used: {', '.join(weights.dropped)}." if weights.dropped else ""
    log.info(f"Loaded {name}: {card.model.title}, {size:,} parameters, {head}.{unused}")
    if card.class_names and not imported.variables["params"]["head"]["kernel"].any():
        log.warning(f"The head of {name} is all zeros, so its answers mean nothing. Fine-tune it.")
    return imported


def _from_folder(name: str, folder: Path) -> tuple[Imported, Transfer]:
    if not (folder / "model.safetensors").exists():
        raise UserError(
            f"{name} has no model.safetensors. Pickled weights (.bin, .pth) can run code, so they "
            "are never opened: save the model as one safetensors file."
        )
    config = files.read_json(files.resolve(folder / "config.json"))
    weights = Transfer(read_safetensors(folder / "model.safetensors"), name)
    if "architecture" in config:
        return timm_format.convert(config, weights), weights
    if "model_type" not in config:
        raise UserError(f"The config.json of {name} is from neither transformers nor timm.")
    transformers_format.require_supported(config, name)
    if not (folder / "preprocessor_config.json").exists():
        raise UserError(
            f"{name} has no preprocessor_config.json, which says how to resize and normalise "
            "images. Save the model's image processor into the same folder."
        )
    processor = files.read_json(files.resolve(folder / "preprocessor_config.json"))
    return transformers_format.convert(config, processor, weights), weights
