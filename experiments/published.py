"""The results in Lee, Kwon, Bency and Nothwang's tables 2 to 4, by number of pyramid levels."""

import math

from mfc_np.metrics.report import EvaluationReport

CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow "
    "diningtable dog horse motorbike person pottedplant sheep sofa train tvmonitor"
)


def _parse_row(row: str) -> dict[str, float]:
    return dict(zip([*CLASSES.split(), "mean"], map(float, row.split()), strict=True))


AP = {
    "classification": {
        2: _parse_row(
            "92.2 78.1 83.0 77.2 44.0 84.7 74.3 88.5 57.7 67.2 "  # ten classes
            "66.6 88.4 82.3 84.9 90.8 53.6 73.7 53.0 86.2 72.7 75.0"
        ),
        3: _parse_row(
            "93.5 81.9 86.6 79.0 57.2 86.8 80.8 91.3 62.5 70.8 "  # ten classes
            "68.3 91.1 83.3 87.1 96.1 62.8 76.2 54.2 87.6 76.9 78.7"
        ),
    },
    "point": {
        2: _parse_row(
            "87.7 77.3 79.8 74.4 64.2 91.3 80.1 75.7 55.7 66.7 "  # ten classes
            "65.2 83.5 78.5 84.6 89.8 61.1 78.1 46.9 90.1 77.8 75.4"
        ),
        3: _parse_row(
            "92.9 79.7 88.7 76.5 67.8 93.0 82.2 90.7 51.3 66.6 "  # ten classes
            "64.5 87.3 78.4 84.1 95.0 62.8 80.9 46.7 88.3 78.1 77.8"
        ),
    },
}

IOUS = (0.1, 0.15, 0.25, 0.3, 0.5)
BOX_METRIC_NAMES = ("box@0.1", "box@0.15", "box@0.25", "box@0.3", "box")
"""The names of the box APs at those IoUs in an `EvaluationReport`."""

BOX_AP = {2: (36.1, 34.8, 30.6, 27.7, 9.2), 3: (49.6, 48.3, 43.9, 40.7, 15.4)}
OQUAB_WITH_PROPOSALS = (43.5, "-", "-", 27.5, 11.7)


def list_evaluated_classes(report: EvaluationReport) -> list[str]:
    """The classes that have an AP in `report`: those with an object in the evaluated images."""
    return [name for name, ap in zip(report.classes, report.ap["point"], strict=True) if not math.isnan(ap)]


def has_papers_classes(report: EvaluationReport) -> bool:
    """Whether the means of `report` are over the paper's 20 classes, so that the paper's means are comparable."""
    return set(list_evaluated_classes(report)) == set(CLASSES.split())


INCOMPARABLE_NOTE = "The paper's box AP is omitted: it is a mean over 20 classes, and ours is over other classes."
