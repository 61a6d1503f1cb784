"""Exported labels are read back unchanged, and an export never destroys work."""

import json
import shutil
from functools import partial

import numpy as np
import pillow_heif
import pytest
import yaml
from PIL import Image

from mfc_np import MfcError, read_dataset
from mfc_np.data.export import EXPORT_WRITERS, Exporter
from mfc_np.data.images import read_photo
from tests.support.helpers import import_or_skip
from tests.support.label_files import BOX, SIZE, join_image_names, write_file, write_image

CLASSES = ["cat", "no", "010", "<a> & 'b': #c", "猫"]
for_each_format = pytest.mark.parametrize("format", EXPORT_WRITERS)


def export_images(format, directory, sources, names=("cat",), boxes=(BOX,)):
    with Exporter(format, directory, CLASSES) as exporter:
        return [exporter.add(source, SIZE, names, np.array(boxes), np.ones(len(names))) for source in sources]


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@for_each_format
def test_exported_labels_are_read_back(tmp_path, format):
    boxes = [[0, 0, 100, 80], [10.25, 20.5, 50.75, 60.125], [99, 79, 100, 80], [3, 4, 5, 6], BOX]
    export_images(format, tmp_path / "out", [write_image(tmp_path / "a.jpg")], CLASSES, boxes)
    export_images(format, tmp_path / "out", [write_image(tmp_path / "empty.jpg")], [], [])
    dataset = read_dataset(tmp_path / "out")
    full, empty = dataset.samples
    assert [dataset.classes[label] for label in full.labels] == CLASSES
    np.testing.assert_allclose(full.boxes, boxes, atol=0.011)
    assert (len(empty.boxes), dataset.notes) == (0, [])


@for_each_format
def test_every_image_is_written_upright_under_a_unique_name(tmp_path, format):
    names = ["x/a.jpg", "y/a.jpg", "A.png", "a-2.tif", "classes.jpg", ".b\\c 1.jpg"]
    sources = [write_image(tmp_path / name) for name in names] + [write_image(tmp_path / "phone.jpg", orientation=6)]
    frame = read_photo(sources[0]).pixels
    pillow_heif.from_pillow(frame).save(tmp_path / "phone.heic")
    written = export_images(format, tmp_path / "out", [*sources, tmp_path / "phone.heic", frame])
    assert written[0].read_bytes() == sources[0].read_bytes()
    samples = read_dataset(tmp_path / "out").samples
    assert {sample.path for sample in samples} == set(written) and len(samples) == 9
    for sample in samples:
        with Image.open(sample.path) as stored:  # as a tool that knows neither EXIF nor HEIC sees it
            assert stored.format in ("JPEG", "PNG") and 0x0112 not in stored.getexif()
            assert list(stored.convert("L").point(lambda value: value > 190).getbbox()) == BOX
        np.testing.assert_allclose(sample.boxes, [BOX], atol=0.01)


@for_each_format
def test_a_second_export_changes_only_the_new_images(tmp_path, format):
    first, second = write_image(tmp_path / "x/a.jpg"), write_image(tmp_path / "y/a.jpg")
    (copy,) = export_images(format, tmp_path / "out", [first])
    name, before, after = {
        "voc": ("Annotations/a.xml", "<xmax>50", "<xmax>70"),
        "coco": ("annotations/instances_default.json", "40.0, 40.0]", "60, 40]"),
        "yolo": ("labels/train/a.txt", "0.3000000 0.5000000 0.4", "0.4 0.5 0.6"),
    }[format]
    write_file(tmp_path / "out" / name, (tmp_path / "out" / name).read_text().replace(before, after))
    assert export_images(format, tmp_path / "out", [second, first, copy]) == [copy.with_name("a-2.jpg"), None, None]
    right_edges = {sample.path.name: round(sample.boxes[0, 2]) for sample in read_dataset(tmp_path / "out").samples}
    assert right_edges == {"a.jpg": 70, "a-2.jpg": 50}


@for_each_format
@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_export_can_be_finished(tmp_path, format, killed):
    sources = [write_image(tmp_path / f"{index}.jpg") for index in range(12)]
    exporter = Exporter(format, tmp_path / "out", CLASSES).__enter__()
    for source in sources[:9]:
        exporter.add(source, SIZE, ["cat"], np.array([BOX]), np.ones(1))
    if not killed:
        exporter.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
    assert len(read_dataset(tmp_path / "out").samples) == (8 if killed and format == "coco" else 9)
    export_images(format, tmp_path / "out", sources)
    assert sorted(sample.path.name for sample in read_dataset(tmp_path / "out").samples) == sorted(
        source.name for source in sources
    )


@for_each_format
def test_a_directory_with_other_files_is_refused_untouched(tmp_path, format):
    source = write_image(tmp_path / "mine/a.jpg")
    export_images("voc" if format != "voc" else "yolo", tmp_path / "other", [source])
    before = read_all_files(tmp_path)
    for directory in ("mine", "other", "mine/a.jpg"):
        with pytest.raises(MfcError, match=directory):
            export_images(format, tmp_path / directory, [source])
    assert read_all_files(tmp_path) == before


def test_yolo_keeps_its_class_indices_for_another_model(tmp_path):
    export_images("yolo", tmp_path / "out", [write_image(tmp_path / "a.jpg")])
    exporter = partial(Exporter, "yolo", tmp_path / "out")
    with exporter(["猫"]) as second:
        second.add(write_image(tmp_path / "b.jpg"), SIZE, ["猫"], np.array([BOX]), np.ones(1))
    assert (tmp_path / "out/labels/train/b.txt").read_text().startswith("4 ")
    with pytest.raises(MfcError, match="lacks the model's class 'dog'"), exporter(["dog"]):
        pass


def test_a_class_added_in_labelimg_is_read(tmp_path):
    export_images("yolo", tmp_path / "out", [write_image(tmp_path / "a.jpg")])
    write_file(tmp_path / "out/labels/train/classes.txt", "\n".join([*CLASSES, "dog"]))
    write_file(tmp_path / "out/labels/train/a.txt", "5 0.5 0.5 0.2 0.2")
    dataset = read_dataset(tmp_path / "out")
    assert dataset.classes[dataset.samples[0].labels[0]] == "dog"


def test_pycocotools_reads_the_coco_export(tmp_path):
    export_images("coco", tmp_path / "out", [write_image(tmp_path / "a.jpg"), write_image(tmp_path / "b.jpg")], ["猫"])
    path = tmp_path / "out/annotations/instances_default.json"
    index = import_or_skip("pycocotools.coco").COCO(path)
    (annotation,) = index.loadAnns(index.getAnnIds(imgIds=2))
    assert (annotation["bbox"], index.cats[annotation["category_id"]]["name"]) == ([10, 20, 40, 40], "猫")
    assert json.loads(path.read_text())["info"]["description"].startswith("Model-labelled")


def remove_image(format, image_path):
    """Delete an exported image and its labels, as a user would."""
    image_path.unlink()
    root = image_path.parents[2 if format == "yolo" else 1]
    for name in ("Annotations/a.xml", "ImageSets/Main/default.txt", "labels/train/a.txt"):
        (root / name).unlink(missing_ok=True)
    if format == "coco":
        path = root / "annotations/instances_default.json"
        write_file(path, json.dumps(json.loads(path.read_text()) | {"images": [], "annotations": []}))


@for_each_format
def test_a_second_export_does_not_restore_a_deleted_image(tmp_path, format):
    source = write_image(tmp_path / "a.jpg")
    remove_image(format, *export_images(format, tmp_path / "out", [source]))
    expected = read_all_files(tmp_path)
    assert export_images(format, tmp_path / "out", [source]) == [None]
    assert read_all_files(tmp_path) == expected


def test_a_second_export_does_not_restore_deleted_labels(tmp_path):
    source = write_image(tmp_path / "a.jpg")
    (image_path,) = export_images("yolo", tmp_path / "out", [source])
    (tmp_path / "out/labels/train/a.txt").unlink()
    assert export_images("yolo", tmp_path / "out", [source, image_path]) == [None, None]
    assert not (tmp_path / "out/labels/train/a.txt").exists()


def test_a_second_export_leaves_a_moved_image_in_its_split(tmp_path):
    source, output_directory = write_image(tmp_path / "a.jpg", orientation=6), tmp_path / "out"
    export_images("yolo", output_directory, [source])
    for parent in ("images", "labels"):
        shutil.move(output_directory / parent / "train", output_directory / parent / "val")
    sources = [source, output_directory / "images/val/a.jpg", write_image(tmp_path / "b.jpg")]
    export_images("yolo", output_directory, sources)
    actual = [
        join_image_names(read_dataset(output_directory, split=split), output_directory) for split in ("train", "val")
    ]
    assert actual == ["images/train/b.jpg", "images/val/a.jpg"]


@for_each_format
def test_an_image_that_the_user_put_into_the_export_gets_labels(tmp_path, format):
    (image_path,) = export_images(format, tmp_path / "out", [write_image(tmp_path / "a.jpg")])
    added_path = write_image(image_path.with_name("b.jpg"))
    assert export_images(format, tmp_path / "out", [added_path]) == [added_path]


def test_a_class_list_that_labelimg_reordered_stops_a_second_export(tmp_path):
    export_images("yolo", tmp_path / "out", [write_image(tmp_path / "a.jpg")])
    write_file(tmp_path / "out/labels/train/classes.txt", "dog\ncat")
    with pytest.raises(MfcError, match=r"data\.yaml and .*classes\.txt disagree"):
        export_images("yolo", tmp_path / "out", [write_image(tmp_path / "b.jpg")])


def test_data_yaml_names_the_images_once(tmp_path):
    export_images("yolo", tmp_path / "out", [write_image(tmp_path / "a.jpg")])
    actual = yaml.safe_load((tmp_path / "out/data.yaml").read_text("utf-8"))
    assert actual == {"train": "images/train", "val": [], "names": dict(enumerate(CLASSES))}


def test_no_listed_name_looks_like_a_comment(tmp_path):
    export_images("voc", tmp_path / "out", [write_image(tmp_path / name) for name in ("#1.jpg", " #2.jpg")])
    assert (tmp_path / "out/ImageSets/Main/default.txt").read_text().split() == ["_1", "_2"]
