"""WebDataset's tar files. An example is a run of files whose names agree up to the first dot."""

import itertools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from vit_jax.data.own.names import is_image_name
from vit_jax.data.shards.examples import Example, Fields

_CLASS_FILES = ("cls", "cls.txt", "class", "label")


def class_names(path: Path, fields: Fields) -> list[str]:
    return []


def examples(path: Path, fields: Fields) -> Iterator[Example]:
    is_plain = path.suffix.lower() == ".tar"  # in a compressed one, a picture has no position
    with tarfile.open(path, "r:" if is_plain else "r:gz") as tar:
        for key, group in itertools.groupby(_files(tar), lambda file: file[0]):
            files = {suffix: (content, position) for _, suffix, content, position in group}
            if pictures := [suffix for suffix in files if is_image_name(f".{suffix}")]:
                picture, position = files[fields.choose("path_column", list(files), pictures)]
                label = _label({suffix: file[0] for suffix, file in files.items()}, fields)
                yield Example(key, picture, label, position if is_plain else None)
        tar.fileobj.seek(tar.offset)  # type: ignore[union-attr]
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # type: ignore[union-attr]
            raise EOFError("it lacks the end of an archive")  # of which tarfile says nothing


def _files(tar: tarfile.TarFile) -> Iterator[tuple[str, str, bytes, int]]:
    """Each one's key, suffix, content and position."""
    for member in tar:
        path = PurePosixPath(member.name)
        if member.isfile() and not path.name.startswith("."):
            stem, _, suffix = path.name.partition(".")
            content = tar.extractfile(member).read()  # type: ignore[union-attr]
            yield str(path.parent / stem), suffix.lower(), content, member.offset_data


def _label(files: dict[str, bytes], fields: Fields) -> object:
    own = next((suffix for suffix in _CLASS_FILES if suffix in files), None)
    if own and (fields.label_columns in (None, own) or "json" not in files):
        return files[own].decode("utf-8-sig").strip()
    record = json.loads(files.get("json", "null"))
    if not isinstance(record, dict):
        return record
    fitting = [name for name, value in record.items() if isinstance(value, int | str)]
    return record.get(fields.label_among(list(record), fitting))
