"""Borders around feature maps, and the size of a sliding kernel's output."""

from mfc_np.arrays import Array, module_of


def compute_output_size(input_size: int, kernel: int, stride: int = 1, pad: int = 0) -> int:
    """The number of positions that a kernel has along one axis."""
    return (input_size + 2 * pad - kernel) // stride + 1


def crop_padded(x: Array, top: int, left: int, height: int, width: int, fill: float = 0.0) -> Array:
    """The (N, height, width, C) part of `x` that starts at (top, left), with `fill` where it is outside `x`."""
    rows = slice(max(top, 0), max(top + height, 0))
    columns = slice(max(left, 0), max(left + width, 0))
    overlap = x[:, rows, columns]
    if overlap.shape[1:3] == (height, width):
        return overlap
    out = module_of(x).full((len(x), height, width, x.shape[3]), fill, x.dtype)
    row_offset, column_offset = max(-top, 0), max(-left, 0)
    out[:, row_offset : row_offset + overlap.shape[1], column_offset : column_offset + overlap.shape[2]] = overlap
    return out


def pad_map(x: Array, pad: int, fill: float = 0.0) -> Array:
    """(N, H, W, C) with `pad` more cells on every side."""
    return crop_padded(x, -pad, -pad, x.shape[1] + 2 * pad, x.shape[2] + 2 * pad, fill)
