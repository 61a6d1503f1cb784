"""Answers travel from saved notebooks to an instructor's scores, and to the plain path.

Each file that has an answer costs a subprocess, so many tests share one graded class.
"""

import csv
import io
import json
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import PAPER, make_seeded_model
from mfc_np import backbones
from mfc_np.course import my_stages, photo, select_answers
from mfc_np.course.__main__ import main
from mfc_np.course.adapters import PAPER_ADAPTERS, TRANSFORMER_ADAPTERS, build_stage_arguments, select_adapters
from mfc_np.course.answers import Job, collect_answers
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.submissions import read_submission
from tests.support.helpers import ROOT, SMALL, TINY_VIT, assert_close

SOLUTIONS = ROOT / "tutorials" / "solutions"
CENTERS = "def my_box_centers(boxes):\n    return halve(boxes[:, :2] + boxes[:, 2:])"

# Exercise: the cells that answer it correctly in IPython.
CORRECT_CELLS = {
    "my_mirror": [
        "from numpy import *",
        "def my_mirror(b, w):\n    return stack([w - b[:, 2], b[:, 1], w - b[:, 0], b[:, 3]], axis=1)",
    ],
    "my_nested_sums": [
        "try:\n    import cupy_is_missing as xp\nexcept ImportError:\n    import numpy as xp",
        "xp.max?\ndef my_nested_sums(parts):\n    return xp.cumsum(xp.cumsum(parts, 0), 1)",
    ],
    "my_box_centers": [f"def halve(x):\n    return x // 2\n{CENTERS}", "def halve(x):\n    return x / 2"],
    "my_winograd_saving": [
        "M = [0, 0]\nM[:] = 1, 2\ndef my_winograd_saving(t, k):\n    return (t * k / (t + k - M[0])) ** M[1]",
        "M = 'a later cell reuses the name'",
    ],
    "my_output_side": [
        "timing = %timeit -o -n1 -r1 1 + 1\nif True:\n    %time ONE = 1\n"
        "def my_output_side(n, k, s, p):\n    return (n + 2 * p - k) // s + ONE",
        EXERCISES["my_output_side"].stub,
    ],
    "my_hinge_loss": [
        "open('only the student has this file')\nfrom student_module import clip_below\n"
        "def my_hinge_loss(m, s):\n    return clip_below(1 - m * s).mean()"
    ],
    "my_windows_over": [
        "%%time\ndef my_windows_over(c, n, k):\n    return len([s for s in range(n - k + 1) if s <= c < s + k])"
    ],
}

# Exercise: a cell with a wrong answer, and a part of the explanation.
WRONG_CELLS = {
    "my_iou": ("def my_iou(a, b):\n    return missing(a)", "name 'missing' is not defined\nin this line of my_iou:"),
    "my_lrn": ("from nowhere import lrn\ndef my_lrn(x):\n    return lrn(x)", "ModuleNotFoundError"),
    "my_softmax": ("def my_softmax(logits):\n    return logits +", "is not valid Python"),
    "my_encode": ("my_encode = 3", "must be a function"),
    "my_decode": ("def my_decode(a, b):\n    return " + "-" * 20_000 + "1", "is not valid Python"),
}


def write_notebook(path, *cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "def my_iou(a, b): no"}, *code]}))
    return path


def load_solutions(*numbers):
    namespace = {}
    for number in numbers:
        exec((SOLUTIONS / f"{number:02}.py").read_text(), namespace)
    return namespace


def capture_stdout(function, *arguments, **options):
    """The result of the call, and what it printed."""
    with redirect_stdout(io.StringIO()) as stdout:
        return function(*arguments, **options), stdout.getvalue()


@pytest.fixture(scope="module")
def student_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("student")
    (directory / "student_module.py").write_text("def clip_below(x):\n    return x.clip(0)")
    return directory


@pytest.fixture(scope="module")
def answers(student_directory):
    cells = [f"!touch {student_directory}/by_shell", "open('by_python', 'w')", "raise SystemExit", "input()"]
    cells += [cell for cells in CORRECT_CELLS.values() for cell in cells] + [cell for cell, _ in WRONG_CELLS.values()]
    cells.append(EXERCISES["my_blob"].stub)
    return collect_answers(Job(cells, list(EXERCISES), str(student_directory), timeout=300, pickle_functions=True))


@pytest.mark.parametrize("name", CORRECT_CELLS)
def test_answer_that_is_correct_in_ipython_is_accepted(answers, name):
    assert answers[name].result.status == "correct", answers[name].result.explanation


@pytest.mark.parametrize("name", CORRECT_CELLS)
def test_correct_function_runs_in_the_calling_process(answers, name):
    case = EXERCISES[name].examples[0]
    np.testing.assert_allclose(answers[name].function(*case), EXERCISES[name].reference(*case), rtol=1e-5)


@pytest.mark.parametrize("name", WRONG_CELLS)
def test_answer_that_cannot_run_is_explained(answers, name):
    assert answers[name].result.status == "not yet"
    assert WRONG_CELLS[name][1] in answers[name].result.explanation


def test_only_attempted_exercises_have_an_answer(answers):
    assert set(answers) == {*CORRECT_CELLS, *WRONG_CELLS}


def test_cells_leave_the_students_directory_unchanged(answers, student_directory):
    assert [path.name for path in student_directory.iterdir()] == ["student_module.py"]


def test_statement_that_exceeds_the_timeout_is_skipped(tmp_path):
    cell = "import time\ntime.sleep(1000)\ndef my_iou(a, b, never_defined=time.sleep(1000)):\n    return 0"
    actual = collect_answers(Job([cell], ["my_iou"], str(tmp_path), timeout=2))
    assert str(actual["my_iou"].result) == "not yet. A statement of code cell 1 exceeded the timeout of 2 seconds"


def test_check_that_ends_the_process_loses_only_its_answer(tmp_path):
    cells = ["import os\ndef my_iou(a, b):\n    os._exit(3)", *CORRECT_CELLS["my_box_centers"]]
    actual = collect_answers(Job(cells, ["my_iou", "my_box_centers"], str(tmp_path), timeout=300))
    assert str(actual["my_iou"].result) == "not yet. Its check ended the Python process."
    assert actual["my_box_centers"].result.status == "correct"


def test_answer_may_use_a_variable_that_needs_a_backbone(shipped, tmp_path):
    cells = ["import mfc_np\nmodel = mfc_np.load('resnet18')", "TWO = model.trunk.architecture.blob / 3"]
    cells.append(f"def halve(x):\n    return x / TWO\n{CENTERS}")
    actual = collect_answers(Job(cells, ["my_box_centers"], str(tmp_path), timeout=300))
    assert actual["my_box_centers"].result.status == "correct"


@pytest.fixture(scope="module")
def class_rows(tmp_path_factory):
    """The CSV rows of a class whose assignment is notebook 1, by student."""
    root = tmp_path_factory.mktemp("handed-in")
    solution = (SOLUTIONS / "01.py").read_text()
    write_notebook(root / "nested" / "course" / "1.ipynb", solution.partition("\n")[2])
    write_notebook(root / "=file.ipynb", *CORRECT_CELLS["my_box_centers"], "def my_count_confident(*_): return 1")
    write_notebook(root / "copied" / "1.ipynb", EXERCISES["my_box_centers"].stub)
    write_notebook(root / "copied" / ".ipynb_checkpoints" / "1.ipynb", solution)
    files = {
        "copied/solutions/01.py": solution,
        "copied/venv/pyvenv.cfg": "",
        "copied/venv/lib/exercises.py": solution.partition("\n")[2],
        "truncated/1.ipynb": '{"cells": [',
        "deep/1.ipynb": "[" * 100_000,
        "archive.zip": "PK",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "empty").mkdir()
    _, stdout = capture_stdout(main, [*map(str, root.iterdir()), "--csv", "--timeout", "300"])
    return {row["student"]: row for row in csv.DictReader(io.StringIO(stdout))}


@pytest.mark.parametrize(
    ("student", "correct_count", "last_status", "problem"),
    [
        ("nested", 2, "correct", ""),
        ("'=file.ipynb", 1, "not yet", ""),
        ("copied", 0, "not attempted", "has the course's worked solutions"),
        ("truncated", 0, "not graded", "1.ipynb: cannot be read"),
        ("deep", 0, "not graded", "1.ipynb: cannot be read"),
        ("archive.zip", 0, "not graded", "no notebook or Python file"),
        ("empty", 0, "not attempted", "no files"),
    ],
)
def test_csv_has_a_row_whatever_was_handed_in(class_rows, student, correct_count, last_status, problem):
    row = class_rows[student]
    assert (row["correct"], row["total"], row["my_count_confident"]) == (str(correct_count), "2", last_status)
    assert problem in row["problems"] if problem else row["problems"] == ""


def test_json_has_a_line_for_each_directory(tmp_path, capsys):
    paths = [write_notebook(tmp_path / name / "1.ipynb").parent for name in ("a", "b")]
    main([*map(str, paths), "--notebooks", "9", "--json"])
    actual = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    exercises = {"my_nested_sums": "not attempted", "my_winograd_saving": "not attempted"}
    assert actual == [
        {"paths": [str(path)], "correct": 0, "total": 2, "exercises": exercises, "problems": []} for path in paths
    ]


def test_correct_answer_in_any_listed_file_counts(tmp_path, capsys, caplog):
    wrong = write_notebook(tmp_path / "1.ipynb", "def my_box_centers(boxes): return boxes")
    main([str(SOLUTIONS / "01.py"), str(wrong), "--notebooks", "1", "--timeout", "300"])
    assert capsys.readouterr().out.endswith("\n2 of 2 correct\n")
    assert "are graded as one student" in caplog.text


def test_missing_path_is_an_error(tmp_path):
    with pytest.raises(mfc_np.MfcError, match="elsewhere: no such file or directory"):
        read_submission([tmp_path / "elsewhere"])


def make_paper_model(backbone_name):
    """The paper's settings with a narrow neck, and seeded weights."""
    settings = replace(PAPER, transfer_fc=False, projection=0, fc6=16, fc7=16, fc_a=16)
    return make_seeded_model(backbones.architecture(backbone_name), settings, class_count=2)


@pytest.fixture(scope="module")
def paper():
    return make_paper_model("alexnet")


@pytest.fixture(scope="module")
def stage_report(paper, tmp_path_factory):
    """The stages and the output of `my_stages`, for a student with some correct and some wrong answers."""
    directory = tmp_path_factory.mktemp("course")
    wrong_lrn = "def my_lrn(x):\n    return x[9]"
    write_notebook(directory / "4.ipynb", (SOLUTIONS / "04.py").read_text(), wrong_lrn, EXERCISES["my_conv2d"].stub)
    (directory / "5.ipynb").write_text("{")
    return capture_stdout(my_stages, {"my_softmax": lambda logits: logits}, directory, paper)


def test_my_stages_returns_only_correct_answers(stage_report):
    assert set(stage_report[0]) == {"blobs", "expert"}


@pytest.mark.parametrize(
    "expected",
    [
        "my_blob  yours  from 4.ipynb",
        "my_lrn   ours  the answer in 4.ipynb is not correct",
        "my_softmax   ours  the answer in this notebook is not correct",
        "my_conv2d   ours  no saved answer; it is in notebook 2",
        "It raised IndexError: index 9",
        "5.ipynb: cannot be read",
    ],
)
def test_my_stages_says_whose_function_runs_with_the_reason(stage_report, expected):
    assert expected in stage_report[1]


@pytest.mark.parametrize(("backbone_name", "answer_count"), [("alexnet", 12), ("resnet18-layer3", 11)])
def test_solutions_as_stages_give_the_models_result(backbone_name, answer_count, tmp_path):
    model, image = make_paper_model(backbone_name), photo("cat")
    stages, stdout = capture_stdout(my_stages, load_solutions(2, 3, 4, 5), tmp_path, model)
    assert f"{answer_count} of {answer_count} functions are yours" in stdout
    actual, expected = (detector(image, levels=1, conf=0) for detector in (model.plain(**stages), model))
    for name in ("class_scores", "score_maps", "boxes", "scores"):
        assert_close(getattr(actual, name), getattr(expected, name), 1e-3)


def test_my_stages_defaults_to_the_trunk_that_replaces_a_missing_alexnet(home, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("MFC_BACKBONES", raising=False)
    my_stages({}, tmp_path)
    assert "0 of 11 functions are yours" in capsys.readouterr().out


def test_transformer_solutions_as_stages_give_the_models_result(tmp_path):
    model, image = make_seeded_model(TINY_VIT, SMALL, class_count=2), photo("cat")
    stages, _ = capture_stdout(my_stages, load_solutions(8), tmp_path, model)
    assert set(stages) == {stage for stage, _ in TRANSFORMER_ADAPTERS.values()}
    assert_close(model.plain(**stages)(image, levels=1).class_scores, model(image, levels=1).class_scores, 1e-3)


def test_my_patches_does_not_replace_the_convolutions_of_a_stride_8_backbone():
    assert set(select_adapters(backbones.architecture("resnet18-dinov2"))) == {"my_layer_norm", "my_attention"}


@pytest.mark.parametrize("names", [["my_iou"], ["my_iou", "my_nms"]])
def test_students_iou_runs_with_or_without_their_nms(paper, names):
    functions = {"my_iou": lambda a, b: 0.0, "my_nms": load_solutions(5)["my_nms"]}
    plain = paper.plain(**build_stage_arguments({name: functions[name] for name in names}, PAPER_ADAPTERS))
    without_suppression, usual = (model(photo("cat"), levels=1, conf=0) for model in (plain, paper))
    assert len(without_suppression.boxes) > len(usual.boxes)


def test_select_answers_replaces_wrong_answers_with_the_reference(capsys):
    defined = {"my_iou": load_solutions(3)["my_iou"], "my_softmax": lambda logits: logits}
    actual = select_answers(defined, "my_iou", "my_softmax", "my_lrn")
    assert actual == (defined["my_iou"], EXERCISES["my_softmax"].reference, EXERCISES["my_lrn"].reference)
    assert "my_softmax: ours runs, because yours is not correct yet.\n    The smallest case" in capsys.readouterr().out
