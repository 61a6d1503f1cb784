"""The readers' invariant, on generated directory trees in all four formats."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mfc_np import MfcError, read_dataset
from mfc_np.data.sources import open_sources
from tests.support.helpers import make_voc_xml
from tests.support.label_files import SIZE, make_coco_json, make_labelme_json, write_file, write_image

FORMATS = ["voc", "coco", "yolo", "labelme"]
DIRECTORY_NAMES = ["masks", "preview", "test_tube", "toy_train", "day1", "day2", "a b", "猫"]


@dataclass(frozen=True)
class Batch:
    """One tool's export. Each of `images` is its split directory, subdirectory, stem, and whether it is labelled."""

    format: str
    has_label_directory: bool
    has_yaml: bool
    images: list


images = st.tuples(
    st.sampled_from(["", "train", "val", "test"]),
    st.sampled_from(["", *DIRECTORY_NAMES[:3]]),
    st.sampled_from(["a", "b", "c.1"]),
    st.sampled_from([True, True, False]),
)
batches = st.builds(
    Batch,
    st.sampled_from(FORMATS),
    st.booleans(),
    st.booleans(),
    st.lists(images, min_size=1, max_size=5, unique_by=lambda image: image[:3]).filter(lambda images: images[0][3]),
)
trees = st.dictionaries(st.sampled_from(DIRECTORY_NAMES), batches, min_size=1, max_size=3)


def write_label(format, path_without_suffix, image_path, x):
    """Write a label file with a cat at (x, 20, x + 10, 60), which declares its image's absolute path."""
    suffix, content = {
        "voc": (".xml", make_voc_xml([("cat", (x + 1, 21, x + 10, 60))], SIZE, f"<filename>{image_path}</filename>")),
        "yolo": (".txt", f"0 {(x + 5) / 100} 0.5 0.1 0.5"),
        "labelme": (".json", make_labelme_json([{"points": [[x, 20], [x + 10, 60]]}], imagePath=str(image_path))),
        "coco": (".coco.json", make_coco_json([str(image_path)], [{"bbox": [x, 20, 10, 40]}])),
    }[format]
    return write_file(Path(f"{path_without_suffix}{suffix}"), content)


def write_batch(directory, batch, first_x):
    """Return the label file and the box's x for each labelled image, and None for each other image."""
    written = {}
    coco_objects = {}
    for x, (split, subdirectory, stem, is_labelled) in enumerate(batch.images, first_x):
        image_name, label_name = ("images", "labels") if batch.has_label_directory else ("", "")
        image_path = write_image(directory / split / image_name / subdirectory / f"{stem}.jpg")
        written[image_path] = None
        if is_labelled and batch.format == "coco":
            label_path = directory / split / label_name / "boxes.json"
            coco_objects.setdefault(label_path, {})[str(image_path)] = x
            written[image_path] = label_path, x
        elif is_labelled:
            label_path = write_label(batch.format, directory / split / label_name / subdirectory / stem, image_path, x)
            written[image_path] = label_path, x
    for path, xs in coco_objects.items():
        objects = [{"image_id": index, "bbox": [x, 20, 10, 40]} for index, x in enumerate(xs.values())]
        write_file(path, make_coco_json(list(xs), objects))
    if batch.format == "yolo":
        splits = {image[0] for image in batch.images if image[3]}
        if batch.has_yaml and "" not in splits:
            lines = [f"path: {directory}", "names: [cat]", *(f"{split}: {split}" for split in sorted(splits))]
            write_file(directory / "data.yaml", "\n".join(lines))
        else:
            write_file(directory / "classes.txt", "cat")
    return written


def write_batches(root, tree):
    written = {}
    for index, (name, batch) in enumerate(tree.items()):
        written |= write_batch(root / name, batch, 10 * index)
    return written


def read_all_splits(root):
    return read_dataset(root, split="+".join(open_sources([root], None)[0].splits) or None)


def get_box_positions(dataset):
    return {sample.path: round(sample.boxes[0, 0]) for sample in dataset.samples if len(sample.boxes)}


@given(trees)
def test_every_labelled_image_is_read_with_its_own_labels(tree):
    with TemporaryDirectory() as directory:
        expected = {path: label[1] for path, label in write_batches(Path(directory), tree).items() if label}
        actual = get_box_positions(read_all_splits(directory))
    assert actual == expected


@given(trees)
def test_every_image_that_is_not_read_is_counted_in_a_note(tree):
    with TemporaryDirectory() as directory:
        written = write_batches(Path(directory), tree)
        dataset = read_all_splits(directory)
    actual = sum(int(match[1]) for note in dataset.notes if (match := re.match(r"images skipped .*?: (\d+)", note)))
    assert actual == len(written) - len(dataset.samples)


@given(trees, st.sampled_from(FORMATS), st.data())
def test_two_label_files_that_disagree_are_both_named(tree, format, data):
    with TemporaryDirectory() as directory:
        labels = {path: label[0] for path, label in write_batches(Path(directory), tree).items() if label}
        image_path = data.draw(st.sampled_from(list(labels)))
        second_path = write_label(format, image_path.with_suffix(""), image_path, 70)
        assume(second_path != labels[image_path])
        if format == "yolo":
            write_file(image_path.with_name("classes.txt"), "cat")
        with pytest.raises(MfcError) as raised:
            read_all_splits(directory)
    assert str(labels[image_path]) in str(raised.value)
    assert str(second_path) in str(raised.value)


@given(trees)
def test_a_copy_that_declares_the_paths_of_its_original_gives_its_own_files(tree):
    with TemporaryDirectory() as directory:
        original, copy = Path(directory, "original"), Path(directory, "copy")
        written = write_batches(original, tree)
        shutil.copytree(original, copy)
        actual = get_box_positions(read_all_splits(copy))
    assert actual == {copy / path.relative_to(original): label[1] for path, label in written.items() if label}


def count_calls(function):
    """Count Python and C function calls, which unlike a time does not depend on the machine."""
    counts = [0]

    def count_event(*_):
        counts[0] += 1

    previous = sys.getprofile()
    sys.setprofile(count_event)
    try:
        function()
    finally:
        sys.setprofile(previous)
    return counts[0]


def repeat_lines(line):
    return lambda count: "\n".join(line.format(index) for index in range(count))


VOC_XML = make_voc_xml([("cat", (11, 21, 50, 60))])
YOLO_ROW = "0 0.5 0.5 0.2 0.2"
# The files for each index, and the files that depend on the count. Images are empty, because they are not decoded.
SCALING_LAYOUTS = {
    "yolo": ({"case{}/a.jpg": "", "case{}/a.txt": YOLO_ROW}, {"classes.txt": lambda _: "cat"}),
    "yolo, a class list each": ({"case{}/a.jpg": "", "case{}/a.txt": YOLO_ROW, "case{}/classes.txt": "cat"}, {}),
    "yolo, listed": (
        {"images/case{}/a.jpg": "", "labels/case{}/a.txt": YOLO_ROW},
        {"data.yaml": lambda _: "train: t.txt\nnames: [cat]", "t.txt": repeat_lines("/old/images/case{}/a.jpg")},
    ),
    "voc, listed": (
        {"JPEGImages/case{}/a.jpg": "", "Annotations/case{}/a.xml": VOC_XML},
        {"ImageSets/Main/train.txt": repeat_lines("case{}/a")},
    ),
    "voc, a list each": (
        {"case{}/JPEGImages/a.jpg": "", "case{}/Annotations/a.xml": VOC_XML, "case{}/ImageSets/Main/train.txt": "a"},
        {},
    ),
    "voc, unusual names": ({"case{}/a.jpg": "", "case{}/outputs/a.xml": VOC_XML}, {}),
    "voc, images missing": ({"other{}/a.jpg": "", "case{}/a.xml": VOC_XML}, {}),
    "coco": ({"case{}/a.jpg": "", "case{}/c.json": make_coco_json()}, {}),
    "coco, one directory": ({"images/case{}/a.jpg": "", "annotations/case{}.json": make_coco_json()}, {}),
    "labelme": ({"images/case{}/a.jpg": "", "json/case{}/a.json": make_labelme_json()}, {}),
}


@pytest.mark.parametrize(("repeated_files", "shared_files"), SCALING_LAYOUTS.values(), ids=SCALING_LAYOUTS)
def test_work_is_linear_in_the_number_of_directories(tmp_path, repeated_files, shared_files):
    def count_reading_calls(directory_count):
        root = tmp_path / str(directory_count)
        for index in range(directory_count):
            for name, content in repeated_files.items():
                write_file(root / name.format(index), content)
        for name, create_content in shared_files.items():
            write_file(root / name, create_content(directory_count))
        return count_calls(lambda: [source.read_splits(source.splits) for source in open_sources([root], None)])

    count_reading_calls(2)  # imports the parsers
    assert count_reading_calls(100) < 11 * count_reading_calls(10)
