"""Layer normalisation."""

from mfc_np.arrays import Array, module_of

LAYER_NORM_EPSILON = 1e-6


def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    """(..., C) with each vector standardised to mean 0 and variance 1, then multiplied by `gain`, plus `bias`."""
    xp = module_of(x)
    centered = x - x.mean(axis=-1, keepdims=True)
    variance = (centered * centered).mean(axis=-1, keepdims=True)
    standardized = centered / xp.sqrt(variance + LAYER_NORM_EPSILON)
    return standardized * gain + bias
