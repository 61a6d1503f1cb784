"""A very small stride-8 backbone, and images of many small objects for it."""

import numpy as np
from PIL import Image, ImageDraw

from mfc_np.backbones.layers import Conv
from mfc_np.backbones.stride8 import Stride8
from mfc_np.multifc.settings import Settings

TINY_DENSE = Stride8(
    "tiny-dense",
    (
        (Conv("conv1", 3, 16, 4, stride=4),),
        (Conv("conv2", 16, 16, 2, stride=2),),
        (Conv("conv3", 16, 96, 1, stride=2),),
    ),
    stride=8,
    blob=5,
    input_size=40,
    mean=(128, 128, 128),
)
SMALL_DENSE = Settings(projection=4, fc6=8, fc_a=8, shapes=[(5, 5)], levels=2, image_size=240)


def draw_discs(directory, image_count, diameters=(32, 32), size=(320, 240), seed=0):
    """A YOLO directory of red and blue discs on a jittered grid. Each class has one of the `diameters`."""
    rng, spacing = np.random.default_rng(seed), round(1.5 * max(diameters))
    directory.mkdir()
    (directory / "classes.txt").write_text("red\nblue\n")
    for index in range(image_count):
        image, lines = Image.fromarray(rng.integers(100, 156, (*size[::-1], 3), np.uint8)), []
        for row, column in np.ndindex(size[1] // spacing, size[0] // spacing):
            label, (x, y) = int(rng.integers(3)), spacing * (np.array([column, row]) + rng.uniform(0.35, 0.65, 2))
            if label < 2:
                diameter = diameters[label]
                ImageDraw.Draw(image).circle((x, y), diameter / 2, fill=("red", "blue")[label])
                lines.append(f"{label} {x / size[0]} {y / size[1]} {diameter / size[0]} {diameter / size[1]}\n")
        image.save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text("".join(lines))
    return directory
