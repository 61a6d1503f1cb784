"""Worked solutions for notebook 9, Making it fast."""


def my_nested_sums(parts):
    # A running sum along the first axis gives, at [h, j], the sum over i <= h.
    height_sums = parts.cumsum(axis=0)
    # A running sum of that along the second axis adds up over j <= w. This takes 12 additions in place of 27.
    return height_sums.cumsum(axis=1)


def my_winograd_saving(tile, kernel):
    # The plain convolution multiplies each of the kernel's weights once for each output cell.
    plain_count = tile**2 * kernel**2
    # Along one side, the first output needs `kernel` inputs, and each further output needs one more.
    input_count = kernel + tile - 1
    return plain_count / input_count**2
