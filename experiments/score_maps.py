"""The paper's figures 1 and 5: for each image's best class, the score map of each square window shape, and of all."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt

from experiments.common import load_multifc
from mfc_np import nn
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.detector import Options
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.pyramid import pyramid
from mfc_np.multifc.scores import grid_size, score_maps
from mfc_np.multifc.windows import canvas_boxes, image_boxes
from mfc_np.visualization.draw import draw_heat_map


def list_square_sizes(model: MultiFC) -> list[int]:
    """The sizes, in cells, of the model's square windows."""
    return [height for height, width in model.window_shapes if height == width]


def draw_row(axes: Sequence[Any], model: MultiFC, path: str) -> None:
    """Draw one image's maps: one for each square shape, and then the model's score map."""
    backbone, options = model.trunk.architecture, Options(tiles=False)
    image = model.read_image(path, options)
    levels = model.plan_levels(image.size, options)
    canvases = pyramid(image.pixels, model.get_trunk_levels(levels), backbone)
    maps = model.trunk([canvas[None] for canvas in canvases], model.settings.uses_passthrough)
    (heads,) = model.score_images(maps, levels)
    result = model.postprocess(heads, levels, options)
    assert result.score_maps is not None

    class_index = result.class_scores.argmax()
    scores = nn.softmax(heads.outputs[:, : len(model.classes) + 1])[:, [class_index]]
    windows = model.windows(levels)
    boxes = image_boxes(windows, levels, canvas_boxes(windows, backbone))
    grid = grid_size(levels[-1], backbone)
    for axis, window_size in zip(axes[:-1], list_square_sizes(model), strict=True):
        is_selected = (windows.height == window_size) & (windows.width == window_size)
        (score_map,) = score_maps(boxes[is_selected], scores[is_selected], image.size, grid)
        axis.imshow(draw_heat_map(image.pixels, score_map))
        axis.set_title(f"{window_size}x{window_size} windows, best {scores[is_selected].max():.2f}")
    width, height = image.size
    axes[-1].imshow(draw_heat_map(image.pixels, result.score_maps[class_index]), extent=(0, width, height, 0))
    axes[-1].plot(*result.points[class_index], "wo", markeredgecolor="black")
    axes[-1].set_title(f"all windows: {model.classes[class_index]}", parse_math=False)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.score_maps", __doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--out", required=True)
    args = parser.parse_args(argv)
    model = load_multifc(args.model)

    row_count, column_count = len(args.images), len(list_square_sizes(model)) + 1
    figure, grid = plt.subplots(row_count, column_count, figsize=(2.75 * column_count, 2.4 * row_count), squeeze=False)
    for path, axes in zip(args.images, grid, strict=True):
        draw_row(axes, model, path)
    for axis in grid.flat:
        axis.set_axis_off()
    figure.tight_layout()
    figure.savefig(args.out, dpi=90)
    plt.close(figure)
    return 0


if __name__ == "__main__":
    run_command(main)
