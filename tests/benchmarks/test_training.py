"""The training benchmark. Only its agreement with PyTorch is tested, not its time."""

from benchmarks import training
from mfc_np.multifc.blobs import scatter_add
from tests.support.helpers import assert_close, import_or_skip


def test_plain_step_updates_the_weights_like_the_fast_step(xp):
    assert_close(training.build_step(xp, scatter_add)(), training.build_steps(xp, torch_device=None)["mfc_np"]())


def test_torch_step_changes_a_weight():
    """`build_torch_step` also asserts that PyTorch's gradients agree with ours."""
    import_or_skip("torch")
    run_step = training.build_torch_step("cpu")
    assert run_step() != training.make_seeded_weights()["fc6/bias"][0]
