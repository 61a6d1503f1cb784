"""Float and 16-bit pixel values as 8-bit ones, by the rule in docs/data.md."""

import numpy as np

from mfc_np.arrays import Array

RANGE_TOLERANCE = 0.05
"""How far values may lie outside a nominal range, as a fraction of it. Resampling and sharpening cause this."""

PIXELS_PER_OUTLIER = 10_000


def convert_to_8_bits(values: Array) -> Array:
    """Return a uint8 array of the same shape, for values of any real type. NaN becomes black."""
    values = values.astype(np.result_type(values.dtype, np.float32))
    finite_values = values[np.isfinite(values)]
    if finite_values.size == 0:
        raise ValueError("expected finite pixel values, but all are NaN or infinite")
    black, white = _find_display_range(finite_values)
    values = np.nan_to_num(values, nan=black).clip(black, white)
    return ((values - black) * (255 / (white - black))).round().astype(np.uint8)


def _find_display_range(values: Array) -> tuple[float, float]:
    """Return the values that become 0 and 255."""
    for scale in (1, 255, 65535):
        if _are_8_bit_levels(values, scale):
            return 0, scale
    low, high = _find_inlier_range(values)
    white = _find_nominal_max(high)
    fills_half = low >= -RANGE_TOLERANCE * white and high - low >= white / 2
    if fills_half or low == high:
        return min(low, 0), max(high, white)
    return low, high


def _are_8_bit_levels(values: Array, white: int) -> bool:
    """Return whether the values are exactly those of an 8-bit image that was scaled to the range from 0 to `white`."""
    if values.min() < 0 or values.max() > white:
        return False
    levels = values * (255 / white)
    nearest = levels.round()
    # Very small values are all close to level 0, without being an 8-bit image.
    return bool(abs(levels - nearest).max() < 1e-3 and (nearest.any() or not values.any()))


def _find_inlier_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum, without a few outliers such as dead pixels."""
    outlier_count = min(1 + values.size // PIXELS_PER_OUTLIER, (values.size - 1) // 2)
    partitioned = np.partition(values, [outlier_count, values.size - 1 - outlier_count])
    inner_low, inner_high = float(partitioned[outlier_count]), float(partitioned[-1 - outlier_count])
    span = inner_high - inner_low
    if span > 0:
        values = values[(values >= inner_low - span) & (values <= inner_high + span)]
    return float(values.min()), float(values.max())


def _find_nominal_max(max_value: float) -> float:
    """Return the smallest of 1, 255, 511, 1023, ... that `max_value` does not exceed by more than `RANGE_TOLERANCE`."""
    white = 1.0
    while max_value > white * (1 + RANGE_TOLERANCE):
        white = max(255, 2 * white + 1)
    return white
