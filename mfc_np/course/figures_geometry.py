"""The notebooks' figures of pyramids and windows."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from mfc_np import backbones
from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.backbones import Architecture
from mfc_np.course.figures import outline, panels, show_photo
from mfc_np.features.levels import Level
from mfc_np.multifc.pyramid import plan_pyramid, pyramid, trunk_levels
from mfc_np.multifc.windows import Windows, canvas_boxes, image_boxes, windows_of

GAP = 30
"""The pixels between two canvases."""

EYE_X, EYE_Y = 0.38, 0.42
"""The cat's eye, in fractions of the canvas. `show_pyramid` draws its squares around it."""


def _draw_canvases(axis: Axes, canvases: Sequence[Array]) -> list[int]:
    """Draw (H, W, 3) `canvases` side by side at one scale, and return the x of each one's left edge."""
    left_edges, left = [], 0
    for canvas in canvases:
        height, width, _ = canvas.shape
        axis.imshow(canvas, extent=(left, left + width, height, 0))
        left_edges.append(left)
        left += width + GAP
    axis.set(xlim=(-GAP, left), ylim=(len(canvases[-1]) + GAP, -GAP))
    axis.set_axis_off()
    return left_edges


def show_pyramid(canvases: Sequence[Array]) -> None:
    """Draw the canvases side by side at one scale, each with a square as large as the first canvas."""
    (axis,) = panels(1, width=8.5, height=4.7)
    square_size = len(canvases[0])
    for index, (canvas, left) in enumerate(zip(canvases, _draw_canvases(axis, canvases), strict=True)):
        height, width, _ = canvas.shape
        axis.text(left, -15, f"level {index}\n{height} x {width}")
        x0 = left + np.clip(EYE_X * width - square_size / 2, 0, width - square_size)
        y0 = np.clip(EYE_Y * height - square_size / 2, 0, height - square_size)
        outline(axis, [x0, y0, x0 + square_size, y0 + square_size])
    axis.set_ylim(top=-3 * GAP)


def show_trunk_inputs(photo: Image.Image, backbone_names: Sequence[str]) -> None:
    """Draw the canvases that each named backbone reads for a pyramid of three levels, all at one scale."""
    inputs = {}
    for name in backbone_names:
        backbone = backbones.architecture(name)
        levels = trunk_levels(plan_pyramid(photo.size, backbone, 3), backbone, None)
        inputs[name] = pyramid(photo, levels, backbone)
    widths = [GAP + sum(canvas.shape[1] + GAP for canvas in canvases) for canvases in inputs.values()]
    max_height = max(len(canvases[-1]) for canvases in inputs.values())
    _, axes = plt.subplots(1, len(inputs), figsize=(8.5, 2.9), width_ratios=widths, layout="constrained", squeeze=False)
    for axis, (name, canvases) in zip(axes.flat, inputs.items(), strict=True):
        _draw_canvases(axis, canvases)
        pixel_count = sum(canvas.shape[0] * canvas.shape[1] for canvas in canvases)
        axis.set(title=f"{name}: {pixel_count:,} pixels", ylim=(max_height + GAP, -GAP))


def show_window(
    photo: Image.Image,
    levels: Sequence[Level],
    backbone: Architecture,
    level: int,
    row: int,
    column: int,
    height: int,
    width: int,
) -> None:
    """Draw one window on its feature map, on its canvas, and on the photograph. Its position and size are in cells."""
    window = Windows(*np.array([level, 0, row, column, height, width])[:, None])
    canvas_box = canvas_boxes(window, backbone)
    image_box = box_ops.clip(image_boxes(window, levels, canvas_box), photo.size)
    row_count, column_count = levels[level].map_size(backbone)

    left, middle, right = panels(3, height=3.2)
    checkerboard = np.indices((row_count, column_count)).sum(axis=0) % 2
    left.imshow(checkerboard, "gray", vmin=-6, vmax=2, extent=(0, column_count, row_count, 0))
    left.set(xlim=(-0.3, column_count + 0.3), ylim=(row_count + 0.3, -0.3))
    left.set_title(f"map: {height} x {width} cells from ({row}, {column})")
    left.locator_params(integer=True)
    outline(left, [column, row, column + width, row + height])
    show_photo(middle, pyramid(photo, [levels[level]], backbone)[0], f"canvas: {_format_box(canvas_box)}", ticks=True)
    outline(middle, canvas_box)
    show_photo(right, photo, f"photo: {_format_box(image_box)}", ticks=True)
    outline(right, image_box)


def _format_box(box: Array) -> str:
    return "({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(*box.ravel())


def window_sliders(photo: Image.Image, levels: Sequence[Level], backbone: Architecture) -> None:
    """Display the figure of `show_window` with a slider for each of its five integers. It needs a running kernel."""
    import ipywidgets
    from IPython.display import display

    def create_slider(name: str, value: int, min_value: int, max_value: int) -> Any:
        return ipywidgets.IntSlider(value, min_value, max_value, description=name, continuous_update=False)

    blob_size = backbone.blob
    level = create_slider("level", min(1, len(levels) - 1), 0, len(levels) - 1)
    height = create_slider("height", blob_size - 2, blob_size - 2, blob_size)
    width = create_slider("width", blob_size, blob_size - 2, blob_size)
    row = create_slider("row", 3, 0, 3)
    column = create_slider("column", 2, 0, 2)
    image_widget = ipywidgets.Image(format="jpeg")

    def redraw_figure(_change: Any = None) -> None:
        row_count, column_count = levels[level.value].map_size(backbone)
        max_row, max_column = row_count - height.value, column_count - width.value
        position = min(row.value, max_row), min(column.value, max_column)
        row.max, column.max = max_row, max_column
        show_window(photo, levels, backbone, level.value, *position, height.value, width.value)
        buffer = io.BytesIO()
        plt.savefig(buffer, format="jpeg", pil_kwargs={"quality": 85})
        plt.close()
        image_widget.value = buffer.getvalue()

    redraw_figure()
    for slider in (level, height, width, row, column):
        slider.observe(redraw_figure, "value")
    controls = ipywidgets.HBox([ipywidgets.VBox([level, height, width]), ipywidgets.VBox([row, column])])
    display(ipywidgets.VBox([controls, image_widget]))  # type: ignore[no-untyped-call]


def show_coverage(backbone: Architecture) -> None:
    """Draw the best IoU of any window with an object in the middle of a square image, by the object's size."""
    image_size, step_count = 1000, 40
    fractions = np.arange(1, step_count + 1) / step_count
    object_sizes = image_size * np.stack(np.meshgrid(fractions, fractions), axis=-1).reshape(-1, 2)
    object_boxes = box_ops.cxcywh_to_xyxy(np.full_like(object_sizes, image_size / 2), object_sizes).astype(np.float32)
    axes = panels(3, height=2.9)
    for level_count, axis in enumerate(axes, start=1):
        levels = plan_pyramid((image_size, image_size), backbone, level_count, square=True)
        windows = windows_of(levels, backbone)
        window_boxes = image_boxes(windows, levels, canvas_boxes(windows, backbone))
        best_ious = box_ops.iou(object_boxes, window_boxes).max(axis=1).reshape(step_count, step_count)
        mesh = axis.pcolormesh(fractions, fractions, best_ious, vmin=0, vmax=1)
        axis.contour(fractions, fractions, best_ious, [0.5], colors="white")
        axis.set(title=f"levels: {level_count}", xlabel="object's width / image's width")
    axes[0].set_ylabel("object's height / image's height")
    plt.colorbar(mesh, ax=axes, label="best IoU")
