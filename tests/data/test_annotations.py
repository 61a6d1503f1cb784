"""VOC and COCO files as labelling tools write them."""

import json

import numpy as np
import pytest
from PIL import Image

from mfc_np import MfcError, read_dataset
from mfc_np.data.images import read_photo
from tests.support.helpers import get_shared_path, make_voc_xml
from tests.support.label_files import SIZE, STORED_TRANSPOSES, save_with_orientation

CAT = "cat", (11, 21, 50, 60)
PLAIN_XML = make_voc_xml([CAT], SIZE)
HEAD = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"


def write_voc_sample(tmp_path, xml, image="a.jpg"):
    Image.new("RGB", SIZE).save(tmp_path / image, "JPEG")
    (tmp_path / "a.xml").write_bytes(xml.encode() if isinstance(xml, str) else xml)
    return tmp_path


EQUIVALENT_XML = {
    "clean": PLAIN_XML,
    "floats": make_voc_xml([("cat", ("11.0", " 21.00 ", "5e1", "60"))], SIZE),
    "corners swapped": make_voc_xml([("cat", (50, 60, 11, 21))], SIZE),
    "part": make_voc_xml([(*CAT, HEAD)], SIZE),
    "size 0x0": make_voc_xml([CAT]),
    "no size": PLAIN_XML.replace("size>", "other>"),
    "stale names": make_voc_xml([CAT], SIZE, "<filename>old.jpg</filename><path>C:\\gone\\old.jpg</path>"),
    "spaces": make_voc_xml([(" cat\n", CAT[1])], SIZE),
    "empty difficult": make_voc_xml([(*CAT, "<difficult/>")], SIZE),
    "bom and crlf": "\ufeff" + PLAIN_XML.replace("\n", "\r\n"),
    "utf-16": PLAIN_XML.encode("utf-16"),
    "upper-case tags": PLAIN_XML.replace("bndbox>", "BndBox>").replace("name>", "NAME>"),
    "namespace": PLAIN_XML.replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
}


@pytest.mark.parametrize("xml", EQUIVALENT_XML.values(), ids=EQUIVALENT_XML)
def test_xml_variants_give_the_same_box(tmp_path, xml):
    dataset = read_dataset(write_voc_sample(tmp_path, xml, "a.JPG"))
    (sample,) = dataset.samples
    assert (dataset.classes, sample.boxes.tolist(), sample.difficult.tolist()) == (
        ("cat",),
        [[10, 20, 50, 60]],
        [False],
    )


def test_a_box_is_clipped_to_the_image(tmp_path):
    dataset = read_dataset(write_voc_sample(tmp_path, make_voc_xml([("cat", (0, 0, 120, 90))])))
    assert dataset.samples[0].boxes.tolist() == [[0, 0, 100, 80]]


def test_boxes_without_area_are_dropped_with_a_note(tmp_path):
    dataset = read_dataset(write_voc_sample(tmp_path, make_voc_xml([("cat", (5, 5, 5, 5)), ("cat", (200, 1, 220, 9))])))
    assert dataset.samples[0].boxes.tolist() == []
    assert "no area inside the image: 2" in dataset.notes[0]


def test_spellings_merge_into_the_most_frequent(tmp_path):
    names = ["zebra", "Café cup", "cafe\u0301  CUP", "Café cup", "Apple"]
    dataset = read_dataset(
        write_voc_sample(tmp_path, make_voc_xml([(name, (1, 1, 9, 9 + index)) for index, name in enumerate(names)]))
    )
    assert dataset.classes == ("Apple", "Café cup", "zebra")
    assert dataset.samples[0].labels.tolist() == [2, 1, 1, 1, 0]


def test_an_empty_annotation_is_background(tmp_path):
    dataset = read_dataset(write_voc_sample(tmp_path, make_voc_xml([])))
    assert [sample.boxes.shape for sample in dataset.samples] == [(0, 4)]


def test_an_unlabelled_image_is_skipped_with_a_note(tmp_path):
    Image.new("RGB", SIZE).save(tmp_path / "b.png")
    dataset = read_dataset(write_voc_sample(tmp_path, make_voc_xml([])))
    assert len(dataset.samples) == 1
    assert "b.png" in dataset.notes[0]


def test_the_filename_element_finds_an_image_that_is_named_differently(tmp_path):
    dataset = read_dataset(
        write_voc_sample(tmp_path, make_voc_xml([CAT], SIZE, "<filename>x\\IMG.jpg</filename>"), "img.jpg")
    )
    assert dataset.samples[0].path.name == "img.jpg"


@pytest.mark.parametrize("lines", ["a\n", "a -1\r\n", "\ufeffa  1\n\n", "a\na\n", "JPEGImages/a.jpg"])
def test_a_list_names_its_images_in_any_notation(tmp_path, lines):
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("RGB", SIZE).save(tmp_path / "JPEGImages/a.jpg")
    (tmp_path / "Annotations/a.xml").write_text(PLAIN_XML)
    (tmp_path / "ImageSets/Main/cat_val.txt").write_bytes(lines.encode())
    assert [sample.image_id for sample in read_dataset(tmp_path / "ImageSets/Main/cat_val.txt").samples] == ["a"]


@pytest.mark.parametrize(
    ("orientation", "frame"), [(o, "upright") for o in STORED_TRANSPOSES] + [(o, "stored") for o in (5, 6, 7, 8)]
)
def test_boxes_cover_the_object_in_the_frame_of_the_declared_size(tmp_path, orientation, frame):
    image = Image.new("RGB", SIZE)
    image.paste("white", (10, 20, 40, 35))
    save_with_orientation(image, tmp_path / "a.png", orientation)
    labelled = image if frame == "upright" else image.transpose(STORED_TRANSPOSES[orientation])
    x0, y0, x1, y1 = labelled.getbbox()
    (tmp_path / "a.xml").write_text(make_voc_xml([("cat", (x0 + 1, y0 + 1, x1, y1))], labelled.size))
    (sample,) = read_dataset(tmp_path).samples
    assert tuple(sample.boxes[0]) == read_photo(sample.path).pixels.getbbox()


def test_one_error_names_every_invalid_file(tmp_path):
    files = {
        "cut": PLAIN_XML[:50],
        "word": make_voc_xml([("cat", ("x", 1, 2, 3))]),
        "resized": make_voc_xml([CAT], (50, 40)),
        "broken": PLAIN_XML,
    }
    for name, xml in files.items():
        (tmp_path / f"{name}.xml").write_text(xml)
        Image.new("RGB", SIZE).save(tmp_path / f"{name}.jpg")
    (tmp_path / "lost.xml").write_text(PLAIN_XML)
    (tmp_path / "broken.jpg").write_bytes((tmp_path / "broken.jpg").read_bytes()[:-30])
    with pytest.raises(MfcError) as raised:
        read_dataset(tmp_path)
    for expected in (
        "cut.xml: malformed",
        "word.xml: <xmin>",
        "resized.xml: the labels are for 50 x 40",
        "lost.xml: its image is missing",
        "broken.jpg: ",
    ):
        assert expected in str(raised.value)


def write_coco_sample(tmp_path, **changes):
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", SIZE).save(tmp_path / name)
    content = {
        "images": [
            {"id": "x1", "file_name": "a.jpg", "width": 100, "height": 80},
            {"id": 7, "file_name": "old\\B.JPG"},
        ],
        "categories": [{"id": 90, "name": "cat"}, {"id": "3", "name": "Dog"}],
        "annotations": [
            {"id": 1, "image_id": "x1", "category_id": 3, "bbox": [10, 20, 40.5, 40]},
            {"id": 2, "image_id": "x1", "category_id": "90", "bbox": [0, 0, 50, 50], "iscrowd": 1},
            {"id": 3, "image_id": "x1", "category_id": 90, "bbox": [5, 5, 0, 9], "iscrowd": 0},
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(content | changes), "utf-8-sig")
    return tmp_path / "labels.json"


def test_coco_fields_are_read_with_mixed_id_types(tmp_path):
    dataset = read_dataset(write_coco_sample(tmp_path))
    first, second = dataset.samples
    assert (dataset.classes, dataset.category_ids) == (("cat", "Dog"), {"cat": 90, "dog": "3"})
    assert (first.image_id, second.image_id, len(second.boxes)) == ("x1", 7, 0)
    assert first.boxes.tolist() == [[10, 20, 50.5, 60], [0, 0, 50, 50]]
    assert (first.labels.tolist(), first.crowd.tolist(), first.difficult.tolist()) == (
        [1, 0],
        [False, True],
        [False, True],
    )
    assert "no area inside the image: 1" in dataset.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"annotations": [{"id": 5, "image_id": 7, "category_id": 4, "bbox": [0, 0, 1, 1]}]},
            "annotation 5: category 4",
        ),
        ({"annotations": [{"id": 5, "image_id": 8, "category_id": 3, "bbox": [0, 0, 1, 1]}]}, "annotation 5: image 8"),
        ({"annotations": [{"id": 5, "image_id": 7, "category_id": 3}]}, "annotation 5: it has no 'bbox'"),
        ({"images": [{"id": "x1", "file_name": "gone.jpg"}]}, "gone.jpg is missing"),
        ({"categories": [{"id": 3, "name": None}]}, "a class has no name"),
        ({"categories": None}, "not a COCO instances file"),
    ],
)
def test_invalid_coco_is_refused(tmp_path, changes, message):
    with pytest.raises(MfcError, match=rf"labels\.json: .*{message}"):
        read_dataset(write_coco_sample(tmp_path, **changes))


@pytest.mark.parametrize("name", ["missing.txt", "missing", "."])
def test_a_path_without_labels_is_an_error(tmp_path, name):
    with pytest.raises(MfcError, match=tmp_path.name):
        read_dataset(tmp_path / name)


def test_real_files_of_two_formats_share_their_classes():
    voc, coco = (
        get_shared_path("data/voc-sample/ImageSets/Main/val.txt"),
        get_shared_path("data/coco-sample/annotations/instances_val2017.json"),
    )
    dataset = read_dataset(voc, coco)
    assert len(dataset.samples) == 160 + 50
    assert len(dataset.classes) == 80  # although VOC's aeroplane, motorbike, sofa and tvmonitor have other names
    assert np.concatenate([sample.crowd for sample in dataset.samples]).any()
