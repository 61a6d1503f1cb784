"""The localize command on images."""

import csv
import io
import json
import os
import shutil

import pytest
from PIL import Image

import mfc_np
from benchmarks.seeded import make_seeded_model
from mfc_np import MfcError, localize, models
from mfc_np.cli.formatters import escape_csv_cell
from mfc_np.data.export import Exporter
from mfc_np.detector import Detector
from mfc_np.runtime.storage import OutputDirectory
from tests.support.helpers import PHOTOS, SMALL_VIT
from tests.support.processes import requires_posix
from tests.support.scripted_detector import WhiteBoxDetector, draw_white_boxes

CAT = PHOTOS / "cat.jpg"


@pytest.fixture
def run_localize(model_file, capsys):
    """A function that runs the command with the seeded model, and returns its exit status, stdout and stderr."""
    return lambda *args: (localize.main(["--model", str(model_file), *map(str, args)]), *capsys.readouterr())


@pytest.fixture
def read_json(run_localize):
    """A function that runs the command with `--json`, and returns the list of its records."""
    return lambda *args: list(map(json.loads, run_localize(*args, "--json")[1].splitlines()))


@pytest.fixture
def read_csv(run_localize):
    """A function that runs the command, and returns its rows."""
    return lambda *args: list(csv.reader(io.StringIO(run_localize(*args)[1])))


def copy_cat(directory, *names):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CAT, path)
    return paths


def set_model_attributes(path, **attributes):
    model = mfc_np.load(path)
    vars(model).update(attributes)
    mfc_np.save(model, path)


def test_json_has_the_documented_keys(read_json):
    (record,) = read_json(CAT, "--conf", 0)
    assert list(record) == ["image", "width", "height", "classes", "detections"]
    assert (record["image"], record["width"], record["height"]) == (str(CAT), 451, 300)
    assert [list(entry) for entry in record["classes"].values()] == [["score", "point", "point_score"]] * 3
    assert list(record["detections"][0]) == ["class", "score", "box"]


def test_conf_changes_only_the_detections(read_json):
    assert read_json(CAT, "--conf", 1)[0] == read_json(CAT, "--conf", 0)[0] | {"detections": []}


@pytest.mark.parametrize("names", [["class 2", "Class0"], ["class 0,class 2"]])
def test_classes_may_be_separated_by_spaces_or_commas(read_json, names):
    assert list(read_json(CAT, "--classes", *names)[0]["classes"]) == ["class 0", "class 2"]


def test_empty_result_is_a_success_that_suggests_the_conf_option(run_localize):
    exit_status, stdout, _ = run_localize(CAT, "--conf", 1)
    assert exit_status == 0 and "no detections" in stdout and "; --conf 0." in stdout


def test_model_thresholds_are_the_default(read_json, model_file):
    set_model_attributes(model_file, thresholds={"class 0": 1.0, "class 1": 1e-6, "class 2": 1.0})
    assert {box["class"] for box in read_json(CAT)[0]["detections"]} == {"class 1"}


def test_conf_overrides_the_model_thresholds(read_json, model_file):
    set_model_attributes(model_file, thresholds={"class 1": 1e-6})
    assert read_json(CAT, "--conf", 1)[0]["detections"] == []


@pytest.mark.parametrize(("option", "tiles"), [("--tiles", True), ("--no-tiles", False), ("--tile-size=200", 200)])
def test_tile_options_reach_the_model(read_json, model_file, tmp_path, option, tiles):
    Image.open(CAT).resize((500, 100)).save(tmp_path / "strip.png")
    expected = mfc_np.load(model_file)(tmp_path / "strip.png", levels=1, tiles=tiles).to_dict()
    assert read_json(tmp_path / "strip.png", option, "--levels", 1)[0]["classes"] == expected["classes"]


def test_image_size_reaches_the_model(read_json, tiny_vit, tmp_path):
    mfc_np.save(make_seeded_model(tiny_vit, SMALL_VIT, class_count=3), tmp_path / "vit.h5")
    model = mfc_np.load(tmp_path / "vit.h5")
    actual = read_json(CAT, "--model", tmp_path / "vit.h5", "--image-size", 98)[0]["classes"]
    assert actual == model(CAT, image_size=98).to_dict()["classes"] != model(CAT).to_dict()["classes"]


@pytest.mark.parametrize(
    "args",
    [
        ["--every", "2"],
        ["--json", "--csv"],
        ["--counts", "--csv"],
        ["--export", "out", "voc"],
        ["--export", "voc", "x", "--save", "x"],
    ],
)
def test_option_without_an_effect_is_bad_usage(run_localize, args):
    with pytest.raises(SystemExit, match="2"):
        run_localize(CAT, *args)


def test_directory_search_finds_only_visible_images(read_json, tmp_path):
    paths = copy_cat(tmp_path / "in", "a.JPG", "sub/c.jpeg", "z.png", ".hidden.jpg", "notes.txt")
    assert [record["image"] for record in read_json(tmp_path / "in")] == list(map(str, paths[:3]))


def test_unreadable_file_does_not_end_the_run(run_localize, tmp_path, device):
    readable_paths = copy_cat(tmp_path / "in", "a.jpg", "z.jpg")
    (tmp_path / "in/b.jpg").write_bytes(CAT.read_bytes()[:3000])
    (tmp_path / "in/empty.png").touch()
    device_args = ["--gpu"] * (device == "gpu")
    exit_status, stdout, stderr = run_localize(tmp_path / "in", tmp_path / "missing.jpg", "--json", *device_args)
    assert (exit_status, [json.loads(line)["image"] for line in stdout.splitlines()]) == (
        1,
        list(map(str, readable_paths)),
    )
    expected_paths = [str(tmp_path / name) for name in ("missing.jpg", "in/b.jpg", "in/empty.png")]
    assert [line.split(": ")[1] for line in stderr.splitlines()] == expected_paths


def test_unreadable_subdirectory_does_not_end_the_run(run_localize, tmp_path, monkeypatch):
    path, hidden_path = copy_cat(tmp_path / "in", "a.jpg", "locked/b.jpg")
    scandir = os.scandir

    def deny_access(directory):
        if directory == hidden_path.parent:
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", deny_access)
    exit_status, stdout, stderr = run_localize(tmp_path / "in", "--json")
    assert (exit_status, json.loads(stdout)["image"]) == (1, str(path))
    assert stderr == f"error: {hidden_path.parent}: Permission denied\n"


def test_image_over_the_tile_limit_does_not_end_the_run(run_localize, tmp_path, device):
    paths = tmp_path / "a.png", tmp_path / "b.png"
    Image.new("RGB", (2000, 2000)).save(paths[0])
    Image.new("RGB", (30, 30)).save(paths[1])
    exit_status, stdout, stderr = run_localize(*paths, "--tile-size", 32, "--levels", 1, *["--gpu"] * (device == "gpu"))
    assert exit_status == 1 and "b.png (30 x 30)" in stdout
    assert stderr.startswith(f"error: {paths[0]}: 2000 x 2000 pixels make 12,095 tiles")


@pytest.mark.parametrize(
    ("owner", "method", "error"),
    [
        (Detector, "read_image", MemoryError()),
        (Detector, "detect", MemoryError()),
        (OutputDirectory, "add_file", MfcError("cannot write")),
        (Exporter, "add", MfcError("cannot write")),
    ],
)
def test_failure_in_any_stage_does_not_end_the_run(run_localize, tmp_path, monkeypatch, owner, method, error):
    original, errors = getattr(owner, method), iter([error])

    def fail_once(*args):
        if next_error := next(errors, None):
            raise next_error
        return original(*args)

    monkeypatch.setattr(owner, method, fail_once)
    paths = copy_cat(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    exit_status, stdout, stderr = run_localize(
        *paths, "--json", "--levels", 1, "--save", tmp_path / "drawn", "--export", "voc", tmp_path / "set"
    )
    assert (exit_status, stderr.count("error: ")) == (1, 1) and len(stdout.splitlines()) >= 2


@requires_posix
def test_file_name_cannot_control_the_terminal(run_localize, tmp_path):
    assert "a\\x1b[2J.jpg" in run_localize(*copy_cat(tmp_path, "a\x1b[2J.jpg"))[1]


def test_save_overwrites_no_file(run_localize, tmp_path):
    directory = tmp_path / "in"
    input_paths = copy_cat(directory, "cat.jpg", "Cat.png", "cat-2.jpg", "sub/cat.jpg")
    assert run_localize(directory, "--save", directory)[0] == 0
    assert [path.read_bytes() for path in input_paths] == [CAT.read_bytes()] * 4
    assert [Image.open(path).width > 480 for path in set(directory.glob("*.jpg")) - set(input_paths)] == [True] * 4


@pytest.mark.parametrize("output_name", [".", "best", "new"])
def test_directory_search_skips_the_drawings_of_an_earlier_run(read_json, tmp_path, output_name):
    paths = copy_cat(tmp_path / "in", "best/b.jpg", "cat.jpg")
    for _ in range(2):
        records = read_json(tmp_path / "in", "--save", tmp_path / "in" / output_name)
        assert [record["image"] for record in records] == list(map(str, paths))
    assert len(list((tmp_path / "in").rglob("*.jpg"))) == 6


def test_csv_has_the_boxes_of_the_json(read_json, read_csv):
    boxes = read_json(CAT, "--conf", 0)[0]["detections"]
    expected = [[str(CAT), box["class"], *map(str, [box["score"], *box["box"]])] for box in boxes]
    assert boxes and read_csv(CAT, "--csv", "--conf", 0) == [
        ["image", "class", "score", "x0", "y0", "x1", "y1"],
        *expected,
    ]


@pytest.mark.parametrize("option", ["--csv", "--counts"])
def test_csv_has_no_formulas(read_csv, model_file, tmp_path, monkeypatch, option):
    set_model_attributes(model_file, classes=("=1+1", 'a "b", c', "猫"))
    monkeypatch.chdir(tmp_path)
    copy_cat(tmp_path, "@cat.jpg")
    cells = {cell for row in read_csv("@cat.jpg", option, "--conf", 0) for cell in row}
    assert cells >= {"'@cat.jpg", "'=1+1", 'a "b", c', "猫"} and not cells & {"@cat.jpg", "=1+1"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("-2", "'-2"), (" +A1", "' +A1"), ("\uff1dA1", "'\uff1dA1"), ("\t=A1", "\\t=A1"), ("a=b\u202fc", "a=b\u202fc")],
)
def test_escape_csv_cell_keeps_a_name_as_text(text, expected):
    assert escape_csv_cell(text) == expected


def test_counts_has_a_row_for_each_readable_image(read_csv, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "load", lambda *args: WhiteBoxDetector())
    monkeypatch.chdir(tmp_path)
    for name, count in {"none.png": 0, "many.png": 900}.items():
        origins = [(10 * (index % 30), 10 * (index // 30)) for index in range(count)]
        draw_white_boxes((300, 300), [(x, y, x + 5, y + 5) for x, y in origins]).save(name)
    actual = read_csv("none.png", "missing.png", "many.png", "--counts")
    assert actual == [["image", "box"], ["none.png", "0"], ["many.png", "900"]]


def test_counts_has_a_column_for_each_selected_class(read_csv, model_file):
    set_model_attributes(model_file, classes=("image", "b", "c"), thresholds={"image": 1e-6, "c": 1.0})
    expected_count = mfc_np.load(model_file)(CAT, classes=["c", "image"]).counts["image"]
    actual = read_csv(CAT, "--counts", "--classes", "c", "image")
    assert expected_count > 0 and actual == [["image", "image", "c"], [str(CAT), str(expected_count), "0"]]


@pytest.mark.parametrize("export_format", ["voc", "coco", "yolo"])
def test_export_reads_back_as_the_printed_boxes(read_json, tmp_path, export_format):
    boxes = read_json(CAT, "--conf", 0.01, "--export", export_format, tmp_path / "set")[0]["detections"]
    dataset = mfc_np.read_dataset(tmp_path / "set")
    (sample,) = dataset.samples
    assert boxes and [dataset.classes[label] for label in sample.labels] == [box["class"] for box in boxes]
    assert abs(sample.boxes - [box["box"] for box in boxes]).max() <= 0.51


def test_directory_search_skips_the_export_directory(read_json, tmp_path):
    paths = copy_cat(tmp_path / "in", "cat.jpg")
    for _ in range(2):
        records = read_json(tmp_path / "in", "--export", "voc", tmp_path / "in/set")
        assert [record["image"] for record in records] == list(map(str, paths))
