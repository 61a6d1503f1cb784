"""Opening image files, including three types that Pillow refuses or reads wrongly when it is used alone."""

import io
import re
import sys
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mfc_np.arrays import Array

JPEG_FORMATS = ("JPEG", "MPO")
JPEG_END_MARKER = b"\xff\xd9"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_first_bytes(file: IO[bytes], count: int) -> bytes:
    """Return the first `count` bytes of an open file, or all of them for -1."""
    file.seek(0)
    return file.read(count)


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """`Image.open`, which also reads HEIC."""
    if read_first_bytes(file, 8).endswith(b"ftyp"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(file)


def append_jpeg_end_marker(content: bytes) -> bytes | None:
    """Return a JPEG file with its end marker added, if nothing else is missing. Return None if it is truncated.

    A decoder accepts any truncated file once it has an end marker. So the file is decoded several times, with
    different filler bytes before the marker. The images are equal only if the decoder needed none of the filler.
    """
    content = content.removesuffix(JPEG_END_MARKER[:1])
    restart_markers = [bytes([0xFF, code]) for code in range(0xD0, 0xD8)]
    pixel_hashes = set()
    for filler in (bytes(64), bytes(range(0x6A, 0xEA, 2)), bytes(range(0xD5, 0x55, -2))):
        suffix = filler + filler.join(restart_markers) + filler + JPEG_END_MARKER
        try:
            with Image.open(io.BytesIO(content + suffix)) as image:
                pixel_hashes.add(hash(image.tobytes()))
                is_complete = not image.info.get("progressive") or _has_all_scans(content, len(image.getbands()))
        except OSError:
            return None
    return content + JPEG_END_MARKER if is_complete and len(pixel_hashes) == 1 else None


def _has_all_scans(content: bytes, channel_count: int) -> bool:
    """Return whether the scans of a progressive JPEG give the last bit of all 64 coefficients of every channel."""
    coefficient_count = 0
    frame = content[content.rfind(b"\xff\xc2") :]
    for scan in re.finditer(rb"\xff\xda\0(.)(.)", frame, re.DOTALL):
        header_end = scan.start() + 2 + ord(scan[1])
        if header_end >= len(frame):
            return False
        first_index, last_index, bit_positions = frame[header_end - 3 : header_end]
        if bit_positions & 0x0F == 0:
            coefficient_count += ord(scan[2]) * (last_index - first_index + 1)
    return coefficient_count >= 64 * channel_count


def has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether a file that is open but not yet decoded has RGB values of 16 bits."""
    return bool(image.tile) and all(re.fullmatch(r"RGB[AX]?;16[BLN]", _get_raw_mode(tile.args)) for tile in image.tile)


def has_16_bit_planes(image: ImageFile.ImageFile) -> bool:
    """Return whether this is a planar TIFF with 16-bit colour, which Pillow reads wrongly."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    return is_planar and image.mode in ("RGB", "RGBA") and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def read_low_bytes(file: IO[bytes]) -> Array:
    """Return the (H, W, channels) low bytes of a file with 16-bit colour.

    Pillow keeps only the high byte of each value, which is almost black for 10-bit data. When it is told that the
    byte order is the opposite one, it keeps the low byte.
    """
    opposite_byte_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with Image.open(file) as image:
        for index, tile in enumerate(image.tile):
            mode = _get_raw_mode(tile.args)
            mode = mode[:-1] + opposite_byte_order[mode[-1]]
            arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            image.tile[index] = tile._replace(args=arguments)
        return np.asarray(image)


def _get_raw_mode(arguments: object) -> str:
    """Return Pillow's name for the layout of a file's pixels, from the arguments of its decoder."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def read_tiff_values(file: IO[bytes], max_pixels: int) -> tuple[Array, int]:
    """Return the (H, W) or (H, W, channels) values and the orientation of a TIFF that Pillow cannot open."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        if page.imagewidth * page.imagelength > max_pixels:
            raise Image.DecompressionBombError
        if page.samplesperpixel not in (1, 3, 4):
            raise ValueError(f"it has {page.samplesperpixel} channels; expected grey, RGB or RGBA")
        values = page.asarray()
        channels_last = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        return channels_last, int(page.tags.valueof("Orientation", 1))
