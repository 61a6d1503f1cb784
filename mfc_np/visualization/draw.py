"""Drawing boxes, points and score maps on an image."""

import colorsys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unicodedata import east_asian_width

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from mfc_np.arrays import Array
from mfc_np.boxes import cxcywh_to_xyxy, intersection
from mfc_np.runtime.text import escape_control_characters

OUTPUT_SIZE_RANGE = 480, 1280
"""The image is drawn with its longer side in this range, so that the labels are legible and the file is small."""

CROWDED_BOX_COUNT = 20
"""With this many boxes, labels would hide the objects. The boxes are then thin, and a legend names their colours."""

MAX_LEGEND_LINES = 3
MAX_NAME_LENGTH = 30
WHITE = (255, 255, 255)

type Color = tuple[int, ...]


class Overlay(NamedTuple):
    """A box (x0, y0, x1, y1) or a point (x, y) in the image's pixels."""

    coordinates: Array
    color: Color
    name: str = ""
    score: float | None = None
    legend: str | None = None
    """What the colour means, if that is not `name`."""

    @property
    def text(self) -> str:
        return truncate_name(self.name) + ("" if self.score is None else f" {self.score:.2f}")


def draw_overlays(
    image: Image.Image,
    size: tuple[int, int],
    boxes: Sequence[Overlay],
    points: Sequence[Overlay] = (),
    maps: Sequence[tuple[Array, Overlay]] = (),
    note: str = "",
    size_range: tuple[int, int] = OUTPUT_SIZE_RANGE,
) -> Image.Image:
    """`image` with its `boxes`, `points` and `note`, and a column of score `maps` to its right.

    The overlays are in pixels of an image of `size`. Boxes come best first. Each score map comes with its peak.
    """
    scale = np.clip(max(size), *size_range) / max(size)
    width, height = (max(1, round(length * scale)) for length in size)
    resized = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    line_width = max(2, max(width, height) // 240)

    def scale_overlays(overlays: Sequence[Overlay], factor: float) -> list[Overlay]:
        return [overlay._replace(coordinates=overlay.coordinates * factor) for overlay in overlays]

    row_count = max(1, len(maps))
    panel_size = max(1, width // row_count), max(1, height // row_count)
    canvas = Image.new("RGB", (width + panel_size[0] if maps else width, height), WHITE)
    canvas.paste(
        _annotate_image(resized, scale_overlays(boxes, scale), scale_overlays(points, scale), note, line_width)
    )
    for row, (score_map, peak) in enumerate(maps):
        (scaled_peak,) = scale_overlays([peak], scale / row_count)
        panel = _draw_map_panel(resized.resize(panel_size), score_map, scaled_peak, line_width)
        canvas.paste(panel, (width, row * panel_size[1]))
    return canvas


def draw_heat_map(image: Image.Image, score_map: Array) -> Image.Image:
    """A (rows, columns) `score_map` over `image`, from blue at zero to red at the map's maximum."""
    intensities = 255 * (score_map / max(score_map.max(), 1e-30))
    grey = Image.fromarray(intensities.astype(np.uint8)).resize(image.size, Image.Resampling.BILINEAR)
    colored = ImageOps.colorize(grey, "navy", "red", mid="yellow")
    return Image.blend(image.convert("L").convert("RGB"), colored, 0.55)


@cache
def get_class_color(label: int) -> Color:
    """A class's colour. The hues are steps of the golden ratio, which keeps any few of them far apart."""
    hue = (0.4 + label * 0.618034) % 1
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.6, 1))


def truncate_name(name: str) -> str:
    """`name`, truncated to `MAX_NAME_LENGTH` characters."""
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…"


def _annotate_image(
    image: Image.Image, boxes: Sequence[Overlay], points: Sequence[Overlay], note: str, line_width: int
) -> Image.Image:
    """A copy of `image` with its overlays. All other sizes are multiples of `line_width`."""
    image = image.copy()
    context = ImageDraw.Draw(image)
    is_crowded = len(boxes) >= CROWDED_BOX_COUNT
    box_line_width = max(2, line_width // 2) if is_crowded else line_width
    for box in reversed(boxes):
        context.rectangle(box.coordinates.tolist(), outline=box.color, width=box_line_width)

    radius = (2 if is_crowded else 3) * line_width
    occupied = [cxcywh_to_xyxy(point.coordinates, np.full(2, 2 * radius)) for point in points]
    has_label = [] if is_crowded else [_draw_label(context, image.size, box, occupied, 7 * line_width) for box in boxes]
    if is_crowded or not all(has_label):
        counts = Counter((box.legend or box.name, box.color) for box in boxes)
        entries = [(f"{truncate_name(name)}: {count}", color) for (name, color), count in counts.most_common()]
        _draw_legend(context, image.size, entries, 6 * line_width)
    if note:
        _draw_legend(context, image.size, [(line, WHITE) for line in note.splitlines()], 7 * line_width)
    for point in points:
        _draw_point(context, point, radius)
    return image


def _draw_label(
    context: ImageDraw.ImageDraw, size: tuple[int, int], box: Overlay, occupied: list[Array], font_size: int
) -> bool:
    """Draw the label at a corner of `box` that overlaps none of `occupied`, and append it. False if there is none."""
    x0, y0, x1, y1 = box.coordinates
    label_size = _measure_caption(box.text, font_size)
    width, height = label_size
    origins = np.array([(x, y) for x in (x0, x1 - width) for y in (y0 - height, y0, y1, y1 - height)])
    origins = np.minimum(origins, np.array(size) - label_size).clip(0)
    candidates = np.concatenate([origins, origins + label_size], axis=1)
    is_free = (intersection(candidates, np.reshape(occupied, (-1, 4))) == 0).all(axis=1)
    if not is_free.any():
        return False
    occupied.append(candidates[np.argmax(is_free)])
    _draw_caption(context, occupied[-1][:2], box.text, box.color, font_size)
    return True


def _draw_legend(
    context: ImageDraw.ImageDraw, size: tuple[int, int], entries: list[tuple[str, Color]], font_size: int
) -> None:
    """Draw coloured captions side by side along the bottom edge, in up to `MAX_LEGEND_LINES` lines."""
    max_width = max(_measure_caption(text, font_size)[0] for text, _ in entries)
    font_size = max(6, min(font_size, int(font_size * size[0] / max_width)))  # smaller for a narrow image
    x, line_index, captions = 0, 0, []
    for text, color in entries:
        width, height = _measure_caption(text, font_size)
        if x > 0 and x + width > size[0]:
            x, line_index = 0, line_index + 1
        if line_index < MAX_LEGEND_LINES:
            captions.append((x, line_index, text, color))
        x += width
    top = size[1] - height * min(line_index + 1, MAX_LEGEND_LINES)
    for x, line_index, text, color in captions:
        _draw_caption(context, np.array([x, top + line_index * height]), text, color, font_size)


def _draw_map_panel(image: Image.Image, score_map: Array, peak: Overlay, line_width: int) -> Image.Image:
    """A heat map with its title, its peak and its colour bar."""
    panel = draw_heat_map(image, score_map)
    context = ImageDraw.Draw(panel)
    _draw_caption(context, np.zeros(2), peak.text, peak.color, 6 * line_width)

    font_size = 5 * line_width
    zero_width, height = _measure_caption("0", font_size)
    color_bar = Image.new("RGB", (max(1, panel.width // 3), height), "grey")
    top = panel.height - height
    _draw_caption(context, np.array([0, top]), "0", WHITE, font_size)
    _draw_caption(context, np.array([zero_width + color_bar.width, top]), f"{score_map.max():.3g}", WHITE, font_size)
    panel.paste(draw_heat_map(color_bar, np.arange(256)[None]), (zero_width, top))
    _draw_point(context, peak, 2 * line_width)
    return panel


def _draw_point(context: ImageDraw.ImageDraw, point: Overlay, radius: int) -> None:
    context.circle(point.coordinates.tolist(), radius, fill=point.color, outline="black", width=max(1, radius // 3))


def _draw_caption(context: ImageDraw.ImageDraw, origin: Array, text: str, color: Color, font_size: int) -> None:
    """Draw black text on a coloured rectangle whose top left corner is `origin`."""
    x, y = origin.tolist()
    width, height = _measure_caption(text, font_size)
    context.rectangle((x, y, x + width - 1, y + height - 1), fill=color)
    font = _select_font(text, font_size)
    context.text((x + 3, y + font_size), escape_control_characters(text), "black", font, anchor="ls")


def _measure_caption(text: str, font_size: int) -> tuple[int, int]:
    """The width and height of a caption."""
    text_width = _select_font(text, font_size).getlength(escape_control_characters(text))
    return round(text_width) + 6, round(1.3 * font_size)


def _select_font(text: str, font_size: int) -> ImageFont.FreeTypeFont:
    """Noto Sans CJK for Chinese, Japanese and Korean. Otherwise DejaVu Sans, which has more of the other scripts."""
    if any(east_asian_width(char) in ("W", "F", "H") for char in text):
        return _load_font("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf", font_size)
    return _load_font("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf", font_size)


@cache
def _load_font(package: str, relative_path: str, font_size: int) -> ImageFont.FreeTypeFont:
    """A font file of `package`. The package is not imported, which would be slow."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return ImageFont.truetype(Path(spec.origin).parent / relative_path, font_size)
