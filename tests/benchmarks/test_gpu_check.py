"""The GPU check, on the stand-in: it accepts a correct device, rejects a wrong one, and isolates its parts."""

import time

import pytest

from benchmarks import gpu, gpu_checks, gpu_timing
from benchmarks.seeded import SMALL_CASES, TINY, make_seeded_model
from mfc_np import models
from tests.support.helpers import import_or_skip


def test_every_detector_type_has_a_result_case(strict):
    actual = gpu_checks.build_result_cases(strict, small=True)
    assert actual.keys() == SMALL_CASES.keys() | models.DETECTOR_REGISTRY.keys() - {"multifc"}


@pytest.mark.parametrize("name", ["transformer", "yolo"])
def test_results_of_a_correct_device_are_accepted(strict, name):
    assert gpu_checks.build_result_cases(strict, small=True)[name]()


def test_results_of_a_wrong_device_are_rejected(strict, monkeypatch):
    monkeypatch.setattr(strict, "tanh", strict.exp)
    assert not gpu_checks.build_result_cases(strict, small=True)["transformer"]()


@pytest.mark.parametrize("is_correct", [True, False])
def test_training_is_accepted_only_on_a_correct_device(strict, monkeypatch, is_correct):
    if not is_correct:
        monkeypatch.setattr(strict, "sqrt", strict.exp)  # the optimiser uses it
    actual = gpu_checks.check_training("yolo", "yolo", TINY, strict, projection=8, hidden=16, scale=1)
    assert actual == is_correct


def test_an_exception_in_one_case_does_not_stop_the_others(capsys):
    exit_code = gpu_checks.run_cases({"raises": lambda: 1 / 0, "passes": lambda: True, "fails": lambda: False})
    assert (exit_code, capsys.readouterr().out.splitlines()[-1]) == (1, "FAILED: raises, fails")


def test_each_process_gets_its_own_status(capsys):
    commands = {"a": ["-c", "print('done')"], "b": ["-c", "raise SystemExit(3)"]}
    actual = gpu.run_together(commands, deadline=time.monotonic() + 100)
    assert [status.rpartition(" in ")[0] for status in actual.values()] == ["passed", "FAILED with exit code 3"]
    assert capsys.readouterr().out == "[a] done\n"


def test_a_process_is_killed_at_the_deadline():
    actual = gpu.run_process("a", ["-c", "import time; time.sleep(100)"], deadline=time.monotonic() + 0.1)
    assert actual.startswith("TIMED OUT")


def test_the_test_commands_select_the_files_with_device_tests():
    arguments = " ".join(argument for command in gpu.build_test_commands().values() for argument in command)
    assert "test_layers.py" in arguments
    assert "test_gpu_check.py" not in arguments


def test_the_timed_networks_agree_with_the_model(strict):
    import_or_skip("torch")
    case = "transformer"
    benchmark = gpu_timing.Benchmark(strict, "cpu", batch_size=1, round_count=1)
    model = make_seeded_model(*SMALL_CASES[case], strict)
    assert benchmark.time_model(case, model)
    assert benchmark.time_torch(case, model)
