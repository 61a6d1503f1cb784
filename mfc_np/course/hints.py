"""Recognising the common mistake that a wrong answer makes."""

import inspect
import re
from collections.abc import Iterator, Sequence

import numpy as np

from mfc_np.course.comparison import results_match
from mfc_np.course.exercise import Exercise
from mfc_np.course.running import CallResult, Case, Function, call_answer

INTEGER_OUTPUT_HINT = (
    "The fractions are lost. An array of integers drops them: create the output with a float dtype, "
    "as np.zeros(shape) does."
)
KEEPDIMS_HINT = (
    "An (N,) array is broadcast along the last axis, not the first. To get one value for each row as (N, 1), "
    "pass keepdims=True."
)
PAD_HINT = "np.pad(x, pad) pads every axis of x. Give it a (before, after) pair for each axis, and (0, 0) for none."

ROW_BROADCAST_ERROR = r"broadcast together with shapes \((\d+),\d+\) \(\1,\)"
"""NumPy's message for an (N, K) array and an (N,) array."""

PAD_ALL_AXES_SOURCE = r"\bpad\(\s*[^,()]+,\s*(pad_width\s*=\s*)?(\w+|\(\s*\w+\s*,\s*\w+\s*\))\s*[,)]"
"""A call of `np.pad` whose width is one name, one number or one pair."""


def find_hint(exercise: Exercise, answer: Function, calls: Sequence[tuple[Case, CallResult]]) -> str | None:
    """The hint for the first common mistake that explains these `calls` of a wrong `answer`, if one does."""
    return next(_iter_hints(exercise, answer, calls), None)


def _iter_hints(exercise: Exercise, answer: Function, calls: Sequence[tuple[Case, CallResult]]) -> Iterator[str]:
    returned = [(case, call.value) for case, call in calls if call.error is None]

    def is_reproduced_by(function: Function) -> bool:
        results = ((value, call_answer(function, case)) for case, value in returned)
        return all(
            call.error is None and results_match(value, call.value, exercise.output_names) for value, call in results
        )

    if not is_reproduced_by(exercise.reference):
        yield from (hint for hint, mistake in exercise.mistakes.items() if is_reproduced_by(mistake))
        if any(_has_lost_fractions(value, exercise.reference(*case)) for case, value in returned):
            yield INTEGER_OUTPUT_HINT

    errors = "\n".join(call.error for _, call in calls if call.error)
    error_hints = {**exercise.error_hints, KEEPDIMS_HINT: ROW_BROADCAST_ERROR}
    yield from (hint for hint, pattern in error_hints.items() if re.search(pattern, errors))
    if _pads_all_axes(answer):
        yield PAD_HINT


def _has_lost_fractions(actual: object, expected: object) -> bool:
    """Whether `actual` is an array of integers, where `expected` has the same shape and fractions."""
    if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    return actual.dtype.kind in "iu" and actual.shape == expected.shape and bool((expected % 1).any())


def _pads_all_axes(answer: Function) -> bool:
    """Whether `answer` gives `np.pad` one width for all axes. What follows from that depends on the other lines."""
    try:
        match = re.search(PAD_ALL_AXES_SOURCE, inspect.getsource(answer))
    except OSError:
        return False
    # A variable other than a parameter may hold a pair for each axis.
    return match is not None and (not match[2].isidentifier() or match[2] in inspect.signature(answer).parameters)
