"""Calling a student's function, which may raise an error, print, change its arguments or never return."""

import copy
import io
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from types import FrameType
from typing import Any

type Function = Callable[..., Any]
type Case = tuple[Any, ...]
"""The arguments of one call."""

MAX_LINE_COUNT = 400_000
"""The maximum number of the student's lines that one call may run. Unlike a timeout, it is equal on every machine."""


class AnswerAborted(BaseException):
    """The answer is rejected whatever it returns. The student's `except Exception` does not catch this."""


@dataclass(frozen=True)
class CallResult:
    """The effects of one call."""

    value: Any
    error: str | None
    """The exception, and the student's line that raised it."""
    stdout: str
    arguments: Case
    """The arguments after the call."""


def call_answer(answer: Function, case: Case, forbidden_functions: Sequence[Function] = ()) -> CallResult:
    """Call `answer` on a copy of `case`. Over `MAX_LINE_COUNT` lines, or a forbidden call, raise `AnswerAborted`."""
    arguments = copy.deepcopy(case)
    value, error, stdout = None, None, io.StringIO()
    with redirect_stdout(stdout), warnings.catch_warnings(action="ignore"):
        try:
            with _trace_calls(answer, forbidden_functions):
                value = answer(*arguments)
        except (Exception, SystemExit) as exception:
            error = describe_exception(exception, answer.__globals__)
    return CallResult(value, error, stdout.getvalue(), arguments)


@contextmanager
def _trace_calls(answer: Function, forbidden_functions: Sequence[Function]) -> Iterator[None]:
    """Count the lines that run in the notebook or file of `answer`, and detect calls of `forbidden_functions`."""
    forbidden_names = {f.__code__: f"{f.__module__}.{f.__name__}" for f in forbidden_functions}
    line_count = 0

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal line_count
        line_count += 1
        if line_count > MAX_LINE_COUNT:
            raise AnswerAborted(
                f"It was stopped after {MAX_LINE_COUNT:,} lines. Either a loop never ends, or it handles one "
                "number at a time,\nwhich would take hours on a photograph. Let NumPy do the innermost loops."
            )
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if name := forbidden_names.get(frame.f_code):
            raise AnswerAborted(f"It calls {name}, which does the work that you are asked to write.")
        return on_line if frame.f_globals is answer.__globals__ else None

    previous_trace = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous_trace)


def describe_exception(error: BaseException, student_globals: dict[str, Any]) -> str:
    """The type and message of `error`, and the last line in its traceback that ran with `student_globals`."""
    message = f"{type(error).__name__}: {error}".strip().removesuffix(":")
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    summaries = [summary for (frame, _), summary in frames if frame.f_globals is student_globals]
    if not summaries or not summaries[-1].line:
        return message
    return f"{message}\nin this line of {summaries[-1].name}:\n    {summaries[-1].line}"
