"""The definition of an exercise, and the registry of all exercises."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hypothesis.strategies import SearchStrategy

from mfc_np.course.running import Case, Function


@dataclass(frozen=True)
class Exercise:
    """A function for the student to write."""

    notebook: int
    reference: Function
    """It has the exercise's name, parameters and docstring. Its result comes from the package, or from brute force."""
    strategy: SearchStrategy[Case]
    """Draws small arguments."""
    examples: Sequence[Case]
    """Small arguments that are always tried: the special values and the boundaries."""
    notebook_cases: Callable[[], Sequence[Case]]
    """Returns arguments from the notebook's own data, which are always tried too."""
    mistakes: Mapping[str, Function]
    """For each common mistake, a hint and a function that makes the mistake."""
    error_hints: Mapping[str, str] = field(default_factory=dict)
    """For each common mistake that raises an error, a hint and a regular expression for the error's message."""
    forbidden_functions: Sequence[Function] = ()
    """The package's functions that do the same work. An answer may not call them."""
    output_names: Sequence[str] = ()
    """The names of the results, if there are several."""

    @property
    def name(self) -> str:
        return self.reference.__name__

    @property
    def parameter_names(self) -> list[str]:
        return list(inspect.signature(self.reference).parameters)

    @property
    def signature(self) -> str:
        """The function's name and parameters, as they follow `def`."""
        return f"{self.name}({', '.join(self.parameter_names)})"

    @property
    def stub(self) -> str:
        """The notebook cell in which the student writes the answer."""
        lines = str(inspect.getdoc(self.reference)).splitlines()
        closing = '"""' if len(lines) == 1 else '\n    """'
        docstring = "\n".join(f"    {line}".rstrip() for line in lines).lstrip()
        return f'def {self.signature}:\n    """{docstring}{closing}\n    ...\n\n\ncheck({self.name})'


EXERCISE_REGISTRY: dict[str, Exercise] = {}
"""The modules of `course.exercises` fill it when they are imported."""


def register_exercise(**fields: Any) -> Callable[[Function], Function]:
    """A decorator that registers an `Exercise` with these `fields`. The decorated function is its `reference`."""

    def register(reference: Function) -> Function:
        EXERCISE_REGISTRY[reference.__name__] = Exercise(reference=reference, **fields)
        return reference

    return register
