"""Evaluate a model on labelled images: AP, precision, recall and counts for each class."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.visualization.tables import format_table

logger = logging.getLogger("mfc_np.evaluate")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = arguments.create_parser("mfc_np.evaluate", __doc__)
    arguments.add_data_arguments(parser)
    arguments.add_model_arguments(parser)
    arguments.add_conf_argument(parser)
    parse_iou = arguments.create_number_parser(float, 0.01, 1)
    add = parser.add_argument
    add("--iou", nargs="+", type=parse_iou, default=[], metavar="X", help="also measure box AP at these IoUs")
    add("--rules", choices=("voc", "coco"), default="voc", help="coco adds AP@0.5:0.95 and AP by size (default: voc)")
    add("--report", type=Path, metavar="DIR", help="also write DIR/index.html, with plots and an error analysis")
    add("--coco-results", type=Path, metavar="FILE", help="also write the boxes as COCO result JSON")
    add("--cache", action="store_true", help="cache the trunk's feature maps on disk, for the next evaluation")
    add("--json", action="store_true", help="print JSON instead of a table")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)

    from mfc_np import evaluation, models
    from mfc_np.data import splits
    from mfc_np.runtime import cluster
    from mfc_np.visualization import html_report

    model = models.load(args.model, args.device)
    dataset, messages = splits.read_evaluation_split(args.data, args.split, args.subset)
    for message in messages:
        logger.info(message)

    with cluster.connect_cluster(args.scheduler, args.device) as executor:
        metrics = evaluation.evaluate(
            model,
            dataset,
            executor,
            levels=args.levels,
            aggregate=args.aggregate,
            proposals=args.proposals,
            tiles=args.tiles,
            image_size=args.image_size,
            conf=args.conf,
            iou=args.iou,
            rules=args.rules,
            cache=args.cache,
            coco_results=args.coco_results,
            report=args.report,
        )
    print(json.dumps(metrics.to_dict()) if args.json else format_table(metrics.format_rows()), flush=True)
    for note in metrics.notes:
        logger.warning(note)
    if args.report is not None:
        logger.info("wrote %s", args.report / html_report.PAGE_NAME)
    return 0


if __name__ == "__main__":
    run_command(main)
