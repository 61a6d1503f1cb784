"""Small labelled directories for the tests of the readers. Each image is a white box on a plain background."""

import json
import zlib

import numpy as np
from PIL import Image

from mfc_np import read_dataset
from tests.support.helpers import make_voc_xml

SIZE = 100, 80
BOX = [10, 20, 50, 60]
YOLO_LINE = "0 0.3 0.5 0.4 0.5\n"

STORED_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
"""For each EXIF orientation, the operation that turns the upright image into the stored pixels."""


def write_file(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save_with_orientation(image, path, orientation):
    """Save an upright image as a camera does: transposed pixels, and an EXIF tag that undoes it."""
    exif = Image.Exif()
    exif[0x010E] = ascii(str(path))
    if orientation != 1:
        exif[0x0112] = orientation
        image = image.transpose(STORED_TRANSPOSES[orientation])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)
    return path


def write_image(path, size=SIZE, orientation=1):
    """Write an image whose bytes differ from those of every other path."""
    image = Image.new("RGB", size, tuple(value // 2 for value in zlib.crc32(bytes(path)).to_bytes(4)[:3]))
    image.paste("white", BOX)
    return save_with_orientation(image, path, orientation)


def make_labelme_json(shapes=({},), **fields):
    """Return a LabelMe file. Each of `shapes` overrides the fields of a cat at `BOX`."""
    defaults = {"label": "cat", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]], "group_id": None}
    content = {"version": "5.4.1", "shapes": [defaults | shape for shape in shapes], "imageData": None}
    return json.dumps(content | fields)


def make_coco_json(names=("a.jpg",), objects=None, size=SIZE, **fields):
    """Return a COCO file with a cat in each image. Each of `objects` overrides the fields of a cat in the first."""
    images = [{"id": index, "file_name": name, "width": size[0], "height": size[1]} for index, name in enumerate(names)]
    objects = [{"image_id": index} for index in range(len(names))] if objects is None else objects
    defaults = {"image_id": 0, "category_id": 1, "bbox": [10, 20, 40, 40]}
    annotations = [{"id": index} | defaults | changes for index, changes in enumerate(objects)]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]} | fields)


def write_tree(root, names, contents=None):
    """Write the space-separated `names`: images, and label files with one cat. Then write `contents` by name."""
    defaults = {
        ".xml": make_voc_xml([("cat", (11, 21, 50, 60))], SIZE),
        ".txt": YOLO_LINE,
        ".json": make_labelme_json(),
    }
    for path in (root / name for name in names.split()):
        write_file(path, defaults[path.suffix]) if path.suffix in defaults else write_image(path)
    for name, content in (contents or {}).items():
        write_file(root / name, content)
    return root


def join_image_names(dataset, root):
    """Return the images' paths relative to `root`, sorted and joined by spaces."""
    return " ".join(sorted(sample.path.relative_to(root).as_posix() for sample in dataset.samples))


def read_cat_images(root, path=".", **options):
    """Return `join_image_names` of a data set, and assert that every image has one cat at `BOX`."""
    dataset = read_dataset(root / path, **options)
    assert dataset.classes == ("cat",)
    for sample in dataset.samples:
        np.testing.assert_allclose(sample.boxes, [BOX], atol=0.01)
    return join_image_names(dataset, root)
