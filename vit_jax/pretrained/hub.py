"""Downloads a model's settings and safetensors weights from the Hugging Face Hub, and no more."""

import contextlib
import functools
from pathlib import Path

from vit_jax.system import files
from vit_jax.system.errors import UserError

_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def download(name: str) -> Path:
    """The folder in Hugging Face's cache. A file that is there is used without asking the Hub.

    Args:
      name: `OWNER/NAME`, or `OWNER/NAME@REVISION`.
    """
    import huggingface_hub
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")

    def fetch(file: str, version: str | None) -> Path:
        get = functools.partial(huggingface_hub.hf_hub_download, repository, file, revision=version)
        try:
            return Path(get(local_files_only=True))
        except errors.LocalEntryNotFoundError:
            return Path(get())

    try:
        config = fetch("config.json", revision or None)
        is_timm = "architecture" in files.read_json(files.resolve(config))
        for file in _FILES[-1:] if is_timm else _FILES[1:]:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):  # the reader names it
                fetch(file, config.parent.name)  # of the same commit
        return config.parent
    except errors.HFValidationError:
        raise UserError(f"hf:{name} is not a model's name. Write hf:OWNER/NAME.") from None
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"Cannot download hf:{name}: {str(error).strip().splitlines()[0][:160]}\n"
            "Check the name and the network, and log in if the model is private. "
            f"Or give a folder that holds its {', '.join(_FILES)}."
        ) from None
