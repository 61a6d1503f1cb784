"""From the paper's network to our default one: make one change at a time, train again, and evaluate."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from experiments.common import METRIC_NAMES, add_dataset_arguments, format_markdown_table, load_or_train, read_datasets
from mfc_np import backbones
from mfc_np.arrays import get_device_module
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Dataset
from mfc_np.evaluation import evaluate
from mfc_np.multifc.recipes import DEFAULT, PAPER_NARROW, Recipe
from mfc_np.multifc.trainer import train
from mfc_np.runtime import storage
from mfc_np.training.checkpoint import compute_run_key

logger = logging.getLogger("mfc_np.experiments")

SEED = 0

PAPER_TRUNKS = {"alexnet": "AlexNet", "resnet18-layer3": "its first three stages"}
"""The backbones that the ladder may start on, and their names in the description of the step that replaces them."""

NECK_FIELDS = (
    *("projection", "fc6", "fc7", "fc_a"),
    *("neck_epochs", "shared_until", "optimizer", "rate", "weight_decay", "dropout", "default_epochs"),
)
"""The sizes of the trained layers, and how they are trained."""

CANVAS_FIELDS = ("square", "scales", "thrifty")


@dataclass(frozen=True)
class Step:
    """A model on the ladder. `change` says how it differs from the one before."""

    name: str
    change: str
    backbone: str
    recipe: Recipe


def build_ladder(first_backbone: str = "alexnet") -> list[Step]:
    """The steps in order. Each keeps the changes of all the steps before it."""
    first_recipe = replace(PAPER_NARROW, refine=False)  # only the last step has refinement
    steps = [Step("paper", "The paper's network, with a narrow fc6 and fc7.", first_backbone, first_recipe)]

    def add_step(name: str, change: str, fields: Sequence[str] = (), backbone: str = first_backbone) -> None:
        """Add a step that takes these fields from the default recipe."""
        default_fields = {field: getattr(DEFAULT, field) for field in fields}
        steps.append(Step(name, change, backbone, replace(steps[-1].recipe, **default_fields)))

    add_step("sum", "Equation 1 as a sum, not a mean.", ["aggregate"])
    add_step("learned-neck", "A projection and an fc6 that learn together with the experts.", NECK_FIELDS)
    add_step("iou-labels", "Windows are labelled by their IoU with an object.", ["labels"])
    add_step("regression", "Box regression, and voting after NMS.", ["regress"])
    add_step("canvases", "Canvases of whole cells, and three or four scales, some mirrored.", CANVAS_FIELDS)
    add_step("passthrough", "The passthrough: each cell also has the channels of an earlier map.", ["passthrough"])
    add_step("whole-image", "A classifier of the whole image weighs the scores.", ["context"])
    add_step("resnet18", f"ResNet-18 in place of {PAPER_TRUNKS[first_backbone]}.", backbone="resnet18")
    steps.append(Step("dinov2", "DINOv2-small, run once for all levels, with its default recipe.", "dinov2", DEFAULT))
    return steps


def evaluate_step(step: Step, train_set: Dataset, validation_set: Dataset, device: str) -> dict[str, Any]:
    """The step's name, its change and its mean APs."""
    trunk = backbones.load(step.backbone, get_device_module(device))
    recipe = replace(step.recipe, aggregate="sum")  # training does not use it, so two steps can share a model
    run_key = compute_run_key(train_set, recipe, trunk.digest, SEED)
    model = load_or_train(run_key, lambda: train(train_set, trunk, recipe, SEED), device)
    mean = evaluate(model, validation_set, aggregate=step.recipe.aggregate, cache=True).mean
    row = {"name": step.name, "change": step.change} | {key: round(mean[key], 1) for key in METRIC_NAMES}
    logger.info("%s", row)
    return row


def write_results(path: Path, rows: Sequence[dict[str, Any]], train_set: Dataset, validation_set: Dataset) -> None:
    """Write the rows as JSON. If the file exists, its other entries stay: they describe the data."""
    content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    content |= {"train_images": len(train_set.samples), "val_images": len(validation_set.samples), "steps": rows}
    with storage.atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.ladder", __doc__)
    add_dataset_arguments(parser)
    parser.add_argument("--backbone", choices=PAPER_TRUNKS, default="alexnet", help="the trunk of the first steps")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the results as JSON")
    arguments.add_device_argument(parser)
    args = parser.parse_args(argv)
    train_set, validation_set = read_datasets(args)

    rows = [evaluate_step(step, train_set, validation_set, args.device) for step in build_ladder(args.backbone)]
    print(format_markdown_table(["step", "change", *METRIC_NAMES], [list(row.values()) for row in rows]))
    if args.out:
        write_results(args.out, rows, train_set, validation_set)
    return 0


if __name__ == "__main__":
    run_command(main)
