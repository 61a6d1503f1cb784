"""The chart of `benchmarks.detectors`: box AP against time, and each detector's time by stage."""

from dataclasses import dataclass
from itertools import groupby, product

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

STAGES = ("proposals", "convolutions", "classification", "regression")
FAMILY_COLORS = {"MultiFC": "crimson", "baseline": "black", "DETR": "royalblue"}


@dataclass(frozen=True)
class Measurement:
    """One detector's mean APs, and its seconds for one image."""

    name: str
    family: str
    """A key of `FAMILY_COLORS`."""
    mean_ap: dict[str, float]
    seconds: float
    stage_seconds: dict[str, float]
    """The seconds of each of `STAGES`. It is empty for DETR."""

    @property
    def color(self) -> str:
        return FAMILY_COLORS[self.family]

    @property
    def point(self) -> tuple[float, float]:
        """The (milliseconds, box AP) coordinates in the chart."""
        return 1000 * self.seconds, self.mean_ap["box"]


def label_points(axes: Axes, measurements: list[Measurement]) -> None:
    """Draw each name at the nearest position to its point that overlaps no point and no other name."""
    points = axes.transData.transform([measurement.point for measurement in measurements])
    occupied_boxes = [Bbox([point - 5, point + 5]) for point in points]
    for measurement in measurements:
        for dy, (dx, alignment) in product((0, 9, -9, 18, -18, 27, -27), ((6, "left"), (-6, "right"))):
            style = {"ha": alignment, "va": "center", "color": measurement.color, "fontsize": 9, "parse_math": False}
            text = axes.annotate(measurement.name, measurement.point, (dx, dy), textcoords="offset points", **style)
            box = text.get_window_extent()
            if not box.count_overlaps(occupied_boxes) and axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max):
                break
            text.remove()
        else:
            axes.add_artist(text)  # every position is occupied
        occupied_boxes.append(box)
        if dy:
            line = {"arrowstyle": "-", "color": measurement.color, "linewidth": 0.6, "shrinkA": 0}
            axes.annotate("", measurement.point, (dx, dy), textcoords="offset points", arrowprops=line)


def plot_accuracy(axes: Axes, measurements: list[Measurement]) -> None:
    """Plot box AP against time. A line joins the consecutive measurements of one model, named MODEL@SIZE."""
    for (_, color), series in groupby(measurements, lambda item: (item.name.partition("@")[0], item.color)):
        axes.plot(*zip(*(item.point for item in series), strict=True), "o-", color=color, markersize=5, linewidth=1)
    times, aps = zip(*(item.point for item in measurements), strict=True)
    axes.set(xscale="log", xlim=(min(times) / 1.8, 1.8 * max(times)), ylim=(0, min(100, max(aps) + 8)))
    axes.set(xlabel="milliseconds an image", ylabel="box AP at IoU 0.5")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    colors = {item.family: item.color for item in measurements}
    axes.legend([Line2D([], [], marker="o", color=color, linestyle="") for color in colors.values()], colors, loc=4)


def plot_stages(axes: Axes, measurements: list[Measurement]) -> None:
    """Plot a stacked bar for each measurement that has stage times."""
    rows = sorted((item for item in measurements if item.stage_seconds), key=lambda item: -item.seconds)
    for index, stage in enumerate(STAGES):
        widths = [1000 * row.stage_seconds[stage] for row in rows]
        starts = [1000 * sum(row.stage_seconds[name] for name in STAGES[:index]) for row in rows]
        axes.barh(range(len(rows)), widths, left=starts, label=stage)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    for tick, row in zip(axes.get_yticklabels(), rows, strict=True):
        tick.set_color(row.color)
    axes.set_xlabel("milliseconds an image")
    axes.legend(frameon=False)


def draw_chart(measurements: list[Measurement], title: str) -> Figure:
    """Return a figure with `plot_accuracy` on the left and `plot_stages` on the right."""
    figure = Figure((11, 5.4), layout="constrained")
    figure.suptitle(title, fontsize=10)
    accuracy_axes, stage_axes = figure.subplots(1, 2, width_ratios=(5, 3))
    plot_accuracy(accuracy_axes, measurements)
    plot_stages(stage_axes, measurements)
    FigureCanvasAgg(figure).draw()  # the labels' positions depend on the final layout
    figure.set_layout_engine("none")
    label_points(accuracy_axes, measurements)
    return figure
