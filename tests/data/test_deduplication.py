"""Images that a model is evaluated on have no duplicates among its training images."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from mfc_np import read_dataset
from mfc_np.data.deduplication import DuplicateFinder
from mfc_np.data.splits import read_training_splits
from mfc_np.training import holdout
from tests.support.helpers import PHOTOS, draw_scenes, make_voc_xml
from tests.support.label_files import write_file

TRANSFORMS = {
    "recompressed": lambda image: image,
    "stretched": lambda image: image.resize((128, 128)),
    "mirrored": ImageOps.mirror,
    "quarter turn": lambda image: image.rotate(90, expand=True),
    "grey and blurred": lambda image: image.convert("L").filter(ImageFilter.GaussianBlur(1)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "rotated": lambda image: image.rotate(13, Image.Resampling.BILINEAR),
    "cropped": lambda image: image.crop((16, 4, 152, 108)),
}


def create_texture(seed):
    """Return a smooth random texture."""
    values = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(values).resize((160, 120), Image.Resampling.BICUBIC)


def save_labelled_image(image, path, box=None):
    """Save an image with one object, by default in its middle."""
    width, height = image.size
    box = box or (width // 4, height // 4, 3 * width // 4, 3 * height // 4)
    write_file(path.with_suffix(".xml"), make_voc_xml([("thing", box)]))
    image.save(path)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transformed_image_matches_only_its_original(tmp_path, transform):
    for name in ("astronaut", "cat", "coffee"):
        image = Image.open(PHOTOS / f"{name}.jpg").resize((160, 120))
        save_labelled_image(image, tmp_path / "originals" / f"{name}.png")
        save_labelled_image(transform(image), tmp_path / "copies" / f"{name}.jpg")
    finder = DuplicateFinder(read_dataset(tmp_path / "originals").samples)
    assert [finder.find_similar(sample) for sample in read_dataset(tmp_path / "copies").samples] == [[0], [1], [2]]


def get_source_names(dataset):
    return {sample.path.stem.partition("_")[0] for sample in dataset.samples}


@pytest.mark.parametrize("evidence", ["content", "name"])
def test_duplicates_are_all_held_out_or_all_trained_on(tmp_path, evidence):
    for source in range(10):
        for index, transform in enumerate(TRANSFORMS.values()):
            if evidence == "content":
                save_labelled_image(transform(create_texture(source)), tmp_path / f"{source}_{index}.jpg")
            else:
                save_labelled_image(create_texture([source, index]), tmp_path / f"{source}_jpg.rf.{index:032x}.jpg")
    training, holdout_set = holdout.split_holdout(read_dataset(tmp_path), 24)
    assert (len(get_source_names(training)), len(get_source_names(holdout_set)), len(holdout_set.samples)) == (7, 3, 24)


def test_images_of_a_fixed_camera_differ_by_their_objects(tmp_path):
    for index in range(20):
        image, box = create_texture(0), (10 + 28 * (index % 5), 10 + 26 * (index // 5))
        box = *box, box[0] + 14, box[1] + 14
        image.paste("white", box)
        save_labelled_image(image, tmp_path / f"{index}.png", box)
    assert len(holdout.split_holdout(read_dataset(tmp_path))[1].samples) == 3


@pytest.mark.parametrize(("missing_count", "requested_count", "expected"), [(0, None, 3), (1, None, 0), (1, 4, 4)])
def test_a_small_set_is_used_whole_unless_a_count_is_given(tmp_path, missing_count, requested_count, expected):
    dataset = read_dataset(draw_scenes(tmp_path / "scenes", holdout.MIN_DATASET_IMAGES - missing_count))
    assert len(holdout.split_holdout(dataset, requested_count)[1].samples) == expected


def test_the_holdout_does_not_depend_on_the_order_of_the_images(tmp_path):
    dataset = read_dataset(draw_scenes(tmp_path / "scenes", 30))
    assert set(holdout.split_holdout(dataset)[1].samples) == set(holdout.split_holdout(dataset.subset(30))[1].samples)


def test_duplicates_of_training_images_are_removed_from_validation(tmp_path):
    for index in range(3):
        save_labelled_image(create_texture(index), tmp_path / f"train/{index}.png")
    save_labelled_image(create_texture(0), tmp_path / "val/same.png")
    save_labelled_image(ImageOps.mirror(create_texture(1)), tmp_path / "val/mirrored.jpg")
    save_labelled_image(create_texture(9), tmp_path / "val/new.png")
    _, validation, messages = read_training_splits([tmp_path])
    assert get_source_names(validation) == {"new"}
    assert "duplicates of training images: 2" in messages[-1]

    save_labelled_image(ImageOps.flip(create_texture(2)), tmp_path / "val/flipped.jpg")
    _, validation, messages = read_training_splits([tmp_path])
    assert get_source_names(validation) == {"new", "mirrored", "flipped"}
    assert "metrics will be too high: 2" in messages[-1]


def test_roboflows_names_remove_validation_images_only_where_content_confirms_them(tmp_path):
    for index in range(2):
        save_labelled_image(create_texture(index), tmp_path / f"train/{index}_jpg.rf.{'a' * 32}.jpg")
        save_labelled_image(create_texture(10 + index), tmp_path / f"val/new{index}.png")
    save_labelled_image(create_texture(20), tmp_path / f"val/0_jpg.rf.{'b' * 32}.jpg")
    assert get_source_names(read_training_splits([tmp_path])[1]) == {"new0", "new1", "0"}
    save_labelled_image(ImageOps.mirror(create_texture(1)), tmp_path / f"val/1_jpg.rf.{'b' * 32}.jpg")
    assert get_source_names(read_training_splits([tmp_path])[1]) == {"new0", "new1"}


def save_scene(image, path, boxes, name="thing"):
    write_file(path.with_suffix(".xml"), make_voc_xml([(name, box) for box in boxes]))
    image.save(path)


STATIC_BOXES = [(100 + 90 * index, 700, 140 + 90 * index, 740) for index in range(12)]
SMALL_BOX = 300, 200, 320, 220


@pytest.mark.parametrize(
    ("boxes", "name", "expected"),
    [
        ([*STATIC_BOXES, SMALL_BOX], "thing", [0]),
        ([*STATIC_BOXES, (900, 400, 920, 420)], "thing", []),
        ([*STATIC_BOXES, (312, 200, 332, 220)], "thing", []),
        ([*STATIC_BOXES, (290, 190, 326, 226)], "thing", []),
        (STATIC_BOXES, "thing", []),
        ([], "thing", []),
        ([*STATIC_BOXES, SMALL_BOX], "other", []),
    ],
    ids=["same", "moved", "moved slightly", "larger", "one absent", "all absent", "another class"],
)
def test_equal_thumbnails_match_only_with_equal_boxes(tmp_path, boxes, name, expected):
    background = create_texture(0).resize((1280, 960))
    save_scene(background, tmp_path / "a.jpg", [*STATIC_BOXES, SMALL_BOX])
    save_scene(background, tmp_path / "b.jpg", boxes, name)
    first, second = read_dataset(tmp_path).samples
    assert DuplicateFinder([first]).find_similar(second) == expected


@pytest.mark.parametrize(("x", "y"), [(0, 0), (72, 0), (0, 54), (72, 54)])
def test_a_corner_crop_matches_its_original_in_both_directions(tmp_path, x, y):
    image = Image.open(PHOTOS / "coffee.jpg").resize((400, 300))
    save_scene(image, tmp_path / "a.png", [(150, 100, 250, 200)])
    save_scene(image.crop((x, y, x + 328, y + 246)), tmp_path / "b.png", [(150 - x, 100 - y, 250 - x, 200 - y)])
    samples = read_dataset(tmp_path).samples
    assert [DuplicateFinder(samples).find_similar(sample) for sample in samples] == [[1], [0]]


@pytest.mark.parametrize(("positive_count", "expected"), [(1, 0), (2, 1)])
def test_the_holdout_has_objects_or_is_empty(tmp_path, positive_count, expected):
    for index in range(20):
        save_scene(create_texture(index), tmp_path / f"{index}.png", [])
    for sample in read_dataset(tmp_path).subset(20).samples[-positive_count:]:  # the last to be selected
        write_file(sample.path.with_suffix(".xml"), make_voc_xml([("thing", (10, 10, 50, 50))]))
    _, holdout_set = holdout.split_holdout(read_dataset(tmp_path))
    assert sum(sample.has_trainable_objects for sample in holdout_set.samples) == expected
    assert bool(holdout_set.samples) == bool(expected)


def test_each_class_keeps_half_of_its_images_for_training(tmp_path):
    train_set, holdout_set = holdout.split_holdout(read_dataset(draw_scenes(tmp_path / "scenes", 6)), 100)
    actual = [sorted(sample.labels[0] for sample in dataset.samples) for dataset in (train_set, holdout_set)]
    assert actual == [[0, 0, 1, 1], [0, 1]]
