"""The speed benchmarks run, on small networks, and their peers compute what we do. Nothing here asserts a time."""

from dataclasses import replace

import pytest

from benchmarks import seeded
from benchmarks.seeded import SMALL_CASES as CASES
from mfc_np.backbones.resnet import RESNET18_LAYER3
from tests.support.helpers import PHOTOS, SMALL, import_or_skip


@pytest.mark.parametrize("case", CASES)
def test_the_peers_compute_what_we_do(case, monkeypatch):
    import_or_skip("torch")
    from benchmarks.peers import compare_with_peers  # it asserts that all the outputs agree

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    model = seeded.make_seeded_model(*CASES[case])
    assert len(compare_with_peers(model, [PHOTOS / "cat.jpg"], 1, nested=[False, True], compiled=False)) == 5


def test_compiled_pytorch_computes_what_we_do():
    import_or_skip("torch")
    from benchmarks.torch_peer import build_torch_runners

    model = seeded.make_seeded_model(*CASES["learned neck"])
    canvases = seeded.render_canvases(model, PHOTOS / "cat.jpg")
    compiled = build_torch_runners(model, canvases, nested=False, compiled=True)["compiled"]
    assert seeded.compute_relative_error(compiled(canvases), seeded.compute_window_scores(model, canvases)) < 1e-3


def test_both_forms_of_attention_in_onnx_runtime_compute_what_we_do():
    import_or_skip("torch")
    from benchmarks.torch_peer import build_onnx_runners

    model = seeded.make_seeded_model(*CASES["transformer"])
    canvases = seeded.render_canvases(model, PHOTOS / "cat.jpg")
    expected = seeded.compute_window_scores(model, canvases)
    errors = [
        seeded.compute_relative_error(run(canvases), expected)
        for run in build_onnx_runners(model, canvases, False, 1).values()
    ]
    assert len(errors) == 2 and max(errors) < 1e-3


def test_pytorch_computes_what_we_do_on_a_trunk_with_crop_layers():
    import_or_skip("torch")
    from benchmarks.torch_peer import build_torch_runners

    model = seeded.make_seeded_model(RESNET18_LAYER3, replace(SMALL, levels=1))
    canvases = seeded.render_canvases(model, PHOTOS / "cat.jpg")
    actual = build_torch_runners(model, canvases, nested=False)["channels last"](canvases)
    assert seeded.compute_relative_error(actual, seeded.compute_window_scores(model, canvases)) < 1e-3
