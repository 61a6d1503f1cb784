"""The course's photographs. The README in their directory credits them."""

import os
from pathlib import Path

from PIL import Image

from mfc_np.data.images import read_photo
from mfc_np.errors import MfcError

_WHEEL_DIRECTORY = Path(__file__).parent / "photos"
PHOTO_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[2] / "tutorials" / "photos"
"""It is inside the package in a wheel, and beside the notebooks in a checkout."""

PHOTO_NAMES = ("astronaut", "cat", "coffee")


def photo(name: str | os.PathLike[str]) -> Image.Image:
    """The upright RGB image of "astronaut", "cat" or "coffee", or of the path of your own file."""
    # `Path.expanduser` raises an error for "~1.jpg".
    path = PHOTO_DIRECTORY / f"{name}.jpg" if name in PHOTO_NAMES else Path(os.path.expanduser(name))  # noqa: PTH111
    if not path.is_file():
        names = ", ".join(PHOTO_NAMES)
        raise MfcError(f"{path.absolute()}: no such file, and not one of the course's photographs ({names})")
    return read_photo(path).pixels
