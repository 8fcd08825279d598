"""Maps pictures of more than 8 bits, such as scans and microscope images, to 8 bits."""

import numpy as np

Range = tuple[float, float]  # the values that become black and white

_MOST_SAMPLES = 2**16  # of one picture, for its percentiles


def to_bytes(values: np.ndarray, intensity_range: Range | None = None) -> np.ndarray:
    """Without a range, integers span 16 bits, and floats go up to 1 or else to 255."""
    if intensity_range is None and values.dtype.kind != "f":
        if values.ndim == 3 and values.dtype == np.uint16:
            return (values >> 8).astype(np.uint8)  # as Pillow does
        return ((values.astype(np.int64).clip(0, 65535) + 128) // 257).astype(np.uint8)
    low, high = intensity_range or (0, 1 if levels(values)[-1] <= 1 else 255)
    scaled = (values.astype(np.float64) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def levels(values: np.ndarray) -> np.ndarray:
    """The lowest value, the percentiles 0.5 and 99.5, and the highest, among finite values."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return np.zeros(4)
    sample = finite[:: finite.size // _MOST_SAMPLES | 1]
    inner = np.quantile(sample, [0.005, 0.995], method="nearest")
    return np.array([finite.min(), *inner, finite.max()], np.float64)


def range_of(all_levels: np.ndarray) -> Range | None:
    """The range that holds these pictures, but for hot pixels and the rare stray picture.

    Args:
      all_levels: the `levels` of each picture, [pictures, 4].
    """
    if not len(all_levels):
        return None
    low = np.quantile(all_levels[:, 1], 0.05, method="lower")
    high = np.quantile(all_levels[:, 2], 0.95, method="higher")
    reach = high - low or np.inf
    near = all_levels[(all_levels >= low - reach) & (all_levels <= high + reach)]
    return (float(near.min()), float(near.max())) if near.min() < near.max() else None
