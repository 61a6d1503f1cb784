"""The paper's tables 2, 3 and 4 beside a model's results, and the effect of each step after the network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import mfc_np
from experiments import published
from experiments.common import (
    METRIC_NAMES,
    add_evaluation_arguments,
    drop_score_maps,
    format_markdown_table,
    load_multifc,
)
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Sample
from mfc_np.detector import Options
from mfc_np.metrics.report import EvaluationReport, compute_metrics
from mfc_np.multifc.model import MultiFC
from mfc_np.result import Result
from mfc_np.runtime import cache_lock
from mfc_np.runtime.progress import map_with_progress

OPTIONS = Options(levels=3, conf=0)
LEVEL_NAMES = {2: "two levels", 3: "three levels"}


def predict_variants(model: MultiFC, unregressed_model: MultiFC, sample: Sample) -> dict[str, Result]:
    """One image's result for each variant of the post-processing. The network runs only once."""
    settings = model.settings
    levels = model.plan_levels(sample.size, OPTIONS)
    (heads,) = model.run_network([sample], [levels], OPTIONS, cache=True)

    two_level_outputs = heads.outputs[model.windows(levels).level < 2]
    two_level_heads = replace(heads, outputs=two_level_outputs, refinement_maps=heads.refinement_maps[:2])
    aggregate = "mean" if settings.aggregate == "sum" else "sum"
    results = {
        LEVEL_NAMES[3]: model.postprocess(heads, levels, OPTIONS),
        LEVEL_NAMES[2]: model.postprocess(two_level_heads, levels[:2], OPTIONS),
        f"Equation 1 as a {aggregate}": model.postprocess(heads, levels, replace(OPTIONS, aggregate=aggregate)),
    }
    if settings.regress:
        name = "no box regression, voting or refinement" if settings.refine else "no box regression or voting"
        results[name] = unregressed_model.postprocess(heads, levels, OPTIONS)
    if settings.context:
        results["no whole-image classifier"] = model.postprocess(replace(heads, context=None), levels, OPTIONS)
    return {name: drop_score_maps(result) for name, result in results.items()}


def format_class_table(reports: Mapping[int, EvaluationReport]) -> str:
    """Tables 2 and 3: each class's classification AP and point AP, with the paper's in brackets.

    `reports` has a report for each level count. Both means of a cell are over the same classes.
    """
    names = published.list_evaluated_classes(reports[3])
    is_complete = published.has_papers_classes(reports[3])
    is_comparable = set(names) <= set(published.CLASSES.split())
    columns = {}
    for metric, paper_by_level_count in published.AP.items():
        for level_count, report in reports.items():
            ours, paper = dict(zip(report.classes, report.ap[metric], strict=True)), paper_by_level_count[level_count]
            cells = [f"{ours[name]:.1f} ({paper.get(name, '-')})" for name in names]
            paper_mean = "-"
            if names and is_comparable:
                paper_mean = f"{paper['mean'] if is_complete else fmean(paper[name] for name in names):.1f}"
            columns[f"{metric}, {level_count} levels"] = [*cells, f"{report.mean[metric]:.1f} ({paper_mean})"]
    row_names = [*names, "mean" if is_complete else f"mean of these {len(names)} classes"]
    return format_markdown_table(["ours (the paper's)", *columns], zip(row_names, *columns.values(), strict=True))


def format_box_table(model_name: str, reports: Mapping[int, EvaluationReport]) -> str:
    """Table 4: box AP at several IoUs. The paper gives only the means, so its rows need all of its classes."""
    header = ["box AP at IoU", *map(str, published.IOUS)]
    rows = [
        [f"{model_name}, {level_count} levels", *(report.mean[name] for name in published.BOX_METRIC_NAMES)]
        for level_count, report in reports.items()
    ]
    if not published.has_papers_classes(reports[3]):
        return f"{format_markdown_table(header, rows)}\n{published.INCOMPARABLE_NOTE}\n"
    rows += [[f"the paper, {level_count} levels", *aps] for level_count, aps in published.BOX_AP.items()]
    return format_markdown_table(header, rows)


@cache_lock.lock_cache()
def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.tables", __doc__)
    add_evaluation_arguments(parser, default_model="resnet18")
    arguments.add_device_argument(parser)
    args = parser.parse_args(argv)
    model = load_multifc(args.model, args.device)
    dataset = mfc_np.read_dataset(args.data).subset(args.subset)
    unregressed_settings = replace(model.settings, regress=False, refine=False)
    unregressed_model = MultiFC(model.trunk, model.classes, model.weights, unregressed_settings)

    predict = partial(predict_variants, model, unregressed_model)
    results_by_image = list(map_with_progress(predict, dataset.samples, "evaluating"))
    reports = {
        name: compute_metrics(dataset, model.classes, [results[name] for results in results_by_image], published.IOUS)
        for name in results_by_image[0]
    }

    reports_by_level_count = {level_count: reports[name] for level_count, name in LEVEL_NAMES.items()}
    print(format_class_table(reports_by_level_count))
    print(format_box_table(args.model, reports_by_level_count))
    rows = [[name, *(report.mean[metric] for metric in METRIC_NAMES)] for name, report in reports.items()]
    print(format_markdown_table([args.model, *METRIC_NAMES], rows))
    return 0


if __name__ == "__main__":
    run_command(main)
