"""Directories as tools export them: which images are read, and which split each belongs to."""

import os
import re
import shutil

import pytest

from mfc_np import MfcError, read_dataset
from mfc_np.data import dataset as dataset_module
from mfc_np.data.files import list_visible_files
from mfc_np.data.splits import read_evaluation_split, read_training_splits
from tests.support.helpers import draw_scenes, make_voc_xml
from tests.support.label_files import (
    join_image_names,
    make_coco_json,
    make_labelme_json,
    read_cat_images,
    write_file,
    write_tree,
)

NAMES = "names: [cat]\n"
CLASSES = {"classes.txt": "cat\n"}
VOC_ROOT = " ".join(f"JPEGImages/{n}.jpg Annotations/{n}.xml" for n in "abc")
YOLO_ROOT = " ".join(f"images/{s}/a.jpg labels/{s}/a.txt" for s in ("train", "val"))
ROBOFLOW_ROOT = " ".join(f"{s}/images/a.jpg {s}/labels/a.txt" for s in ("train", "valid"))


def make_lists(**splits):
    return {f"ImageSets/Main/{name}.txt": text for name, text in splits.items()}


def make_xml_naming(filename):
    return make_voc_xml([("cat", (11, 21, 50, 60))], extra=f"<filename>{filename}</filename>")


# The files, the files with special content, the training images and the validation images.
WITH_SPLITS = {
    "voc directories": ("Train/a.jpg Train/a.xml valid/a.jpg valid/a.xml", {}, "Train/a.jpg", "valid/a.jpg"),
    "voc directories by file type": (
        "images/train/a.jpg annotations/train/a.xml images/val/a.jpg annotations/val/a.xml",
        {},
        "images/train/a.jpg",
        "images/val/a.jpg",
    ),
    "voc directories with two words": (
        "train_images/a.jpg train_labels/a.xml val_images/a.jpg val_labels/a.xml",
        {},
        "train_images/a.jpg",
        "val_images/a.jpg",
    ),
    "a wrapper named like a split, and the class train": (
        "my_test/train/bus/a.jpg my_test/train/bus/a.xml my_test/val/train/a.jpg my_test/val/train/a.xml",
        {},
        "my_test/train/bus/a.jpg",
        "my_test/val/train/a.jpg",
    ),
    "only validation is named": ("a.jpg a.xml val/a.jpg val/a.xml", {}, "a.jpg", "val/a.jpg"),
    "names with a common prefix": (
        "cats_train/a.jpg cats_train/a.xml cats_val/a.jpg cats_val/a.xml more/b.jpg more/b.xml",
        {},
        "cats_train/a.jpg more/b.jpg",
        "cats_val/a.jpg",
    ),
    "a format for each split": ("train/a.jpg train/a.xml val/a.jpg val/a.json", {}, "train/a.jpg", "val/a.jpg"),
    "a split that data.yaml lacks": (
        YOLO_ROOT,
        {"data.yaml": NAMES + "train: images/train\nval: []"},
        "images/train/a.jpg",
        "images/val/a.jpg",
    ),
    "voc lists": (
        VOC_ROOT,
        make_lists(train="a", val="b", trainval="a\nb", test="c", train_val="b 1", train_test="c -1"),
        "JPEGImages/a.jpg",
        "JPEGImages/b.jpg",
    ),
    "trainval without train": (VOC_ROOT, make_lists(trainval="a\nb", val="b"), "JPEGImages/a.jpg", "JPEGImages/b.jpg"),
    "only per-class lists": (
        VOC_ROOT,
        make_lists(cat_train="a.jpg 1", cat_val="b.jpg 1"),
        "JPEGImages/a.jpg",
        "JPEGImages/b.jpg",
    ),
    "a list of everything": (
        VOC_ROOT,
        make_lists(all="a\nb\nc", Validation="b", Test="c"),
        "JPEGImages/a.jpg",
        "JPEGImages/b.jpg",
    ),
    "lists with subdirectories": (
        "JPEGImages/x/a.jpg JPEGImages/y/a.jpg Annotations/x/a.xml Annotations/y/a.xml",
        make_lists(train="x/a", val="y\\a"),
        "JPEGImages/x/a.jpg",
        "JPEGImages/y/a.jpg",
    ),
    "official coco": (
        "train2017/a.jpg val2017/a.jpg",
        {
            f"annotations/{task}_{s}2017.json": make_coco_json()
            for task in ("instances", "stuff")
            for s in ("train", "val")
        },
        "train2017/a.jpg",
        "val2017/a.jpg",
    ),
    "roboflow coco": (
        "train/a.jpg valid/a.jpg",
        {"train/_annotations.coco.json": make_coco_json(), "valid/_annotations.coco.json": make_coco_json()},
        "train/a.jpg",
        "valid/a.jpg",
    ),
    "cvat coco": (
        "images/Train/a.jpg images/Validation/a.jpg",
        {
            "annotations/instances_Train.json": make_coco_json(),
            "annotations/instances_Validation.json": make_coco_json(),
        },
        "images/Train/a.jpg",
        "images/Validation/a.jpg",
    ),
    "coco files named otherwise than their directories": (
        "train_images/a.jpg valid_images/a.jpg",
        {"train_labels.json": make_coco_json(), "val_labels.json": make_coco_json()},
        "train_images/a.jpg",
        "valid_images/a.jpg",
    ),
    "coco converted from unsplit voc": (
        "images/a.jpg images/a.xml images/b.jpg images/b.xml",
        {"train.json": make_coco_json(["a.jpg"]), "val.json": make_coco_json(["b.jpg"])},
        "images/a.jpg",
        "images/b.jpg",
    ),
    "roboflow yolo": (
        ROBOFLOW_ROOT,
        {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
        "train/images/a.jpg",
        "valid/images/a.jpg",
    ),
    "yolo paths of another computer": (
        ROBOFLOW_ROOT,
        {"data.yaml": NAMES + "train: /content/set/train/images\nval: C:\\set\\valid\\images"},
        "train/images/a.jpg",
        "valid/images/a.jpg",
    ),
    "ultralytics": (
        YOLO_ROOT,
        {"cats.yaml": "path: ../datasets/cats\ntrain: [images/train]\nval: images/val\ntest:\nnames:\n  0: cat"},
        "images/train/a.jpg",
        "images/val/a.jpg",
    ),
    "cvat ultralytics": (
        YOLO_ROOT,
        {
            "data.yaml": NAMES + "path: .\nTrain: Train.txt\nValidation: Validation.txt",
            "Train.txt": "data/images/train/a.jpg",
            "Validation.txt": "./images/val/a.jpg",
        },
        "images/train/a.jpg",
        "images/val/a.jpg",
    ),
    "darknet": (
        "obj/a.jpg obj/a.txt obj/b.jpg obj/b.txt",
        {"obj.names": "cat", "train.txt": "data/obj/a.jpg", "valid.txt": "data/obj/b.jpg"},
        "obj/a.jpg",
        "obj/b.jpg",
    ),
    "yolo directories": (YOLO_ROOT, CLASSES, "images/train/a.jpg", "images/val/a.jpg"),
    "labelme directories": ("train/a.jpg train/a.json val/a.jpg val/a.json", {}, "train/a.jpg", "val/a.jpg"),
}
for_each_split_layout = pytest.mark.parametrize(
    ("names", "contents", "train", "val"), WITH_SPLITS.values(), ids=WITH_SPLITS
)


@for_each_split_layout
def test_splits_are_never_mixed(tmp_path, names, contents, train, val):
    write_tree(tmp_path, names, contents)
    assert (read_cat_images(tmp_path, split="train"), read_cat_images(tmp_path, split="val")) == (train, val)


@for_each_split_layout
def test_read_dataset_does_not_choose_a_split(tmp_path, names, contents, train, val):
    with pytest.raises(MfcError, match=r"(?i)has the splits .*train.*--split"):
        read_dataset(write_tree(tmp_path, names, contents))


@for_each_split_layout
def test_training_chooses_the_training_and_validation_splits(tmp_path, names, contents, train, val):
    training, validation, messages = read_training_splits([write_tree(tmp_path, names, contents)])
    assert (join_image_names(training, tmp_path), join_image_names(validation, tmp_path)) == (train, val)
    assert re.search("training on the split .*, and validating on the split", messages[0])


@for_each_split_layout
def test_evaluation_chooses_the_validation_split(tmp_path, names, contents, train, val):
    dataset, _ = read_evaluation_split([write_tree(tmp_path, names, contents)])
    assert join_image_names(dataset, tmp_path) == val


WITHOUT_SPLITS = {
    "same names in sibling directories": ("x/a.jpg x/a.xml y/a.jpg y/a.xml", {}, "x/a.jpg y/a.jpg"),
    "sibling sets": ("x/img/a.jpg x/ann/a.xml y/img/a.jpg y/ann/a.xml", {}, "x/img/a.jpg y/img/a.jpg"),
    "previews": ("images/a.jpg xml/a.xml previews/a.jpg small/a.jpg", {}, "images/a.jpg"),
    "masks": (
        "JPEGImages/a.jpg Annotations/a.xml SegmentationClass/a.png",
        make_lists(default="a"),
        "JPEGImages/a.jpg",
    ),
    "directories in another language": (
        "Fotos/a.jpg Fotos/b.jpg Marken/a.xml Marken/b.xml",
        {},
        "Fotos/a.jpg Fotos/b.jpg",
    ),
    "flat labels, sorted images": (
        "cover.jpg Annotations/a.xml Annotations/b.xml images/x/a.jpg images/y/b.jpg",
        {},
        "images/x/a.jpg images/y/b.jpg",
    ),
    "the class train": ("bus/a.jpg bus/a.xml train/a.jpg train/a.xml", {}, "bus/a.jpg train/a.jpg"),
    "the class test_tube": (
        "flask/a.jpg flask/a.xml test_tube/a.jpg test_tube/a.xml",
        {},
        "flask/a.jpg test_tube/a.jpg",
    ),
    "the class masks": (
        "images/masks/a.jpg labels/masks/a.txt",
        {"data.yaml": NAMES + "train: images"},
        "images/masks/a.jpg",
    ),
    "one split": ("train/a.jpg train/a.xml", {}, "train/a.jpg"),
    "other xml and json": ("a.jpg a.xml", {"notes.xml": "<notes/>", "a.json": '{"title": 1}'}, "a.jpg"),
    "labelme with a path": (
        "scans/p.jpg",
        {"drawn/a.json": make_labelme_json(imagePath="..\\scans\\p.jpg")},
        "scans/p.jpg",
    ),
    "labelimg yolo": ("a.jpg a.txt unlabelled.jpg", CLASSES | {"README.txt": "Cats"}, "a.jpg"),
    "label studio yolo": ("images/a.jpg labels/a.txt", CLASSES | {"notes.json": '{"categories": []}'}, "images/a.jpg"),
    "yolo whose val is its train": (
        "images/a.jpg labels/a.txt",
        {"data.yaml": NAMES + "train: images\nval: images"},
        "images/a.jpg",
    ),
    "coco with the server's paths": (
        "images/a.jpg",
        {"result.json": make_coco_json(["../../media/upload/3/a.jpg"])},
        "images/a.jpg",
    ),
    "coco with sorted images": (
        "images/x/a.jpg images/y/b.jpg",
        {"all.json": make_coco_json(["a.jpg", "b.jpg"])},
        "images/x/a.jpg images/y/b.jpg",
    ),
    "coco with foreign paths and a repeated directory name": (
        "x/a.jpg x/x/a.jpg",
        {"x/c.json": make_coco_json(["/old/x/a.jpg", "/old/x/x/a.jpg"])},
        "x/a.jpg x/x/a.jpg",
    ),
    "coco batches": (
        "x/a.jpg y/a.jpg",
        {"x/c.json": make_coco_json(), "y/c.json": make_coco_json()},
        "x/a.jpg y/a.jpg",
    ),
}


@pytest.mark.parametrize(("names", "contents", "images"), WITHOUT_SPLITS.values(), ids=WITHOUT_SPLITS)
def test_plain_layouts_are_read_whole(tmp_path, names, contents, images):
    assert read_cat_images(write_tree(tmp_path, names, contents)) == images


MISSING_IMAGES = {
    "a labelled image of the same name": ("x/a.xml y/a.jpg y/a.xml", {}),
    "an unlabelled image of the same name": ("x/a.xml x/b.xml x/b.jpg y/a.jpg", {}),
    "nothing else": ("x/a.xml y/a.jpg", {}),
    "another day": ("day1/a.xml day1/b.xml day2/a.jpg day2/b.jpg", {}),
    "another set": ("x/Annotations/a.xml x/Annotations/b.xml y/JPEGImages/a.jpg y/JPEGImages/b.jpg", {}),
    "another subdirectory": ("Annotations/x/a.xml JPEGImages/y/a.jpg", {}),
    "a preview": ("a.xml b.xml b.jpg small/a.jpg", {}),
    "a mask": ("Annotations/a.xml SegmentationClass/a.png", {}),
    "a copied file": ("b.jpg b.xml", {"a.xml": make_xml_naming("b.jpg")}),
    "another declared directory": ("images/y/a.jpg", {"Annotations/a.xml": make_xml_naming("x/a.jpg")}),
    "labelme": ("x/a.json y/a.jpg y/a.json", {}),
    "yolo": ("labels/x/a.txt images/y/a.jpg labels/y/a.txt", CLASSES),
    "coco, a listed image of the same name": ("y/a.jpg", {"c.json": make_coco_json(["x/a.jpg", "y/a.jpg"])}),
    "coco, flattened": ("a.jpg", {"c.json": make_coco_json(["x/a.jpg", "y/a.jpg"])}),
    "coco, its directory exists": ("a.jpg x/b.jpg", {"c.json": make_coco_json(["x/a.jpg"])}),
    "coco, another split": ("images/train/a.jpg", {"annotations/val.json": make_coco_json()}),
    "coco, the directory above": ("a.jpg x/b.jpg", {"x/c.json": make_coco_json(["a.jpg", "b.jpg"])}),
    "coco, a sibling directory": ("y/a.jpg", {"x/c.json": make_coco_json()}),
    "coco, a preview": ("images/b.jpg images/small/a.jpg", {"c.json": make_coco_json(["a.jpg", "b.jpg"])}),
}


@pytest.mark.parametrize(("names", "contents"), MISSING_IMAGES.values(), ids=MISSING_IMAGES)
def test_labels_never_apply_to_another_image(tmp_path, names, contents):
    with pytest.raises(MfcError, match=r"a\.\w+(: its image)? is missing"):
        read_dataset(write_tree(tmp_path, names, contents))


def test_two_matching_image_directories_are_an_error(tmp_path):
    with pytest.raises(MfcError, match=r"a\.xml: it could belong to .*photos/a\.jpg or to .*photos/png/a\.png"):
        read_dataset(write_tree(tmp_path, "xml/a.xml photos/a.jpg photos/png/a.png"))


def test_the_standard_image_directory_of_a_format_is_preferred(tmp_path):
    assert (
        read_cat_images(write_tree(tmp_path, "Annotations/a.xml JPEGImages/a.jpg images/a.jpg")) == "JPEGImages/a.jpg"
    )


def test_roboflows_paths_mean_its_own_directory_even_if_another_set_lies_above(tmp_path):
    write_tree(tmp_path, ROBOFLOW_ROOT)
    write_tree(tmp_path / "set", ROBOFLOW_ROOT, {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images"})
    assert read_cat_images(tmp_path, "set/data.yaml", split="train") == "set/train/images/a.jpg"
    assert read_cat_images(tmp_path, "set/valid") == "set/valid/images/a.jpg"


def test_a_relative_path_is_read_like_an_absolute_one(tmp_path, monkeypatch):
    for name in ("roboflow yolo", "official coco", "voc lists", "yolo directories"):
        names, contents, train, _ = WITH_SPLITS[name]
        monkeypatch.chdir(write_tree(tmp_path / name, names, contents))
        assert join_image_names(read_dataset(".", split="train"), tmp_path / name) == train


@pytest.fixture
def linked_root(tmp_path):
    write_tree(tmp_path, "set/x/a.jpg set/x/a.xml away/b.jpg away/b.xml other/c.jpg other/c.xml")
    links = {"set/y": "../away", "set/a": "x", "set/x/loop": "..", "set/up": "..", "away/back": "../set"}
    for link, target in (links | {"set/gone": "nowhere", "set/self": "self"}).items():
        (tmp_path / link).symlink_to(target)
    return tmp_path / "set"


def test_a_linked_directory_is_listed_once(linked_root):
    actual = [
        path.relative_to(linked_root).as_posix() for path in list_visible_files(linked_root) if path.suffix == ".jpg"
    ]
    assert actual == ["x/a.jpg", "y/b.jpg"]


def test_an_unreadable_directory_is_collected_as_an_error(tmp_path, monkeypatch):
    write_tree(tmp_path, "a.jpg locked/b.jpg")
    scan_directory, errors = os.scandir, []

    def scan_unless_locked(path):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_locked)
        actual = list_visible_files(tmp_path, errors)
    assert (actual, list(map(str, errors))) == ([tmp_path / "a.jpg"], [f"{tmp_path}/locked: Permission denied"])


def test_a_linked_image_is_read_once(linked_root):
    assert [sample.path.name for sample in read_dataset(linked_root).samples] == ["a.jpg", "b.jpg"]


def test_broken_links_are_counted(linked_root):
    assert "broken links skipped: 2" in read_dataset(linked_root).notes[0]


def test_splits_may_link_to_one_directory_of_images(tmp_path):
    write_tree(tmp_path, "pool/a.jpg pool/b.jpg set/train/labels/a.xml set/val/labels/b.xml")
    for split in ("train", "val"):
        (tmp_path / "set" / split / "images").symlink_to(tmp_path / "pool")
    assert read_cat_images(tmp_path, "set", split="val") == "set/val/images/b.jpg"


def test_the_error_for_a_directory_without_labels_lists_its_files(tmp_path):
    with pytest.raises(MfcError, match=r"holds 2 images, boxes\.csv; expected .*YOLO"):
        read_dataset(write_tree(tmp_path, "a.jpg b.jpg", {"boxes.csv": "a,1,2,3,4"}))


def test_images_paired_by_name_alone_are_counted(tmp_path):
    dataset = read_dataset(write_tree(tmp_path, "Fotos/a.jpg Fotos/b.jpg Marken/a.xml Marken/b.xml"))
    assert re.match("images paired by name alone .*: 2", dataset.notes[0])


@pytest.fixture
def two_sets(tmp_path):
    write_tree(tmp_path / "set", VOC_ROOT, make_lists(train="a", val="b", test="c", mine="a\nc"))
    write_tree(tmp_path / "plain", "d.jpg d.xml")
    return tmp_path


def join_stems(dataset):
    return dataset and "".join(sample.path.stem for sample in dataset.samples)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("set plain", {}, ["ad", "b"]),
        ("plain", {}, ["d", None]),
        ("set", {"validate": False}, ["a", None]),
        ("set", {"split": "trainval"}, ["ab", None]),
        ("set", {"split": "train+val"}, ["ab", None]),
        ("set", {"split": "mine"}, ["ac", "b"]),
    ],
)
def test_training_reads_the_selected_splits(two_sets, names, options, expected):
    *datasets, _ = read_training_splits([two_sets / name for name in names.split()], **options)
    assert list(map(join_stems, datasets)) == expected


def test_a_path_without_splits_is_read_whole_beside_a_split(two_sets):
    assert join_stems(read_evaluation_split([two_sets / "set", two_sets / "plain"], "test")[0]) == "cd"


@pytest.mark.parametrize(
    ("name", "message"),
    [("set", "no split 'tset'; its splits are mine, test, train, val"), ("plain", "it has no splits")],
)
def test_an_unknown_split_is_refused(two_sets, name, message):
    with pytest.raises(MfcError, match=message):
        read_dataset(two_sets / name, split="tset")


def test_training_says_that_it_does_not_use_the_test_split(two_sets):
    assert read_training_splits([two_sets / "set"])[2][0].endswith("; not using the split test")


def test_a_validation_split_without_objects_is_counted(tmp_path):
    write_tree(tmp_path, "train/a.jpg train/a.xml val/b.jpg", {"val/b.xml": make_voc_xml([])})
    _, validation_set, messages = read_training_splits([tmp_path])
    assert validation_set is None
    assert "no objects to evaluate: 1" in messages[-1]


@pytest.fixture
def train_and_test(tmp_path):
    return write_tree(tmp_path, "train/a.jpg train/a.xml test/b.jpg test/b.xml")


def test_training_does_not_validate_on_the_test_split(train_and_test):
    assert read_training_splits([train_and_test])[1] is None


def test_evaluation_uses_the_test_split_if_there_is_no_validation_split(train_and_test):
    dataset, messages = read_evaluation_split([train_and_test])
    assert join_stems(dataset) == "b"
    assert messages == [f"{train_and_test}: evaluating on the split test"]


def test_training_refuses_a_test_split_alone(train_and_test):
    shutil.rmtree(train_and_test / "train")
    with pytest.raises(MfcError, match="no training split, only test"):
        read_training_splits([train_and_test])


def test_the_validation_set_has_the_classes_of_the_training_set(tmp_path):
    write_tree(tmp_path, "train/a.jpg train/a.xml val/a.jpg", {"val/a.xml": make_voc_xml([("ant", (1, 1, 9, 9))])})
    training, validation, _ = read_training_splits([tmp_path])
    assert training.classes == validation.classes == ("ant", "cat")
    assert (training.samples[0].labels.tolist(), validation.samples[0].labels.tolist()) == ([1], [0])


def test_a_damaged_split_does_not_stop_another(tmp_path):
    write_file(write_tree(tmp_path, "train/a.jpg train/a.xml test/a.jpg") / "test/a.xml", "<annotation><ob")
    assert read_cat_images(tmp_path, split="train") == "train/a.jpg"


def test_a_subset_decodes_only_its_own_images(tmp_path, monkeypatch):
    directory = draw_scenes(tmp_path / "scenes", 9)
    expected = [sample.path for sample in read_dataset(directory).subset(3).samples]
    decoded, read_photo = [], dataset_module.read_photo
    monkeypatch.setattr(
        dataset_module, "read_photo", lambda path, min_decode_size: decoded.append(path) or read_photo(path)
    )
    assert [sample.path for sample in read_dataset(directory, subset=3).samples] == expected
    assert sorted(decoded) == sorted(expected)


@pytest.mark.parametrize("count", [0, -1, 1.5, True])
def test_subset_refuses_a_count_that_is_not_a_positive_integer(tmp_path, count):
    dataset = read_dataset(write_tree(tmp_path, "a.jpg a.xml"))
    with pytest.raises(MfcError, match="subset must be an integer"):
        dataset.subset(count)


@pytest.mark.parametrize("content", ["", '{"annotations": [{"category_id": 1, "bb'])
def test_a_damaged_coco_split_is_an_error(tmp_path, content):
    write_tree(tmp_path, "images/a.jpg", {"train.json": make_coco_json(), "val.json": content})
    with pytest.raises(MfcError, match=r"val\.json: malformed"):
        read_training_splits([tmp_path])


def test_an_empty_yolo_split_is_not_a_split(tmp_path):
    write_tree(tmp_path, "train/images/a.jpg train/labels/a.txt", {"data.yaml": NAMES + "train: train\nval: valid"})
    (tmp_path / "valid").mkdir()
    assert read_training_splits([tmp_path])[1] is None
