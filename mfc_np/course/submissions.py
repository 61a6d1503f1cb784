"""A student's notebooks and Python files: finding them, reading their cells, and merging their answers."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path

from mfc_np.course.answers import DEFAULT_TIMEOUT_SECONDS, Answer, Job, collect_answers
from mfc_np.course.checking import CheckResult
from mfc_np.course.exercises import EXERCISES
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime.progress import map_with_progress

SOURCE_SUFFIXES = (".ipynb", ".py")
MAX_FILE_BYTES = 200 * 10**6

SOLUTION_HEADER = '"""Worked solutions for notebook'
"""The start of each file of `tutorials/solutions`, which a student may hand in with the whole course directory."""

ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta", "__init__.py")
"""A subdirectory that contains one of these is an environment or a package, and is not searched."""


@dataclass
class Submission:
    """One student's files. `grade_submissions` fills `answers`."""

    paths: Sequence[Path]
    cells: dict[Path, list[str]] = field(default_factory=dict)
    """The code cells of each readable file."""
    problems: list[str] = field(default_factory=list)
    has_failed_file: bool = False
    answers: dict[str, tuple[Path, Answer]] = field(default_factory=dict)
    """For each attempted exercise, the answer that counts and its file."""

    def get_result(self, name: str) -> CheckResult:
        """The result for the exercise `name`. A missing answer is "not graded" if a failed file may contain it."""
        if name in self.answers:
            return self.answers[name][1].result
        return CheckResult("not graded" if self.has_failed_file else "not attempted")

    def list_notebooks(self) -> set[int]:
        """The numbers of the notebooks whose exercises the files define, with or without an answer."""
        code = "\n".join(cell for cells in self.cells.values() for cell in cells)
        return {EXERCISES[name].notebook for name in re.findall(r"\bdef (\w+)", code) if name in EXERCISES}

    def record_failure(self, message: str) -> None:
        self.problems.append(message)
        self.has_failed_file = True


def read_submission(paths: Sequence[Path], recursive: bool = True) -> Submission:
    """Read the files at `paths`, and those in its directories. A file that cannot be read becomes a problem."""
    submission = Submission(paths)
    for path in paths:
        if not path.exists() and not path.is_symlink():
            raise MfcError(f"{path}: no such file or directory")
        files = list(_iter_files(path, recursive, submission)) if path.is_dir() else [path]
        source_files = [file for file in files if file.suffix.lower() in SOURCE_SUFFIXES]
        if not files:
            submission.problems.append(f"{path}: no files")
        elif not source_files:
            submission.record_failure(f"{path}: no notebook or Python file, only {files[0].name}")
        for file in source_files:
            try:
                cells = read_code_cells(file)
            except MfcError as error:
                submission.record_failure(str(error))
                continue
            if path in file.parent.parents and cells and cells[0].startswith(SOLUTION_HEADER):
                submission.problems.append(f"{file}: skipped, because it has the course's worked solutions")
            else:
                submission.cells[file] = cells
    return submission


def _iter_files(directory: Path, recursive: bool, submission: Submission) -> Iterator[Path]:
    """The files in `directory` in sorted order, without hidden ones such as Jupyter's checkpoints."""

    def record_error(error: OSError) -> None:
        submission.record_failure(f"{error.filename}: cannot be read ({describe_error(error)})")

    for parent, directory_names, file_names in directory.walk(on_error=record_error):
        if parent != directory and not {*directory_names, *file_names}.isdisjoint(ENVIRONMENT_MARKERS):
            directory_names.clear()
            continue
        directory_names[:] = sorted(name for name in directory_names if recursive and not name.startswith("."))
        yield from (parent / name for name in sorted(file_names) if not name.startswith("."))


def read_code_cells(file: Path) -> list[str]:
    """The sources of a notebook's code cells, or a Python file as one cell."""
    try:
        if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
            raise MfcError(f"{file}: not a regular file of at most {MAX_FILE_BYTES // 10**6} MB")
        if file.suffix.lower() == ".py":
            return [decode_source(file.read_bytes())]
        return [
            "".join(cell["source"]) for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code"
        ]
    except (OSError, ValueError, KeyError, TypeError, SyntaxError, RecursionError) as error:
        raise MfcError(f"{file}: cannot be read as a notebook or a Python file ({describe_error(error)})") from error


def grade_submissions(
    submissions: Sequence[Submission],
    names: Sequence[str],
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    pickle_functions: bool = False,
) -> None:
    """Run each file that mentions one of the exercises `names`, and fill each submission's `answers`.

    If several files of a submission attempt an exercise, a correct answer counts.
    """
    stubs = {exercise.stub for exercise in EXERCISES.values()}
    tasks = [
        (submission, file, Job(cells, names, str(file.parent.absolute()), timeout, pickle_functions))
        for submission in submissions
        for file, cells in submission.cells.items()
        if any(name in cell for cell in cells if cell not in stubs for name in names)
    ]
    outcomes = map_with_progress(_try_collect_answers, [job for _, _, job in tasks], "checking files")
    for (submission, file, _), outcome in zip(tasks, outcomes, strict=True):
        if isinstance(outcome, MfcError):
            submission.record_failure(f"{file}: {outcome}")
            continue
        for name, answer in outcome.items():
            if name in submission.answers:
                _note_other_directory(submission, submission.answers[name][0], file)
            if submission.get_result(name).status != "correct":
                submission.answers[name] = file, answer


def _try_collect_answers(job: Job) -> dict[str, Answer] | MfcError:
    try:
        return collect_answers(job)
    except MfcError as error:
        return error


def _note_other_directory(submission: Submission, first: Path, second: Path) -> None:
    """Two directories that answer one exercise may belong to two students."""
    message = f"{first.parent} and {second.parent} answer the same exercise, and are graded as one student"
    if first.parent != second.parent and message not in submission.problems:
        submission.problems.append(message)
