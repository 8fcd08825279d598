"""Downloads a model's settings and safetensors weights from the Hugging Face Hub, and no more."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from vit_jax.pretrained import tensors
from vit_jax.pretrained.imported import Json
from vit_jax.system import files
from vit_jax.system.hub import explained


def download(name: str, check: Callable[[Json], None] = lambda config: None) -> Path:
    """The folder in Hugging Face's cache. A file that is there is used without asking the Hub.

    Args:
      name: `OWNER/NAME`, or `OWNER/NAME@REVISION`.
      check: sees config.json, and may refuse the model before its weights are fetched.
    """
    with explained(name):
        folder = _fetch(name, "config.json", name.partition("@")[2] or None).parent
    check(config := files.read_json(files.resolve(folder / "config.json")))
    if "architecture" not in config:  # timm keeps these settings in config.json
        add(name, folder, "preprocessor_config.json")
    if not (folder / tensors.INDEX).exists() and not add(name, folder, tensors.WEIGHTS):
        add(name, folder, tensors.INDEX)
    if (folder / tensors.INDEX).exists():
        for file in tensors.weight_files(folder):
            add(name, folder, file)
    return folder


def add(name: str, folder: Path, file: str) -> bool:
    """Fetches one more file of the folder's commit. Returns whether the model has it."""
    from huggingface_hub import errors

    with explained(name), contextlib.suppress(errors.RemoteEntryNotFoundError):
        return bool(_fetch(name, file, folder.name))
    return False


def _fetch(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub

    repository = name.partition("@")[0]
    get = functools.partial(huggingface_hub.hf_hub_download, repository, file, revision=revision)
    try:
        return Path(get(local_files_only=True))
    except huggingface_hub.errors.LocalEntryNotFoundError:
        return Path(get())
