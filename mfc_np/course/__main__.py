"""Check the answers in students' notebooks or Python files, and print their scores. This runs the students' code."""

import argparse
import csv
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from mfc_np.cli import arguments
from mfc_np.cli.formatters import escape_csv_cell
from mfc_np.cli.runner import run_command
from mfc_np.course.answers import DEFAULT_TIMEOUT_SECONDS
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.submissions import Submission, grade_submissions, read_submission
from mfc_np.runtime.text import escape_control_characters

logger = logging.getLogger("mfc_np.course")

NOTEBOOK_NUMBERS = sorted({exercise.notebook for exercise in EXERCISES.values()})


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments.create_parser("mfc_np.course", __doc__)
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="one student's directory, notebook or Python file; without --csv, a list of only files is one student",
    )
    parser.add_argument(
        "--notebooks",
        nargs="+",
        type=int,
        choices=NOTEBOOK_NUMBERS,
        metavar="N",
        help="the notebooks whose exercises count (default: all; with --csv, those that any student handed in)",
    )
    parser.add_argument(
        "--timeout",
        type=arguments.create_number_parser(float, 0.1, 86400),
        default=DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the time limit for one statement or one check (default: %(default)s)",
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--csv", action="store_true", help="print a header and one row for each PATH")
    output_format.add_argument("--json", action="store_true", help="print one line of JSON for each student")
    return parser.parse_args(argv)


def count_correct(submission: Submission, names: Sequence[str]) -> int:
    return sum(submission.get_result(name).status == "correct" for name in names)


def print_csv(submissions: Sequence[Submission], names: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["student", "correct", "total", *names, "problems"])
    students = [submission.paths[0].absolute().name for submission in submissions]
    if len(set(students)) < len(students):  # for example, handed-in/*/answers.ipynb
        students = [str(submission.paths[0]) for submission in submissions]
    for student, submission in zip(students, submissions, strict=True):
        statuses = [submission.get_result(name).status for name in names]
        problems = escape_csv_cell("; ".join(submission.problems))
        writer.writerow([escape_csv_cell(student), count_correct(submission, names), len(names), *statuses, problems])


def print_json(submission: Submission, names: Sequence[str]) -> None:
    record = {
        "paths": [str(path) for path in submission.paths],
        "correct": count_correct(submission, names),
        "total": len(names),
        "exercises": {name: submission.get_result(name).status for name in names},
        "problems": submission.problems,
    }
    print(json.dumps(record))


def print_explanations(submission: Submission, names: Sequence[str]) -> None:
    for name in names:
        for line in f"{name}: {submission.get_result(name)}".split("\n"):
            print(escape_control_characters(line))
    print(f"{count_correct(submission, names)} of {len(names)} correct")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    is_one_student = not args.csv and not any(path.is_dir() for path in args.paths)
    submissions = [read_submission(paths) for paths in ([args.paths] if is_one_student else zip(args.paths))]

    notebooks = args.notebooks
    if notebooks is None and args.csv:
        notebooks = sorted({number for submission in submissions for number in submission.list_notebooks()})
        if notebooks:
            logger.info("grading the notebooks that were handed in: --notebooks %s", " ".join(map(str, notebooks)))
    names = [name for name, exercise in EXERCISES.items() if exercise.notebook in (notebooks or NOTEBOOK_NUMBERS)]
    grade_submissions(submissions, names, args.timeout)

    for submission in submissions:
        for problem in submission.problems:
            logger.warning("%s", problem)
        if args.json:
            print_json(submission, names)
        elif not args.csv:
            if len(submissions) > 1:
                print(escape_control_characters(f"== {submission.paths[0]}"))
            print_explanations(submission, names)
    if args.csv:
        print_csv(submissions, names)
    return 0


if __name__ == "__main__":
    run_command(main)
