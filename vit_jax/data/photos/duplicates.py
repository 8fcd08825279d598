"""Finds near-duplicates: files that show the same picture, resized or recompressed.

Resizing and recompression leave the low spatial frequencies nearly unchanged, so those serve as a
perceptual signature. A k-d tree proposes neighbours by the lowest frequencies, and the whole
signature confirms them.
"""

import hashlib

import numpy as np
from PIL import Image

from vit_jax.data import cache

_SIDE = 32  # of a thumbnail
_BRIGHTNESS = 8 * 8  # frequencies, followed by 2 x 2 for each of two colour differences
SIGNATURE_LENGTH = _BRIGHTNESS + 8
_LOWEST = [8 * row + column for row in range(4) for column in range(4)]
_COSINES = np.cos(np.pi * np.outer(range(8), np.arange(_SIDE) + 0.5) / _SIDE)  # of the DCT
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True) * _SIDE**0.5

# Distances between signatures are root mean square differences, in levels from 0 to 255.
_TOLERANCE = 2.0
_TOLERANCE_TIMES_SIDE = 64  # small pictures change more
_MOST_TOLERANCE = 7.0
_COLOUR_TOLERANCE = 6.0
_SHARE_OF_CONTRAST = 0.25  # so that faint pictures are not all alike
_LEAST_CONTRAST = 1.0
_NEIGHBOURS = 8
_SLACK = 2  # in a crowd of look-alikes, finding the very nearest would take quadratic time
# The fields that `find` needs of each record.
PICTURE = np.dtype([("digest", "S16"), ("size", "<i4", 2), ("signature", "<f2", SIGNATURE_LENGTH)])
_PAIR = np.dtype([("first", "<i4"), ("second", "<i4")])


def signature(image: Image.Image) -> np.ndarray:
    thumbnail = np.asarray(_thumbnail(image).convert("YCbCr")).transpose(2, 0, 1)
    waves = _COSINES @ thumbnail @ _COSINES.T
    return np.concatenate([waves[0].ravel(), waves[1:, :2, :2].ravel()])


def deep_signature(grey: Image.Image, unit: float) -> np.ndarray:
    """Returns the signature of a grey image of more than 8 bits, given as multiples of `unit`.

    The contrast is normalised, and the first element records its original scale.
    """
    thumbnail = np.asarray(_thumbnail(grey), np.float64)
    result = np.zeros(SIGNATURE_LENGTH)
    if spread := thumbnail.std():
        result[:_BRIGHTNESS] = (_COSINES @ thumbnail @ _COSINES.T).ravel() * 60 / spread
        result[0] = 10 * np.log(spread * unit)
    return result


def find(dataset: object, records: np.ndarray) -> np.ndarray:
    """Returns a number for each record, which near-duplicates and exact copies share."""
    digests, firsts, copies = np.unique(records["digest"], return_index=True, return_inverse=True)
    inputs = hashlib.sha256(digests.tobytes() + records["signature"][firsts].tobytes()).digest()
    pairs = cache.load(dataset, "twins-1", _PAIR, inputs)
    if pairs is None:
        pairs = _search(records["signature"][firsts], records["size"][firsts].min(axis=1))
        cache.save(dataset, "twins-1", pairs, inputs)
    return components(len(digests), pairs["first"], pairs["second"])[copies]


def resemblance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the correlation in brightness of each pair of signatures, plain or mirrored."""
    one, other = (x[:, 1:_BRIGHTNESS].astype(np.float32) for x in (first, second))
    mirror = (-1) ** np.arange(1, _BRIGHTNESS)  # odd waves across the picture change their sign
    products = np.maximum((one * other).sum(axis=1), (one * other * mirror).sum(axis=1))
    return products / (np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)).clip(1e-6)


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns each item's connected component in the graph with the edges `first`-`second`."""
    from scipy import sparse  # slow to import

    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def _thumbnail(image: Image.Image) -> Image.Image:
    return image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)


def _search(signatures: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Returns the pairs of near-duplicates.

    Each image is searched with its own tolerance, so the smaller image of a pair decides.
    """
    from scipy import spatial  # slow to import

    signatures = signatures.astype(np.float32)
    contrast = np.linalg.norm(signatures[:, 1:_BRIGHTNESS], axis=1)
    tolerance = np.minimum(_TOLERANCE + _TOLERANCE_TIMES_SIDE / sides, _MOST_TOLERANCE)
    tolerance = np.minimum(tolerance, _SHARE_OF_CONTRAST * contrast)
    telling = np.flatnonzero(contrast >= _LEAST_CONTRAST)
    tree = spatial.KDTree(signatures[:, _LOWEST][telling])
    pairs = [np.zeros(0, _PAIR)]
    order = telling[tree.indices]  # in the tree's own order, queries run twice as fast
    order = order[np.argsort(tolerance[order].round(), kind="stable")]
    for start in range(0, len(telling), 2048):
        some = order[start : start + 2048]
        distances, near = tree.query(
            signatures[some][:, _LOWEST],
            _NEIGHBOURS,
            eps=_SLACK,
            distance_upper_bound=(1 + _SLACK) * tolerance[some].max(),
        )
        rows, columns = np.nonzero(np.isfinite(distances))
        pairs.append(_confirmed(some[rows], telling[near[rows, columns]], signatures, tolerance))
    return np.concatenate(pairs)


def _confirmed(
    first: np.ndarray, second: np.ndarray, signatures: np.ndarray, tolerance: np.ndarray
) -> np.ndarray:
    differences = np.split(signatures[first] - signatures[second], [_BRIGHTNESS], axis=1)
    brightness, colour = (np.linalg.norm(part, axis=1) for part in differences)
    kept = (first != second) & (brightness <= tolerance[first]) & (colour <= _COLOUR_TOLERANCE)
    return np.rec.fromarrays([first[kept], second[kept]], dtype=_PAIR).view(_PAIR, np.ndarray)
