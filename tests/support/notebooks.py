"""Reading the course's notebooks, and running their cells in the test process."""

import json

from tests.support.helpers import ROOT

NOTEBOOK_PATHS = sorted((ROOT / "tutorials").glob("*.ipynb"))


def get_notebook_number(path):
    return int(path.name[:2])


def read_cells(path, cell_type=None):
    """A notebook's cells, or those of one `cell_type`, with each source as one string."""
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell_type in (None, cell["cell_type"])]


def read_sources(path, cell_type):
    return [cell["source"] for cell in read_cells(path, cell_type)]


def find_code_cell(number, text):
    """The source of the first code cell of notebook `number` that contains `text`."""
    return next(source for source in read_sources(NOTEBOOK_PATHS[number - 1], "code") if text in source)


def run_cells(number, *texts, **namespace):
    """Run notebook `number`'s imports, then the cell that contains each of `texts`, and return their namespace."""
    exec(find_code_cell(number, "setup()").replace("setup()", ""), namespace)  # `setup` would start IPython
    for text in texts:
        exec(find_code_cell(number, text), namespace)
    return namespace
