"""Transfers, kernel launches, memory and locking of the GPU path, measured on the strict stand-in."""

import gc
import threading
import time
import traceback
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import mfc_np
from mfc_np import MfcError, backbones, defaults, evaluation, models
from mfc_np.arrays import get_backend
from mfc_np.cli.runner import run_command
from mfc_np.data.images import read_photo
from mfc_np.detector import Options
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.training import auto_config
from mfc_np.runtime import gpu_batches, parallel, storage
from mfc_np.runtime.progress import map_with_progress
from tests.support.helpers import PHOTOS, assert_close, draw_scenes

FREE_BYTES_OF_8_GB = 7 << 30
"""The free part of 8 GB, beside the driver, cuBLAS and a desktop."""
QUICK = recipes.Recipe(projection=8, fc6=16, fc_a=16, steps=2)


@pytest.fixture
def memory(strict, monkeypatch):
    """An empty 8 GB GPU."""
    monkeypatch.setattr(strict, "device_memory", strict.DeviceMemory(FREE_BYTES_OF_8_GB))
    strict.counts.clear()
    return strict.device_memory


@pytest.fixture
def zero_matmul(strict, monkeypatch):
    """Every matmul gives zeros, so that networks of full size are fast. Launches and memory stay as they are."""

    def multiply_to_zeros(a, b):
        rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
        return np.zeros((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns), np.result_type(a, b))

    monkeypatch.setattr(strict, "product", multiply_to_zeros)


def make_zero_trunk(name, xp, fc=False):
    """A trunk of full size whose weights are zero. It needs no download."""
    architecture = backbones.architecture(name)
    weights = {key: np.zeros(shape, np.float32) for key, shape in architecture.get_weight_shapes(fc).items()}
    return backbones.Trunk(architecture, weights, xp=xp)


def load_on_zero_trunk(name, xp):
    metadata, weights = storage.read_hdf5(models.list_pretrained_models()[name], "model", skip=("trunk_signature",))
    spec = models.DETECTOR_REGISTRY[metadata["detector"]]
    trunk = make_zero_trunk(metadata["backbone"], xp) if spec.needs_backbone else xp
    return spec.model_class(trunk, metadata["classes"], weights, spec.model_class.settings_type(**metadata["settings"]))


def load_cat_image(width, height):
    return read_photo(Image.open(PHOTOS / "cat.jpg").resize((width, height)))


@pytest.fixture
def predict_with_counts(strict, model_file):
    """A function from images to a model's results and the stand-in's counts."""
    model = mfc_np.load(model_file, "gpu")

    def predict_images(images):
        model.predict(images, Options())  # the weights, and index tables for these sizes, are uploaded only once
        strict.counts.clear()
        return model.predict(images, Options()), strict.counts.copy()

    return predict_images


def test_an_image_synchronizes_only_in_one_transfer_each_way(predict_with_counts):
    _, counts = predict_with_counts([read_photo(PHOTOS / "astronaut.jpg")])
    assert (counts["uploads"], counts["downloads"], counts["waits"]) == (1, 1, 0)


@pytest.fixture
def same_size_images():
    return [read_photo(Image.open(path).resize((200, 150))) for path in sorted(PHOTOS.glob("*.jpg"))]


def test_a_batch_takes_as_many_explicit_launches_as_one_image(predict_with_counts, same_size_images):
    (_, actual), (_, expected) = predict_with_counts(same_size_images), predict_with_counts(same_size_images[:1])
    assert actual["launches"] - actual["copies"] == expected["launches"] - expected["copies"]


def test_a_batch_gives_the_result_of_each_image(predict_with_counts, same_size_images):
    results, _ = predict_with_counts(same_size_images)
    for image, actual in zip(same_size_images, results, strict=True):
        (expected,), _ = predict_with_counts([image])
        assert_close(actual.class_scores, expected.class_scores)


def count_default_model_operations(strict, refine):
    """The stand-in's counts for one image, after a first call has prepared the weights."""
    model, image = load_on_zero_trunk(defaults.MODEL, strict), load_cat_image(500, 375)
    weights = {name: array for name, array in model.weights.items() if refine or not name.startswith("refine/")}
    model = type(model)(model.trunk, model.classes, weights, replace(model.settings, refine=refine))
    model.detect([image], Options())
    strict.counts.clear()
    model.detect([image], Options())
    return strict.counts.copy()


def test_the_default_models_windows_take_under_400_launches_without_implicit_copies(strict, memory, zero_matmul):
    counts = count_default_model_operations(strict, refine=False)
    assert counts["launches"] < 400 and counts["copies"] == 0


def test_the_default_models_refiner_adds_under_250_launches(strict, memory, zero_matmul):
    """This is the worst case: no box reaches its threshold, so refinement is repeated at lower thresholds."""
    with_refiner, without_refiner = (count_default_model_operations(strict, refine) for refine in (True, False))
    assert with_refiner["launches"] - without_refiner["launches"] < 250


def test_the_batch_that_the_default_model_chooses_fits_an_8_gb_gpu(strict, memory, zero_matmul):
    model = load_on_zero_trunk(defaults.MODEL, strict)
    images = [load_cat_image(400, 400)] * gpu_batches.MAX_BATCH_SIZE  # a square image has the largest canvases
    model.detect(model.split_into_batches(images, Options())[0], Options())
    assert strict.counts["failed allocations"] == 0  # a failure would only halve the batch
    assert memory.peak > FREE_BYTES_OF_8_GB / 4


@pytest.mark.parametrize("name", models.list_pretrained_models())
def test_a_batch_of_two_stays_within_each_pretrained_models_memory_estimate(strict, memory, zero_matmul, name):
    model = load_on_zero_trunk(name, strict)
    model.detect([load_cat_image(24, 12)], Options())  # uploads the prepared weights
    memory.peak = weight_bytes = memory.used
    memory.capacity = min(weight_bytes + 2 * model.estimate_bytes_per_image(Options()), FREE_BYTES_OF_8_GB)
    model.detect([load_cat_image(400, 400)] * 2, Options())
    assert strict.counts["failed allocations"] == 0
    assert memory.peak > weight_bytes


def test_the_default_training_fits_an_8_gb_gpu_at_the_largest_size_that_it_chooses(
    strict, memory, zero_matmul, home, tmp_path, monkeypatch
):
    # Each block needs the same memory while it runs, so two suffice. The others' weights reduce the capacity.
    architecture = backbones.architecture(defaults.TRAINING_BACKBONE)
    monkeypatch.setitem(
        backbones.ARCHITECTURES, architecture.name, replace(architecture, block_count=2, intermediate_block=1)
    )
    memory.capacity -= 2 * sum(4 * np.prod(shape) for shape in architecture.get_weight_shapes(False).values())
    recipe = recipes.Recipe(
        steps=1, levels=auto_config.get_max_levels(architecture), image_size=auto_config.IMAGE_SIZE_RANGE[1]
    )
    dataset = mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 2))
    model = trainer.train(dataset, make_zero_trunk(architecture.name, strict), recipe)
    assert model.training["steps"] == 1 and 1e8 < memory.peak < memory.capacity


@pytest.fixture
def scenes(tiny, tiny_vit, tmp_path):
    return mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 4))


@pytest.mark.parametrize("backbone", ["tiny", "tiny-vit"])
def test_a_training_steps_launches_do_not_depend_on_the_hosts_cores(strict, scenes, monkeypatch, backbone):
    def count_launches(thread_count, steps):
        monkeypatch.setattr(parallel, "get_thread_count", lambda: thread_count)
        strict.counts.clear()
        trainer.train(scenes, backbones.load(backbone, strict), replace(QUICK, steps=steps))
        return strict.counts["launches"]

    count_launches(2, 1)  # fills the feature cache
    assert count_launches(2, 2) == count_launches(16, 2) > count_launches(2, 1)


BASELINE_CHANGES = {
    "hog": {"side": 120, "negative_images": 2, "negatives": 10, "rounds": 2},
    "rcnn": {"projection": 8, "proposals": 20},
    "oquab": {"projection": 8, "fc6": 8, "fc_a": 8, "steps": 1, "scales": 2},
    **{name: {"projection": 8, "hidden": 16, "scale": 1, "steps": 1} for name in ("fast-rcnn", "faster-rcnn", "yolo")},
}
RUNS = {
    "mining": ("multifc", "tiny", replace(QUICK, mine_at=0.5)),
    "paper": ("multifc", "tiny", replace(recipes.PAPER, fc_a=8, steps=2, scales=2)),
    "transformer": ("multifc", "tiny-vit", QUICK),
    **{
        name: (name, "tiny", replace(models.DETECTOR_REGISTRY[name].recipe, **changes))
        for name, changes in BASELINE_CHANGES.items()
    },
}


@pytest.mark.parametrize(("name", "backbone", "recipe"), RUNS.values(), ids=RUNS)
def test_every_kernel_is_launched_under_the_device_lock(strict, scenes, monkeypatch, name, backbone, recipe):
    locked_launches, unlocked_call_stacks = [], set()

    def record_launch(kernels=1):
        if parallel._this_thread.holds_gpu:
            locked_launches.append(kernels)
        else:
            unlocked_call_stacks.add(" > ".join(frame.name for frame in traceback.extract_stack(limit=7)))

    monkeypatch.setattr(strict, "launch", record_launch)
    spec = models.DETECTOR_REGISTRY[name]
    trunk = backbones.load(backbone, strict, getattr(recipe, "transfer_fc", False)) if spec.needs_backbone else strict
    model = spec.train(scenes, trunk, recipe)
    for cached in (False, True):
        list(evaluation.predict_dataset(model, scenes.subset(2), cached=cached))
    assert locked_launches and not unlocked_call_stacks


@pytest.mark.parametrize(
    ("capacity", "item_bytes", "expected"),
    [(7 << 30, 1, gpu_batches.MAX_BATCH_SIZE), (7 << 30, 1 << 30, 4), (4 << 30, 1 << 30, 2), (7 << 30, 100 << 30, 1)],
)
def test_the_batch_size_follows_the_free_memory(strict, memory, capacity, item_bytes, expected):
    memory.capacity = capacity
    assert gpu_batches.choose_batch_size(strict, item_bytes) == expected


def test_evaluation_runs_a_limited_number_of_batches_concurrently(strict, model_file, tmp_path, monkeypatch):
    model, thread_ids = mfc_np.load(model_file, "gpu"), set()
    monkeypatch.setattr(gpu_batches, "MAX_BATCH_SIZE", 1)
    dataset = mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 8))
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 16)

    def record_thread(*args):
        thread_ids.add(threading.get_ident())
        time.sleep(0.05)  # the pool starts another thread only while all its threads are busy
        return []

    monkeypatch.setattr(model, "detect", record_thread)
    list(evaluation.predict_dataset(model, dataset))
    assert 1 < len(thread_ids) <= get_backend(strict).max_pending_batches


def test_the_batch_size_on_the_cpu_is_one():
    assert gpu_batches.choose_batch_size(np, 1) == 1


def test_a_batch_that_does_not_fit_is_halved_after_its_memory_is_released(strict, memory):
    sizes, memory.capacity = [], 3500 << 10

    def double_items(batch):
        sizes.append((len(batch), memory.used))
        megabytes = [strict.zeros(1 << 20, np.uint8) for _ in batch]
        return [2 * item for item, _ in zip(batch, megabytes, strict=True)]

    gc.disable()
    try:
        assert gpu_batches.map_in_batches(double_items, range(10), strict) == list(range(0, 20, 2))
    finally:
        gc.enable()
    assert sizes == [(size, 0) for size in (10, 5, 3, 3, 3, 1)]


def test_an_item_that_does_not_fit_is_a_one_line_error(strict, memory):
    memory.capacity = 1000
    with pytest.raises(MfcError, match=r"^the GPU is out of memory [^\n]*nvidia-smi[^\n]*$"):
        gpu_batches.map_in_batches(lambda batch: [strict.zeros(2000, np.uint8)], range(10), strict)


def test_a_model_gives_the_same_results_on_a_gpu_that_holds_only_part_of_its_batch(strict, memory, model_file):
    model, images = mfc_np.load(model_file, "gpu"), [load_cat_image(200, 150)] * 4
    expected = model.detect(images, Options(levels=2))
    memory.capacity = memory.used + (memory.peak - memory.used) // 2
    strict.counts.clear()
    for result, expected_result in zip(model.detect(images, Options(levels=2)), expected, strict=True):
        assert_close(result.class_scores, expected_result.class_scores)
    assert strict.counts["downloads"] > 1


def test_threads_that_are_started_under_the_device_lock_do_not_wait_for_it(strict):
    def run_task(item):
        with parallel.lock_device(strict):
            return item

    with parallel.lock_device(strict):
        assert (
            list(map_with_progress(run_task, range(5), "nested"))
            == parallel.parallel_map(run_task, range(5))
            == [*range(5)]
        )


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [("cudaErrorIllegalAddress: bad\nand more", "the GPU failed"), ("cudaErrorMemoryAllocation: no", "out of memory")],
)
def test_a_cuda_error_is_one_line_with_or_without_the_device_lock(strict, capsys, text, expected_text):
    def raise_cuda_error():
        raise strict.CUDARuntimeError(text)

    with pytest.raises(MfcError, match=expected_text), parallel.lock_device(strict):
        raise_cuda_error()
    with pytest.raises(SystemExit, match="1"):
        run_command(raise_cuda_error)
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line


def test_a_cupy_that_imports_but_cannot_run_is_reported(strict, monkeypatch):
    def raise_driver_error(*args):
        raise RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient\nand more")

    monkeypatch.setattr(strict, "ones", raise_driver_error)
    with pytest.raises(mfc_np.MfcError, match=r"^no usable GPU: cudaErrorInsufficientDriver[^\n]*nvidia-smi[^\n]*$"):
        mfc_np.load(device="gpu")
