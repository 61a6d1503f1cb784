"""Time whole commands, with their peak memory, on small and large inputs. Linux and macOS only."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

from mfc_np.runtime.resource_limits import get_allowed_core_count
from mfc_np.visualization.tables import format_table

HEADER = ["command", "seconds", "cores", "MB"]
LOCALIZE = "-m", "mfc_np.localize"
FRAME_COUNT = 20
EVALUATION_IMAGE_COUNT = 30
OBJECT_COUNTS = 500, 5000, 50_000


def measure_command(*args: object, run_count: int = 1) -> list[str]:
    """The median seconds, busy cores and peak megabytes of `python ARGS`."""
    runs = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status != 0:
            sys.exit(f"{args} failed")
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        runs.append((seconds, (usage.ru_utime + usage.ru_stime) / seconds, megabytes))
    return [f"{median(column):.{digits}f}" for column, digits in zip(zip(*runs, strict=True), (2, 1, 0), strict=True)]


def write_inputs(paths: Sequence[Path], directory: Path) -> None:
    """Write mosaics of the photographs at `paths`, which have a real amount of detail, and a video of one."""
    from PIL import Image

    from mfc_np.video import Writer

    def create_mosaic(column_count: int, row_count: int, width: int, height: int) -> Image.Image:
        mosaic = Image.new("RGB", (column_count * width, row_count * height))
        for (row, column), path in zip(product(range(row_count), range(column_count)), cycle(paths)):
            mosaic.paste(Image.open(path).resize((width, height)), (column * width, row * height))
        return mosaic

    create_mosaic(8, 8, 1020, 765).save(directory / "large.jpg", quality=92)
    create_mosaic(8, 1, 500, 333).save(directory / "strip.jpg", quality=92)
    mosaic = create_mosaic(10, 10, 200, 150)
    mosaic.save(directory / "crowd.jpg", quality=92)
    with Writer(directory / "clip.mp4", Fraction(25)) as writer:
        for number in range(FRAME_COUNT):
            writer.write_frame(mosaic.crop((4 * number, 0, 4 * number + 1920, 1080)), number / 25)


def measure_localize(paths: Sequence[Path], directory: Path, image_counts: Sequence[int]) -> Iterator[list[str]]:
    """A row for each feature of `localize`. `directory` holds the files of `write_inputs`."""
    save_args = "--save", directory / "drawn"
    yield ["--help", *measure_command(*LOCALIZE, "--help", run_count=3)]
    yield ["one image", *measure_command(*LOCALIZE, paths[0], run_count=3)]
    cases = {
        "one image, --save": (paths[0], *save_args),
        "50 megapixels": (directory / "large.jpg",),
        **{f"--levels {levels}": (paths[0], "--levels", levels) for levels in (1, 4, 5)},
        "4000 x 333, in tiles": (directory / "strip.jpg",),
        "a mosaic of 100, --tiles": (directory / "crowd.jpg", "--tiles", "--counts"),
        f"{FRAME_COUNT} frames of 1080p": (directory / "clip.mp4",),
        f"{FRAME_COUNT} frames of 1080p, --save": (directory / "clip.mp4", *save_args),
    }
    for image_count in image_counts:
        image_directory = directory / str(image_count)
        image_directory.mkdir(exist_ok=True)
        for index, path in enumerate(islice(cycle(paths), image_count)):
            shutil.copy(path, image_directory / f"{index}.jpg")
        cases[f"directory of {image_count}"] = (image_directory,)
    for name, args in cases.items():
        yield [name, *measure_command(*LOCALIZE, *args)]


def measure_evaluate(data_path: Path, directory: Path) -> Iterator[list[str]]:
    """Rows for `evaluate` on threads, with its report, and on a local Dask cluster, whose workers are not counted."""
    name = f"evaluate, {EVALUATION_IMAGE_COUNT} images"
    args = "-m", "mfc_np.evaluate", "--data", data_path, "--subset", EVALUATION_IMAGE_COUNT
    yield [name, *measure_command(*args)]
    yield [f"{name}, --report", *measure_command(*args, "--report", directory / "report")]

    from distributed import LocalCluster

    worker_count = get_allowed_core_count()
    with LocalCluster(
        n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield [f"{name}, --scheduler", measure_command(*args, "--scheduler", cluster.scheduler_address)[0], "", ""]


def measure_tile_merge(object_count: int) -> list[str]:
    """A row for merging and thresholding the tiles of an image with `object_count` objects of 20 pixels."""
    import numpy as np

    from mfc_np.inference import tiles
    from mfc_np.result import Result

    rng = np.random.default_rng(0)
    length = round(50 * object_count**0.5)
    origins = rng.uniform(0, length - 20, (object_count, 2)).astype(np.float32)
    scores = np.linspace(1, 0.5, object_count, dtype=np.float32)
    zeros = np.zeros((1, 2), np.float32)
    tile_results = []
    for region in tiles.plan_tiles((length, length), 500, [20]):
        mask = ((origins >= region[:2]) & (origins + 20 <= region[2:])).all(axis=1)
        boxes = np.hstack([origins[mask], origins[mask] + 20]) - np.float32(region[:2] * 2)
        detections = boxes, scores[mask], np.zeros(len(boxes), np.int64)
        tile_results.append((region, Result(("a",), (500, 500), zeros[:, 0], zeros, zeros[:, 0], *detections)))
    start_time = time.perf_counter()
    tiles.merge_tile_results(tile_results, (length, length), np.full(1, 0.5)).apply_thresholds(np.full(1, 0.5))
    return [f"merging the tiles of {object_count:,} objects", f"{time.perf_counter() - start_time:.3f}", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="JPEG photographs; the first is the single image")
    parser.add_argument("--counts", nargs="*", type=int, default=[30], help="the numbers of images in a directory")
    parser.add_argument("--data", type=Path, help="labelled images, to time evaluate, its report and Dask too")
    parser.add_argument("--models", nargs="+", help="instead, time only the single and the large image with each")
    args = parser.parse_args()
    paths = sorted(args.directory.glob("*.jpg"))[: max([100, *args.counts])]
    if not paths:
        parser.error(f"{args.directory} has no .jpg files")

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # A child's peak memory starts from its parent's. So this process imports NumPy and Dask last.
        with ProcessPoolExecutor(1) as executor:
            executor.submit(write_inputs, paths, directory).result()
        if args.models:
            rows = [
                [f"{model}, {path.name}", *measure_command(*LOCALIZE, path, "--model", model, run_count=3)]
                for model, path in product(args.models, (paths[0], directory / "large.jpg"))
            ]
        else:
            rows = list(measure_localize(paths, directory, args.counts))
            rows += measure_evaluate(args.data, directory) if args.data else []
            rows += map(measure_tile_merge, OBJECT_COUNTS)
    print(format_table([HEADER, *rows]))


if __name__ == "__main__":
    main()
