"""Export of detections as a COCO result file, for other evaluation tools."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mfc_np.data.dataset import Dataset
from mfc_np.result import Result
from mfc_np.runtime import storage

RESULT_KEYS = ("image_id", "category_id", "bbox", "score")


def check_output(path: Path, dataset: Dataset) -> None:
    """Raise `MfcError` unless `dataset` has valid COCO ids, and `path` is absent or is a COCO result file."""
    dataset.get_coco_category_ids([])
    storage.check_output(path, "a COCO result file", _is_result_file)


def write_results(results: Iterable[Result], dataset: Dataset, classes: Sequence[str], path: Path) -> Iterator[Result]:
    """Yield `results` unchanged, and write their detections to `path` with the image and category ids of `dataset`."""
    category_ids = dataset.get_coco_category_ids(classes)
    with storage.atomic_write(path) as temporary_path, temporary_path.open("w") as file:
        separator = ""
        file.write("[")
        for sample, result in zip(dataset.samples, results, strict=True):
            for name, (x0, y0, x1, y1), score in zip(result.names, result.boxes.tolist(), result.scores, strict=True):
                if name in category_ids:
                    values = sample.image_id, category_ids[name], [x0, y0, x1 - x0, y1 - y0], float(score)
                    file.write(separator + json.dumps(dict(zip(RESULT_KEYS, values, strict=True))))
                    separator = ",\n"
            yield result
        file.write("]\n")


def _is_result_file(path: Path) -> bool:
    """Return whether the file is a JSON list that is empty or starts with a detection. Only its prefix is read."""
    with path.open("rb") as file:
        prefix = file.read(4096).decode("utf-8-sig", "replace").strip()
    if not prefix.startswith("["):
        return False
    entries = prefix[1:].lstrip()
    if entries == "]":
        return True
    first_entry, _ = json.JSONDecoder().raw_decode(entries)
    return isinstance(first_entry, dict) and set(first_entry) == set(RESULT_KEYS)
