"""The rows of YOLO label files: a class index, and then a box or a polygon.

A row does not say whether the values after the fourth are more vertices, or keypoints, a score and a track id.
`kpt_shape` or `task` in `data.yaml` decides. Without them, long rows are polygons, unless at least half of them look
like boxes with more columns, which is an error.
"""

from collections.abc import Sequence

from mfc_np.data.annotations import Annotation, AnnotationSet, Label, LabelEntry
from mfc_np.data.formats import parsing
from mfc_np.data.formats.yolo_config import ConfigLookup, YoloConfig
from mfc_np.errors import MfcError

MAX_COORDINATE = 1.5
"""A box may pass the edge of its image, but a larger value must be in pixels or percent."""
MIN_POLYGON_FILL = 0.3
"""A polygon that fills this fraction of its bounding box is not taken for a box with keypoints."""
NO_CLASS_NAMES = "its YOLO labels have no class names; add a data.yaml or a classes.txt"
AMBIGUOUS_ROW = (
    "the row may be a polygon, or a box with keypoints, a score or a track id; "
    "add `task: segment` (polygons) or `task: detect` (boxes) to data.yaml"
)


def read_entries(lookup: ConfigLookup, entries: Sequence[LabelEntry]) -> AnnotationSet:
    """Parse the label files of `entries`. An entry without one is a background image."""
    result = AnnotationSet()
    ambiguous_rows: list[str] = []
    polygon_count = 0
    used_configs = {}
    for entry in entries:
        assert entry.image_path
        path = entry.label_path or entry.image_path
        config = lookup.find_config(path.parent)
        if not isinstance(config, YoloConfig):
            result.errors.append(config or f"{path.parent}: {NO_CLASS_NAMES}")
            continue
        used_configs[config.path] = config
        labels = []
        try:
            for line_number, line in enumerate(parsing.read_lines(path) if entry.label_path else (), 1):
                if line and not line.startswith("#"):
                    location = f"{path}: line {line_number}"
                    name, values = _parse_row(line.split(), config)
                    if len(values) > 5 and config.task not in ("segment", "obb"):
                        polygon_count += 1
                        ambiguous_rows += [location] * _looks_like_extended_box(values)
                    labels.append(_create_label(name, values))
        except ValueError as error:
            result.errors.append(f"{location}: {error}")
        except MfcError as error:
            result.errors.append(str(error))
        else:
            result.annotations.append(Annotation("YOLO", str(path), entry.image_path, entry.image_path.stem, labels))
        if entry.label_path is None:
            result.notes.append(("images read as background because they have no label file, as in YOLO", path))
    if ambiguous_rows and 2 * len(ambiguous_rows) >= polygon_count:
        result.errors.append(f"{ambiguous_rows[0]}: {AMBIGUOUS_ROW}")
    result.classes = [name for config in used_configs.values() for name in config.names.values()]
    return result


def _parse_row(columns: Sequence[str], config: YoloConfig) -> tuple[str, list[float]]:
    """Return the class name and the values. Only the first four are returned if `config` says that they are a box."""
    if len(columns) < 5:
        raise ValueError("expected a class index and then x, y, width and height, separated by spaces")
    class_index = parsing.parse_number(columns[0], "the class index")
    if class_index not in config.names:
        raise ValueError(f"class {columns[0]} has no name in {config.path}, whose last class is {max(config.names)}")
    values = [parsing.parse_number(column, "a coordinate") for column in columns[1:]]
    keypoint_count = config.keypoint_value_count
    if keypoint_count and len(values) > 5 and len(values) - 4 - keypoint_count not in (0, 1, 2):
        raise ValueError(f"kpt_shape declares {keypoint_count} values after the box, but the row has {len(values) - 4}")
    is_box = keypoint_count or config.task in ("detect", "pose")
    return config.names[int(class_index)], values[:4] if is_box else values


def _create_label(name: str, values: Sequence[float]) -> Label:
    values = values[: len(values) // 2 * 2]  # an odd last column is a score or a track id
    if abs(largest := max(values[:4], key=abs)) > MAX_COORDINATE:
        raise ValueError(f"the coordinates must be fractions of the image's size, but one is {largest:g}")
    if abs(largest := max(values, key=abs)) > MAX_COORDINATE:
        raise ValueError(f"{largest:g} is not a polygon's coordinate; for boxes, add `task: detect` to data.yaml")
    box = parsing.create_centered_box(*values) if len(values) == 4 else parsing.get_bounding_box(values)
    return Label(name, box, is_normalized=True)


def _looks_like_extended_box(values: Sequence[float]) -> bool:
    """Return whether more than five values look like a box followed by keypoints, or by a score and a track id."""
    *_, score, track_id = values
    if len(values) % 2 == 0 and track_id.is_integer() and 0 < score <= 1 and track_id not in values[1:-1:2]:
        return True
    x0, y0, x1, y1 = parsing.create_centered_box(*values[:4])
    if min(x0, y0, 1 - x1, 1 - y1) < -0.02:
        return False
    extra_values = values[4:]
    if len(extra_values) % 3 == 0 and set(extra_values[2::3]) <= {0, 1, 2}:  # the visibility of each keypoint
        return True
    margin = 0.25 * max(x1 - x0, y1 - y0)
    has_keypoints = any(
        all(
            max(x, y) <= 0 or (x0 - margin <= x <= x1 + margin and y0 - margin <= y <= y1 + margin)
            for x, y in zip(extra_values[0:stop:stride], extra_values[1:stop:stride], strict=True)
        )
        for stride in (2, 3)
        if (stop := len(extra_values) // stride * stride)
    )
    return has_keypoints and _get_polygon_fill(values[: len(values) // 2 * 2]) < MIN_POLYGON_FILL


def _get_polygon_fill(values: Sequence[float]) -> float:
    """Return the area of the polygon x, y, x, y, ... divided by the area of its bounding box."""
    xs, ys = values[0::2], values[1::2]
    area = abs(sum(xs[index - 1] * ys[index] - xs[index] * ys[index - 1] for index in range(len(xs)))) / 2
    return area / max((max(xs) - min(xs)) * (max(ys) - min(ys)), 1e-12)
