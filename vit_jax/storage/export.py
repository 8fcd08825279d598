"""An exported model: a folder with `model.json` and `weights.safetensors`."""

import json
from collections.abc import Mapping

import jax
import numpy as np
from etils import epath

from vit_jax.data.source import checksum
from vit_jax.storage.card import ModelCard, for_images, read_card
from vit_jax.storage.checkpoints import Damaged, Tree, by_path, require_version
from vit_jax.system import files

FORMAT_VERSION = 1
WEIGHTS = "weights.safetensors"
FILES = (WEIGHTS, "model.json", "export.json")


def write(folder: epath.Path, card: ModelCard, variables: Tree) -> None:
    import safetensors.numpy

    tensors = {name: np.ascontiguousarray(x) for name, x in by_path(variables).items()}
    card.write(folder)
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(tensors))
    record = {"format_version": FORMAT_VERSION, "crc32": _checksum(folder, tensors)}
    files.write_json(folder / "export.json", record)


def read(folder: epath.Path, tensors: Mapping[str, np.ndarray]) -> tuple[ModelCard, Tree]:
    """Verifies `tensors`, the content of the folder's weights file, and arranges them."""
    record = files.read_json(folder / "export.json")
    require_version(record, FORMAT_VERSION, folder)
    if record.get("crc32") != _checksum(folder, tensors):
        raise Damaged(f"{folder} is damaged: it does not match its checksum. Export it again.")
    card = for_images(read_card(folder), folder)
    shapes = card.shapes()
    if odd := tensors.keys() ^ by_path(shapes).keys():
        raise Damaged(f"{folder} is damaged: its files disagree about {min(odd)}. Export it again.")
    return card, jax.tree.unflatten(
        jax.tree.structure(shapes), [tensors[n] for n in by_path(shapes)]
    )


def _checksum(folder: epath.Path, tensors: Mapping[str, np.ndarray]) -> str:
    """Of the card's values and the weights. Changing the card's line endings does no harm."""
    card = json.dumps(files.read_json(folder / "model.json"), sort_keys=True).encode()
    return checksum(card, *(tensors[name] for name in sorted(tensors)))
