"""Fetches a dataset's files once, into the data folder."""

import dataclasses
import os
from pathlib import Path

from vit_jax.system import runtime, terminal
from vit_jax.system.errors import DataUnavailable

CONNECT_SECONDS = 6.0
STALL_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def data_dir() -> Path:
    return Path(os.environ.get("VIT_JAX_DATA_DIR") or runtime.cache_dir() / "data").expanduser()


def fetch(remote: Remote, folder: Path) -> Path:
    """Returns the file in `folder`, downloading and verifying it first if it is not there."""
    path = folder / remote.name
    if path.exists():
        return path
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        with terminal.progress_bar(remote.name, remote.size, "B", at_once=True) as bar:
            download = pooch.HTTPDownloader(bar, 2**16, timeout=(CONNECT_SECONDS, STALL_SECONDS))
            pooch.retrieve(remote.url, remote.sha256, remote.name, folder, downloader=download)
    except (OSError, ValueError) as error:
        problem = "its checksum is wrong" if isinstance(error, ValueError) else _root_cause(error)
        raise DataUnavailable(
            f"Cannot download {remote.url}: {problem}.\n"
            f"Try again, or fetch it elsewhere and save it as {path} "
            "(VIT_JAX_DATA_DIR moves that folder).\n"
            "The quick start needs no download: --config=configs/vit_quickstart.py"
        ) from None
    return path


def _root_cause(error: BaseException) -> object:
    while error.__context__:
        error = error.__context__
    return getattr(error, "strerror", None) or error
