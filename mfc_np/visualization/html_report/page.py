"""The context of the template `page.html`. Jinja escapes every value, so a class name is never parsed as markup."""

import base64
import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mfc_np.errors import MfcError
from mfc_np.metrics import ap, thresholds
from mfc_np.metrics.error_analysis import BACKGROUND, ERROR_TYPES, ErrorAnalysis, ImageAnalysis
from mfc_np.metrics.report import EvaluationReport, format_threshold
from mfc_np.runtime.parallel import parallel_map
from mfc_np.runtime.text import escape_control_characters
from mfc_np.visualization.html_report import plots, thumbnails

MAX_CONFUSION_CLASSES = 40
MAX_PLOTTED_CLASSES = 100


def render_page(metrics: EvaluationReport, errors: ErrorAnalysis, description: str, training: Mapping[str, Any]) -> str:
    """Return the page's HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mfc_np.visualization.html_report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"escape_controls": escape_control_characters, "data_url": _encode_data_url}
    losses = training.get("losses")
    return environment.get_template("page.html").render(
        model_description=description,
        data_description=errors.dataset.description,
        metrics=metrics,
        rules=errors.rules,
        ap=ap,
        thresholds=thresholds,
        table=_build_metrics_table(metrics),
        class_plots=_build_class_plots(metrics),
        error_types=ERROR_TYPES,
        error_rows=_build_error_rows(errors),
        colors=thumbnails.COLORS,
        confusion=_build_confusion_matrix(errors),
        loss_plot=plots.plot_loss(losses, training.get("steps") or len(losses)) if losses else None,
        worst_images=_build_worst_images(errors),
    )


def _build_metrics_table(metrics: EvaluationReport) -> list[list[str]]:
    """Return the command's table with one more column, `best_conf`. An asterisk marks a pooled threshold."""
    header, *rows, means = metrics.format_rows()
    for row, threshold, is_pooled in zip(rows, metrics.best_conf.tolist(), metrics.best_conf_pooled, strict=True):
        row.append("-" if math.isnan(threshold) else ("*" if is_pooled else "") + format_threshold(threshold))
    labels = [f"{key} AP" if key in metrics.ap else key for key in header[1:]]
    return [["class", *labels, "best_conf"], *rows, [*means, "-"]]


def _build_class_plots(metrics: EvaluationReport) -> list[tuple[int, bytes]]:
    """Return the index and the SVG figure of each of the most frequent classes, in the order of the table."""
    class_indices = sorted(np.argsort(-metrics.true_count, kind="stable")[:MAX_PLOTTED_CLASSES].tolist())
    return list(zip(class_indices, plots.plot_classes(metrics, class_indices), strict=True))


def _build_error_rows(errors: ErrorAnalysis) -> list[tuple[str, list[int]]]:
    """Return the number of correct boxes and of each error type, for all the classes and then for each class."""
    outcomes = ["correct", *ERROR_TYPES]
    counts = np.array([[errors.counts[outcome, label] for outcome in outcomes] for label in range(len(errors.classes))])
    class_rows = [(name, row.tolist()) for name, row in zip(errors.classes, counts, strict=True) if row.any()]
    return [("all classes", counts.sum(axis=0).tolist()), *class_rows]


def _build_confusion_matrix(errors: ErrorAnalysis) -> dict[str, Any]:
    """Return the matrix's class names, counts and row fractions. The least frequent classes are merged."""
    totals: Counter[int] = Counter()
    for pair, count in errors.confusion.items():
        totals.update({label: count for label in pair if label != BACKGROUND})
    labels = sorted(label for label, _ in totals.most_common(MAX_CONFUSION_CLASSES))
    names = [errors.classes[label] for label in labels]
    if len(totals) > len(labels):
        names.append(f"{len(totals) - len(labels)} others")
    indices = dict.fromkeys(totals, len(labels)) | {label: index for index, label in enumerate(labels)}
    indices[BACKGROUND] = len(names)

    matrix = np.zeros((len(names) + 1, len(names) + 1), np.int64)
    for (true_label, predicted_label), count in errors.confusion.items():
        matrix[indices[true_label], indices[predicted_label]] += count
    fractions = matrix / matrix.sum(axis=1, keepdims=True).clip(1)
    return {"names": names, "counts": matrix.tolist(), "fractions": fractions.tolist()}


def _build_worst_images(errors: ErrorAnalysis) -> list[dict[str, Any]]:
    """Return an entry for each of the worst images. Paths are relative to the data set, as the page may be shared."""
    try:
        root = Path(os.path.commonpath({sample.path.parent for sample in errors.dataset.samples}))
    except ValueError:  # the images are on several drives
        root = None
    return parallel_map(
        lambda image: _build_image_entry(image, root or image.sample.path.parent), errors.get_worst_images()
    )


def _build_image_entry(analysis: ImageAnalysis, root: Path) -> dict[str, Any]:
    error_counts = [
        (outcome, analysis.result.classes[label], count)
        for (outcome, label), count in analysis.count_outcomes().most_common()
        if outcome in ERROR_TYPES
    ]
    try:
        images = thumbnails.draw_thumbnails(analysis)
    except MfcError:  # the file was deleted after its evaluation; the rest of the report is still valid
        images = None
    return {"name": str(analysis.sample.path.relative_to(root)), "errors": error_counts, "thumbnails": images}


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
