"""An image file, a Pillow image or an array, as the upright RGB image that a viewer displays."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mfc_np.arrays import Array
from mfc_np.data import decoding
from mfc_np.data.bit_depth import convert_to_8_bits
from mfc_np.errors import MfcError, describe_error

MAX_PIXELS = 170_000_000

UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""For each EXIF orientation, the operation that turns the stored pixels into the upright image."""

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap the width and the height."""

type ImageLike = str | os.PathLike[str] | Image.Image | Array
type Size = tuple[int, int]
"""(width, height) in pixels."""


@dataclass(frozen=True)
class DecodedImage:
    """Upright RGB `pixels`, which may be a reduced copy, and the `size` of the upright original."""

    pixels: Image.Image
    size: Size
    orientation: int = 1
    """The original's EXIF orientation."""

    @property
    def digest(self) -> str:
        """A checksum of the pixels and the sizes."""
        return hashlib.sha256(repr((self.size, self.pixels.size)).encode() + self.pixels.tobytes()).hexdigest()

    def read(self, min_decode_size: int | None = None) -> "DecodedImage":
        """Return this image, which is decoded already."""
        return self


class ImageSource(Protocol):
    """What a detector needs of an image: a `DecodedImage`, or a labelled `Sample`, which is decoded on demand."""

    @property
    def size(self) -> Size: ...

    @property
    def digest(self) -> str: ...

    def read(self, min_decode_size: int | None = None) -> DecodedImage: ...


def read_photo(source: ImageLike, min_decode_size: int | None = None) -> DecodedImage:
    """Return the upright RGB image of a file, a Pillow image or an (H, W, 3) RGB array.

    If the caller will shrink the longer side to `min_decode_size` pixels, a JPEG file of over four times that is
    decoded at a half, a quarter or an eighth of its size, which is several times faster.
    """
    if isinstance(source, Image.Image):
        with _convert_errors(getattr(source, "filename", "") or "image"):
            return _decode_upright(source)
    if not isinstance(source, str | os.PathLike):
        with _convert_errors("image"):
            return _decode_upright(_convert_array(source))
    # From an open file, Pillow decodes a TIFF before rotating it. From a name, it maps the pixels at the rotated size.
    with _convert_errors(source), Path(source).open("rb") as file:
        return _read_file(file, min_decode_size)


@contextmanager
def _convert_errors(name: "str | os.PathLike[str]") -> Iterator[None]:
    """Convert any exception to an `MfcError` that starts with `name`."""
    try:
        yield
    except UnidentifiedImageError as error:
        reason = "empty file" if Path(name).stat().st_size == 0 else "not an image in a format that Pillow reads"
        raise MfcError(f"{name}: {reason}") from error
    except Image.DecompressionBombError as error:
        raise MfcError(f"{name}: more than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # a damaged file can make a decoder raise almost anything
        raise MfcError(f"{name}: {describe_error(error)}") from error


def _read_file(file: IO[bytes], min_decode_size: int | None) -> DecodedImage:
    try:
        image = decoding.open_image(file)
    except UnidentifiedImageError:
        if decoding.read_first_bytes(file, 4) not in decoding.TIFF_SIGNATURES:
            raise
        return _read_with_tifffile(file)
    with image:
        if decoding.has_16_bit_planes(image):
            return _read_with_tifffile(file)
        try:
            return _decode_upright(image, min_decode_size, file if decoding.has_16_bit_color(image) else None)
        except OSError:
            if image.format not in decoding.JPEG_FORMATS:
                raise
            repaired_content = decoding.append_jpeg_end_marker(decoding.read_first_bytes(file, -1))
            if repaired_content is None:
                raise
    return _decode_upright(Image.open(io.BytesIO(repaired_content)), min_decode_size)


def _read_with_tifffile(file: IO[bytes]) -> DecodedImage:
    values, orientation = decoding.read_tiff_values(file, MAX_PIXELS)
    pixels = _convert_to_rgb(_apply_orientation(_convert_array(values), orientation))
    return DecodedImage(pixels, pixels.size, orientation)


def _decode_upright(
    image: Image.Image, min_decode_size: int | None = None, color_16_bit_file: IO[bytes] | None = None
) -> DecodedImage:
    """Decode an open image. For 16-bit colour, `color_16_bit_file` is its file."""
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise MfcError(f"{width} x {height} pixels is empty or over the limit of {MAX_PIXELS // 10**6} megapixels")
    if min_decode_size is not None and image.format in decoding.JPEG_FORMATS:
        factor = max(width, height) // (2 * min_decode_size)
        if factor > 1:
            image.draft(None, (max(1, width // factor), max(1, height // factor)))
    is_reduced = image.size != (width, height)

    # Pillow rotates a TIFF while it decodes it, and then removes the tag.
    tiff_orientation = get_exif_orientation(image) if image.format == "TIFF" else None
    image.load()
    orientation = get_exif_orientation(image)
    if color_16_bit_file is not None:
        image = _convert_array(np.asarray(image, np.uint16) * 256 + decoding.read_low_bytes(color_16_bit_file))
    pixels = _convert_to_rgb(_apply_orientation(image, orientation))
    full_size = (height, width) if orientation in TRANSPOSED_ORIENTATIONS else (width, height)
    return DecodedImage(pixels, full_size if is_reduced else pixels.size, tiff_orientation or orientation)


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. It is 1 (upright) if the tag is missing or can't be read."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = value[0] if isinstance(value, bytes) else int(value)
    except Exception:  # damaged metadata can raise almost anything, and viewers still show the image
        return 1
    return orientation if orientation in UPRIGHT_TRANSPOSES else 1


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the upright image, without metadata. `ImageOps.exif_transpose` fails on a tag of the wrong type."""
    if orientation not in UPRIGHT_TRANSPOSES:
        return image
    upright = image.transpose(UPRIGHT_TRANSPOSES[orientation])
    upright.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    return upright


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        image = Image.fromarray(convert_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:  # shown on white, as in a viewer
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_array(source: Array) -> Image.Image:
    """Return the 8-bit image of a grey, RGB or RGBA array."""
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or array.ndim not in (2, 3) or array.shape[2:] not in ((), (3,), (4,)):
        raise MfcError(f"expected a path, a Pillow image or an array of shape (H, W, 3), got shape {array.shape}")
    if array.dtype.kind not in "fbiu":
        raise MfcError(f"expected an array of real numbers, got {array.dtype}")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.shape[2:] != (4,):
        return Image.fromarray(convert_to_8_bits(array))
    image = Image.fromarray(convert_to_8_bits(array[..., :3]))
    alpha = array[..., 3]
    if alpha.min() < alpha.max():
        image.putalpha(Image.fromarray(convert_to_8_bits(alpha)))
    return image
