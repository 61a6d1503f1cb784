"""Detect objects in images and videos: a score and a point for each class, and a box for each object."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.errors import MfcError

if TYPE_CHECKING:
    from mfc_np.data.export import Exporter
    from mfc_np.inference.batch import FileResult

OUTPUT_FORMATS = {
    "json": "print one line of JSON for each image or frame",
    "csv": "print a CSV with a row for each box",
    "counts": "print a CSV with a row for each image or frame, and the number of boxes of each class",
}

logger = logging.getLogger("mfc_np.localize")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """The command's arguments. A usage error exits."""
    parser = arguments.create_parser("mfc_np.localize", __doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="image or video files, or directories to search for images")
    arguments.add_model_arguments(parser)
    arguments.add_conf_argument(parser)
    add("--classes", nargs="+", metavar="NAME", help="report only these classes, separated by spaces or commas")
    parse_every = arguments.create_number_parser(int, 1, 10**6)
    add("--every", type=parse_every, metavar="N", help="of a video, only frames 0, N, 2N and so on")
    add("--save", type=Path, metavar="DIR", help="draw boxes, points and score maps into this directory")
    add("--export", nargs=2, metavar=("voc|coco|yolo", "DIR"), help="write the images and their boxes as a data set")
    add = parser.add_mutually_exclusive_group().add_argument
    for name, help_text in OUTPUT_FORMATS.items():
        add(f"--{name}", dest="output_format", action="store_const", const=name, default="text", help=help_text)
    args = parser.parse_intermixed_args(argv)

    from mfc_np import video

    if args.every is not None and not any(map(video.has_video_suffix, args.paths)):
        parser.error("--every is for videos, and no video is named")
    args.export_format = args.export_directory = None
    if args.export:
        from mfc_np.data.export import EXPORT_WRITERS

        args.export_format, args.export_directory = args.export[0], Path(args.export[1])
        if args.export_format not in EXPORT_WRITERS:
            formats = ", ".join(EXPORT_WRITERS)
            parser.error(f"--export takes a format ({formats}) and then a directory, got {args.export_format!r}")
        if args.save and args.save.resolve().is_relative_to(args.export_directory.resolve()):
            parser.error("--save must be outside the directory of --export, so that drawings stay out of the data set")
    return args


def split_class_names(values: Sequence[str] | None, classes: Sequence[str]) -> list[str] | None:
    """The `values` of `--classes`, each split at commas unless it is one of `classes`."""
    if values is None:
        return None
    return [name for value in values for name in ([value] if value in classes else value.split(","))]


def create_exporter(args: argparse.Namespace, classes: Sequence[str]) -> "Exporter | nullcontext[None]":
    """A context manager that gives the exporter, or None without `--export`."""
    if not args.export:
        return nullcontext()
    from mfc_np.data.export import Exporter

    return Exporter(args.export_format, args.export_directory, classes)


def export_result(exporter: "Exporter", file_result: "FileResult") -> None:
    """Add an image or a frame, with its boxes, to the exported data set."""
    path, result, frame = Path(file_result.path), file_result.result, file_result.frame
    source, name = (path, None) if frame is None else (frame.image, f"{path.stem}_{frame.number:06d}")
    exporter.add(source, result.size, result.names, result.boxes, result.scores, name)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)

    from mfc_np import models, video
    from mfc_np.cli.formatters import create_printer
    from mfc_np.detector import Options
    from mfc_np.inference import batch
    from mfc_np.runtime.storage import OutputDirectory

    exit_status = 0

    def log_error(error: MfcError) -> None:
        nonlocal exit_status
        logger.error("error: %s", error)
        exit_status = 1

    paths, path_errors = batch.expand_paths(args.paths, args.export_directory)
    for path_error in path_errors:
        log_error(path_error)
    if not paths:
        return 1
    has_video = any(map(video.has_video_suffix, paths))
    if has_video:
        video.import_pyav()  # if it is missing, fail before the model's backbone is downloaded
    output_directory = OutputDirectory(args.save) if args.save else None
    model = models.load(args.model, args.device)
    classes = split_class_names(args.classes, model.classes)
    options = Options(args.levels, args.conf, classes, args.aggregate, args.proposals, args.tiles, args.image_size)
    model.validate_options(options)

    with create_exporter(args, model.classes) as exporter:
        selected_classes = [model.classes[index] for index in model.get_class_indices(options)]
        print_result = create_printer(args.output_format, selected_classes, has_video)
        for outcome in batch.localize_files(model, paths, options, output_directory, args.every or 1):
            if isinstance(outcome, MfcError):
                log_error(outcome)
            elif isinstance(outcome, batch.SavedVideo):
                logger.info("%s is drawn in %s", outcome.path, outcome.drawing_path)
            else:
                try:
                    if exporter is not None:
                        export_result(exporter, outcome)
                except MfcError as error:
                    log_error(error)
                print_result(outcome)
                print(end="", flush=True)
    if exporter is not None:
        logger.info("%s", exporter.format_summary())
    return exit_status


if __name__ == "__main__":
    run_command(main)
