"""Reading stored float16 features quickly. On many processors, NumPy's `astype` converts one value at a time."""

from types import ModuleType

import numpy as np

from mfc_np.arrays import Array, with_gpu_form

FLOAT16_MAX = np.finfo(np.float16).max


def as_float32(x: Array, xp: ModuleType = np) -> Array:
    """Exactly `x.astype(np.float32)` for a float16 host array, on the device of `xp`."""
    return _convert(xp, x)


@with_gpu_form(lambda xp, x: xp.asarray(x).astype(np.float32))
def _convert(xp: ModuleType, x: Array) -> Array:
    """The conversion by integer operations.

    A float16 has a sign bit, 5 bits of exponent and 10 of fraction. A float32 has 3 more of exponent and 13 more of
    fraction, and its exponent counts from 127 instead of 15.
    """
    bits = x.view(np.int16).astype(np.int32)  # this repeats the sign in all the new bits
    bits <<= 13
    bits &= ~(0b111 << 28)  # clears the three copies of the sign that are in the exponent
    values = bits.view(np.float32)
    values *= np.float32(2.0 ** (127 - 15))
    all_finite = values.min(initial=0) >= -FLOAT16_MAX and values.max(initial=0) <= FLOAT16_MAX
    return values if all_finite else x.astype(np.float32)
