"""Checking an answer: find the smallest case on which it is wrong, and explain the failure."""

import dis
import inspect
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis.errors import Flaky, NoSuchExample

from mfc_np.course.comparison import describe_difference, format_variable
from mfc_np.course.exercise import Exercise
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.hints import find_hint
from mfc_np.course.running import AnswerAborted, CallResult, Case, Function, call_answer

SEARCH_SETTINGS = settings(
    max_examples=60,
    derandomize=True,  # the same answer always gets the same result
    database=None,
    deadline=None,
    phases=(Phase.generate, Phase.shrink),
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)
MAX_STDOUT_LINES = 20
HINT_CALL_COUNT = 10
"""A hint must explain the results on the examples, and on this many of the last calls."""

type Status = Literal["correct", "not yet", "not attempted", "not graded"]


@dataclass(frozen=True)
class CheckResult:
    """Whether an answer is correct, and the explanation for the student."""

    status: Status
    explanation: str = ""

    def __str__(self) -> str:
        return f"{self.status}. {self.explanation}".rstrip()


def check(*answers: Function) -> None:
    """Try each function on many cases, and print whether it is correct. Its name says which exercise it answers."""
    for answer in answers:
        name = getattr(answer, "__name__", "")
        if not inspect.isfunction(answer):
            print("check needs your function itself, without brackets after its name: check(my_iou)")
        elif name not in EXERCISES:
            nearest = get_close_matches(name, EXERCISES, n=1, cutoff=0)[0]
            print(f"There is no exercise named {name}. Keep the name that the notebook gives, such as {nearest}.")
        else:
            print(f"{name}: {check_answer(EXERCISES[name], answer)}")


def check_answer(exercise: Exercise, answer: object) -> CheckResult:
    """Compare `answer` with the exercise's reference on its examples, on drawn cases and on its notebook's arrays."""
    if not inspect.isfunction(answer):
        return CheckResult("not yet", f"It must be a function that starts with: def {exercise.signature}:")
    if is_stub(answer):
        return CheckResult("not attempted", "Replace the ... with your code, and run the cell again.")
    try:
        inspect.signature(answer).bind(*exercise.parameter_names)
    except TypeError:
        return CheckResult("not yet", f"It must take these arguments: {exercise.signature}")
    try:
        return _search_for_failure(exercise, answer)
    except AnswerAborted as reason:
        return CheckResult("not yet", str(reason))


def is_stub(answer: object) -> bool:
    """Whether `answer` is a function whose body is only a docstring, `...` or `pass`."""
    if not inspect.isfunction(answer):
        return False
    instructions = (i for i in dis.get_instructions(answer) if i.opname not in ("RESUME", "NOP", "RETURN_VALUE"))
    return all(i.opname in ("LOAD_CONST", "RETURN_CONST") and i.argval is None for i in instructions)


def _search_for_failure(exercise: Exercise, answer: Function) -> CheckResult:
    calls: list[tuple[Case, CallResult]] = []

    def try_case(case: Case) -> str | None:
        calls.append((case, call_answer(answer, case, exercise.forbidden_functions)))
        return _describe_failure(exercise, answer, *calls[-1])

    failing_examples = [case for case in exercise.examples if try_case(case)]
    heading = "The smallest case found on which it fails:"
    failing_case: Case | None
    try:
        failing_case = find(exercise.strategy, lambda case: try_case(case) is not None, settings=SEARCH_SETTINGS)
    except Flaky:
        failing_case = None
    except NoSuchExample:
        if failing_examples:
            failing_case = failing_examples[0]
        elif failing_case := next(filter(try_case, exercise.notebook_cases()), None):
            heading = f"It passes the small cases, but fails on these arrays from notebook {exercise.notebook}:"
        else:
            return CheckResult("correct", f"It passed all {len(calls)} cases.")
    if failing_case is None or (failure := try_case(failing_case)) is None:
        return CheckResult("not yet", "It gives different results for equal arguments. Does it use a global variable?")

    lines = [heading, *map(format_variable, _get_parameter_names(exercise, answer), failing_case), failure]
    if stdout_lines := calls[-1][1].stdout.splitlines():
        lines += ["It printed:", *(f"    {line}" for line in stdout_lines[:MAX_STDOUT_LINES])]
    if hint := find_hint(exercise, answer, calls[: len(exercise.examples)] + calls[-HINT_CALL_COUNT:]):
        lines.append(f"Hint: {hint}")
    return CheckResult("not yet", "\n".join(lines))


def _get_parameter_names(exercise: Exercise, answer: Function) -> list[str]:
    """The student's names for the exercise's parameters, or the exercise's names if `answer` takes `*args`."""
    names = list(answer.__code__.co_varnames[: answer.__code__.co_argcount])
    return (names + exercise.parameter_names[len(names) :])[: len(exercise.parameter_names)]


def _describe_failure(exercise: Exercise, answer: Function, case: Case, call: CallResult) -> str | None:
    """What is wrong with a call, or None if it is correct."""
    if call.error is not None:
        return f"It raised {call.error}"
    if call.value is None:
        return "It returned None. Is a `return` missing?"
    for name, before, after in zip(_get_parameter_names(exercise, answer), case, call.arguments, strict=True):
        if not callable(before) and not np.array_equal(before, after):
            return f"It changed its argument {name}, which the caller still needs. Work on a copy."
    return describe_difference(call.value, exercise.reference(*case), exercise.output_names)
