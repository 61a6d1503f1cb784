"""What each labelling tool means by the shapes in its files."""

import numpy as np
import pytest

from mfc_np import MfcError, read_dataset
from mfc_np.data.annotations import match_classes
from tests.support.helpers import make_voc_xml
from tests.support.label_files import (
    BOX,
    SIZE,
    YOLO_LINE,
    make_coco_json,
    make_labelme_json,
    read_cat_images,
    write_file,
    write_image,
    write_tree,
)

CAT = "cat", (11, 21, 50, 60)
ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"
TRIANGLE = [10, 20, 50, 30, 25, 60]
MASK = {"iscrowd": 1, "segmentation": {"counts": [8000], "size": [80, 100]}}
LABEL_STUDIO = {"contributor": "Label Studio"}


def make_voc_files(body):
    return {"a.xml": f"<annotation><object><name>cat</name>{body}</object></annotation>"}


def make_yolo_files(lines, header=""):
    return {"a.txt": lines, "data.yaml": "names: [cat]\n" + header}


ONE_CAT_FILES = {
    "voc, twice": {"a.xml": make_voc_xml([CAT, CAT])},
    "voc, roboflow polygon": make_voc_files(
        "<polygon><x1>10</x1><y1>20</y1><x2>50</x2><y2>30</y2><x3>25</x3><y3>60</y3></polygon>"
    ),
    "voc, web labelme": make_voc_files("<polygon><pt><x>10</x><y>60</y></pt><pt><x>50</x><y>20</y></pt></polygon>"),
    "voc, rolabelimg": make_voc_files("<robndbox><cx>30</cx><cy>40</cy><w>40</w><h>40</h><angle>0</angle></robndbox>"),
    "coco, backwards": {"c.json": make_coco_json(objects=[{"bbox": [50, 60, -40, -40]}])},
    "coco, polygon": {"c.json": make_coco_json(objects=[{"bbox": [], "segmentation": [TRIANGLE[:4], TRIANGLE[2:]]}])},
    "coco, roboflow parent": {
        "c.json": make_coco_json(
            categories=[
                {"id": 0, "name": "pets", "supercategory": "none"},
                {"id": 1, "name": "cat", "supercategory": "pets"},
            ]
        )
    },
    "coco, from labelme": {
        "c.json": make_coco_json(categories=[{"id": 0, "name": "_background_"}, {"id": 1, "name": "cat"}])
    },
    "coco, utf-16": {"c.json": make_coco_json().encode("utf-16")},
    "yolo, as windows saves it": make_yolo_files("\ufeff0.0\t0.3  0.5 0.4 0.5\r\n\r\n"),
    "yolo, a score": make_yolo_files("0 0.3 0.5 0.4 0.5 0.91"),
    "yolo, a track id": make_yolo_files("0 0.3 0.5 0.4 0.5 17"),
    "yolo, polygon": make_yolo_files("0 0.1 0.25 0.5 0.375 0.25 0.75"),
    "yolo, pose": make_yolo_files("0 0.3 0.5 0.4 0.5 0.9 0.9 2 0 0 0", "kpt_shape: [2, 3]"),
    "yolo, pose with a score and a track id": make_yolo_files("0 0.3 0.5 0.4 0.5 0.3 0.4 0.9 7", "kpt_shape: [1, 2]"),
    "yolo, task detect": make_yolo_files("0 0.3 0.5 0.4 0.5 0.9 1", "task: detect"),
    "yolo, task segment": make_yolo_files("0 0.3 0.5 0.4 0.5 0.1 0.25 0.5 0.75", "task: segment"),
    "yolo, polygon with a score": make_yolo_files("0 0.1 0.25 0.5 0.375 0.25 0.75 0.9"),
    "yolo, oriented box": make_yolo_files("0 0.5 0.75 0.5 0.25 0.1 0.25 0.1 0.75"),
    "labelme, three values a point": {"a.json": make_labelme_json([{"points": [[10, 20, 1], [50, 60, 99]]}])},
    "labelme, unknown size": {"a.json": make_labelme_json(imageWidth=-1, imageHeight=-1)},
    "labelme, rotated ellipse": {
        "a.json": make_labelme_json([{"shape_type": "ellipse", "points": [[26, 12], [58, 36], [34, 68], [2, 44]]}])
    },
    "labelme, backwards": {"a.json": make_labelme_json([{"points": [[50, 20], [10, 60]]}])},
    "labelme, polygon": {"a.json": make_labelme_json([{"shape_type": None, "points": [[10, 20], [50, 30], [25, 60]]}])},
    "labelme, circle": {"a.json": make_labelme_json([{"shape_type": "circle", "points": [[30, 40], [42, 56]]}])},
    "labelme, mask": {"a.json": make_labelme_json([{"shape_type": "mask", "points": [[10, 20], [49, 59]]}])},
    "labelme, two pieces": {
        "a.json": make_labelme_json(
            [{"group_id": 0, "points": p} for p in ([[10, 20], [20, 30]], [[40, 50], [50, 60]])]
        )
    },
    "labelme, not objects": {
        "a.json": make_labelme_json(
            [{}, {"label": "_background_"}, {"label": "__ignore__"}, {"label": "nose", "shape_type": "point"}]
        )
    },
}


@pytest.mark.parametrize("files", ONE_CAT_FILES.values(), ids=ONE_CAT_FILES)
def test_each_notation_gives_the_same_box(tmp_path, files):
    assert read_cat_images(write_tree(tmp_path, "a.jpg", files)) == "a.jpg"


AMBIGUOUS = r"a\.txt: line 1: the row may be a polygon, or a box"
INVALID_FILES = {
    "voc in fractions": ({"a.xml": make_voc_xml([("cat", (0.1, 0.25, 0.5, 0.75))])}, "fractions"),
    "coco in fractions": ({"c.json": make_coco_json(objects=[{"bbox": [0.1, 0.25, 0.4, 0.5]}])}, "fractions"),
    "labelme in fractions": ({"a.json": make_labelme_json([{"points": [[0.1, 0.2], [0.5, 0.7]]}])}, "fractions"),
    "coco in corners": (
        {"c.json": make_coco_json(objects=[{"bbox": BOX}, {"bbox": [60, 9, 90, 30]}], size=(0, 0))},
        "corners",
    ),
    "voc with objects in a wrapper": (
        {"a.xml": "<annotation><objects><object><name>cat</name></object></objects></annotation>"},
        r"a\.xml: an <object> is inside <objects>",
    ),
    "voc with two boxes in an object": (make_voc_files("<bndbox/><bndbox/>"), r"a\.xml: .* has 2 <bndbox>"),
    "coco truncated": ({"c.json": make_coco_json()[:100]}, r"c\.json: malformed JSON"),
    "yolo in pixels": (make_yolo_files("0 30 40 40 40"), r"a\.txt: line 1: .*fractions"),
    "yolo with an unknown class": (
        make_yolo_files(YOLO_LINE + "1 0.3 0.5 0.4 0.5"),
        r"line 2: class 1 has no name in .*data\.yaml",
    ),
    "yolo with a score and a track id": (make_yolo_files("0 0.3 0.5 0.4 0.5 0.9 1"), AMBIGUOUS),
    "yolo with a large track id": (make_yolo_files("0 0.3 0.5 0.4 0.5 0.9 41"), r"line 1: 41 .*task: detect"),
    "yolo polygon with a score and a track id": (make_yolo_files("0 0.1 0.25 0.5 0.375 0.25 0.75 0.9 1"), AMBIGUOUS),
    "yolo with visible keypoints": (make_yolo_files("0 0.3 0.5 0.4 0.5 0.2 0.4 1 0 0 0"), AMBIGUOUS),
    "yolo with 2d keypoints": (make_yolo_files("0 0.6 0.5 0.2 0.2 0.55 0.45 0.65 0.52"), AMBIGUOUS),
    "yolo with scored keypoints": (make_yolo_files("0 0.6 0.5 0.2 0.2 0.55 0.45 0.98 0.65 0.52 0.93"), AMBIGUOUS),
    "yolo with too few keypoints": (
        make_yolo_files("0 0.3 0.5 0.4 0.5 0.2 0.4 2", "kpt_shape: [2, 3]"),
        r"a\.txt: line 1: kpt_shape declares 6 values after the box, but the row has 3",
    ),
    "labelme with one value a point": ({"a.json": make_labelme_json([{"points": [[1], [2]]}])}, "not pairs of x and y"),
    "yolo with commas": (make_yolo_files("0 0,3 0,5 0,4 0,5"), "'0,3', not a number"),
    "yolo without names": ({"a.txt": YOLO_LINE}, r"no class names; add .*classes\.txt"),
    "yolo with a gap in the names": ({"a.txt": YOLO_LINE, "classes.txt": "a\n\nb"}, "line 2 is empty"),
    "yolo with a gap before the names": ({"a.txt": YOLO_LINE, "classes.txt": "\ncat"}, "line 1 is empty"),
    "yolo with bad yaml": ({"a.txt": YOLO_LINE, "data.yaml": "names: [cat"}, r"data\.yaml: malformed YAML"),
    "labelme with a bad shape": (
        {"a.json": make_labelme_json([{"points": [[1, "x"]]}])},
        r"a\.json: a coordinate is 'x'",
    ),
}


@pytest.mark.parametrize(("files", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_labels_are_refused_with_the_reason(tmp_path, files, message):
    with pytest.raises(MfcError, match=message):
        read_dataset(write_tree(tmp_path / "a/b/c", "a.jpg", files))


@pytest.mark.parametrize(
    ("degrees", "expected"), [(0, [30, 35, 70, 45]), (270, [45, 20, 55, 60]), (30, [30.18, 25.67, 69.82, 54.33])]
)
def test_cvats_rotated_box_becomes_the_box_around_it(tmp_path, degrees, expected):
    in_voc = {"a.xml": make_voc_xml([("cat", (31, 36, 70, 45), ROTATION.format(degrees))])}
    in_coco = {"c.json": make_coco_json(objects=[{"bbox": [30, 35, 40, 10], "attributes": {"rotation": degrees}}])}
    for name, files in {"voc": in_voc, "coco": in_coco}.items():
        (sample,) = read_dataset(write_tree(tmp_path / name, "a.jpg", files)).samples
        np.testing.assert_allclose(sample.boxes, [expected], atol=0.01)


@pytest.mark.parametrize(("fields", "crowd"), [({}, True), ({"attributes": {"occluded": False}}, False)])
def test_a_mask_is_a_crowd_unless_cvat_wrote_it(tmp_path, fields, crowd):
    (sample,) = read_dataset(write_tree(tmp_path, "a.jpg", {"c.json": make_coco_json(objects=[MASK | fields])})).samples
    assert sample.crowd.tolist() == sample.difficult.tolist() == [crowd]


@pytest.mark.parametrize(
    "files",
    [
        {"c.json": make_coco_json(size=(80, 100), info=LABEL_STUDIO)},
        {
            "c.json": make_coco_json(
                objects=[{"bbox": [8, 25, 32, 50], "segmentation": [[8, 25]]}], size=(80, 100), info=LABEL_STUDIO
            )
        },
        {"a.json": make_labelme_json(imageWidth=100, imageHeight=80)},
        make_yolo_files(YOLO_LINE),
    ],
    ids=["label studio box", "label studio polygon", "labelme", "yolo"],
)
def test_upright_labels_of_a_rotated_image_are_not_rotated(tmp_path, files):
    write_image(tmp_path / "a.jpg", SIZE, orientation=6)
    assert read_cat_images(write_tree(tmp_path, "", files)) == "a.jpg"


def test_boxes_that_fit_only_the_upright_image_are_upright(tmp_path):
    write_image(tmp_path / "a.jpg", SIZE, orientation=6)
    write_file(tmp_path / "c.json", make_coco_json(objects=[{"bbox": [70, 5, 28, 10]}], size=(80, 100)))
    assert read_dataset(tmp_path).samples[0].boxes.tolist() == [[70, 5, 98, 15]]


@pytest.mark.parametrize(("encoding", "name"), [("GBK", "猫"), ("Shift_JIS", "ねこ"), ("windows-1251", "кот")])
def test_xml_in_its_declared_encoding(tmp_path, encoding, name):
    xml = f'<?xml version="1.0" encoding="{encoding}"?>' + make_voc_xml([(name, CAT[1])])
    assert read_dataset(write_tree(tmp_path, "a.jpg", {"a.xml": xml.encode(encoding)})).classes == (name,)


def test_yolo_names_stay_text(tmp_path):
    write_tree(tmp_path, "a.jpg a.txt", {"data.yaml": "names: [no, 010, null]"})
    assert read_dataset(tmp_path).classes == ("010", "no", "null")


def test_a_listed_yolo_image_without_a_label_file_is_background(tmp_path):
    write_tree(tmp_path, "images/a.jpg images/b.jpg labels/a.txt", {"data.yaml": "train: images\nnames: [cat]"})
    dataset = read_dataset(tmp_path)
    assert [sample.labels.tolist() for sample in dataset.samples] == [[0], []]
    assert "read as background" in dataset.notes[0]


def test_one_thin_polygon_among_others_is_not_ambiguous(tmp_path):
    rows = ["0 0.4 0.4 0.41 0.4 0.5 0.5 0.49 0.5", "0 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", "0 0.4 0.4 0.6 0.4 0.5 0.7"]
    (sample,) = read_dataset(write_tree(tmp_path, "a.jpg", make_yolo_files("\n".join(rows)))).samples
    np.testing.assert_allclose(sample.boxes, [[40, 32, 50, 40], [40, 32, 60, 48], [40, 32, 60, 56]], atol=0.01)


@pytest.mark.parametrize(("group_id", "expected"), [(None, 2), ("", 2), (0, 1), ("7", 1)])
def test_labelme_shapes_merge_only_with_a_group_id(tmp_path, group_id, expected):
    shapes = [{"group_id": group_id}, {"group_id": group_id, "points": [[60, 5], [70, 9]]}]
    (sample,) = read_dataset(write_tree(tmp_path, "a.jpg", {"a.json": make_labelme_json(shapes)})).samples
    assert len(sample.boxes) == expected


@pytest.mark.parametrize(("value", "expected"), [(True, True), (False, False), (None, False), ("1", True)])
def test_labelme_difficult_is_read(tmp_path, value, expected):
    write_tree(tmp_path, "a.jpg", {"a.json": make_labelme_json([{"difficult": value}])})
    assert read_dataset(tmp_path).samples[0].difficult.tolist() == [expected]


def test_cocos_declared_area_stays_with_its_object(tmp_path):
    objects = [{"bbox": [5, 5, 0, 0], "area": 1}, {"area": 900.5}, {"bbox": [0, 0, 10, 5]}]
    (sample,) = read_dataset(write_tree(tmp_path, "a.jpg", {"c.json": make_coco_json(objects=objects)})).samples
    assert sample.areas.tolist() == [900.5, 50]


@pytest.mark.parametrize(("area", "expected"), [("900.5", 900.5), (None, 1600), ([900], 1600), (-1, 1600)])
def test_cocos_area_is_used_if_it_is_a_positive_number(tmp_path, area, expected):
    write_tree(tmp_path, "a.jpg", {"c.json": make_coco_json(objects=[{"area": area}])})
    assert read_dataset(tmp_path).samples[0].areas.tolist() == [expected]


def test_synonyms_match_unless_the_same_name_does():
    assert match_classes(["aeroplane", "TV", "cat"], ["tvmonitor", "airplane"]) == [1, 0, None]
    assert match_classes(["sofa", "couch"], ["couch"]) == [None, 0]


def test_synonyms_are_one_class_unless_one_source_has_both(tmp_path):
    voc = write_tree(tmp_path / "voc", "a.jpg", {"a.xml": make_voc_xml([("sofa", CAT[1])])})
    other = write_tree(tmp_path / "coco", "a.jpg", {"c.json": make_coco_json(categories=[{"id": 1, "name": "couch"}])})
    both = write_tree(tmp_path / "both", "a.jpg", {"a.xml": make_voc_xml([("sofa", CAT[1]), ("couch", CAT[1])])})
    assert read_dataset(voc, other).classes == ("couch",)
    assert read_dataset(both).classes == ("couch", "sofa")


def test_get_coco_category_ids_matches_synonyms(tmp_path):
    write_tree(tmp_path, "a.jpg", {"c.json": make_coco_json(categories=[{"id": 1, "name": "couch"}])})
    assert read_dataset(tmp_path).get_coco_category_ids(["sofa", "dog"]) == {"sofa": 1}


SECOND_IMAGE = {"images": [{"id": 5, "file_name": "a.jpg"}], "annotations": []}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.json": make_coco_json()}, "image id 0 means both"),
        ({"c.json": make_coco_json(categories=[{"id": 2, "name": "cat"}], **SECOND_IMAGE)}, "category ids 1 and 2"),
        ({"c.json": make_coco_json(categories=[{"id": 1, "name": "dog"}], **SECOND_IMAGE)}, "id 1 means cat and dog"),
        ({"a.xml": make_voc_xml([CAT])}, "only some of the data"),
    ],
)
def test_conflicting_coco_ids_are_read_but_never_written(tmp_path, files, message):
    first = write_tree(tmp_path / "x", "a.jpg", {"c.json": make_coco_json()})
    dataset = read_dataset(first, write_tree(tmp_path / "y", "a.jpg", files))
    assert (len(dataset.samples), dataset.category_ids) == (2, {})
    with pytest.raises(MfcError, match=message):
        dataset.get_coco_category_ids(["cat"])


def test_roboflows_parent_may_have_the_name_of_its_only_class(tmp_path):
    categories = [{"id": 0, "name": "cat", "supercategory": "none"}, {"id": 1, "name": "cat", "supercategory": "cat"}]
    dataset = read_dataset(write_tree(tmp_path, "a.jpg", {"c.json": make_coco_json(categories=categories)}))
    assert dataset.get_coco_category_ids(["cat"]) == {"cat": 1}
