"""The command-line arguments that several commands share. It does not import NumPy, so that `--help` is instant."""

import argparse
from collections.abc import Callable

from mfc_np import defaults


def create_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """A parser for the command `python -m module`."""
    return argparse.ArgumentParser(prog=f"python -m {module}", description=description)


def create_number_parser(number_type: type, min_value: float, max_value: float) -> Callable[[str], float]:
    """An argparse type for an `int` or a `float` in [`min_value`, `max_value`]."""

    def parse_number(text: str) -> float:
        try:
            if min_value <= (value := number_type(text)) <= max_value:
                return value
        except ValueError:
            pass
        type_name = "an integer" if number_type is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {type_name} in [{min_value}, {max_value}], got {text!r}")

    return parse_number


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """`--gpu`, which sets `device`."""
    parser.add_argument(
        "--gpu", dest="device", action="store_const", const="gpu", default="cpu", help="run on an NVIDIA GPU with CuPy"
    )


def add_tile_arguments(parser: "argparse._ActionsContainer", help_text: str) -> None:
    """`--tiles`, `--no-tiles` and `--tile-size`. They set `tiles` to True, to False, or to a size in pixels."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tiles", action=argparse.BooleanOptionalAction, help=help_text)
    parse_size = create_number_parser(int, *defaults.TILE_SIZE_RANGE)
    add("--tile-size", dest="tiles", type=parse_size, metavar="PIXELS", help="--tiles, with tiles of this size")


def add_conf_argument(parser: argparse.ArgumentParser) -> None:
    """`--conf`. Its default, None, selects the model's thresholds."""
    help_text = "the minimum score of a reported box (default: the model's threshold for each class)"
    parser.add_argument("--conf", type=create_number_parser(float, 0, 1), metavar="X", help=help_text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that select a model and its inference options."""
    add = parser.add_argument
    parse_levels = create_number_parser(int, 1, defaults.MAX_LEVELS)
    parse_size = create_number_parser(int, *defaults.IMAGE_SIZE_RANGE)
    parse_proposals = create_number_parser(int, 1, defaults.MAX_PROPOSALS)
    model_help = "a pretrained model or a model file (default: %(default)s)"
    size_help = "the longer side of the input of dinov2; smaller is faster (default: the model's)"
    add("--model", default=defaults.MODEL, metavar="NAME|FILE", help=model_help)
    add("--levels", type=parse_levels, metavar="N", help="pyramid levels (default: the model's)")
    add("--image-size", type=parse_size, metavar="PIXELS", help=size_help)
    add_tile_arguments(parser, "search overlapping tiles (default: in a long image, or if the model was trained so)")
    add("--aggregate", choices=defaults.AGGREGATES, help="how windows add up to a score map (default: the model's)")
    add("--proposals", type=parse_proposals, metavar="N", help="region proposals for an R-CNN (default: the model's)")
    add_device_argument(parser)


def add_data_arguments(parser: argparse.ArgumentParser, default_split: str = "validation, or else test") -> None:
    """The arguments that select labelled images, and the cluster that processes them."""
    add = parser.add_argument
    data_help = "a directory of VOC, COCO, YOLO or LabelMe labels, or a VOC list, COCO JSON or data.yaml; repeatable"
    add("--data", action="append", required=True, metavar="PATH", help=data_help)
    add("--split", metavar="NAME", help=f"which split, if the data has splits (default: {default_split})")
    add("--subset", type=create_number_parser(int, 1, 10**9), metavar="N", help="only N images, always the same")
    add("--scheduler", metavar="ADDRESS", help="distribute the images over this Dask cluster")
