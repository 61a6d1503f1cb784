"""The conventions that every saved notebook follows."""

import re

import pytest

from mfc_np.course.exercises import EXERCISES
from tests.support.notebooks import NOTEBOOK_PATHS, get_notebook_number, read_cells, read_sources

each_notebook = pytest.mark.parametrize("path", NOTEBOOK_PATHS, ids=lambda path: path.stem)


def read_outputs(path):
    return [output for cell in read_cells(path, "code") for output in cell["outputs"]]


def has_figure(cell):
    return any(mime.startswith("image/") for output in cell.get("outputs", ()) for mime in output.get("data", ()))


def test_notebooks_are_numbered_from_1_to_13():
    assert [get_notebook_number(path) for path in NOTEBOOK_PATHS] == list(range(1, 14))


@each_notebook
def test_title_has_the_notebook_number(path):
    assert read_sources(path, "markdown")[0].startswith(f"# {get_notebook_number(path)}. ")


@each_notebook
@pytest.mark.parametrize("expected", ["you will be able to", "classroom.md#one-notebook-by-itself"])
def test_introduction_has_the_required_part(path, expected):
    assert expected in read_sources(path, "markdown")[0]


@each_notebook
def test_first_code_cell_calls_setup(path):
    assert "setup()" in read_sources(path, "code")[0]


@each_notebook
def test_last_cell_has_a_summary(path):
    assert "## Summary" in read_sources(path, "markdown")[-1]


@each_notebook
def test_last_line_links_to_the_adjacent_notebooks(path):
    number = get_notebook_number(path)
    expected = {"README.md", *(other.name for other in NOTEBOOK_PATHS if abs(get_notebook_number(other) - number) == 1)}
    actual = set(re.findall(r"\]\((.*?)\)", read_sources(path, "markdown")[-1].splitlines()[-1]))
    assert actual == expected


@each_notebook
def test_text_has_at_least_1000_words(path):
    assert len(" ".join(read_sources(path, "markdown")).split()) >= 1000


@each_notebook
def test_exercise_cells_are_the_unanswered_stubs(path):
    expected = [exercise.stub for exercise in EXERCISES.values() if exercise.notebook == get_notebook_number(path)]
    actual = [source for source in read_sources(path, "code") if "check(my_" in source]
    assert sorted(actual) == sorted(expected)


@each_notebook
def test_text_links_to_the_solutions(path):
    assert f"](solutions/{path.name[:2]}.py)" in "".join(read_sources(path, "markdown"))


@each_notebook
def test_each_open_question_has_an_answer(path):
    text = "".join(read_sources(path, "markdown"))
    assert text.count("<details>") == len(re.findall("Then think about this|consider the law", text))


@each_notebook
def test_every_code_cell_was_executed_in_order(path):
    actual = [cell["execution_count"] for cell in read_cells(path, "code")]
    assert actual == list(range(1, len(actual) + 1))


@each_notebook
def test_no_saved_output_is_an_error(path):
    assert [output for output in read_outputs(path) if output["output_type"] == "error"] == []


@each_notebook
def test_no_saved_output_is_a_widget(path):
    """Without the kernel that created it, JupyterLab shows a saved widget as "model not found"."""
    assert [mime for output in read_outputs(path) for mime in output.get("data", ()) if "widget" in mime] == []


@each_notebook
def test_each_figure_is_followed_by_its_numbered_caption(path):
    cells = read_cells(path)
    actual = [cells[index + 1]["source"].split(".**")[0] for index, cell in enumerate(cells) if has_figure(cell)]
    assert actual == [f"**Figure {get_notebook_number(path)}.{index + 1}" for index in range(len(actual))]
