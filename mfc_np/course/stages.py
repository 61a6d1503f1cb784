"""Choosing the student's correct answers, to run them in a detector or in a training."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mfc_np import backbones
from mfc_np.course.adapters import build_stage_arguments, select_adapters
from mfc_np.course.answers import Answer
from mfc_np.course.checking import check_answer, is_stub
from mfc_np.course.exercises import EXERCISES
from mfc_np.course.running import Function
from mfc_np.course.submissions import grade_submissions, read_submission
from mfc_np.detector import Detector
from mfc_np.errors import MfcError
from mfc_np.multifc.model import MultiFC
from mfc_np.visualization.tables import format_table


def my_stages(
    defined: Mapping[str, Any], folder: "str | os.PathLike[str]" = ".", model: Detector | None = None
) -> dict[str, Function]:
    """Your correct answers, as keyword arguments for `model.plain`. It prints whose function each stage gets, and why.

    `defined` is this notebook's `globals()`. The answers that it lacks come from the saved notebooks in `folder`.
    `model` decides which stages there are. The default is `paper_model()`.
    """
    adapters = select_adapters(_get_architecture(model))
    answers = {
        name: ("this notebook", Answer(check_answer(EXERCISES[name], defined[name]), defined[name]))
        for name in adapters
        if name in defined and not is_stub(defined[name])
    }
    submission = read_submission([Path(folder).expanduser()], recursive=False)
    grade_submissions([submission], [name for name in adapters if name not in answers], pickle_functions=True)
    answers |= {name: (file.name, answer) for name, (file, answer) in submission.answers.items()}

    functions: dict[str, Function] = {}
    rows, notes = [["stage", "exercise", "runs"]], [""]
    explanations = submission.problems if submission.has_failed_file else []
    for name, (stage, _) in adapters.items():
        origin, answer = answers.get(name, ("", None))
        if answer is None:
            notes.append(f"no saved answer; it is in notebook {EXERCISES[name].notebook}")
        elif answer.function is None or answer.result.status != "correct":
            notes.append(f"the answer in {origin} is not correct yet; see below")
            explanations.append(f"{name} in {origin}:\n{textwrap.indent(answer.result.explanation, '    ')}")
        else:
            functions[name] = answer.function
            notes.append(f"from {origin}")
        rows.append([stage, name, "yours" if name in functions else "ours"])
    for line, note in zip(format_table(rows).splitlines(), notes, strict=True):
        print(f"{line}  {note}".rstrip())
    print(f"{len(functions)} of {len(adapters)} functions are yours.", *explanations, sep="\n\n")
    return build_stage_arguments(functions, adapters)


def _get_architecture(model: Detector | None) -> backbones.Architecture:
    if model is None:  # `paper_model` uses AlexNet if it is installed
        has_alexnet = backbones.get_backbone_path("alexnet").exists()
        return backbones.architecture("alexnet" if has_alexnet else "resnet18-layer3")
    if not isinstance(model, MultiFC):
        raise MfcError(f"model must be a MultiFC, such as paper_model(), got {type(model).__name__}")
    return model.trunk.architecture


def select_answers(defined: Mapping[str, Any], *names: str) -> tuple[Function, ...]:
    """For each exercise in `names`, your function if it is correct, and otherwise the package's. It prints which.

    `defined` is this notebook's `globals()`.
    """
    return tuple(_select_answer(name, defined.get(name)) for name in names)


def _select_answer(name: str, answer: Any) -> Function:
    if name not in EXERCISES:
        raise MfcError(f"there is no exercise named {name!r}")
    if answer is None or is_stub(answer):
        print(f"{name}: ours runs, because you have not written it yet.")
        return EXERCISES[name].reference
    result = check_answer(EXERCISES[name], answer)
    if result.status != "correct":
        print(f"{name}: ours runs, because yours is not correct yet.\n{textwrap.indent(result.explanation, '    ')}")
        return EXERCISES[name].reference
    print(f"{name}: yours runs.")
    return answer
