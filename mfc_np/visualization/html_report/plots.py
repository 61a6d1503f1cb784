"""The report's plots, as SVG. No class name is passed to Matplotlib, which would parse `$` in it as mathematics."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mfc_np.metrics.report import EvaluationReport


def plot_classes(metrics: EvaluationReport, class_indices: Sequence[int]) -> Iterator[bytes]:
    """Yield a figure for each class: its precision-recall curve, and each image's count against its true count.

    One figure is reused, because creating the axes takes longer than drawing them.
    """
    figure = Figure(figsize=(5, 2.45))
    percent_range, ticks = (-3, 103), (0, 50, 100)
    curve_axes = figure.add_axes((0.115, 0.18, 0.375, 0.78), xlabel="recall, %", ylabel="precision, %")
    curve_axes.set(xlim=percent_range, ylim=percent_range, xticks=ticks, yticks=ticks)
    (curve_line,) = curve_axes.plot([], [])
    (threshold_marker,) = curve_axes.plot([], [], "o", color="black", markersize=5)
    empty_text = curve_axes.text(50, 55, "no correct box", ha="center")

    count_axes = figure.add_axes((0.615, 0.18, 0.375, 0.78), xlabel="labelled in an image", ylabel="counted")
    count_axes.axline((0, 0), slope=1, color="0.6", linewidth=1)
    count_markers = count_axes.scatter([], [], alpha=0.6, linewidths=0, zorder=3)
    for axis in (count_axes.xaxis, count_axes.yaxis):
        axis.set_major_locator(MaxNLocator(3, integer=True))
    for axes in figure.axes:
        axes.grid(color="0.9")
        axes.yaxis.set_label_coords(-0.22, 0.5)
        axes.xaxis.set_label_coords(0.5, -0.13)

    for index in class_indices:
        curve = metrics.curves[index]
        curve_line.set_data(*np.concatenate([curve[:1] * [0, 1], curve]).T)  # starts at a recall of 0
        threshold_marker.set_data([metrics.recall[index]], [metrics.precision[index]])
        threshold_marker.set_visible(metrics.recall[index] > 0)
        empty_text.set_visible(len(curve) == 0)

        pairs = np.stack([metrics.true_image_counts[:, index], metrics.image_counts[:, index]], axis=1)
        pairs, image_counts = np.unique(pairs, axis=0, return_counts=True)
        count_markers.set(offsets=pairs, sizes=20 + 20 * np.log2(image_counts))
        count_range = np.array([-0.08, 1.08]) * pairs.max()
        count_axes.set(xlim=count_range, ylim=count_range)
        yield _encode_svg(figure)


def plot_loss(losses: Sequence[float], step_count: int) -> bytes:
    """Plot the training loss. Each of `losses` is the mean over an equal interval of the `step_count` steps."""
    figure = Figure(figsize=(4.2, 3.4))
    axes = figure.add_axes((0.15, 0.14, 0.82, 0.83), xlabel="step", ylabel="loss")
    axes.grid(color="0.9")
    axes.plot((np.arange(len(losses)) + 0.5) * step_count / len(losses), losses, marker=".")
    axes.set_ylim(bottom=0)
    return _encode_svg(figure)


def _encode_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):  # glyph outlines would take a third of the time
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return buffer.getvalue()
