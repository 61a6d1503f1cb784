"""Evaluation of a detector on a labelled data set."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from mfc_np.arrays import get_backend
from mfc_np.data.dataset import Dataset, Sample
from mfc_np.data.splits import read_evaluation_split
from mfc_np.detections import TAIL_SCORE
from mfc_np.detector import Detector, Options
from mfc_np.errors import MfcError
from mfc_np.metrics import coco, thresholds, training_digests
from mfc_np.metrics.accumulator import COCO_MAX_DETECTIONS
from mfc_np.metrics.ap import RULES
from mfc_np.metrics.error_analysis import ErrorAnalysis
from mfc_np.metrics.ground_truth import get_scored_classes
from mfc_np.metrics.report import EvaluationReport, compute_metrics
from mfc_np.result import Result
from mfc_np.runtime import cache_lock, parallel, validation
from mfc_np.runtime.progress import map_with_progress
from mfc_np.runtime.text import format_count
from mfc_np.visualization import html_report

UNFILTERED_OPTIONS = Options(conf=0)
MIN_RELIABLE_IMAGES = 30

logger = logging.getLogger(__name__)


def evaluate(
    model: Detector,
    dataset: Dataset | str | os.PathLike[str],
    executor: Executor | None = None,
    *,
    split: str | None = None,
    subset: int | None = None,
    levels: int | None = None,
    aggregate: str | None = None,
    proposals: int | None = None,
    tiles: bool | int | None = None,
    image_size: int | None = None,
    conf: float | None = None,
    iou: float | Sequence[float] = (),
    rules: str = "voc",
    cache: bool = False,
    coco_results: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    choose_thresholds: bool = False,
) -> EvaluationReport:
    """Return the metrics of `model` on a data set, or on the path of one. The options are those of the command.

    `choose_thresholds` first replaces `model.thresholds` with thresholds that are selected on these images.
    """
    options = Options(
        levels=levels, conf=conf, aggregate=aggregate, proposals=proposals, tiles=tiles, image_size=image_size
    )
    model.validate_options(options)
    ious = list(iou) if isinstance(iou, Iterable) else [iou]
    for value in ious:
        validation.validate_float("iou", value, 0.01, 1)
    validation.validate_choice("rules", rules, RULES)
    dataset = _load_dataset(dataset, split, subset)
    _, unknown_classes = get_scored_classes(dataset, model.classes)
    if coco_results is not None:
        coco.check_output(Path(coco_results), dataset)
    if report is not None:
        html_report.check_output_directory(Path(report))

    results: Iterable[Result] = predict_dataset(model, dataset, replace(options, conf=0), cache, executor)
    if choose_thresholds:
        results = list(results)
        model.thresholds = thresholds.select_thresholds(dataset, model.classes, results, rules)
    score_thresholds = model.get_score_thresholds(model.classes, options)
    errors = ErrorAnalysis(dataset, model.classes, score_thresholds, rules)
    reported_results = None
    if ((score_thresholds > 0) & (score_thresholds < TAIL_SCORE)).any():
        # A conf=0 result has a limited number of boxes under TAIL_SCORE, so exact counts need a second pass.
        reported_results = list(errors.analyze_results(predict_dataset(model, dataset, options, cache, executor)))
    elif report is not None:
        results = errors.analyze_results(results)
    if coco_results is not None:
        results = coco.write_results(results, dataset, model.classes, Path(coco_results))

    metrics = compute_metrics(dataset, model.classes, results, ious, rules, score_thresholds, reported_results)
    metrics = _add_notes(metrics, model, dataset, unknown_classes, rules)
    if report is not None:
        html_report.write_report(Path(report), metrics, errors, _describe_model(model, options), model.training)
    return metrics


def predict_dataset(
    model: Detector,
    dataset: Dataset,
    options: Options = UNFILTERED_OPTIONS,
    cached: bool = False,
    executor: Executor | None = None,
) -> Iterator[Result]:
    """Return a result for each sample, without its score maps. If `cached` is true, the feature cache is used."""
    model.validate_options(options)
    if not model.is_thread_safe:
        if executor is not None:
            raise MfcError("executor must be None for a plain detector, which runs on the calling thread")
        executor = parallel.SerialExecutor()
    elif model.trunk is not None and not isinstance(executor, ThreadPoolExecutor | None):
        model.trunk.check_unedited()  # another process would load the unedited weights from the backbone's file
    batches = model.split_into_batches(dataset.samples, options)
    bytes_per_batch = max(map(len, batches), default=0) * model.estimate_bytes_per_image(options)
    max_pending = get_backend(model.xp).max_pending_batches
    detect_batch = partial(_detect_batch, model, options, cached)

    def iter_results() -> Iterator[Result]:
        with cache_lock.lock_cache() if cached else nullcontext():
            for batch in map_with_progress(detect_batch, batches, "evaluating", executor, bytes_per_batch, max_pending):
                yield from batch

    return iter_results()


def _detect_batch(model: Detector, options: Options, cached: bool, samples: Sequence[Sample]) -> list[Result]:
    return [replace(result, score_maps=None) for result in model.detect(samples, options, cached)]


def _load_dataset(dataset: Dataset | str | os.PathLike[str], split: str | None, subset: int | None) -> Dataset:
    if not isinstance(dataset, Dataset):
        dataset, messages = read_evaluation_split([dataset], split, subset)
        for message in messages:
            logger.info(message)
        return dataset
    if split is not None:
        raise MfcError(f"split={split!r} requires a path, got a Dataset; pass split to read_dataset instead")
    return dataset.subset(subset)


def _describe_model(model: Detector, options: Options) -> str:
    """Return the model's type and backbone, and the options that were given."""
    given_options = [f"{name}={value}" for name, value in asdict(options).items() if value is not None]
    return ", ".join([repr(model).strip("<>"), *given_options])


def _add_notes(
    metrics: EvaluationReport, model: Detector, dataset: Dataset, unknown_classes: Sequence[str], rules: str
) -> EvaluationReport:
    """Return `metrics` with `trained_on` and `notes` set."""
    notes = []
    if unknown_classes:
        notes.append(f"unknown classes, which the model lacks and which are not scored: {', '.join(unknown_classes)}")
    record = model.training.get("seen", "")
    trained_on = training_digests.count_known_digests(record, (sample.digest for sample in dataset.samples))
    if trained_on:
        count = f"at least {trained_on}" if training_digests.is_truncated(record) else trained_on
        notes.append(
            f"the model was trained on {count} of these {metrics.image_count} images, so the metrics are too high"
        )
    if metrics.ignored_count:
        notes.append(
            f"count includes boxes on difficult objects or crowds, which true_count omits: {metrics.ignored_count}"
        )
    if rules == "coco" and (max_count := metrics.true_image_counts.max()) > COCO_MAX_DETECTIONS:
        notes.append(
            f"an image has {max_count} objects of one class, and COCO's AP uses only {COCO_MAX_DETECTIONS} boxes of a "
            "class, so box AP is too low; VOC's rules use every box"
        )
    if metrics.image_count < MIN_RELIABLE_IMAGES:
        notes.append(f"evaluated on only {format_count(metrics.image_count, 'image')}, so the metrics are imprecise")
    return replace(metrics, trained_on=trained_on, notes=tuple(notes))
