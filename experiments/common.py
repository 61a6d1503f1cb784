"""The options, models and tables that the experiments share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import mfc_np
from mfc_np.cli import arguments
from mfc_np.data.dataset import Dataset
from mfc_np.detector import Detector
from mfc_np.errors import MfcError
from mfc_np.multifc.model import MultiFC
from mfc_np.result import Result
from mfc_np.runtime import storage

METRIC_NAMES = ("classification", "point", "box")

parse_positive_integer = arguments.create_number_parser(int, 1, 10**9)
"""The argparse type of a number of images or of seeds."""


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Floats have one decimal."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that choose the training and the validation images."""
    add = parser.add_argument
    add("--train", action="append", required=True, metavar="PATH", help="labelled images; may be repeated")
    add("--val", required=True, metavar="PATH", help="labelled validation images")
    add("--train-images", type=parse_positive_integer, metavar="N", help="only N of them, always the same")
    add("--val-images", type=parse_positive_integer, metavar="N", help="only N of them, always the same")


def add_evaluation_arguments(parser: argparse.ArgumentParser, default_model: str) -> None:
    """The options that choose a model and the images that it is evaluated on."""
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="labelled validation images")
    add("--subset", type=parse_positive_integer, metavar="N", help="only N of them, always the same")
    add("--model", default=default_model, metavar="NAME|FILE", help="default: %(default)s")


def read_datasets(args: argparse.Namespace) -> tuple[Dataset, Dataset]:
    """The two data sets that the options of `add_dataset_arguments` choose."""
    train_set = mfc_np.read_dataset(*args.train).subset(args.train_images)
    validation_set = mfc_np.read_dataset(args.val).subset(args.val_images)
    return train_set, validation_set


def load_multifc(name: str | Path, device: str = "cpu") -> MultiFC:
    """The model with this name or path. Another type of detector is an error."""
    model = mfc_np.load(name, device)
    if not isinstance(model, MultiFC):
        raise MfcError(f"{name}: this experiment needs a MultiFC, not a detector of type {model.detector_type!r}")
    return model


def load_or_train(run_key: str, train: Callable[[], Detector], device: str) -> MultiFC:
    """The model that `train` gives. Its file is kept, so an interrupted experiment does not train it again."""
    path = storage.get_cache_directory() / "experiments" / f"{run_key}.h5"
    if not path.exists():
        mfc_np.save(train(), path)
    return load_multifc(path, device)


def drop_score_maps(result: Result) -> Result:
    """The result without its score maps, which would fill the memory over thousands of images."""
    return replace(result, score_maps=None)
