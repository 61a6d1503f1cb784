"""Writing labels as VOC, COCO and YOLO files. `export.Exporter` chooses the file names and copies the images."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mfc_np.data.annotations import Box
from mfc_np.data.formats import yolo_config
from mfc_np.data.formats.parsing import read_json
from mfc_np.data.images import Size
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime import storage


@dataclass(frozen=True)
class ExportRecord:
    """One detected object."""

    name: str
    box: Box
    score: float


class LabelWriter(ABC):
    """The label files of one export directory. The constructor writes the files that declare the classes."""

    image_directory: Path
    buffered_count = 0
    """The number of images whose labels are still in memory."""

    @abstractmethod
    def has_labels(self, image_path: Path) -> bool:
        """Return whether there are labels for an image of this name."""

    @abstractmethod
    def write_labels(self, image_path: Path, size: Size, records: Sequence[ExportRecord]) -> None:
        """Add the labels of an image that has none."""

    def flush(self) -> None:  # noqa: B027 (only a format with one file for all images needs it)
        """Write any labels that are still in memory."""


class VocWriter(LabelWriter):
    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self.image_directory = directory / "JPEGImages"
        self._label_directory = directory / "Annotations"
        self._list_path = directory / "ImageSets" / "Main" / "default.txt"
        self._list_path.parent.mkdir(parents=True, exist_ok=True)
        # CVAT needs this file for classes that VOC lacks. Its syntax cannot express some names.
        labelmap_path = directory / "labelmap.txt"
        if not labelmap_path.exists() and not any(":" in name or name.startswith("#") for name in classes):
            _write_text(labelmap_path, "".join(f"{name}:::\n" for name in dict.fromkeys(["background", *classes])))

    def has_labels(self, image_path: Path) -> bool:
        return (self._label_directory / f"{image_path.stem}.xml").exists()

    def write_labels(self, image_path: Path, size: Size, records: Sequence[ExportRecord]) -> None:
        root = ElementTree.Element("annotation")
        _add_elements(root, folder=self.image_directory.name, filename=image_path.name)
        _add_elements(ElementTree.SubElement(root, "size"), width=size[0], height=size[1], depth=3)
        for record in records:
            element = ElementTree.SubElement(root, "object")
            _add_elements(element, name=record.name, pose="Unspecified", truncated=0, difficult=0, score=record.score)
            x0, y0, x1, y1 = record.box
            xmin, ymin = x0 + 1, y0 + 1  # VOC coordinates are 1-based and inclusive
            values = {"xmin": xmin, "ymin": ymin, "xmax": max(x1, xmin + 0.01), "ymax": max(y1, ymin + 0.01)}
            texts = {tag: f"{value:.2f}".removesuffix(".00") for tag, value in values.items()}
            _add_elements(ElementTree.SubElement(element, "bndbox"), **texts)
        ElementTree.indent(root)
        _write_text(self._label_directory / f"{image_path.stem}.xml", ElementTree.tostring(root, "unicode") + "\n")
        with self._list_path.open("a", encoding="utf-8") as file:
            file.write(f"{image_path.stem}\n")


class YoloWriter(LabelWriter):
    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        import yaml

        self.image_directory = directory / "images" / "train"
        self._label_directory = directory / "labels" / "train"
        config_path, class_list_path = directory / "data.yaml", self._label_directory / "classes.txt"
        if not config_path.exists():
            # Ultralytics requires the key `val`. If it named the training images, CVAT would import each twice.
            splits = "train: images/train\nval: []  # to train with Ultralytics, name the validation images here\n"
            _write_text(config_path, splits + yaml.safe_dump({"names": dict(enumerate(classes))}, allow_unicode=True))
        config = yolo_config.read_yaml(config_path)
        if class_list_path.exists():  # labelImg may have rewritten it
            config = yolo_config.merge_configs([config, yolo_config.read_class_list(class_list_path)])
        else:
            _write_text(class_list_path, "".join(f"{name}\n" for _, name in sorted(config.names.items())))
        self._class_indices = {name: index for index, name in config.names.items()}
        if missing_names := [name for name in classes if name not in self._class_indices]:
            raise MfcError(f"{config_path}: it lacks the model's class {missing_names[0]!r}; export to a new directory")

    def has_labels(self, image_path: Path) -> bool:
        return (self._label_directory / f"{image_path.stem}.txt").exists()

    def write_labels(self, image_path: Path, size: Size, records: Sequence[ExportRecord]) -> None:
        width, height = size
        lines = []
        for record in records:
            x0, y0, x1, y1 = record.box
            values = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height, (x1 - x0) / width, (y1 - y0) / height
            lines.append(f"{self._class_indices[record.name]} {' '.join(f'{value:.7f}' for value in values)}\n")
        _write_text(self._label_directory / f"{image_path.stem}.txt", "".join(lines))


class CocoWriter(LabelWriter):
    """All labels are in one file. It is read again before each write, so that corrections to it are preserved."""

    def __init__(self, directory: Path, classes: Sequence[str]) -> None:
        self.image_directory = directory / "images"
        self._path = directory / "annotations" / "instances_default.json"
        self._classes = classes
        self._buffer: list[tuple[str, Size, Sequence[ExportRecord]]] = []
        self._file_names: set[str] = set()
        self._merge_buffer()  # reports a damaged file before any long work

    def has_labels(self, image_path: Path) -> bool:
        return image_path.name in self._file_names

    def write_labels(self, image_path: Path, size: Size, records: Sequence[ExportRecord]) -> None:
        self._buffer.append((image_path.name, size, records))
        self._file_names.add(image_path.name)
        self.buffered_count += 1
        # Writing each time that the file grows by a quarter keeps the total time linear in the number of images.
        if self.buffered_count >= len(self._file_names) / 4:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            _write_text(self._path, json.dumps(self._merge_buffer()) + "\n")
            self._buffer.clear()
            self.buffered_count = 0

    def _merge_buffer(self) -> dict[str, Any]:
        """Return the content of the file, with the buffered images added."""
        is_new = not self._path.exists()
        content: Any = (
            {"info": {"description": "Model-labelled by mfc_np"}, "licenses": []} if is_new else read_json(self._path)
        )
        try:
            categories, images, annotations = (
                content.setdefault(key, []) for key in ("categories", "images", "annotations")
            )
            category_id, image_id, annotation_id = (
                max((int(entry["id"]) for entry in entries), default=0) for entries in (categories, images, annotations)
            )
            category_ids = {category["name"]: category["id"] for category in categories}
            existing_names = {Path(image["file_name"]).name for image in images}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise MfcError(f"{self._path}: not a COCO file that can be extended: {describe_error(error)}") from error
        self._file_names |= existing_names
        used_names = {record.name for _, _, records in self._buffer for record in records}
        for name in self._classes:
            if name not in category_ids and (is_new or name in used_names):  # the user may have removed a category
                category_id += 1
                category_ids[name] = category_id
                categories.append({"id": category_id, "name": name, "supercategory": ""})
        for file_name, (width, height), records in self._buffer:
            if file_name not in existing_names:
                image_id += 1
                images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
                for record in records:
                    annotation_id += 1
                    ids = {"id": annotation_id, "image_id": image_id, "category_id": category_ids[record.name]}
                    annotations.append(ids | _create_coco_fields(record))
        return content


def _create_coco_fields(record: ExportRecord) -> dict[str, Any]:
    x0, y0, x1, y1 = record.box
    bbox = [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)]
    return {"bbox": bbox, "area": round(bbox[2] * bbox[3], 4), "segmentation": [], "iscrowd": 0, "score": record.score}


def _add_elements(parent: ElementTree.Element, **values: object) -> None:
    for tag, value in values.items():
        ElementTree.SubElement(parent, tag).text = str(value)


def _write_text(path: Path, text: str) -> None:
    with storage.atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
