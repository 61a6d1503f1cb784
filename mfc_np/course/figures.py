"""The parts of the notebooks' figures: panels, photographs, boxes, points, and maps with a colour scale.

Every image is drawn so that pixel or cell (i, j) covers x from j to j + 1 and y from i to i + 1. So box
coordinates need no conversion.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from PIL import Image

from mfc_np.arrays import Array

MARGIN = 0.03
"""The space around a photograph, as a fraction of its longer side. A box on the border stays visible in it."""


def panels(count: int, rows: int = 1, width: float = 3.0, height: float | None = None) -> list[Axes]:
    """`count` empty panels of a new figure, in row-major order. Each has this width and height in inches."""
    column_count = -(-count // rows)
    figure_size = width * column_count, (height or width) * rows
    _, axes = plt.subplots(rows, column_count, figsize=figure_size, layout="constrained", squeeze=False)
    return list(axes.flat)


def show_photo(axis: Axes, photo: Image.Image | Array, title: str = "", ticks: bool = False) -> None:
    """Draw a Pillow image or an (H, W, 3) array. With `ticks`, the axes show its pixel coordinates."""
    pixels = np.asarray(photo)
    height, width = pixels.shape[:2]
    margin = MARGIN * max(width, height)
    axis.imshow(pixels, extent=(0, width, height, 0))
    axis.set(xlim=(-margin, width + margin), ylim=(height + margin, -margin), title=title)
    if not ticks:
        axis.set_axis_off()


def outline(axis: Axes, boxes: Any, color: Any = "yellow", label: str | None = None, **style: Any) -> None:
    """Draw one (x0, y0, x1, y1) box, or (N, 4) of them. A dark edge makes the line visible on any background."""
    style = {"linewidth": 2} | style
    effects = [patheffects.withStroke(linewidth=style["linewidth"] + 1, foreground="black")]
    for index, (x0, y0, x1, y1) in enumerate(np.reshape(boxes, (-1, 4))):
        box = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color=color, path_effects=effects, zorder=3, **style)
        box.set_label(label if index == 0 else None)
        axis.add_patch(box)


def mark(axis: Axes, point: Any, color: Any = "white", label: str | None = None) -> None:
    """Draw an (x, y) point as a dot."""
    x, y = point
    axis.plot(x, y, "o", color=color, markersize=10, markeredgecolor="black", clip_on=False, zorder=4, label=label)


def show_map(
    axis: Axes,
    values: Array,
    title: str = "",
    over: Image.Image | None = None,
    limits: tuple[float, float] | None = None,
    cmap: str = "viridis",
) -> None:
    """Draw a (rows, columns) map and its colour scale. The scale covers `limits`, or else 0 to the map's maximum.

    With `over`, the map is stretched over a grey copy of that photograph. Otherwise the axes count its cells.
    """
    low, high = limits or (0, float(values.max()) or 1)
    height, width = values.shape
    if over is None:
        axis.locator_params(integer=True, nbins=4)
    else:
        width, height = over.size
        show_photo(axis, over.convert("L").convert("RGB"))
    alpha = 1 if over is None else 0.75
    extent = 0, width, height, 0
    mappable = axis.imshow(values, cmap, vmin=low, vmax=high, alpha=alpha, extent=extent, interpolation="nearest")
    axis.set_title(title)
    plt.colorbar(mappable, cax=axis.inset_axes((1.03, 0.04, 0.05, 0.92)))
