"""Several label sources in one directory, paths that lead elsewhere, and files that are not read."""

import shutil
import tracemalloc

import pytest
from PIL import Image

from mfc_np import MfcError, read_dataset
from mfc_np.data.files import DRAWING_COMMENT
from mfc_np.data.formats.parsing import MAX_FILE_BYTES
from tests.support.helpers import make_voc_xml
from tests.support.label_files import (
    SIZE,
    YOLO_LINE,
    join_image_names,
    make_coco_json,
    make_labelme_json,
    read_cat_images,
    write_file,
    write_tree,
)

YOLO_SET = "images/train/a.jpg labels/train/a.txt"
YAML = {"data.yaml": "train: images/train\nnames: [cat]"}
CLASSES = {"classes.txt": "cat"}
OTHER_ROW = "0 0.7 0.5 0.2 0.2"
OTHER_COCO = make_coco_json(objects=[{"bbox": [60, 20, 20, 40]}])
DIFFICULT_CAT = "cat", (11, 21, 50, 60), "<difficult>1</difficult>"

# The files, the files with special content, and the two names that the error must have.
CONFLICTS = {
    "labelImg's class list": (
        YOLO_SET,
        YAML | {"labels/train/classes.txt": "dog\ncat"},
        "data.yaml labels/train/classes.txt",
    ),
    "class list beside data.yaml": (YOLO_SET, YAML | {"classes.txt": "dog"}, "data.yaml classes.txt"),
    "two class lists": (
        YOLO_SET,
        CLASSES | {"labels/train/classes.txt": "dog"},
        "classes.txt labels/train/classes.txt",
    ),
    "darknet's names": (
        "obj/a.jpg obj/a.txt",
        {"obj.names": "cat", "obj/classes.txt": "dog"},
        "obj.names obj/classes.txt",
    ),
    "names of two yaml files": (YOLO_SET, YAML | {"b.yaml": "train: images/train\nnames: [dog]"}, "data.yaml b.yaml"),
    "splits of two yaml files": (YOLO_SET, YAML | {"b.yaml": "val: images/train\nnames: [cat]"}, "data.yaml b.yaml"),
    "yolo file beside its image": (
        YOLO_SET,
        YAML | {"images/train/a.txt": OTHER_ROW},
        "images/train/a.txt labels/train/a.txt",
    ),
    "emptied yolo file": (YOLO_SET, YAML | {"images/train/a.txt": ""}, "images/train/a.txt labels/train/a.txt"),
    "unlisted xml beside its image": (
        "JPEGImages/a.jpg Annotations/a.xml",
        {"ImageSets/Main/train.txt": "a", "JPEGImages/a.xml": make_voc_xml([DIFFICULT_CAT])},
        "JPEGImages/a.xml Annotations/a.xml",
    ),
    "two coco files": (
        "a.jpg",
        {"instances_a.json": make_coco_json(), "labels_a.json": OTHER_COCO},
        "instances_a.json labels_a.json",
    ),
    "class in another format": ("a.jpg a.xml", {"a.json": make_labelme_json([{"label": "dog"}])}, "a.xml a.json"),
    "splits of two formats": (
        "test/a.jpg test/a.xml",
        {"train.json": make_coco_json(["test/a.jpg"])},
        "test/a.xml train.json",
    ),
    "splits of two json formats": (
        "test/a.jpg test/a.json",
        {"train.json": make_coco_json(["test/a.jpg"])},
        "test/a.json train.json",
    ),
}


@pytest.mark.parametrize(("names", "contents", "expected_names"), CONFLICTS.values(), ids=CONFLICTS)
def test_sources_that_disagree_are_both_named(tmp_path, names, contents, expected_names):
    with pytest.raises(MfcError) as raised:
        read_dataset(write_tree(tmp_path, names, contents), split="train" if "train.json" in contents else None)
    assert [name for name in expected_names.split() if str(tmp_path / name) not in str(raised.value)] == []


AGREEING_SOURCES = {
    "all formats": ("a.jpg a.xml a.txt a.json", CLASSES | {"c.json": make_coco_json()}),
    "rounded by a converter": ("a.jpg a.xml", CLASSES | {"a.txt": "0 0.31 0.5 0.4 0.51"}),
    "a model's yaml": ("a.jpg a.txt", CLASSES | {"model.yaml": "nc: 80"}),
    "yolo without class names": ("a.jpg a.xml a.txt", {}),
    "xml in a yolo split": ("a.jpg a.xml", {"data.yaml": "train: .\nnames: [cat]"}),
    "cvat's tags": (
        "a.jpg",
        {"instances_a.json": make_coco_json(), "labels_a.json": make_coco_json(annotations=[{"category_id": 1}])},
    ),
}


@pytest.mark.parametrize(("names", "contents"), AGREEING_SOURCES.values(), ids=AGREEING_SOURCES)
def test_sources_that_agree_give_the_image_once(tmp_path, names, contents):
    assert read_cat_images(write_tree(tmp_path, names, contents)) == "a.jpg"


@pytest.mark.parametrize("objects", [[], [{}]], ids=["omitted", "unmarked"])
def test_a_converted_copy_does_not_remove_the_difficult_flag(tmp_path, objects):
    write_tree(tmp_path, "a.jpg", {"a.xml": make_voc_xml([DIFFICULT_CAT]), "c.json": make_coco_json(objects=objects)})
    assert read_dataset(tmp_path).samples[0].difficult.tolist() == [True]


def test_nested_sets_keep_their_own_class_lists(tmp_path):
    write_tree(tmp_path, f"{YOLO_SET} more/b.jpg more/b.txt", YAML | {"more/classes.txt": "dog"})
    dataset = read_dataset(tmp_path)
    actual = {sample.path.name: dataset.classes[sample.labels[0]] for sample in dataset.samples}
    assert actual == {"a.jpg": "cat", "b.jpg": "dog"}


def test_class_names_from_another_directory_are_noted(tmp_path):
    write_tree(tmp_path, "x/a.jpg x/a.txt y/a.jpg y/a.txt", {"x/classes.txt": "cat"})
    expected = f"directories without class names, read with those of {tmp_path}/x/classes.txt: 1 (first: {tmp_path}/y)"
    assert read_dataset(tmp_path).notes == [expected]


def test_a_voc_list_is_compared_with_a_second_label_file(tmp_path):
    names, contents, _ = CONFLICTS["unlisted xml beside its image"]
    with pytest.raises(MfcError, match="different labels"):
        read_dataset(write_tree(tmp_path, names, contents) / "ImageSets/Main/train.txt")


def test_a_voc_list_gives_no_note_on_the_images_that_it_omits(tmp_path):
    write_tree(tmp_path, "JPEGImages/a.jpg JPEGImages/b.jpg Annotations/a.xml Annotations/b.xml Annotations/c.xml")
    dataset = read_dataset(write_file(tmp_path / "ImageSets/Main/val.txt", "a"))
    assert (join_image_names(dataset, tmp_path), dataset.notes) == ("JPEGImages/a.jpg", [])


def create_copied_set(tmp_path, contents):
    """Write a YOLO set whose files declare its absolute path, and return a copy of it."""
    original = tmp_path / "original"
    contents = {name: content.format(original) for name, content in contents.items()}
    write_tree(original, f"{YOLO_SET} images/val/b.jpg labels/val/b.txt", contents)
    return shutil.copytree(original, tmp_path / "copy")


ABSOLUTE_YAML = "path: {}\ntrain: images/train\nval: images/val\nnames: [cat]"
REDIRECTS = {
    "path": {"data.yaml": ABSOLUTE_YAML},
    "yaml in a subdirectory": {"cfg/data.yaml": ABSOLUTE_YAML},
    "relative path": {"data.yaml": ABSOLUTE_YAML.format("../original")},
    "entry": {"data.yaml": "train: {}/images/train\nnames: [cat]"},
    "list of a yaml": {"data.yaml": "train: t.txt\nnames: [cat]", "t.txt": "{}/images/train/a.jpg"},
    "darknet list": {"obj.names": "cat", "train.txt": "{}/images/train/a.jpg"},
}


@pytest.mark.parametrize("contents", REDIRECTS.values(), ids=REDIRECTS)
def test_a_copy_gives_its_own_yolo_files(tmp_path, contents):
    create_copied_set(tmp_path, contents)
    assert read_cat_images(tmp_path, "copy", split="train") == "copy/images/train/a.jpg"


@pytest.mark.parametrize("contents", REDIRECTS.values(), ids=REDIRECTS)
def test_a_copy_without_the_declared_images_is_an_error(tmp_path, contents):
    copy = create_copied_set(tmp_path, contents)
    (copy / "images").rename(copy / "renamed")
    with pytest.raises(MfcError, match=r"original/images/train, outside .*copy"):
        read_dataset(copy, split="train")


def test_a_split_that_a_copy_lacks_is_not_taken_from_the_original(tmp_path):
    copy = create_copied_set(tmp_path, {"data.yaml": ABSOLUTE_YAML})
    shutil.rmtree(copy / "images/val")
    assert read_cat_images(tmp_path, "copy/data.yaml") == "copy/images/train/a.jpg"


@pytest.mark.parametrize(
    ("path", "contents"),
    [
        ("own/data.yaml", {"own/data.yaml": "path: ../far\ntrain: images/train\nnames: [cat]"}),
        ("own", {"own/a.json": make_labelme_json(imagePath="../far/images/train/a.jpg")}),
        ("own", {"own/c.json": make_coco_json(["../far/images/train/a.jpg"])}),
    ],
    ids=["yolo", "labelme", "coco"],
)
def test_images_outside_the_data_set_are_noted(tmp_path, path, contents):
    write_tree(tmp_path / "far", YOLO_SET)
    dataset = read_dataset(write_tree(tmp_path, "", contents) / path)
    assert dataset.notes == [f"images read from outside {tmp_path}/own: 1 (first: {tmp_path}/far/images/train/a.jpg)"]


@pytest.mark.parametrize(
    "contents",
    [
        {"data.yaml": "train: [/x/north/images/train, /x/south/images/train]\nnames: [cat]"},
        {"data.yaml": "train: t.txt\nnames: [cat]", "t.txt": "/north/images/train/a.jpg\n/south/images/train/a.jpg"},
    ],
    ids=["directories", "images"],
)
def test_two_foreign_paths_never_mean_one_local_path(tmp_path, contents):
    with pytest.raises(MfcError, match=r"north.* and .*south.* would both mean"):
        read_dataset(write_tree(tmp_path, YOLO_SET, contents))


def test_two_existing_paths_with_one_suffix_are_both_read(tmp_path):
    write_tree(tmp_path / "south", YOLO_SET)
    config = f"train: [{tmp_path}/north/images/train, {tmp_path}/south/images/train]\nnames: [cat]"
    write_tree(tmp_path / "north", YOLO_SET, {"data.yaml": config})
    assert read_cat_images(tmp_path, "north/data.yaml") == "north/images/train/a.jpg south/images/train/a.jpg"


# The path to read, the files, the files with special content, and the start of the note.
SKIPPED_FILES = {
    "not in a coco file": ("c.json", "a.jpg b.jpg", {"c.json": make_coco_json()}, "images skipped because no label"),
    "a preview in a yolo split": (
        ".",
        f"{YOLO_SET} images/train/preview/b.jpg",
        YAML,
        "images skipped because no label",
    ),
    "not in data.yaml": (
        ".",
        f"{YOLO_SET} runs/b.jpg runs/labels/b.txt",
        YAML,
        "labelled images skipped because no list",
    ),
    "not in a voc list": (
        ".",
        "JPEGImages/a.jpg JPEGImages/b.jpg Annotations/a.xml Annotations/b.xml",
        {"ImageSets/Main/train.txt": "a"},
        "labelled images skipped because no list",
    ),
    "no image": ("data.yaml", f"{YOLO_SET} labels/train/b.txt", YAML, "label files skipped because their image is"),
    "a table of numbers": (".", "a.jpg a.xml b.txt", {}, "label files skipped because their image is"),
    "a missing directory": (".", "a.jpg a.txt", {"data.yaml": "train: b\nnames: [cat]"}, "paths in data.yaml that are"),
    "hidden": (".", "a.jpg a.xml .b/c.jpg .b/c.xml .git/d.jpg", {}, "hidden directories and images skipped"),
    "another coco task": (
        ".",
        "a.jpg",
        {"instances_b.json": make_coco_json(), "stuff_b.json": OTHER_COCO},
        "COCO files of other tasks skipped",
    ),
}


@pytest.mark.parametrize(("path", "names", "contents", "expected"), SKIPPED_FILES.values(), ids=SKIPPED_FILES)
def test_a_skipped_file_is_counted_with_its_reason(tmp_path, path, names, contents, expected):
    dataset = read_dataset(write_tree(tmp_path, names, contents) / path)
    (note,) = dataset.notes
    assert [sample.path.name for sample in dataset.samples] == ["a.jpg"]
    assert note.startswith(expected)
    assert ": 1 (first: " in note


@pytest.mark.parametrize("name", ["a.jpg", "a-2.jpg", "drawn/a.jpg"])
def test_a_drawing_is_not_a_training_image(tmp_path, name):
    write_tree(tmp_path, "images/train/a.png labels/train/a.txt", YAML)
    Image.new("RGB", SIZE).save(write_file(tmp_path / "images/train" / name), comment=DRAWING_COMMENT)
    dataset = read_dataset(tmp_path)
    assert join_image_names(dataset, tmp_path) == "images/train/a.png"
    assert dataset.notes[0].startswith("images skipped because `localize --save` drew them: 1")


def test_a_copy_of_a_test_image_outside_the_splits_is_not_trained_on(tmp_path):
    write_tree(tmp_path, "train/a.jpg train/a.xml test/b.jpg test/b.xml all/c.jpg all/c.xml")
    shutil.copytree(tmp_path / "test", tmp_path / "all", dirs_exist_ok=True)
    assert read_cat_images(tmp_path, split="train") == "all/c.jpg train/a.jpg"


def test_the_label_file_of_an_image_named_classes_is_not_a_class_list(tmp_path):
    write_tree(tmp_path, "classes.jpg", {"classes.txt": YOLO_LINE, "obj.names": "cat"})
    assert read_cat_images(tmp_path) == "classes.jpg"


@pytest.mark.parametrize("path", [".", "big.json"])
def test_a_json_file_over_the_limit_is_refused_without_being_read(tmp_path, path):
    with write_file(tmp_path / "big.json", '{"imageData": "", "images": [').open("ab") as file:
        file.truncate(MAX_FILE_BYTES + 1)  # a sparse file
    tracemalloc.start()
    try:
        with pytest.raises(MfcError, match=r"big\.json: larger than the limit of 2 GB"):
            read_dataset(tmp_path / path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10**7


@pytest.mark.parametrize(
    ("path", "split", "expected"),
    [
        ("set", "train", "set, split train"),
        ("set/data.yaml", None, "set, data.yaml, split train"),
        ("voc", None, "voc, all images"),
    ],
)
def test_the_description_names_the_data_without_its_absolute_path(tmp_path, path, split, expected):
    write_tree(tmp_path / "set", YOLO_SET, YAML)
    write_tree(tmp_path / "voc", "a.jpg a.xml")
    assert read_dataset(tmp_path / path, split=split).description == expected
