"""Cells of the notebooks, run in this process: on the GPU stand-in, with bad input, and against their captions."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import mfc_np
from mfc_np import boxes, course
from tests.support.notebooks import find_code_cell, run_cells

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def resnet18_paper(shipped):
    return mfc_np.load("resnet18-paper")


@pytest.fixture(scope="module")
def notebook_6(resnet18_paper):
    """The namespace of notebook 6 after its detector has searched the new photograph."""
    texts = ["def compute_gradients", "train_set = ", "def compute_paper_targets", "def compute_feature_maps"]
    texts += ["def collect_examples", "def train_expert", "def train_detector", "def show_detections"]
    texts += ["def print_precision_and_recall", "def find_objects"]
    namespace = run_cells(6, *texts, model=resnet18_paper)
    exec(find_code_cell(6, "new_photo = ").replace("loaded", "detector"), namespace)
    return namespace


def run_own_objects_cell(namespace, directory):
    source = find_code_cell(6, "my_directory = None").replace(
        "my_directory = None", f"my_directory = {str(directory)!r}"
    )
    exec(source.replace("my_photo = None", "my_photo = 'cat'"), namespace)


def test_notebook_6_finds_one_box_for_each_object(notebook_6):
    assert sorted(notebook_6["result"].names) == ["disc", "tower", "triangle"]


def test_notebook_6_refuses_one_labelled_image(notebook_6, tmp_path):
    with pytest.raises(mfc_np.MfcError, match="at least 5 labelled images, got 1"):
        run_own_objects_cell(dict(notebook_6), course.write_scenes(tmp_path, 1))


def test_notebook_6_keeps_the_model_file_if_no_window_is_positive(notebook_6, tmp_path, monkeypatch):
    def compute_first_scale(samples, scales):
        return notebook_6["compute_feature_maps"](samples, scales[:1])

    monkeypatch.chdir(tmp_path)
    Path("mine.h5").write_text("previous model")
    directory = course.write_scenes("scenes", 5, heights=(8, 9))
    with pytest.raises(mfc_np.MfcError, match="no window fits"):
        run_own_objects_cell(notebook_6 | {"compute_feature_maps": compute_first_scale}, directory)
    assert Path("mine.h5").read_text() == "previous model"


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", False), ("sum", True)])
def test_figure_7_1_point_is_on_the_cat_only_with_the_sum(resnet18_paper, aggregate, expected):
    namespace = run_cells(7, "def paste_object", '("mean", "sum")', paper=resnet18_paper)
    point = resnet18_paper(namespace["scene"], levels=2, aggregate=aggregate).points[namespace["cat_class"]]
    top_left, bottom_right = namespace["true_box"].reshape(2, 2)
    assert np.all((top_left <= point) & (point <= bottom_right)) == expected


def test_figure_7_4_box_is_correct_only_after_regression(resnet18_paper):
    namespace = run_cells(7, "def paste_object", "def score_windows", "voted_boxes", paper=resnet18_paper)
    actual = [boxes.iou(step_boxes, namespace["true_box"]).mean() >= 0.5 for step_boxes in namespace["steps"].values()]
    assert actual == [False, False, True, True]


def test_notebook_9_gpu_scores_equal_the_cpu_scores(shipped, strict, capsys):
    namespace = run_cells(9, "choose_device()", fast_result=shipped(course.photo("cat")))
    assert namespace["device_model"].xp is strict
    assert "CPU's scores: True" in capsys.readouterr().out


def test_notebook_11_finds_the_astronaut_on_the_gpu(shipped, strict):
    strict.counts.clear()
    namespace = run_cells(11, "def compute_true_iou", "choose_device()")
    assert strict.counts["launches"] > 0
    assert namespace["compute_true_iou"](namespace["result"].boxes)[0] > 0.5
