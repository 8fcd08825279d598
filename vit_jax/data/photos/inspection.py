"""Opens each file once, to learn whether it decodes and which picture it shows.

The records are cached by path, size and time of change, so only new files cost anything.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data import bands, cache, decoding, formats, tiff
from vit_jax.data.photos import appearance, duplicates
from vit_jax.data.preprocessing import decoding_threads
from vit_jax.data.source import Bands
from vit_jax.system import terminal

RECORD = np.dtype(
    [
        ("stamp", "S32"),  # of the file's path, size and times
        ("digest", "S16"),  # of its bytes
        ("bytes", "<i8"),
        ("size", "<i4", 2),
        ("reader", "S4"),
        ("is_deep", "?"),  # more than 8 bits
        ("taken", "<f8"),  # the capture time in seconds, or NaN
        ("levels", "<f8", 4),
        ("signature", "<f2", duplicates.SIGNATURE_LENGTH),
        *appearance.FIELDS,
        ("bands", "<i4"),  # of a TIFF, as stored; 0 for any other file
        ("kind", "S7"),  # of the values in those bands
        ("is_measured", "?"),  # whether they are measurements
        ("is_photo", "?"),  # whether a model of photos can take the file
    ]
)
_CACHE = "records-2"
_FILES_PER_TASK = 16


def inspect_all(dataset: object, paths: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Returns a record for each file, and the reason for each unreadable one by its index.

    Unreadable files are never cached.
    """
    records = np.zeros(len(paths), RECORD)
    records["stamp"] = [cache.stamp(path) for path in paths]
    new = _fill_from_cache(records, cache.load(dataset, _CACHE, RECORD))
    problems: dict[int, str] = {}

    def inspect(numbers: np.ndarray) -> int:
        for n in numbers.tolist():
            try:
                records[n] = (records["stamp"][n], *_inspect(paths[n]))
            except decoding.Unreadable as error:
                problems[n] = error.reason
        return len(numbers)

    tasks = [new[n : n + _FILES_PER_TASK] for n in range(0, len(new), _FILES_PER_TASK)]
    try:
        with terminal.progress_bar("Checking images", len(new), " images") as bar:
            for done in decoding_threads().map(inspect, tasks):
                bar.update(done)
    finally:  # an interrupted start keeps its progress
        if (records["digest"][new] != b"").any():
            cache.save(dataset, _CACHE, records[records["digest"] != b""])
    return records, dict(sorted(problems.items()))


def usual_bands(records: np.ndarray) -> Bands | None:
    """Returns the bands of the dataset that these files make up, or None if it is one of photos."""
    measured = records[["bands", "kind"]][records["is_measured"]].tolist()
    photos = [None] * (len(records) - len(measured))
    return bands.usual([*photos, *(Bands(count, kind.decode()) for count, kind in measured)])


def have_bands(records: np.ndarray, wanted: Bands | None) -> np.ndarray:
    """Returns a mask of the files that store these bands."""
    if wanted is None:
        return np.zeros(len(records), bool)
    return (records["bands"] == wanted.count) & (records["kind"] == wanted.kind.encode())


def _fill_from_cache(records: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """Returns the numbers of the records that the cache lacks."""
    if known is None:
        return np.arange(len(records))
    places = {stamp: n for n, stamp in enumerate(known["stamp"].tolist()) if stamp}
    found = np.array([places.get(stamp, -1) for stamp in records["stamp"].tolist()], int)
    records[found >= 0] = known[found[found >= 0]]
    return np.flatnonzero(found < 0)


def _inspect(path: str) -> tuple:
    """Reads a file, and returns the fields of its `RECORD` that follow the stamp."""
    with decoding.as_unreadable(path), Path(path).open("rb") as file:
        header = tiff.header(file)
        measured = bands.measured_in_file(file, header)
        file.seek(0)
        if header and measured:
            photo = tiff.as_photo(file, header, at_least=128)
            raster = photo or tiff.preview(file, header)
        else:
            photo = raster = formats.read(file, at_least=128)
        stored = (header.bands, Bands.of(header.bands, header.dtype).kind) if header else (0, "")
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        is_deep = isinstance(raster.pixels, np.ndarray)
        look = _deep_look(raster) if is_deep else _look(decoding.viewed(raster).convert("RGB"))
        facts = digest, file.tell(), raster.size, raster.reader, is_deep, raster.taken
        return *facts, *look, *stored, measured is not None, photo is not None


def _look(image: Image.Image) -> tuple:
    low, high = image.convert("L").getextrema()
    return (low, low, high, high), duplicates.signature(image), *appearance.describe(image)


def _deep_look(raster: formats.Raster) -> tuple:
    values = np.asarray(raster.pixels)
    levels = formats.levels(values)
    low, high = levels[[0, -1]]
    if not bands.is_present(levels).all():  # the mark of a gap would flatten everything else
        values = np.where(bands.is_present(values), values, np.nan)
        low, high = formats.levels(values)[[0, -1]]
    span = high - low or 1
    scaled = np.nan_to_num((values - low) / span).clip(0, 1)
    grey = Image.fromarray((scaled.mean(-1) if scaled.ndim == 3 else scaled).astype(np.float32))
    grey = decoding.upright(grey, raster.orientation)
    in_bytes = grey.point(lambda value: 255 * value).convert("L")
    return levels, duplicates.deep_signature(grey, span), *appearance.describe(in_bytes)
