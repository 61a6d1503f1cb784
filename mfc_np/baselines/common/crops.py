"""Warping of boxes to crops of a fixed size."""

import numpy as np
from PIL import Image, ImageOps

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data.images import DecodedImage, Size
from mfc_np.runtime.parallel import parallel_map


def warp(image: DecodedImage, boxes: Array, crop_size: Size, margin: float, padding_color: tuple[int, ...]) -> Array:
    """Resize each of (N, 4) `boxes` to `crop_size`, and return the (N, height, width, 3) uint8 crops.

    A crop has `margin` pixels of context on each side of its box. Pixels outside the image have the `padding_color`.
    """
    region_sizes = box_ops.box_sizes(boxes) * crop_size / np.subtract(crop_size, 2 * margin)
    regions = box_ops.cxcywh_to_xyxy(box_ops.centers(boxes), region_sizes)
    regions *= np.tile(np.divide(image.pixels.size, image.size), 2)  # the image may be decoded at a reduced size

    start_padding = np.ceil(-regions[:, :2].min(axis=0, initial=0)).astype(int)
    end_padding = np.ceil((regions[:, 2:] - image.pixels.size).max(axis=0, initial=0)).astype(int) + 1
    padded_image = ImageOps.expand(image.pixels, (*start_padding.tolist(), *end_padding.tolist()), padding_color)
    regions = regions + np.tile(start_padding, 2)

    def resize_region(region: tuple[float, float, float, float]) -> Array:
        return np.asarray(padded_image.resize(crop_size, Image.Resampling.BILINEAR, region, reducing_gap=2))

    crops = parallel_map(resize_region, regions.tolist())
    return np.array(crops, np.uint8).reshape(-1, crop_size[1], crop_size[0], 3)
