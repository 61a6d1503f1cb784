"""Train a detector's heads on labelled images. After an interruption, the same command resumes from its checkpoint."""

import argparse
import logging
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from mfc_np.cli.runner import limit_blas_threads, run_command

if __name__ == "__main__":
    limit_blas_threads()  # before the imports below load NumPy

from mfc_np import arrays, backbones, defaults, evaluation, models
from mfc_np.cli import arguments
from mfc_np.data import splits
from mfc_np.data.dataset import Dataset
from mfc_np.detector import Detector
from mfc_np.errors import MfcError
from mfc_np.multifc.labels import LABEL_FUNCTIONS
from mfc_np.multifc.recipes import RECIPES
from mfc_np.multifc.training.dense_config import choose_backbone, list_candidate_backbones
from mfc_np.runtime import cache_lock, cluster, storage
from mfc_np.runtime.text import format_count
from mfc_np.training import checkpoint, holdout
from mfc_np.visualization import html_report

logger = logging.getLogger("mfc_np.train")

RECIPE_OPTIONS = {name for spec in models.DETECTOR_REGISTRY.values() for name in spec.options}
FLAGS = {"mine_at": "--hard-negatives"}
"""The options that are not named after their field of the recipe."""
THRESHOLD_IMAGE_COUNT = 40
"""How many training images choose a dense model's thresholds, if there are no validation images."""
METADATA_BYTES = 500_000
"""The space in a model file for everything except its arrays."""


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add an option for each recipe field that the command can change. An absent option sets no attribute."""
    in_range = arguments.create_number_parser
    group = parser.add_argument_group("changes to the recipe", argument_default=argparse.SUPPRESS)
    add = group.add_mutually_exclusive_group().add_argument
    add("--epochs", type=in_range(float, 0.01, 1000), metavar="X", help="passes over the images")
    add("--steps", type=in_range(int, 1, 10**7), metavar="N", help="batches, instead of --epochs")
    add = group.add_argument
    default_help = "(default: chosen from the data)"
    add("--levels", type=in_range(int, 1, defaults.MAX_LEVELS), metavar="N", help=f"pyramid levels {default_help}")
    size_help = f"the longer side of a one-pass backbone's input {default_help}"
    add("--image-size", type=in_range(int, *defaults.IMAGE_SIZE_RANGE), metavar="PIXELS", help=size_help)
    arguments.add_tile_arguments(group, f"train on overlapping tiles {default_help}")
    add("--scales", type=in_range(int, 1, 9), metavar="N", help="how many of the nine scales each image gets")
    add("--experts", type=int, choices=(1, 9), help="one expert for all the window shapes, or one for each")
    orientations_help = f"how many of its eight flips and rotations each image gets in dense training {default_help}"
    add("--orientations", type=in_range(int, 1, 8), metavar="N", help=orientations_help)
    add("--labels", choices=LABEL_FUNCTIONS, help="the rule that labels the windows")
    add("--background-rate", type=in_range(float, 0, 1), metavar="R", help="the r of the paper's recipe")
    add("--hard-negatives", dest="mine_at", action="store_const", const=0.5, help="mine them after half of the steps")
    add("--fine-tune", action="store_true", help="train the backbone's last block too")


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Any]:
    """The command's arguments, and the recipe that they select. A usage error exits."""
    parser = arguments.create_parser("mfc_np.train", __doc__)
    arguments.add_data_arguments(parser, default_split="train")
    add, in_range = parser.add_argument, arguments.create_number_parser
    add("--out", type=Path, required=True, metavar="FILE.h5", help="where to write the model")
    add("--detector", choices=models.DETECTOR_REGISTRY, default="multifc", help="what to train (default: %(default)s)")
    backbone_help = f"chosen from the data; alexnet for the paper's recipes; {defaults.MODEL} for the baselines"
    add("--backbone", choices=backbones.ARCHITECTURES, help=f"default: {backbone_help}")
    add("--recipe", choices=RECIPES, default="default", help="'paper' is the paper's network, labels and scales")
    add("--seed", type=in_range(int, 0, 2**32), default=0, metavar="N")
    holdout_help = "training images to hold out for validation (default: the validation split, or 15%%, at most 500)"
    add("--holdout", type=in_range(int, 0, 10**6), metavar="N", help=holdout_help)
    add("--report", type=Path, metavar="DIR", help="write index.html, on the validation images, into this directory")
    arguments.add_device_argument(parser)
    add_recipe_arguments(parser)
    args = parser.parse_args(argv)
    try:
        return args, choose_recipe(args)
    except MfcError as error:
        parser.error(str(error))


def choose_recipe(args: argparse.Namespace) -> Any:
    """The detector's recipe with the user's changes, after validation. It may set `args.backbone`."""
    changes = {name: value for name, value in vars(args).items() if name in RECIPE_OPTIONS}
    spec = models.DETECTOR_REGISTRY[args.detector]
    is_multifc = args.detector == "multifc"
    unsupported = set(changes) - set(spec.options)
    if args.recipe != "default" and not is_multifc:
        unsupported.add("recipe")
    if args.backbone and not spec.needs_backbone:
        unsupported.add("backbone")
    if unsupported:
        flags = sorted(FLAGS.get(name, f"--{name.replace('_', '-')}") for name in unsupported)
        raise MfcError(f"--detector {args.detector} does not support {', '.join(flags)}")
    recipe = RECIPES[args.recipe] if is_multifc else spec.recipe
    if "background_rate" in changes and not recipe.frozen_neck:
        raise MfcError("--background-rate needs --recipe paper or paper-narrow")
    if "mine_at" in changes and recipe.frozen_neck:
        raise MfcError("--hard-negatives needs the default recipe's trainable neck")
    if changes.keys() & {"epochs", "steps"}:
        changes = {"epochs": None, "steps": None} | changes

    recipe = replace(recipe, **changes)
    if not is_multifc:
        args.backbone = args.backbone or spec.backbone
    elif recipe.frozen_neck:
        args.backbone = args.backbone or "alexnet"
    if spec.needs_backbone:  # without a name, the data will decide among the candidates
        backbone = backbones.architecture(args.backbone) if args.backbone else list_candidate_backbones(recipe)[0]
        recipe.check_backbone(backbone)
    return recipe


def read_data(args: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    """The training set, and the validation set if there is one. It logs their sizes."""
    use_validation_split = args.holdout is None
    train_set, validation_set, messages = splits.read_training_splits(
        args.data, args.split, args.subset, use_validation_split
    )
    for message in messages:
        logger.info(message)
    if validation_set is None:
        train_set, validation_set = holdout.split_holdout(train_set, args.holdout)
    train_count = format_count(len(train_set.samples), "training image")
    if any(sample.has_trainable_objects for sample in validation_set.samples):
        logger.info("%s, %s", train_count, format_count(len(validation_set.samples), "validation image"))
        return train_set, validation_set
    if args.report:
        raise MfcError("--report needs validation images with objects, and there are none; try --holdout N")
    if validation_set.samples:
        cause = "the validation images have no objects"
    else:
        cause = "--holdout is 0" if args.holdout == 0 else "too few distinct images with objects for a holdout"
    logger.info("%s; %s, so the model is not evaluated", train_count, cause)
    return train_set, None


def check_model_space(args: argparse.Namespace, recipe: Any, class_count: int) -> None:
    """Raise an error unless the model fits both in the directory of `--out` and in the checkpoint directory."""
    architecture: Any = backbones.architecture(args.backbone) if args.backbone else None
    model_class = models.DETECTOR_REGISTRY[args.detector].model_class
    shapes = model_class.get_weight_shapes(architecture, recipe.settings, class_count)
    byte_count = 2 * sum(math.prod(shape) for shape in shapes.values()) + METADATA_BYTES  # float16
    storage.check_disk_space(args.out.parent, 2 * byte_count, "the model and its temporary copy")
    storage.check_disk_space(checkpoint.get_checkpoint_directory(), byte_count, "the checkpoints")


def train_or_load_model(
    args: argparse.Namespace, recipe: Any, train_set: Dataset, xp: ModuleType, executor: Executor | None
) -> tuple[Detector, Path]:
    """The model, and the path of its backup in the checkpoint directory, which stays until the command succeeds.

    If an earlier run of the same command wrote that backup, the model is loaded and not trained again.
    """
    trunk = backbones.load(args.backbone, xp, fc=getattr(recipe, "transfer_fc", False)) if args.backbone else None
    run_key = checkpoint.compute_run_key(train_set, recipe, trunk.digest if trunk else "", args.seed)
    backup_path = checkpoint.get_checkpoint_directory() / f"finished-{args.detector}-{run_key}.h5"
    with suppress(MfcError):  # usually the file does not exist
        model = models.load(backup_path, args.device)
        logger.info("an earlier run of this command finished training; using its model")
        return model, backup_path

    model = models.DETECTOR_REGISTRY[args.detector].train(train_set, trunk or xp, recipe, args.seed, executor)
    is_saved = False
    try:
        try:
            models.save(model, backup_path)
        except MfcError:  # the cache's disk may be full while that of --out is not
            models.save(model, args.out)
        is_saved = True
    finally:
        checkpoint.release_finished_checkpoints(delete=is_saved)
    return model, backup_path


def save_model(model: Detector, path: Path, backup_path: Path) -> None:
    """Write the model. If that fails and a backup exists, the error says so."""
    try:
        models.save(model, path)
    except MfcError as error:
        if not backup_path.exists():
            raise
        raise MfcError(f"{error}; run the command again, with this or another --out: the training is kept") from error


def main(argv: Sequence[str] | None = None) -> int:
    args, recipe = parse_arguments(argv)
    xp = arrays.get_device_module(args.device)
    models.check_model_path(args.out)
    if args.report:
        html_report.check_output_directory(args.report)

    with cache_lock.lock_cache(), cluster.connect_cluster(args.scheduler, args.device) as executor:
        train_set, validation_set = read_data(args)
        if args.detector == "multifc" and not args.backbone:
            args.backbone, reason = choose_backbone(train_set, recipe)
            logger.info("choosing the backbone %s, because %s", args.backbone, reason)
        check_model_space(args, recipe, len(train_set.classes))
        model, backup_path = train_or_load_model(args, recipe, train_set, xp, executor)
        save_model(model, args.out, backup_path)  # now, so that the user has a model even if the evaluation fails
        metrics = None
        if validation_set is not None:
            metrics = evaluation.evaluate(model, validation_set, executor, choose_thresholds=True, report=args.report)
            save_model(model, args.out, backup_path)
        elif args.backbone and backbones.architecture(args.backbone).dense:
            # The scores of a dense model depend on the objects' size, so a fixed threshold would give wrong counts.
            logger.info("choosing the thresholds on training images")
            evaluation.evaluate(model, train_set.subset(THRESHOLD_IMAGE_COUNT), executor, choose_thresholds=True)
            save_model(model, args.out, backup_path)
        else:
            logger.info("the threshold is %s", defaults.CONF)
        backup_path.unlink(missing_ok=True)
    logger.info("wrote %s%s", args.out, f" and {args.report / html_report.PAGE_NAME}" if args.report else "")
    if metrics is not None:
        print("On the validation images:", metrics, sep="\n")
    return 0


if __name__ == "__main__":
    run_command(main)
