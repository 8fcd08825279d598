"""Fetches a dataset's shards from the Hugging Face Hub, into its cache."""

import contextlib
import glob
from pathlib import Path, PurePosixPath

from vit_jax.data.own.listing import Refusal
from vit_jax.data.shards import naming
from vit_jax.data.shards.dataset import NAME_FILES
from vit_jax.system.hub import explained


def download(name: str) -> Path:
    """Takes `OWNER/NAME`, with `/FOLDER` and `@REVISION` if wanted. Offline, the cache serves."""
    import huggingface_hub

    place, _, revision = name.removeprefix("datasets/").partition("@")
    parts = place.split("/")
    repository, folder = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    options: dict = {"repo_type": "dataset", "revision": revision or None}
    with explained(name, is_dataset=True):
        try:
            listed = huggingface_hub.list_repo_files(repository, **options)
        except Exception:
            kinds = ("*.parquet", "*.tar", "*.tar.gz", "*.tgz", "*.array*record*")
            options["allow_patterns"] = [
                str(glob.escape(str(folder)) / PurePosixPath(x)) for x in kinds
            ]
            with contextlib.suppress(huggingface_hub.errors.LocalEntryNotFoundError):
                home = huggingface_hub.snapshot_download(
                    repository, local_files_only=True, **options
                )
                return Path(home, folder)
            raise
    paths = [x.relative_to(folder) for x in map(PurePosixPath, listed) if x.is_relative_to(folder)]
    shards = [path for path in paths if naming.looks_like_shard(path)]
    if not shards:
        raise Refusal(
            f"hf:{name} has no Parquet, WebDataset or ArrayRecord shards. The Hub converts many "
            f"datasets: try hf:{repository}@refs/convert/parquet, or download it to a folder."
        )
    naming.by_split(f"hf:{name}", shards)  # it may refuse, and then nothing is downloaded
    lists = [path for path in paths if any(map(path.match, NAME_FILES))]
    wanted = [glob.escape(str(folder / path)) for path in shards + lists]
    with explained(name, is_dataset=True):
        home = huggingface_hub.snapshot_download(repository, allow_patterns=wanted, **options)
    return Path(home, folder)
