"""`benchmarks.stages` on tiny networks, with a fixed time for each call."""

import json

import pytest

from benchmarks import stages
from mfc_np.detector import Options
from tests.support.multifc_models import CAT, make_model


@pytest.fixture(autouse=True)
def fixed_times(monkeypatch):
    """Each stage runs once and takes 1 ms, and the post-processing 5 ms."""

    def measure(runs, round_count):
        ((name, run),) = runs.items()
        run()
        return {name: 0.005 if name == stages.POSTPROCESSING else 0.001}

    monkeypatch.setattr(stages, "measure_median_seconds", measure)
    monkeypatch.setattr(stages, "measure_matmul_rate", lambda: 1e11)


@pytest.mark.parametrize("variant", ["default", "refined", "paper", "one pass"])
def test_only_the_networks_stages_count_multiplications(variant):
    for stage in stages.iter_stages(make_model(variant), CAT, Options(conf=0)):
        assert (stage.multiplications > 0) != stage.on_host, stage.name


@pytest.mark.parametrize(("variant", "expected"), [("default", (7, 5)), ("refined", (6, 7))])
def test_refiner_counts_as_the_networks_time(variant, expected):
    report = stages.measure_stages(make_model(variant), CAT, Options())
    assert (report["host_ms"], report["network_ms"]) == pytest.approx(expected)


def test_json_has_host_ms(model_file, capsys):
    stages.main([str(CAT), "--model", str(model_file), "--levels", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["host_ms"] == pytest.approx(7)


def test_table_has_a_row_for_the_host(model_file, capsys):
    stages.main([str(CAT), "--model", str(model_file), "--levels", "1"])
    assert ["host", "7.0"] in [line.split() for line in capsys.readouterr().out.splitlines()]
