"""`check` accepts the worked solutions, rejects common wrong answers, and explains the failure."""

import linecache
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfc_np import boxes
from mfc_np.course import check, try_law
from mfc_np.course.checking import check_answer
from mfc_np.course.comparison import format_variable, results_match
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.running import call_answer
from mfc_np.training.gradient_check import check_loss_gradient
from tests.support.helpers import ROOT

SOLUTIONS = ROOT / "tutorials" / "solutions"

# For each exercise: a part of its solution, what a student might write in its place, and a part of the explanation.
PLANTED_MISTAKES = {
    "my_box_centers": [
        (") / 2", ") // 2", "Did you use //?"),
        ("top_left + bottom_right", "bottom_right - top_left", "half of the box's size"),
        ("(top_left + bottom_right) / 2", "top_left + bottom_right / 2", "not a width and a height"),
    ],
    "my_count_confident": [
        (">= conf", "> conf", "equals conf"),
        (">= conf", ">= 0.5", "not 0.5"),
        ("is_of_class & is_confident", "is_confident", "of this class"),
    ],
    "my_output_side": [
        ("stride + 1", "stride", "first position"),
        ("2 * pad", "pad", "both ends"),
        ("remaining_size // stride", "remaining_size / stride", "integers"),
    ],
    "my_conv2d": [
        ("out + bias", "out", "Add the bias"),
        ("weight[u, v,", "weight[v, u,", "swapped"),
        ("weight[u, v,", "weight[-1 - u, -1 - v,", "Do not flip"),
        ("slice(group * in_channels, (group + 1) * in_channels)", "slice(0, in_channels)", "group g of the channels"),
        ("(pad, pad), (0, 0)])", '(pad, pad), (0, 0)], "edge")', "the values are not"),
        ("filter_count), x.dtype)\n", "filter_count), x.dtype)\n    bias = bias.astype(int)\n", "values are not"),
        ("return out + bias", "return (out + bias).astype(int)", "fractions are lost"),
        ("] += cells", "] = cells", "in place of +="),
        ("[(0, 0), (pad, pad), (pad, pad), (0, 0)]", "pad", "pads every axis"),
        ("for group in range(groups)", "for group in range(min(groups, 2))", "values are not"),
    ],
    "my_max_pool": [
        (".max(axis=(1, 2))", ".max(axis=(1, 2), initial=0)", "can be negative"),
        (".max(axis=(1, 2))", ".mean(axis=(1, 2))", "not the maximum"),
        (".max(axis=(1, 2))", ".max()", "the values are not"),
        ("i * stride + size", "i * stride + stride", "the values are not"),
        ("channel_count), x.dtype", "channel_count), int", "fractions are lost"),
        (".max(axis=(1, 2))", ".max(axis=(1, 2), initial=-1000)", "values are not"),
    ],
    "my_lrn": [
        ("total / 5", "total", "not their sum"),
        ("(2, 2)])", '(2, 2)], "wrap")', "not neighbours"),
        ("** 0.75", "** 0.5", "the values are not"),
        ("total / 5", "total / np.convolve(np.ones(channel_count), np.ones(5))[2:-2]", "always divide by 5"),
        ("[(0, 0), (0, 0), (0, 0), (2, 2)]", "2", "pads every axis"),
    ],
    "my_window_places": [
        (" + 1):", "):", "last position"),
        ("(row, column))", "(column, row))", "not (column, row)"),
        ("columns - width", "rows - width", "shape of the result"),
    ],
    "my_window_box": [
        ("32, 35", "32, 0", "35 extra pixels are missing"),
        ("x0, y0, x1, y1", "y0, x0, y1, x1", "axes swapped"),
        ("return x0, y0, x1, y1", "return x0, y0, x1 - x0, y1 - y0", "not a width and a height"),
    ],
    "my_image_box": [
        ("left, top = corner", "left, top = 0, 0", "does not start at"),
        ("original[1] / resized[1]", "scale_x", "separate scale factors"),
        ("left, top = corner", "top, left = corner", "the values are not"),
    ],
    "my_iou": [
        ("area_a + area_b", "area_a + area_a", "used twice"),
        (
            "(area_a + area_b - intersection)",
            "np.ptp([*a[::2], *b[::2]]) / np.ptp([*a[1::2], *b[1::2]])",
            "around both",
        ),
        ("area_b - intersection", "area_b", "intersection twice"),
        ("max(width, 0) * max(height, 0)", "max(width * height, 0)", "A negative width"),
        ("max(width, 0) * max(height, 0)", "width * height", "are apart"),
    ],
    "my_blob": [
        ("(6 - ", "(7 - ", "zeros come after"),
        ("(6 - ", "0 * (6 - ", "in the middle"),
        ("row : row + height, column : column + width", "column : column + height, row : row + width", "fails"),
        ("feature_map.dtype", "int", "fractions are lost"),
        ("] = cells", "] = np.maximum(cells, 0)", "values are not"),
        ("feature_map.shape[2]), feature_map.dtype)", "feature_map.shape[2]), np.uint8)", "fractions are lost"),
    ],
    "my_expert": [
        ("np.maximum(x @ weight_a + bias_a, 0)", "x @ weight_a + bias_a", "ReLU between"),
        ("hidden @ weight_b + bias_b", "np.maximum(hidden @ weight_b + bias_b, 0)", "no ReLU after"),
        ("weight_a + bias_a, 0)", "weight_a, 0) + bias_a", "the values are not"),
    ],
    "my_softmax": [
        (" - logits.max(axis=1, keepdims=True)", "", "overflows"),
        ("logits.max(axis=1, keepdims=True)", "logits.max()", "each row separately"),
        ("axis=1", "axis=0", "not each column"),
        ("logits.max(", "logits.mean(", "mean or minimum"),
        ("logits.max(", "logits.min(", "mean or minimum"),
        (", keepdims=True", "", "keepdims=True"),
    ],
    "my_score_map": [
        ("y0:y1, x0:x1", "x0:x1, y0:y1", "axes swapped"),
        ("y0:y1, x0:x1", "y0 : y0 + y1, x0 : x0 + x1", "not a width and a height"),
        ("y0:y1, x0:x1", "y0:, x0:", "the values are not"),
        ("y0:y1, x0:x1", "y0 : y1 + 1, x0 : x1 + 1", "outside the box"),
        ("score**5", "score", "fifth power"),
        ("np.maximum(count, 1)", "count", "not 0 / 0"),
        ("+= score**5", "= score**5", "in place of +="),
        ("+= 1", "+= score > 0", "values are not"),
    ],
    "my_nms": [
        ("argsort(-scores)", "argsort(scores)", "highest score"),
        (
            "for keep_index in keep_indices",
            "for keep_index in np.flatnonzero(scores > scores[index])",
            "must not remove others",
        ),
        ("> threshold", ">= threshold", "equals the threshold"),
        ("return keep_indices", "return sorted(keep_indices)", "best box must come first"),
        ("if not is_duplicate", "if not is_duplicate and scores[index] > 0", "shape of the result"),
        ("np.argsort(-scores)", "np.argsort(-scores)[:10]", "arrays from notebook 5"),
    ],
    "my_loss_gradient": [
        (" / len(labels)", "", "not a sum"),
        ("probabilities - targets", "targets - probabilities", "sign is wrong"),
        ("np.arange(len(labels)), labels", ":, labels", "the values are not"),
    ],
    "my_linear_backward": [
        ("grad.sum(axis=0)", "grad.mean(axis=0)", "Do not divide by N"),
        ("x.T @ grad", "grad.T @ x", "transposed"),
        ("return grad_x, grad_weight, grad_bias", "return grad_weight, grad_bias", "must return 3 values"),
    ],
    "my_expert_backward": [
        (" * (hidden > 0)", "", "ReLU's step is missing"),
        ("(hidden > 0)", "(grad_hidden > 0)", "sign of its forward input"),
        ("np.maximum(x @ weight_a + bias_a, 0)", "x @ weight_a + bias_a", "not the ReLU's input"),
    ],
    "my_encode": [
        ("shift / 0.1, log_growth / 0.2", "shift, log_growth", "units of"),
        ("center) / size", "center) / target_size", "not of the target"),
        ("np.log(", "(", "logarithms"),
    ],
    "my_decode": [
        ("offsets[:2] * size", "offsets[:2]", "not in pixels"),
        ("new_center - new_size / 2, new_center + new_size / 2", "new_center, new_size", "two corners"),
        ("np.exp(0.2 * offsets[2:])", "(1 + 0.2 * offsets[2:])", "the values are not"),
    ],
    "my_patches": [
        (".transpose(0, 2, 1, 3, 4)", "", "strips"),
        ("(0, 2, 1, 3, 4)", "(2, 0, 1, 3, 4)", "not their order"),
        ("(0, 2, 1, 3, 4)", "(0, 2, 4, 1, 3)", "the values are not"),
        ("return by_patch", "return by_patch.astype(int)", "fractions are lost"),
    ],
    "my_layer_norm": [
        ("axis=1", "axis=0", "over its channels"),
        (" + 0.000001", "", "variance 0"),
        ("np.sqrt(variance + 0.000001)", "(variance + 0.000001)", "the values are not"),
        ("np.sqrt(variance + 0.000001)", "(np.sqrt(variance) + 0.000001)", "inside the square root"),
        (", keepdims=True", "", "keepdims=True"),
    ],
    "my_attention": [
        (" / np.sqrt(head_width)", "", "not scaled"),
        ("query.shape[1]", "len(query)", "not the number of tokens"),
        ("axis=1", "axis=0", "wrong axis"),
    ],
    "my_nested_sums": [
        (".cumsum(axis=1)", "", "smaller widths"),
        (".cumsum(axis=0)", "", "smaller heights"),
        ("axis=1", "axis=2", "the values are not"),
        ("parts.cumsum(axis=0)", "parts.cumsum(axis=0, dtype=int)", "fractions are lost"),
    ],
    "my_winograd_saving": [
        ("tile - 1", "tile", "Count the inputs"),
        ("plain_count / input_count**2", "tile * kernel / input_count", "one dimension"),
        ("plain_count / input_count**2", "input_count**2 / plain_count", "inverted"),
    ],
    "my_histogram": [
        ("arctan2(dy, dx)", "arctan2(dx, dy)", "swapped"),
        ("np.sqrt(dx**2 + dy**2)", "np.ones_like(dx)", "not 1"),
        ("% 180", "% 360 / 2", "not 360"),
        ("np.arctan2(dy, dx)) % 180", "np.arctan2(dy, dx)) + 180 * (dy < 0)", "Yours is in no bin"),
        ("(degrees // 20).astype(int)", "np.where((dy == 0) & (dx < 0), 8, degrees // 20)", "Yours is in bin 8"),
        (
            "return np.array([lengths[bins == index].sum() for index in range(9)])",
            "h = np.zeros(9); np.add.at(h, bins + 9 * (dy == 0) * (dx < 0), lengths); return h",
            "exactly 180 degrees",
        ),
        (
            "return np.array([lengths[bins == index].sum() for index in range(9)])",
            "h = np.zeros(9); h[bins] += lengths; return h",
            "only its last pixel",
        ),
    ],
    "my_hinge_loss": [
        ("np.maximum(0, 1 - signed_margins)", "1 - signed_margins", "negative loss"),
        ("losses.mean()", "losses.sum()", "not the sum"),
        ("1 - signed_margins", "-signed_margins", "under 1"),
    ],
    "my_roi_pool": [
        ("math.ceil", "math.floor", "round both down"),
        ("math.floor", "math.ceil", "round both up"),
        ("region.dtype", "int", "fractions are lost"),
        (".max(axis=(0, 1))", ".max()", "separate maximum"),
        ("out[i, j]", "out[j, i]", "swapped"),
    ],
    "my_responsible_cell": [
        (
            "int(y / height * grid_size), int(x / width * grid_size)",
            "int(x / width * grid_size), int(y / height * grid_size)",
            "swapped",
        ),
        ("int(", "round(", "Round down"),
        ("y / height", "y / width", "the values are not"),
    ],
    "my_mirror": [
        ("width - x1, y0, width - x0", "width - x0, y0, width - x1", "left edge is the right edge"),
        ("width - x", "width - 1 - x", "not to width - 1"),
        ("width - x1, y0, width - x0, y1", "width - x1, width - y1, width - x0, width - y0", "the values are not"),
    ],
    "my_windows_over": [
        ("max_start - min_start + 1", "window_size", "near an edge"),
        ("min(cell, map_size - window_size)", "cell", "far edge"),
        ("max_start - min_start + 1", "min(cell + 1, map_size - cell, window_size)", "both edges"),
    ],
    "my_focal_loss": [
        ("weights + weight_slopes * log_p", "weights", "product rule"),
        ("class_loss + box_loss", "class_loss", "The value is wrong"),
        ("shifted - np.log(np.exp(shifted).sum(", "np.log(np.exp(shifted)) - np.log(np.exp(shifted).sum(", "200"),
        ("p * grad_log_p.sum(axis=1, keepdims=True)", "p * grad_log_p", "shape of grad is right"),
    ],
}


def define_function(code, name):
    """The function `name`, after `code` has run as a notebook's cell does."""
    namespace = {"np": np, "boxes": boxes, "check": check}
    linecache.cache["<cell>"] = (len(code), None, code.splitlines(keepends=True), "<cell>")
    exec(compile(code, "<cell>", "exec"), namespace)
    return namespace[name]


def read_solution(name):
    return (SOLUTIONS / f"{EXERCISES[name].notebook:02}.py").read_text()


def check_code(code, name):
    return check_answer(EXERCISES[name], define_function(code, name))


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_is_correct(name):
    actual = check_code(read_solution(name), name)
    assert actual.status == "correct", actual.explanation


@pytest.mark.parametrize("name", EXERCISES)
def test_stub_is_not_attempted(name, capsys):
    define_function(EXERCISES[name].stub, name)
    assert capsys.readouterr().out.startswith(f"{name}: not attempted.")


@pytest.mark.parametrize(
    ("name", "original", "replacement", "expected"),
    [
        pytest.param(name, *row, id=f"{name}-{index}")
        for name, rows in PLANTED_MISTAKES.items()
        for index, row in enumerate(rows)
    ],
)
def test_planted_mistake_is_explained(name, original, replacement, expected):
    assert original in read_solution(name)
    actual = check_code(read_solution(name).replace(original, replacement), name)
    assert actual.status == "not yet"
    assert expected in actual.explanation


def test_focal_loss_gradient_matches_finite_differences():
    actual = check_loss_gradient(EXERCISES["my_focal_loss"].reference)
    assert actual, repr(actual)


def test_every_exercise_has_at_least_three_planted_mistakes():
    assert [name for name in EXERCISES if len(PLANTED_MISTAKES[name]) < 3] == []


def test_every_notebook_has_an_exercise():
    assert {exercise.notebook for exercise in EXERCISES.values()} == set(range(1, 14))


@pytest.mark.parametrize("exercise", EXERCISES.values(), ids=EXERCISES)
def test_each_common_mistake_fails_on_an_example(exercise):
    def is_detected(mistake, case):
        call = call_answer(mistake, case)
        return call.error is None and not results_match(call.value, exercise.reference(*case), exercise.output_names)

    mistakes = exercise.mistakes.items()
    assert [hint for hint, f in mistakes if not any(is_detected(f, case) for case in exercise.examples)] == []


@pytest.mark.parametrize("name", EXERCISES)
def test_an_example_has_a_fraction_unless_the_result_is_an_integer(name):
    """Otherwise an answer that writes into an array of integers could pass."""
    exercise = EXERCISES[name]
    results = [exercise.reference(*case) for case in exercise.examples]
    arrays = [np.asarray(part) for result in results for part in (result if exercise.output_names else [result])]
    is_integer = name == "my_window_box" or all(array.dtype.kind == "i" for array in arrays)
    assert any((array % 1).any() for array in arrays) != is_integer


@pytest.mark.parametrize(
    ("name", "original", "replacement"),
    [
        ("my_iou", "area_b - intersection)", "area_b - intersection + 1e-9)"),
        ("my_softmax", "shifted = logits -", "shifted = logits.astype(float) -"),
        ("my_histogram", "np.degrees(np.arctan2(dy, dx)) % 180", "np.arctan2(dy, dx) % np.pi * 180 / np.pi"),
        ("my_responsible_cell", "int(y / height * grid_size)", "int(y // (height / grid_size))"),
        ("my_conv2d", "filter_count), x.dtype)", "filter_count))"),
    ],
)
def test_other_rounding_is_accepted(name, original, replacement):
    assert original in read_solution(name)
    actual = check_code(read_solution(name).replace(original, replacement), name)
    assert actual.status == "correct", actual.explanation


def test_failing_case_is_shrunk_with_the_students_parameter_names():
    code = "def my_output_side(side, kernel, stride, pad):\n    return (side - kernel) // stride + 1"
    lines = [line.strip() for line in check_code(code, "my_output_side").explanation.splitlines()]
    assert lines[1:5] == ["side = 1", "kernel = 1", "stride = 1", "pad = 1"]
    assert lines[6:] == ["yours = 1", "expected = 3", "Hint: The padding makes the input larger."]


def test_large_wrong_result_shows_its_first_wrong_element():
    code = read_solution("my_nested_sums").replace("return ", "return (parts.size < 100) * ")
    assert "differ. The first is at [0, 0, 0]:\n    yours = 0\n" in check_code(code, "my_nested_sums").explanation


def test_blob_is_printed_with_one_line_for_each_row():
    lines = format_variable("yours", np.arange(72).reshape(6, 6, 2) + 0.5).splitlines()
    assert [line.count(".5") for line in lines] == [12] * 6
    assert len({line.index(".5") for line in lines}) == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("intersection = a[0] * b[0]", "Is a `return` missing?"),
        ("return ...", "Replace the ... with your code"),
        ("return 'half'", "must be a number"),
        ("return [1, [2, 3]]", "must be a number"),
        ("return a[7]", "IndexError: index 7 is out of bounds for axis 0 with size 4\nin this line of my_iou:"),
        ("return np.stack([a, b[:2]])", "my_iou:\n    return np.stack"),
        ("return my_iou(a, b)", "RecursionError"),
        ("raise SystemExit", "SystemExit"),
        ("while a[0] < a[2]: b = a", "a loop never ends"),
        ("a += 1; return 0", "changed its argument a"),
        ("return boxes.iou(a[None], b[None]).item()", "calls mfc_np.boxes.iou"),
        ("return np.nan", "yours = nan"),
    ],
)
def test_broken_answer_gets_a_short_explanation(body, expected, capsys):
    check(define_function(f"def my_iou(a, b):\n    {body}", "my_iou"))
    actual = capsys.readouterr().out
    assert actual.startswith("my_iou: not yet.")
    assert expected in actual
    assert len(actual.splitlines()) <= 8


def test_stdout_is_shown_only_for_the_failing_case(capsys):
    check(define_function("def my_iou(a, b): print('here'); return 2", "my_iou"))
    assert capsys.readouterr().out.count("here") == 1


def test_answer_that_depends_on_earlier_calls_is_rejected():
    code = read_solution("my_iou") + "\nsolution, calls = my_iou, []\ndef my_iou(a, b):\n    calls.append(1)\n"
    actual = check_code(code + "    return solution(a, b) + (len(calls) == 12)", "my_iou")
    assert "different results" in actual.explanation


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (define_function("def my_iuo(a, b): ...", "my_iuo"), "such as my_iou"),
        (define_function("def my_iou(a): return 1", "my_iou"), "these arguments: my_iou(a, b)"),
        (0.5, "without brackets"),
    ],
)
def test_misuse_of_check_is_explained(answer, expected, capsys):
    check(answer)
    assert expected in capsys.readouterr().out


def test_check_continues_after_a_failure(capsys):
    check(define_function("def my_iou(a, b): return 1 / 0", "my_iou"), define_function("def my_lrn(x): ...", "my_lrn"))
    assert "my_lrn: not attempted" in capsys.readouterr().out


@pytest.mark.parametrize(("indices", "expected"), [("n, i, j, f", "correct"), ("n, i, j, f, u, v, c", "not yet")])
def test_convolution_may_loop_over_outputs_but_not_over_products(indices, expected):
    code = f"""
def my_conv2d(x, weight, bias, stride, pad, groups):
    x = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    kernel, _, depth, filters = weight.shape
    out = np.zeros((len(x), *((size - kernel) // stride + 1 for size in x.shape[1:3]), filters))
    u = v = c = slice(None)
    for {indices} in np.ndindex((*out.shape, kernel, kernel, depth)[: {len(indices.split())}]):
        patch = x[n, i * stride :, j * stride :, f * groups // filters * depth :][:kernel, :kernel, :depth]
        out[n, i, j, f] += (patch[u, v, c] * weight[u, v, c, f]).sum()
    return out + bias
"""
    assert check_code(code, "my_conv2d").status == expected


def test_check_opens_no_solution_or_backbone():
    code = """
import sys
sys.addaudithook(lambda event, args: event == "open" and "solutions" in str(args[0]) and print("opened", args[0]))
import h5py
h5py.File = None
from mfc_np.course import check
from mfc_np.course.exercises import EXERCISES
for exercise in EXERCISES.values():
    exercise.notebook_cases()
def my_box_centers(b): return b[:, :2] / 2 + b[:, 2:] / 2
check(my_box_centers)
"""
    stdout = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert stdout.startswith("my_box_centers: correct.")
    assert "opened" not in stdout


def make_law(function):
    return given(n=st.integers(0, 100))(function)


def hold_always(n):
    assert n >= 0


def fail_in_two_lines(n):
    if n % 2:
        raise AssertionError("odd")
    if n > 5:
        raise AssertionError("large")


def divide_by_zero(n):
    assert 1 / n


@pytest.mark.parametrize(
    ("law", "expected_parts"),
    [
        (make_law(hold_always), ["hold_always: held on every case"]),
        (make_law(fail_in_two_lines), ["BROKEN: AssertionError: odd", "n=1", "BROKEN: AssertionError: large", "n=6"]),
        (make_law(divide_by_zero), ["it raised ZeroDivisionError", "assert 1 / n", "n=0"]),
        (hold_always, ["hold_always: not tried. Put @given"]),
        (None, ["without brackets"]),
    ],
)
def test_try_law_prints_the_outcome(law, expected_parts, capsys):
    try_law(law)
    actual = capsys.readouterr().out
    assert [part for part in expected_parts if part not in actual] == []
