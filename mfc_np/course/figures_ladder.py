"""The measured ladder from the paper's network to the best model, as tables and as a chart."""

import json
from pathlib import Path
from typing import Any

from IPython.display import Markdown

from mfc_np.course.figures import panels
from mfc_np.errors import MfcError

LADDER_FILE = Path(__file__).parent / "ladder.json"
METRICS = ("classification", "point", "box")
MIN_CLEAR_CHANGE = 2.0
"""Each step was trained once and measured on a few hundred images, so a smaller change in AP may be chance."""


def read_ladder() -> dict[str, Any]:
    """How the ladder was measured, and its `steps`: each has a name, its change and its three APs in percent."""
    return json.loads(LADDER_FILE.read_text(encoding="utf-8"))


def ladder_method() -> Markdown:
    """The data and the command that gave the ladder's metrics."""
    ladder = read_ladder()
    return Markdown(  # type: ignore[no-untyped-call]
        f"Each step was trained on {ladder['train_images']:,} images, and measured on {ladder['val_images']:,} others. "
        f"Data: {ladder['data']}\n\nCommand: `{ladder['command']}`"
    )


def gain(name: str) -> Markdown:
    """A table of the APs before and after the named step, and a sentence that says what they show."""
    steps = read_ladder()["steps"]
    names = [step["name"] for step in steps]
    if name not in names[1:]:
        raise MfcError(f"unknown ladder step {name!r}; expected one of {', '.join(names[1:])}")
    index = names.index(name)
    before, after = steps[index - 1], steps[index]
    changes = {metric: round(after[metric], 1) - round(before[metric], 1) for metric in METRICS}
    rows = [
        ["AP", *METRICS],
        ["---", "---:", "---:", "---:"],
        ["before", *(f"{before[metric]:.1f}" for metric in METRICS)],
        [f"after `{name}`", *(f"{after[metric]:.1f}" for metric in METRICS)],
        ["change", *(f"{changes[metric]:+.1f}" for metric in METRICS)],
    ]
    table = "\n".join("| " + " | ".join(row) + " |" for row in rows)
    return Markdown(f"{table}\n\n**{describe_changes(changes)}**")  # type: ignore[no-untyped-call]


def describe_changes(changes: dict[str, float]) -> str:
    """A sentence that names the APs that clearly rose, and those that clearly fell."""
    raised = [metric for metric, change in changes.items() if round(change, 1) >= MIN_CLEAR_CHANGE]
    lowered = [metric for metric, change in changes.items() if round(change, 1) <= -MIN_CLEAR_CHANGE]
    parts = [f"raises {_join_words(raised)} AP" if raised else "gives no clear gain"]
    if lowered:
        parts.append(f"lowers {_join_words(lowered)} AP")
    return f"In this experiment, the step {', and '.join(parts)}."


def _join_words(words: list[str]) -> str:
    *leading_words, last_word = words
    return f"{', '.join(leading_words)} and {last_word}" if leading_words else last_word


def show_ladder() -> None:
    """Draw the three APs after each step, from the paper's network at the bottom to the last step at the top."""
    steps = read_ladder()["steps"]
    names = [step["name"] for step in steps]
    axes = panels(len(METRICS), height=3.6)
    for axis, metric in zip(axes, METRICS, strict=True):
        bars = axis.barh(names, [step[metric] for step in steps])
        axis.bar_label(bars, fmt="%.1f", padding=2, fontsize=9)
        axis.set(title=f"{metric} AP", xlim=(0, 115), xticks=[0, 50, 100])
        axis.label_outer()
