"""Downloads a model's settings and safetensors weights from the Hugging Face Hub, and no more."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from vit_jax.pretrained import tensors
from vit_jax.pretrained.imported import Json
from vit_jax.system import files
from vit_jax.system.errors import UserError


def download(name: str, check: Callable[[Json], None] = lambda config: None) -> Path:
    """The folder in Hugging Face's cache. A file that is there is used without asking the Hub.

    Args:
      name: `OWNER/NAME`, or `OWNER/NAME@REVISION`.
      check: sees config.json, and may refuse the model before its weights are fetched.
    """
    with _explained(name):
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

    with _explained(name), contextlib.suppress(errors.RemoteEntryNotFoundError):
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


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise UserError(f"hf:{name} is not a model's name. Write hf:OWNER/NAME.") from None
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        causes = [getattr(x, "response", None) for x in (error, error.__cause__)]
        if any(getattr(response, "status_code", None) in (401, 403) for response in causes):
            raise UserError(
                f"Cannot download hf:{name}: the Hub refuses access. Check the name. If the model "
                f"is gated or private, accept its terms at https://huggingface.co/"
                f"{name.partition('@')[0]} and log in with `hf auth login`."
            ) from None
        raise UserError(
            f"Cannot download hf:{name}: {str(error).strip().splitlines()[0][:160]}\n"
            "Check the name and the network. Or give a folder that holds its config.json, "
            "preprocessor_config.json and model.safetensors."
        ) from None
