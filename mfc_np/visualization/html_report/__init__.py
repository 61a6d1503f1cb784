"""The evaluation report as one HTML file. Its plots and thumbnails are embedded, so it needs no network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mfc_np.errors import MfcError
from mfc_np.metrics.error_analysis import ErrorAnalysis
from mfc_np.metrics.report import EvaluationReport
from mfc_np.runtime import storage

PAGE_NAME = "index.html"
GENERATOR_TAG = b'<meta name="generator" content="mfc_np report">'


def check_output_directory(directory: Path) -> None:
    """Raise `MfcError` unless a report can be written in `directory`. Only an earlier report is ever overwritten."""
    if directory.exists() and not directory.is_dir():
        raise MfcError(f"{directory}: report must be a directory, but this is a file")
    storage.check_output(directory / PAGE_NAME, "an earlier report", _is_report)


def write_report(
    directory: Path, metrics: EvaluationReport, errors: ErrorAnalysis, description: str, training: Mapping[str, Any]
) -> None:
    """Write the page. `description` names the model and its options, and `training` is `model.training`."""
    from mfc_np.visualization.html_report import page

    html = page.render_page(metrics, errors, description, training)
    check_output_directory(directory)  # another process may have created the file during the evaluation
    with storage.atomic_write(directory / PAGE_NAME) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR_TAG in file.read(1024)
