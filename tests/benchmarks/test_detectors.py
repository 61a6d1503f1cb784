"""The benchmarks of the detectors and of selective search."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import mfc_np
from benchmarks import accuracy_cache, detectors, detr_processing, proposals
from benchmarks.detector_chart import STAGES, Measurement, draw_chart
from tests.support.helpers import draw_scenes, make_seeded_baseline
from tests.support.scripted_detector import create_result


@pytest.fixture
def dataset(home, tmp_path):
    return mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 4))


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(detectors, "PAUSE_SECONDS", 0)


def save_baseline(name, directory):
    model = make_seeded_baseline(name)
    model.classes = ("red", "blue", "green")
    mfc_np.save(model, directory / f"{name}.h5")
    return str(directory / f"{name}.h5")


def create_measurement(name, family, box_ap, seconds):
    return Measurement(name, family, dict.fromkeys(detectors.METRICS, box_ap), seconds, dict.fromkeys(STAGES, 0.01))


@pytest.mark.parametrize(("name", "expected"), [("multifc", STAGES[1:]), ("faster-rcnn", STAGES), ("yolo", STAGES[1:])])
def test_a_models_time_is_split_into_the_stages_that_it_has(model_file, dataset, tmp_path, name, expected):
    entry = detectors.load_model_entry(str(model_file) if name == "multifc" else save_baseline(name, tmp_path))
    (times,) = detectors.measure_times([entry], detectors.select_timing_images(dataset, 1))
    stage_seconds = detectors.create_measurement(entry, {}, times).stage_seconds
    assert tuple(stage for stage in STAGES if stage_seconds[stage] > 0) == expected


def test_the_command_writes_a_table_with_its_chart(tiny, dataset, tmp_path, capsys):
    arguments = ["--data", tmp_path / "scenes", "--models", save_baseline("yolo", tmp_path), "--detr-sizes"]
    detectors.main(list(map(str, [*arguments, "--timing-images", 1, "--out", tmp_path / "chart.png"])))
    assert "| `yolo` |" in capsys.readouterr().out and (tmp_path / "chart.png").stat().st_size > 0


def test_a_size_suffix_sets_image_size(model_file, dataset):
    entry = detectors.load_model_entry(f"{model_file}@280")
    with pytest.raises(mfc_np.MfcError, match="image_size"):  # the model's backbone is convolutional
        detectors.measure_accuracy(entry, dataset)


@pytest.mark.parametrize(("new_score", "expected_call_count"), [(0.9, 2), (0.5, 1 + 4)], ids=["same", "changed"])
def test_cached_results_are_reused_only_if_the_detector_still_gives_them(dataset, new_score, expected_call_count):
    calls = []

    def get_scores(score):
        def detect(image):
            calls.append(image)
            return create_result(["red"], [("red", score, [0, 0, 9, 9])])

        calls.clear()
        return [result.scores[0] for result in accuracy_cache.get_results("name", "key", detect, dataset)]

    get_scores(0.9)
    assert (get_scores(new_score), len(calls)) == (pytest.approx([new_score] * 4), expected_call_count)


@pytest.mark.parametrize(("box_ap", "expected"), [(70, 0.1), (75, 0.2), (69, None), (81, None)])
def test_detrs_time_is_interpolated_only_within_its_pareto_frontier(box_ap, expected):
    points = [create_measurement("detr", "DETR", *point) for point in ((70, 0.1), (80, 0.4), (78, 0.9))]
    assert detectors.interpolate_seconds(points, box_ap) == pytest.approx(expected)


def test_the_ratio_is_detrs_time_over_ours():
    ours, peer = create_measurement("ours", "MultiFC", 75, 0.1), create_measurement("detr", "DETR", 70, 0.1)
    table = detectors.format_measurements([ours, peer, create_measurement("detr", "DETR", 80, 0.4)])
    assert table.splitlines()[2].endswith("| 2.00 |")


def test_a_detr_query_is_a_detection_of_each_mapped_class():
    coco_indices = detr_processing.map_classes(["car", "sofa"], ["N/A", "couch", "truck", "car"])
    logits, boxes = np.log([[1e-9, 0.1, 0.5, 0.3, 0.1]]), np.array([[0.5, 0.5, 0.2, 0.4]])
    actual = detr_processing.postprocess(logits, boxes, (200, 100), ["car", "sofa"], coco_indices)
    assert (actual.names, actual.scores.tolist()) == (["car", "sofa"], pytest.approx([0.3, 0.1]))
    np.testing.assert_allclose(actual.boxes, [[80, 30, 120, 70]] * 2)


def test_the_labels_of_nearby_points_do_not_overlap():
    point = create_measurement("", "baseline", 0, 0.2)
    measurements = [replace(point, name=f"model-{n}", mean_ap={"box": 50 + n / 2}) for n in range(5)]
    axes = draw_chart(measurements, "title").axes[0]
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert len(boxes) == 5 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_the_quick_search_proposes_every_drawn_object(tmp_path, capsys):
    proposals.main(["--data", str(draw_scenes(tmp_path / "scenes", 2)), "--searches", "ours, quick"])
    _, _, recall, mean_best_iou, _ = capsys.readouterr().out.strip().splitlines()[-1].split(" | ")
    assert recall == "1.00" and float(mean_best_iou) > 0.8
