"""`evaluate` as a command and as a function, and the examples of docs/evaluation.md."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import SMALL_VIT, make_seeded_arrays
from mfc_np import MfcError, backbones, boxes
from mfc_np.detections import detections
from mfc_np.evaluate import main
from mfc_np.evaluation import evaluate
from mfc_np.metrics import training_digests
from mfc_np.multifc.model import MultiFC
from tests.support.evaluation_cases import LabelDetector, create_grid_boxes
from tests.support.helpers import PHOTOS, ROOT, draw_scenes, import_or_skip
from tests.support.scripted_detector import create_dataset, create_result


@pytest.fixture
def coco_file(model_file, tmp_path):
    """Three images whose objects are of the seeded model's first class."""
    draw_scenes(tmp_path / "images", 3)
    (tmp_path / "coco").mkdir()
    for path in (tmp_path / "images").glob("*.png"):
        path.rename(tmp_path / "coco" / path.name)
    content = {
        "images": [{"id": 7 + n, "file_name": f"{n}.png", "width": 200, "height": 150} for n in range(3)],
        "categories": [{"id": 5, "name": mfc_np.load(model_file).classes[0]}],
        "annotations": [{"id": n, "image_id": 7 + n, "category_id": 5, "bbox": [20, 20, 90, 90]} for n in range(3)],
    }
    (tmp_path / "coco" / "labels.json").write_text(json.dumps(content))
    return tmp_path / "coco" / "labels.json"


def run_evaluate(model_file, data, *arguments):
    return main(["--model", str(model_file), "--data", str(data), "--levels", "1", *map(str, arguments)])


def test_choose_thresholds_needs_no_second_pass(label_detector, scenes):
    evaluate(label_detector, scenes, choose_thresholds=True)
    assert (label_detector.thresholds, len(label_detector.calling_threads)) == ({"blue": 0.2, "red": 0.2}, 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.5, 0, 0]), ({"choose_thresholds": True}, [0.2, 100, 100]), ({"conf": 0.05}, [0.05, 50, 100])],
)
def test_the_metrics_are_measured_at_the_effective_threshold(label_detector, scenes, options, expected):
    metrics = evaluate(label_detector, scenes, **options).to_dict()["classes"]["red"]
    assert [metrics[key] for key in ("conf", "precision", "recall")] == expected


@pytest.mark.parametrize("conf", [None, 0, 0.01, 0.1])
def test_count_equals_the_number_of_boxes_that_the_model_reports(model_file, coco_file, conf):
    model = mfc_np.load(model_file)
    actual = evaluate(model, coco_file, conf=conf, choose_thresholds=True, levels=2).image_counts[:, 0].tolist()
    results = [model(sample.path, conf=conf, levels=2) for sample in mfc_np.read_dataset(coco_file).samples]
    assert actual == [result.counts[model.classes[0]] for result in results]


def test_the_count_at_a_low_threshold_is_not_limited_to_the_tail_of_conf_0(monkeypatch):
    model, grid = LabelDetector(["a"]), create_grid_boxes(500)

    def predict(samples, options, cache=False):
        kept_boxes, scores, _ = detections(grid, np.full((500, 1), 0.02, np.float32), options.conf, vote=False)
        return [create_result(["a"], [("a", score, box) for score, box in zip(scores, kept_boxes, strict=True)])]

    monkeypatch.setattr(model, "predict", predict)
    assert evaluate(model, create_dataset(["a"], [[("a", box) for box in grid]]), conf=0.01).count.tolist() == [500]


def test_image_size_reaches_the_model(tiny_vit, coco_file, tmp_path, monkeypatch):
    settings, sizes = replace(SMALL_VIT, refine=False), []
    classes = mfc_np.read_dataset(coco_file).classes
    weights = make_seeded_arrays(MultiFC.get_weight_shapes(tiny_vit, settings, len(classes)))
    mfc_np.save(MultiFC(backbones.load("tiny-vit"), classes, weights, settings), tmp_path / "vit.h5")
    predict = MultiFC.predict

    def record_size(self, images, options, cache=False):
        sizes.append(options.image_size)
        return predict(self, images, options, cache)

    monkeypatch.setattr(MultiFC, "predict", record_size)
    run_evaluate(tmp_path / "vit.h5", coco_file, "--image-size", 280, "--subset", 1)
    assert sizes == [280]


@pytest.mark.parametrize("count", [0, 4])
def test_a_note_counts_the_training_images(label_detector, scenes, count):
    digests = [sample.digest for sample in scenes.samples[:count]]
    label_detector.training["seen"] = training_digests.encode_digests(digests)
    report = evaluate(label_detector, scenes)
    assert report.to_dict()["trained_on"] == count
    assert re.findall(r"trained on (\d+) of these 6 images", repr(report)) == ([str(count)] if count else [])


@pytest.mark.parametrize(("rules", "expected"), [("voc", False), ("coco", True)])
def test_a_note_says_when_cocos_limit_lowers_the_ap(rules, expected):
    dataset = create_dataset(["a"], [[("a", box) for box in create_grid_boxes(101)]])
    assert ("101 objects of one class" in repr(evaluate(LabelDetector(["a"]), dataset, rules=rules))) == expected


def test_a_note_counts_the_boxes_on_difficult_objects(label_detector, scenes):
    samples = [replace(scenes.samples[0], difficult=np.ones(1, bool)), *scenes.samples[1:]]
    assert "true_count omits: 1" in repr(evaluate(label_detector, replace(scenes, samples=samples), conf=0.2))


def test_the_readers_notes_are_logged_for_a_path(label_detector, scenes, caplog):
    directory = scenes.samples[0].path.parent
    (directory / "unlabelled.png").touch()
    with caplog.at_level("INFO", "mfc_np"):
        evaluate(label_detector, directory)
    assert "no label file describes them: 1" in caplog.text


def test_a_detector_that_is_not_thread_safe_runs_on_the_calling_thread(label_detector, scenes, monkeypatch):
    monkeypatch.setattr(LabelDetector, "is_thread_safe", False)
    evaluate(label_detector, scenes)
    assert set(label_detector.calling_threads) == {threading.current_thread()}


def test_a_detector_that_is_not_thread_safe_refuses_an_executor(label_detector, scenes, monkeypatch):
    monkeypatch.setattr(LabelDetector, "is_thread_safe", False)
    with ThreadPoolExecutor() as executor, pytest.raises(MfcError, match="executor"):
        evaluate(label_detector, scenes, executor)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rules", "COCO"), ("iou", "0.5"), ("iou", [2]), ("subset", 0), ("split", "val"), ("conf", 2), ("levels", 2)],
)
def test_an_invalid_option_is_refused_before_any_detection(label_detector, scenes, name, value):
    with pytest.raises(MfcError, match=name):
        evaluate(label_detector, scenes, **{name: value})
    assert label_detector.calling_threads == []


def test_the_command_prints_the_functions_metrics(model_file, coco_file, capsys):
    run_evaluate(model_file, coco_file, "--json", "--rules", "coco", "--iou", 0.3, "--conf", 0.1, "--subset", 2)
    actual = json.loads(capsys.readouterr().out)
    expected = evaluate(mfc_np.load(model_file), coco_file, levels=1, rules="coco", iou=0.3, conf=0.1, subset=2)
    assert actual == expected.to_dict()
    assert actual["images"] == 2 and {"box@0.3", "box@0.5:0.95"} < set(actual["mean"])


def test_the_command_warns_once_about_a_small_sample(model_file, coco_file, capsys):
    run_evaluate(model_file, coco_file)
    assert capsys.readouterr().err.count("only 3 images") == 1


def test_coco_results_overwrite_earlier_results(model_file, coco_file, tmp_path):
    for arguments in (["--subset", 1], []):
        run_evaluate(model_file, coco_file, "--coco-results", tmp_path / "results.json", *arguments)
    entries = json.loads((tmp_path / "results.json").read_text())
    assert {(entry["image_id"], entry["category_id"]) for entry in entries} == {(7, 5), (8, 5), (9, 5)}


def test_coco_results_overwrite_no_other_file(model_file, coco_file, tmp_path):
    (tmp_path / "list.json").write_text('[{"image": "a.jpg", "annotations": []}]')
    for path in (model_file, coco_file, tmp_path / "list.json", coco_file.with_name("0.png")):
        expected = path.read_bytes()
        with pytest.raises(MfcError, match="a COCO result file"):
            run_evaluate(model_file, coco_file, "--coco-results", path)
        assert path.read_bytes() == expected


def test_a_plain_model_is_evaluated_with_its_replaced_stage(model_file, coco_file):
    model, threads = mfc_np.load(model_file), set()

    def nms(*arguments, **options):
        threads.add(threading.current_thread())
        return boxes.nms(*arguments, **options)

    actual = evaluate(model.plain(nms=nms), coco_file, levels=1, iou=0.1).mean
    assert actual == pytest.approx(evaluate(model, coco_file, levels=1, iou=0.1).mean)
    assert actual["box@0.1"] > 0 and threads == {threading.current_thread()}


@pytest.mark.parametrize("conf", [0.2, 1])
def test_the_documented_conversions_preserve_a_result(shipped, conf):
    import_or_skip("pandas"), import_or_skip("supervision")
    text = (ROOT / "docs" / "evaluation.md").read_text(encoding="utf-8").split("## Using a result")[1]
    result = shipped(PHOTOS / "astronaut.jpg", levels=1, conf=conf)
    namespace = {"result": result}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), namespace)
    assert (len(result.boxes) > 0) == (conf < 1)
    assert namespace["frame"]["class"].tolist() == namespace["detections"]["class_name"].tolist() == result.names
    np.testing.assert_array_equal(namespace["frame"][["x0", "y0", "x1", "y1"]], result.boxes)
    np.testing.assert_array_equal(namespace["detections"].xyxy, result.boxes)
