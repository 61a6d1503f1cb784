"""A Dask cluster as an executor: its results, and what happens when it has no workers, closes, or has several GPUs."""

import time
import warnings
from functools import partial
from types import SimpleNamespace

import pytest

import mfc_np
from benchmarks.seeded import make_seeded_model, make_seeded_trunk_weights
from mfc_np import MfcError, backbones, evaluation
from mfc_np.detector import Options
from mfc_np.features.cache import FeatureCache
from mfc_np.features.views import View
from mfc_np.multifc.pyramid import plan_pyramid
from mfc_np.runtime import cluster
from tests.support.helpers import SMALL, assert_close, draw_scenes, import_or_skip


@pytest.fixture
def start_cluster(monkeypatch):
    """A function that starts a cluster of `worker_count` workers in this process."""
    monkeypatch.setattr(cluster, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(cluster, "configure_allocator", lambda: None)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    create_cluster = partial(import_or_skip("distributed").LocalCluster, threads_per_worker=1, **options)
    return lambda worker_count: create_cluster(n_workers=worker_count)


def test_task_waits_for_the_first_worker(start_cluster, monkeypatch):
    with start_cluster(0) as local_cluster, cluster.connect_cluster(local_cluster.scheduler_address) as executor:
        monkeypatch.setattr(cluster.logger, "warning", lambda *args: local_cluster.scale(1))  # "no workers; waiting"
        assert executor.submit(abs, -3).result(60) == 3


def test_task_fails_after_the_worker_timeout(start_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.1)
    with (
        start_cluster(0) as local_cluster,
        cluster.connect_cluster(local_cluster.scheduler_address) as executor,
        pytest.raises(MfcError, match="no workers; start one with: dask worker"),
    ):
        executor.submit(abs, -3).result(60)


def test_closed_cluster_fails_every_task(start_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    with start_cluster(0) as local_cluster, cluster.connect_cluster(local_cluster.scheduler_address) as executor:
        pending_future = executor.submit(time.sleep, 0)
        local_cluster.close()
        with pytest.raises(MfcError, match="cluster has closed"):
            pending_future.result(60)
        with pytest.raises(MfcError, match="cluster has closed"):
            executor.submit(abs, -3).result(60)


def test_task_error_keeps_its_type(start_cluster):
    with start_cluster(1) as local_cluster, cluster.connect_cluster(local_cluster.scheduler_address) as executor:
        assert type(executor.submit(int, "x").exception(60)) is ValueError


def test_large_function_is_uploaded_without_a_warning(start_cluster):
    with (
        start_cluster(1) as local_cluster,
        cluster.connect_cluster(local_cluster.scheduler_address) as executor,
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        assert executor.submit(partial(len, bytes(12_000_000))).result(60) == 12_000_000


def test_worker_indices_count_from_zero_on_each_host():
    actual = cluster.assign_worker_indices(["tcp://b:7", "tcp://a:9", "tcp://a:8", "tcp://b:6", "tcp://a:7"])
    assert actual == {"tcp://a:7": 0, "tcp://a:8": 1, "tcp://a:9": 2, "tcp://b:6": 0, "tcp://b:7": 1}


events = []


def record_unpickling():
    events.append("unpickle")
    return abs


class RecordedFunction:
    def __reduce__(self):
        return record_unpickling, ()


@pytest.fixture
def two_gpus(strict, monkeypatch):
    """A CUDA runtime with two devices, which records each selection in `events`."""
    runtime = SimpleNamespace(getDeviceCount=lambda: 2, setDevice=lambda index: events.append(f"device {index}"))
    monkeypatch.setattr(strict, "cuda", SimpleNamespace(runtime=runtime))
    monkeypatch.setattr(cluster, "_worker_state", {})
    events.clear()


def test_worker_selects_its_gpu_before_it_unpickles_the_weights(start_cluster, two_gpus, monkeypatch):
    monkeypatch.setattr(cluster, "assign_worker_indices", lambda addresses: dict.fromkeys(addresses, 3))
    with start_cluster(1) as local_cluster, cluster.connect_cluster(local_cluster.scheduler_address, "gpu") as executor:
        assert list(executor.map(RecordedFunction(), [-1, -2])) == [1, 2]
    assert events == ["device 1", "unpickle", "device 1"]


def test_worker_keeps_its_first_gpu(two_gpus):
    cluster.select_worker_gpu(3)
    cluster.select_worker_gpu(0)
    assert events == ["device 1", "device 1"]


def test_worker_processes_give_the_local_outputs_even_if_one_dies(home, tmp_path):
    alexnet = backbones.architecture("alexnet")
    backbones.save("alexnet", make_seeded_trunk_weights(alexnet), "seeded")
    mfc_np.save(make_seeded_model(alexnet, SMALL), tmp_path / "m.h5")
    model, dataset = mfc_np.load(tmp_path / "m.h5"), mfc_np.read_dataset(draw_scenes(tmp_path / "scenes", 24))
    options = Options(levels=2, conf=0)
    views = [View(sample, plan_pyramid(sample.size, alexnet, 1)[0]) for sample in dataset.samples[:4]]
    local_cache, remote_cache = (FeatureCache(model.trunk, True, tmp_path / name) for name in ("local", "remote"))
    local_cache.cache_views(views)
    expected_results = list(evaluation.predict_dataset(model, dataset, options))

    local_cluster = import_or_skip("distributed").LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with local_cluster, cluster.connect_cluster(local_cluster.scheduler_address) as executor:
        remote_cache.cache_views(views, executor)
        results = evaluation.predict_dataset(model, dataset, options, executor=executor)
        first_result = next(results)
        local_cluster.workers[0].process.process._process.kill()
        actual_results = [first_result, *results]
    for view in views:
        assert_close(*(cache.read_map(view.sample, view.level) for cache in (remote_cache, local_cache)), 1e-3)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert_close(actual.class_scores, expected.class_scores)
        assert_close(actual.boxes[0], expected.boxes[0], 1e-3)
