"""Decoding images of any format, orientation and bit depth."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from mfc_np import MfcError
from mfc_np.data import images
from mfc_np.data.images import read_photo
from tests.support.helpers import PHOTOS
from tests.support.label_files import STORED_TRANSPOSES, save_with_orientation

UPRIGHT = Image.open(PHOTOS / "cat.jpg").resize((90, 60))


def measure_difference(source, expected=UPRIGHT):
    image = read_photo(source)
    assert (image.pixels.mode, image.size, image.pixels.size) == ("RGB", expected.size, expected.size)
    return abs(np.asarray(image.pixels, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", STORED_TRANSPOSES)
def test_every_exif_orientation_is_decoded_upright(tmp_path, orientation, suffix):
    save_with_orientation(UPRIGHT, tmp_path / f"a.{suffix}", orientation)
    assert measure_difference(tmp_path / f"a.{suffix}") < 6
    with Image.open(tmp_path / f"a.{suffix}") as opened:
        assert measure_difference(opened) < 6


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("RGBA", "WEBP"), ("RGB", "BMP")],
)
def test_each_colour_mode_is_decoded_despite_a_wrong_extension(tmp_path, mode, image_format):
    (UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)).save(tmp_path / "a.JPG", image_format)
    assert measure_difference(tmp_path / "a.JPG") < 6


@pytest.mark.parametrize(
    ("dtype", "white", "image_format"),
    [("u1", 255, "PNG"), ("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<u2", 65535, "PPM"), ("f4", 1, "TIFF")],
)
def test_a_grey_file_of_any_depth_gives_the_8_bit_image(tmp_path, dtype, white, image_format):
    grey = UPRIGHT.convert("L")
    Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype)).save(tmp_path / "a", image_format)
    assert measure_difference(tmp_path / "a", grey) < 0.5


def test_transparent_pixels_become_white():
    assert np.asarray(read_photo(Image.new("RGBA", (2, 2), (9, 200, 9, 0))).pixels).min() == 255


@pytest.mark.parametrize("convert", [np.asarray, lambda x: np.asarray(x) / 255, lambda x: np.asarray(x).astype(int)])
def test_an_array_gives_the_same_image(convert):
    assert measure_difference(convert(UPRIGHT)) == 0


@pytest.mark.parametrize(
    "array", [np.zeros((3, 20, 20)), np.zeros((0, 4, 3)), np.ones((4, 4), complex), np.full((4, 4), np.nan), None]
)
def test_arrays_that_are_not_images_are_refused(array):
    with pytest.raises(MfcError, match="expected"):
        read_photo(array)


def test_a_large_jpeg_is_decoded_small_but_keeps_its_true_size(tmp_path):
    save_with_orientation(UPRIGHT.resize((3001, 2000)), tmp_path / "a.jpg", 6)
    image = read_photo(tmp_path / "a.jpg", min_decode_size=300)
    assert (image.size, image.pixels.size) == ((3001, 2000), (751, 500))


def encode_image(image_format):
    buffer = io.BytesIO()
    UPRIGHT.save(buffer, image_format)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (encode_image("JPEG")[:-400], "truncated"),
        (encode_image("PNG")[:-400], "truncated"),
    ],
    ids=["empty", "text", "truncated jpeg", "truncated png"],
)
def test_the_error_for_a_damaged_file_has_its_name(tmp_path, content, message):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(MfcError, match=rf"bad\.jpg: .*{message}"):
        read_photo(tmp_path / "bad.jpg")


def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(MfcError, match=rf"huge\.ppm: .*limit of {images.MAX_PIXELS // 10**6} megapixels"):
        read_photo(tmp_path / "huge.ppm")


FULL_RANGE = ImageOps.autocontrast(UPRIGHT.convert("L"))
DEPTH_CONVERSIONS = {
    "float with overshoot": lambda x: np.float32(x / 250),
    "float to 255": np.float32,
    "faint float": lambda x: np.float32(x * 1e-7),
    "float from -1 to 1": lambda x: np.float32(x / 127.5 - 1),
    "double": lambda x: x / 255,
    "10 bits": lambda x: np.uint16(x * 4),
    "12 bits": lambda x: np.uint16(x * 4095 / 255),
    "thermal": lambda x: np.uint16(x + 7000),
    "signed": lambda x: np.int16(x * 8 - 1000),
    "32 bits": lambda x: np.int32(x * 1000 + 5_000_000),
}


@pytest.mark.parametrize("convert", DEPTH_CONVERSIONS.values(), ids=DEPTH_CONVERSIONS)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_any_depth_gives_the_8_bit_image(tmp_path, convert, mode):
    expected = ImageOps.autocontrast(UPRIGHT.convert(mode))
    values = convert(np.asarray(expected, float))
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb" if mode == "RGB" else "minisblack")
    assert measure_difference(values, expected) < 0.6
    assert measure_difference(tmp_path / "a.tif", expected) < 0.6


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"compression": "zlib"}, {"planarconfig": "separate"}])
def test_10_bit_colour_is_decoded_in_any_tiff_layout(tmp_path, options):
    values = np.asarray(UPRIGHT, np.uint16) * 4
    values = np.moveaxis(values, 2, 0) if "planarconfig" in options else values
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", **options)
    assert measure_difference(tmp_path / "a.tif") < 0.6


def test_10_bit_colour_is_decoded_from_a_png(tmp_path):
    def create_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.asarray(UPRIGHT, int) * 4)
    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", *UPRIGHT.size, 16, 2, 0, 0, 0))
    content = b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT", zlib.compress(rows)) + create_chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(content)
    assert measure_difference(tmp_path / "a.png") < 0.6


@pytest.mark.parametrize("outlier", [0, 65535, np.nan, np.inf])
def test_a_dead_pixel_does_not_reduce_the_contrast(outlier):
    values = np.asarray(FULL_RANGE, np.float32) + 7000
    values[0, 0] = outlier
    assert measure_difference(values, FULL_RANGE) < 0.1


@pytest.mark.parametrize("scale", [1 / 255, 1, 257])
def test_a_dark_8_bit_image_stays_dark_in_any_type(scale):
    dark = UPRIGHT.point(lambda value: value // 8)
    assert measure_difference(np.asarray(dark, np.float32) * scale, dark) == 0


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_rotated_once(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = UPRIGHT if orientation == 1 else UPRIGHT.transpose(STORED_TRANSPOSES[6])
    pillow_heif.from_pillow(stored).save(tmp_path / "a.HEIC", quality=90, exif=exif.tobytes())
    assert measure_difference(tmp_path / "a.HEIC") < 6


def test_avif_is_decoded_upright(tmp_path):
    save_with_orientation(UPRIGHT, tmp_path / "a.avif", 6)
    assert measure_difference(tmp_path / "a.avif") < 6


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_more(tmp_path, options):
    path = tmp_path / "a.jpg"
    UPRIGHT.resize((32, 24)).save(path, **options)
    content, expected = path.read_bytes(), read_photo(path).pixels
    for missing in (1, 2):
        path.write_bytes(content[:-missing])
        assert measure_difference(path, expected) == 0
    for length in range(content.index(b"\xff\xda"), len(content) - 3):
        path.write_bytes(content[:length])
        with pytest.raises(MfcError, match=r"a\.jpg"):
            read_photo(path)


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    UPRIGHT.transpose(STORED_TRANSPOSES[6]).save(tmp_path / "a.jpg", exif=exif)
    assert measure_difference(tmp_path / "a.jpg") < 6
