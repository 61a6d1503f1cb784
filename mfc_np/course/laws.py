"""Running a student's property test, and printing its outcome without a traceback."""

import inspect

from hypothesis import is_hypothesis_test

from mfc_np.course.running import Function, describe_exception


def try_law(law: Function) -> None:
    """Run a function that has Hypothesis's `@given`. Print that it held, or each failure with its smallest case."""
    if not inspect.isfunction(law):
        print("try_law needs your function itself, without brackets after its name: try_law(my_law)")
        return
    if not is_hypothesis_test(law):
        print(f"{law.__name__}: not tried. Put @given(...) above its def, with a strategy for each parameter.")
        return
    law_globals = inspect.unwrap(law.hypothesis.inner_test).__globals__  # type: ignore[attr-defined]
    try:
        law()
    except Exception as error:
        # Hypothesis raises a group if the test fails in several lines.
        for failure in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
            outcome = "BROKEN:" if isinstance(failure, AssertionError) else "it raised"
            print(f"{law.__name__}: {outcome} {describe_exception(failure, law_globals)}")
            for note in getattr(failure, "__notes__", ()):  # Hypothesis stores the failing case here
                print(note)
    else:
        print(f"{law.__name__}: held on every case")
