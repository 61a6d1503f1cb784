"""`train` on a small directory of renamed classes, from an empty feature cache."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import mfc_np
from experiments.common import format_markdown_table, parse_positive_integer
from mfc_np import backbones, defaults
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.detector import Detector
from mfc_np.errors import MfcError
from mfc_np.metrics.ap import judge_point

VOC_OBJECT = (
    "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def make_class_name(label: int) -> str:
    """A class name that tells the trainer nothing."""
    return f"Thing {label}"


def group_samples_by_class(dataset: Dataset, labels: Sequence[int]) -> dict[int, list[Sample]]:
    """For each label, the images that contain it, and neither another of the labels nor a difficult object."""
    shuffled = dataset.subset(len(dataset.samples)).samples  # in the order of their checksums
    candidates = [sample for sample in shuffled if not sample.difficult.any()]
    return {label: [sample for sample in candidates if set(sample.labels) & set(labels) == {label}] for label in labels}


def write_sample(sample: Sample, label: int, directory: Path) -> None:
    """Copy the image into the directory, with a VOC file for its objects of one class."""
    shutil.copy(sample.path, directory)
    boxes = sample.boxes[sample.labels == label] + [1, 1, 0, 0]  # VOC counts pixels from 1
    objects = "".join(VOC_OBJECT.format(make_class_name(label), *box) for box in boxes)
    (directory / f"{sample.path.stem}.xml").write_text(f"<annotation>{objects}</annotation>")


def run_training(directory: Path, backbone: str, temporary_directory: Path) -> tuple[Detector, float]:
    """The model that the `train` command gives, and its seconds. The cache starts with only the backbone."""
    cache_directory, model_path = temporary_directory / "home", temporary_directory / "my.h5"
    (cache_directory / "backbones").mkdir(parents=True)
    backbones.load(backbone)  # downloads it if it is missing
    shutil.copy(backbones.get_backbone_path(backbone), cache_directory / "backbones")
    options = ["--data", str(directory), "--backbone", backbone, "--out", str(model_path)]
    command = [sys.executable, "-m", "mfc_np.train", *options]
    start = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"MFC_HOME": str(cache_directory)}, stdout=sys.stderr)
    seconds = time.perf_counter() - start
    return mfc_np.load(model_path), seconds


def is_prediction_correct(model: Detector, sample: Sample, label: int) -> bool:
    """Whether the model's best class is this one, and its point is on an object of the class."""
    result = model(sample.path)
    class_index = result.class_scores.argmax()
    is_on_object = judge_point(result.points[class_index], sample.boxes[sample.labels == label])
    return result.classes[class_index] == make_class_name(label) and is_on_object


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.small_data", __doc__)
    add = parser.add_argument
    add("--data", action="append", required=True)
    add("--classes", nargs="+", required=True)
    add("--backbone", default=defaults.TRAINING_BACKBONE)
    add("--each", type=parse_positive_integer, default=40, help="training images of each class, and test images")
    args = parser.parse_args(argv)
    dataset = mfc_np.read_dataset(*args.data)
    if unknown_names := [name for name in args.classes if name not in dataset.classes]:
        raise MfcError(f"the data has no class {unknown_names[0]!r}; it has {', '.join(dataset.classes)}")
    samples_by_class = group_samples_by_class(dataset, [dataset.classes.index(name) for name in args.classes])

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "photos")
        directory.mkdir()
        for label, samples in samples_by_class.items():
            for sample in samples[: args.each]:
                write_sample(sample, label, directory)
        model, seconds = run_training(directory, args.backbone, Path(temporary_directory))

    is_correct = []
    for label, samples in samples_by_class.items():
        is_correct += [is_prediction_correct(model, sample, label) for sample in samples[args.each : 2 * args.each]]
    row = [", ".join(args.classes), f"{seconds:.0f}", f"{sum(is_correct)} of {len(is_correct)}"]
    print(format_markdown_table(["classes", "seconds to train", "named and pointed at"], [row]))
    return 0


if __name__ == "__main__":
    run_command(main)
