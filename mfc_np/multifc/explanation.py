"""Why a MultiFC gave one box: what `model.explain` returns, its table and its figure."""

import io
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from mfc_np.arrays import Array
from mfc_np.detections import HALF_SUPPORT
from mfc_np.inference.tiles import Region
from mfc_np.multifc.refinement import WINDOW_SCORE_WEIGHT
from mfc_np.multifc.windows import Shape, Windows
from mfc_np.runtime.text import escape_control_characters
from mfc_np.visualization.draw import Overlay, draw_overlays, get_class_color
from mfc_np.visualization.tables import format_table

MAX_TABLE_ROWS = 10
VOTER_COLOR = 255, 255, 255, 110
PANEL_SIZE = 280
"""The longer side, in pixels, of the image in each panel of the figure."""


class ShapeMap(NamedTuple):
    """The class's scores from the windows of one shape on one level."""

    scores: Array
    """(rows, columns): a score for each position of the window."""
    extent: Array
    """(4,): the box on the image that `scores` covers, if each score lies at the centre of its window."""
    best_box: Array
    """(4,): the highest-scoring window, before any regression."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One detection and its V voters. The first voter is the best window: the one that NMS kept.

    Boxes are in pixels of the image. Without voting, the best window is the only voter.
    """

    name: str
    box: Array
    score: float
    windows: Windows
    """The voters: each one's `level`, `shape` index, `row`, `column`, `height` and `width`."""
    experts: Array
    """(V,): the index of the expert that scored each voter."""
    window_boxes: Array
    """(V, 4), after any regression."""
    window_scores: Array
    """(V,): each voter's probability of the class."""
    steps: dict[str, float]
    """The score after each step that the model has: "best window", "voting", "nested-box penalty", "refinement"."""
    refiner_probability: float | None
    blob: Array
    """(blob, blob, C): the best window's input to fc6."""
    saliency: Array | None
    """(height, width): the norm over RGB of the gradient of the best window's score for each pixel, or None."""
    shape_maps: dict[Shape, ShapeMap]
    """For each (height, width) of a window, the scores on the best window's level."""
    region: Region
    """The tile that gave the box, or the whole image. The voters' levels are those of its pyramid."""
    image: Image.Image
    """The pixels of `region`, possibly reduced."""

    def __repr__(self) -> str:
        voter_count, support = len(self.windows), self.window_scores.sum()
        voters = [["window", "level", "height x width", "expert", "score", "x0", "y0", "x1", "y1"]]
        for i in range(min(voter_count, MAX_TABLE_ROWS)):
            shape = f"{self.windows.height[i]}x{self.windows.width[i]}"
            cells = i, self.windows.level[i], shape, self.experts[i], f"{self.window_scores[i]:.3f}"
            voters.append([*map(str, cells), *(f"{value:.0f}" for value in self.window_boxes[i])])
        formulas = {
            "best window": "its probability",
            "voting": f"times S / (S + {HALF_SUPPORT}); the {voter_count} scores add up to S = {support:.3f}",
            "nested-box penalty": "lower if inside or around a higher-scoring box",
            "refinement": f"score ** {WINDOW_SCORE_WEIGHT} * p ** {1 - WINDOW_SCORE_WEIGHT}; "
            f"the refiner gives p = {self.refiner_probability or 0:.3f}",
        }
        lines = ["{} {:.3f} at ({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(self.name, self.score, *self.box)]
        lines = [escape_control_characters(lines[0]), "", format_table(voters)]
        if voter_count > MAX_TABLE_ROWS:
            lines.append(f"and {voter_count - MAX_TABLE_ROWS} more")
        lines += ["", *(f"{step:<20}{score:.3f}  {formulas[step]}" for step, score in self.steps.items())]
        return "\n".join(lines)

    def draw(self) -> Image.Image:
        """The voters, the saliency and the blob, beside a score map for each shape as in the paper's figure 1."""
        from matplotlib.figure import Figure  # imported here, because the import is slow
        from matplotlib.patches import Rectangle

        x0, y0, x1, y1 = self.region
        region_size, region_extent = (x1 - x0, y1 - y0), (x0, x1, y1, y0)
        column_count, aspect = 1 + math.ceil(len(self.shape_maps) / 3), np.clip((y1 - y0) / (x1 - x0), 0.5, 1.2)
        figure = Figure(figsize=(2.6 * column_count + 0.7, 3 * (2.6 * aspect + 0.35)), dpi=100, layout="constrained")
        axes = figure.subplots(3, column_count)
        for axis in axes.flat:
            axis.set_axis_off()
        (voters_axis, saliency_axis, blob_axis), map_axes = axes[:, 0], axes[:, 1:].ravel()

        panel = draw_overlays(self.image, region_size, [], size_range=(PANEL_SIZE, PANEL_SIZE))
        background = panel.convert("L").convert("RGB")
        for box in (self.window_boxes - (x0, y0, x0, y0)) * PANEL_SIZE / max(region_size):
            ImageDraw.Draw(panel, "RGBA").rectangle(box.tolist(), outline=VOTER_COLOR)
        detection = Overlay(self.box - (x0, y0, x0, y0), get_class_color(0), self.name, self.score)
        voters_axis.imshow(draw_overlays(panel, region_size, [detection], size_range=(PANEL_SIZE, PANEL_SIZE)))
        voters_axis.set_title(f"the box, and its voters: {len(self.windows)}", size=10)

        if self.saliency is not None:
            saliency = self.saliency[y0:y1, x0:x1]
            saliency_axis.imshow(saliency, "inferno", vmin=0, vmax=np.quantile(saliency, 0.999) or None)
        saliency_axis.set_title("saliency" if self.saliency is not None else "no saliency on this trunk", size=10)
        blob_axis.imshow(np.linalg.norm(self.blob, axis=2), "viridis", vmin=0)
        blob_axis.set_title("the blob: each cell's norm", size=10)

        max_score = max(shape_map.scores.max() for shape_map in self.shape_maps.values())
        best_shape = self.windows.height[0], self.windows.width[0]
        for axis, (shape, (scores, extent, box)) in zip(map_axes, self.shape_maps.items(), strict=False):
            axis.imshow(background, extent=region_extent)
            heat_map = axis.imshow(scores, "turbo", alpha=0.75, vmin=0, vmax=max_score, extent=extent[[0, 2, 3, 1]])
            axis.add_patch(Rectangle((box[0], box[1]), *box[2:] - box[:2], fill=False, color="yellow"))
            axis.set(xlim=(x0, x1), ylim=(y1, y0))
            title = f"{shape[0]}x{shape[1]} windows: best {scores.max():.2f}"
            axis.set_title(title, size=10, weight="bold" if shape == best_shape else "normal")
        label = f"score at each window's centre, level {self.windows.level[0]}"
        figure.colorbar(heat_map, ax=axes[:, 1:], label=label, shrink=0.6)

        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        return Image.open(buffer).convert("RGB")

    def _repr_jpeg_(self) -> bytes:
        """The figure that Jupyter shows."""
        buffer = io.BytesIO()
        self.draw().save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
