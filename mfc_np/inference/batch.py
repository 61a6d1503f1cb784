"""A detector on many files: listing them, running it on every core, and saving the drawings."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from PIL import Image

from mfc_np import video
from mfc_np.data.files import DRAWING_COMMENT, has_image_suffix, is_drawing, list_visible_files
from mfc_np.data.images import DecodedImage
from mfc_np.detector import Detector, Options
from mfc_np.errors import MfcError, describe_error
from mfc_np.result import Result
from mfc_np.runtime import cuda_errors, gpu_batches, parallel
from mfc_np.runtime.storage import OutputDirectory


@dataclass(frozen=True)
class FileResult:
    """The result for an image file, or for one `frame` of a video file."""

    path: str
    result: Result
    frame: video.Frame | None = None
    drawn_jpeg: bytes | None = None
    """If requested, the drawing of an image file."""
    drawn_frame: Image.Image | None = None
    """If requested, the drawing of a frame."""
    drawing_path: Path | None = None


@dataclass(frozen=True)
class SavedVideo:
    """All the frames of the video file `path` have been drawn in the file `drawing_path`."""

    path: str
    drawing_path: Path


type Outcome = FileResult | SavedVideo | MfcError
type Input = tuple[str, video.Frame | None]
"""A file's path and, for a video, one of its frames."""


def expand_paths(paths: Sequence[str], excluded_directory: Path | None = None) -> tuple[list[str], list[MfcError]]:
    """The named files and the images under the named directories, once each, and an error for each path with none.

    The search of a directory skips the drawings from `--save`, and its subdirectory `excluded_directory`.
    """
    files: list[str] = []
    errors: list[MfcError] = []
    for name in paths:
        try:
            if not name or not Path(name).exists():
                raise MfcError(f"{name}: no such file or directory")
            files += _list_images(Path(name), excluded_directory, errors) if Path(name).is_dir() else [name]
        except MfcError as error:
            errors.append(error)
        except OSError as error:
            errors.append(MfcError(f"{name}: {describe_error(error)}"))
    return list(dict.fromkeys(files)), errors


def _list_images(directory: Path, excluded_directory: Path | None, errors: list[MfcError]) -> list[str]:
    """The input images under `directory`. The error of an unreadable subdirectory is appended to `errors`."""
    files = list_visible_files(directory, errors)
    if excluded_directory is not None and directory.resolve() in excluded_directory.resolve().parents:
        excluded_prefix = directory / excluded_directory.resolve().relative_to(directory.resolve())
        files = [path for path in files if not path.is_relative_to(excluded_prefix)]
    image_paths = [path for path in files if has_image_suffix(path)]
    if input_paths := [str(path) for path in image_paths if not is_drawing(path)]:
        return input_paths
    if image_paths:
        raise MfcError(f"{directory}: no images in this directory, except drawings from --save")
    hint = "; give each video by its name" if any(video.has_video_suffix(path.name) for path in files) else ""
    raise MfcError(f"{directory}: no images in this directory{hint}")


def localize_files(
    model: Detector,
    paths: Sequence[str],
    options: Options,
    output_directory: OutputDirectory | None = None,
    every: int = 1,
) -> Iterator[Outcome]:
    """The outcome for each image and for every `every`-th frame of each video, in order.

    A file that cannot be read, searched or drawn gives an `MfcError`, and the other files are still processed.
    """
    for are_videos, group in groupby(paths, video.has_video_suffix):
        if are_videos:
            for path in group:
                yield from _localize_video(model, video.Reader(path, every), options, output_directory)
        else:
            yield from _localize_images(model, group, options, output_directory)


def _localize_images(
    model: Detector, paths: Iterable[str], options: Options, output_directory: OutputDirectory | None
) -> Iterator[Outcome]:
    for outcome in _detect_inputs(model, ((path, None) for path in paths), options, output_directory is not None):
        drawing_path = None
        if isinstance(outcome, FileResult) and output_directory is not None:
            assert outcome.drawn_jpeg is not None
            try:  # on this thread, so that the order of the images decides which one gets `cat-2.jpg`
                drawing_path = output_directory.add_file(f"{Path(outcome.path).stem}.jpg", outcome.drawn_jpeg)
            except MfcError as error:
                yield error
        yield outcome if isinstance(outcome, MfcError) else replace(outcome, drawing_path=drawing_path)


def _localize_video(
    model: Detector, reader: video.Reader, options: Options, output_directory: OutputDirectory | None
) -> Iterator[Outcome]:
    """The outcomes of the frames up to the first error. With an `output_directory`, those frames are saved."""
    errors: list[MfcError] = []

    def iter_until_error() -> Iterator[FileResult]:
        inputs = ((reader.path, frame) for frame in reader)
        for outcome in _detect_inputs(model, inputs, options, output_directory is not None):
            if isinstance(outcome, MfcError):
                errors.append(outcome)
                return
            yield outcome

    results = iter_until_error()
    try:
        yield from results if output_directory is None else _save_video(results, reader, output_directory)
    except MfcError as error:
        errors.append(_isolate_error(error))
    yield from errors
    if reader.problem is not None:
        yield reader.problem


def _save_video(
    results: Iterator[FileResult], reader: video.Reader, output_directory: OutputDirectory
) -> Iterator[Outcome]:
    """Yield each result after writing its drawn frame. A video without frames gets no file."""
    if (first_result := next(results, None)) is None:
        return
    name = f"{Path(reader.path).stem}.mp4"
    with output_directory.open_temporary(name) as temporary_path:
        with video.Writer(temporary_path, reader.frame_rate / reader.every) as writer:
            for file_result in chain([first_result], results):
                assert file_result.frame is not None and file_result.drawn_frame is not None
                writer.write_frame(file_result.drawn_frame, file_result.frame.time)
                yield file_result
        drawing_path = output_directory.commit_temporary(temporary_path, name)
    yield SavedVideo(reader.path, drawing_path)


def _detect_inputs(
    model: Detector, inputs: Iterable[Input], options: Options, with_drawings: bool
) -> Iterator[FileResult | MfcError]:
    """The outcome for each input, in order. Batches of the size that suits `model` run on every core."""
    detect_batch = partial(_detect_batch, model, options, with_drawings)
    return gpu_batches.stream_batches(detect_batch, inputs, model.xp, model.estimate_bytes_per_image(options))


def _detect_batch(
    model: Detector, options: Options, with_drawings: bool, inputs: Sequence[Input]
) -> list[FileResult | MfcError]:
    """For each input, its result or an error that starts with its name."""
    prefixes = [f"{path}: frame {frame.number}: " if frame else f"{path}: " for path, frame in inputs]
    images: dict[int, DecodedImage] = {}
    outcomes: dict[int, FileResult | MfcError] = {}

    def read_input(index: int) -> None:
        path, frame = inputs[index]
        try:
            images[index] = model.read_image(frame.image if frame else path, options)
        except (MfcError, MemoryError) as error:
            outcomes[index] = _isolate_error(error, prefixes[index])

    def store_result(index: int) -> None:
        path, frame = inputs[index]
        result = replace(results[index], image=images[index].pixels)
        drawn_jpeg = _draw_jpeg(result) if with_drawings and frame is None else None
        drawn_frame = result.draw(maps=0) if with_drawings and frame is not None else None
        outcomes[index] = FileResult(path, results[index], frame, drawn_jpeg, drawn_frame)

    parallel.parallel_map(read_input, range(len(inputs)))
    indices = sorted(images)
    try:
        results = dict(zip(indices, model.detect([images[index] for index in indices], options), strict=True))
    except (MfcError, MemoryError) as error:
        outcomes |= {index: _isolate_error(error, prefixes[index]) for index in indices}
    else:
        parallel.parallel_map(store_result, indices)
    return [outcomes[index] for index in range(len(inputs))]


def _isolate_error(error: MfcError | MemoryError, prefix: str = "") -> MfcError:
    """A copy that starts with `prefix` and has no traceback, which would reference the pixels.

    A failure of the GPU is raised instead, because it would recur for every other file.
    """
    if cuda_errors.is_cupy_error(error.__cause__):
        raise error
    message = str(error) if isinstance(error, MfcError) else cuda_errors.format_resource_error(error)
    return MfcError(prefix + message.removeprefix(prefix))


def _draw_jpeg(result: Result) -> bytes:
    """The result's drawing as a JPEG file, with the comment by which `is_drawing` recognises it."""
    content = io.BytesIO()
    result.draw().save(content, "JPEG", quality=90, comment=DRAWING_COMMENT)
    return content.getvalue()
