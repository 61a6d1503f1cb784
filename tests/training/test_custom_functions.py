"""`loss_function`, `label_function` and the gradient check."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import mfc_np
from mfc_np import MfcError, backbones, nn
from mfc_np.baselines.oquab import trainer as oquab_trainer
from mfc_np.multifc import trainer
from mfc_np.multifc.labels import BACKGROUND, LABEL_FUNCTIONS, Labels, iou_labels
from mfc_np.training.gradient_check import check_loss_gradient
from mfc_np.training.losses import compute_joint_loss
from tests.support.helpers import ROOT
from tests.support.training import CASES, QUICK, find_changed_weights, interrupt_after, train_case


def compute_scaled_loss(outputs, targets, offsets, scale):
    loss, grad = compute_joint_loss(outputs, targets, offsets)
    return scale * loss, scale * grad


def make_scaled_loss(scale):
    return lambda outputs, targets, offsets: compute_scaled_loss(outputs, targets, offsets, scale)


def define_loss_in_cell(scale):
    """A function as a notebook cell defines it. Only its source text differs between calls."""
    namespace = {"compute_scaled_loss": compute_scaled_loss}
    exec(f"def my_loss(*arguments): return compute_scaled_loss(*arguments, {scale})", namespace)
    return namespace["my_loss"]


def label_by_threshold(windows, objects, ignored, threshold=0.4):
    labels = iou_labels(windows, objects, ignored)
    is_positive = labels.max_overlap > threshold
    return Labels(np.where(is_positive, labels.match, BACKGROUND), is_positive, labels.max_overlap)


@pytest.mark.parametrize("case", CASES)
def test_wrappers_of_the_default_functions_give_the_default_model(scenes, case):
    functions = {
        "loss_function": partial(compute_joint_loss),
        "label_function": partial(LABEL_FUNCTIONS[CASES[case][1].fill_defaults().labels]),
    }
    actual, expected = train_case(scenes, case, steps=2, **functions), train_case(scenes, case, steps=2)
    assert find_changed_weights(actual, expected) == set()


@pytest.mark.parametrize("case", CASES)
def test_loss_function_is_the_only_source_of_gradients(scenes, case):
    """With a zero loss, the output biases of the experts and of the refiner keep their initial zeros."""
    model = train_case(scenes, case, steps=2, loss_function=make_scaled_loss(0))
    assert model.training["losses"] == [0, 0]
    assert not any(array.any() for name, array in model.weights.items() if name.endswith("fcB/bias"))


def test_loss_function_trains_a_neck_that_is_then_frozen(scenes):
    assert not train_case(scenes, "paper narrow", steps=1, loss_function=make_scaled_loss(0)).weights["fc7/bias"].any()


@pytest.mark.parametrize("case", CASES)
def test_label_function_changes_the_model_after_features_are_cached(scenes, case):
    functions = [partial(label_by_threshold, threshold=threshold) for threshold in (0.4, 0.5)]
    first, second = (train_case(scenes, case, steps=2, label_function=function) for function in functions)
    assert "fcB/weight" in find_changed_weights(first, second)


@pytest.mark.parametrize(
    ("name", "make_function"),
    [
        ("loss_function", make_scaled_loss),
        ("loss_function", define_loss_in_cell),
        ("loss_function", lambda scale: partial(compute_scaled_loss, scale=scale)),
        ("label_function", lambda threshold: partial(label_by_threshold, threshold=threshold)),
    ],
    ids=["closure", "edited source", "partial", "label function"],
)
@pytest.mark.parametrize("case", ["pyramid", "paper"])
def test_checkpoint_is_resumed_only_with_an_equal_function(scenes, caplog, case, name, make_function):
    resume_flags = []
    for value in (0.4, 0.5, 0.4):
        caplog.clear()
        with interrupt_after(1):
            train_case(scenes, case, **{name: make_function(value)})
        resume_flags.append("resuming" in caplog.text)
    assert resume_flags == [False, False, True]


def test_saved_model_records_the_function_names(scenes, tmp_path):
    functions = {"loss_function": partial(compute_scaled_loss, scale=2), "label_function": label_by_threshold}
    mfc_np.save(train_case(scenes, "pyramid", steps=1, **functions), tmp_path / "m.h5")
    training = mfc_np.load(tmp_path / "m.h5").training
    assert [training[name] for name in functions] == ["compute_scaled_loss", "label_by_threshold"]


@pytest.mark.parametrize(
    ("loss_function", "message"),
    [
        ("focal", "must be callable"),
        (lambda *arguments: compute_joint_loss(*arguments)[0], "must return the tuple"),
        (lambda outputs, *_: (outputs.sum(axis=1), outputs), "must return a scalar loss"),
        (lambda outputs, targets, _: nn.cross_entropy(outputs[:, :-4], targets), "must return a grad with the shape"),
    ],
)
def test_invalid_loss_function_is_named(scenes, loss_function, message):
    with pytest.raises(MfcError, match=f"loss_function {message}"):
        train_case(scenes, "pyramid", loss_function=loss_function)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda labels: labels.match, "must return a multifc.labels.Labels"),
        (lambda labels: replace(labels, max_overlap=labels.max_overlap[1:]), "must return max_overlap with shape"),
        (lambda labels: replace(labels, match=labels.match + 2), "must return match as"),
        (lambda labels: replace(labels, match=labels.match >= 0), "must return match as"),
        (lambda labels: replace(labels, target_probability=labels.max_overlap - 1), "must return target_probability"),
        (lambda labels: replace(labels, match=np.full_like(labels.match, BACKGROUND)), "gives none"),
    ],
)
def test_invalid_labels_are_rejected_before_caching(scenes, home, corrupt, message):
    with pytest.raises(MfcError, match=f"label_function {message}"):
        train_case(scenes, "pyramid", label_function=lambda *arguments: corrupt(iou_labels(*arguments)))
    assert not (home / "features").exists()


@pytest.mark.parametrize("name", ["loss_function", "label_function"])
def test_oquab_rejects_a_function_by_name(scenes, name):
    with pytest.raises(MfcError, match=f"'oquab' does not support {name}"):
        oquab_trainer.train(scenes, backbones.load("tiny"), **{name: print})


@pytest.mark.parametrize("regress", [True, False])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_gradient_check_accepts_a_correct_gradient(regress, scale):
    check = check_loss_gradient(make_scaled_loss(scale), regress=regress)
    assert check
    assert repr(check).startswith("The gradient is correct")


@pytest.mark.parametrize("error", [0.001, np.nan])
def test_gradient_check_locates_one_wrong_element(error):
    def compute_wrong_loss(outputs, targets, offsets):
        loss, grad = compute_joint_loss(outputs, targets, offsets)
        grad[5, 2] += error
        return loss, grad

    check = check_loss_gradient(compute_wrong_loss)
    assert not check
    assert repr(check).startswith("The gradient is wrong: grad[5, 2] is")


def test_gradient_check_rejects_a_gradient_that_is_correct_only_for_hard_targets():
    def compute_wrong_loss(outputs, targets, offsets):
        loss, _ = compute_joint_loss(outputs, targets, offsets)
        _, grad = compute_joint_loss(outputs, targets.round(), offsets)
        return loss, grad

    assert not check_loss_gradient(compute_wrong_loss)


def test_documented_examples_train_models(scenes, capsys):
    page = (ROOT / "docs/training.md").read_text("utf-8").partition("### Your own loss")[2]
    namespace = {"train": trainer.train, "dataset": scenes, "trunk": backbones.load("tiny")}
    namespace["Recipe"] = partial(replace, QUICK, steps=2)
    function_names = []
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
        training = namespace["model"].training
        function_names += [training[key] for key in ("loss_function", "label_function") if key in training]
    assert function_names == ["my_loss", "my_labels"]
    assert capsys.readouterr().out.startswith("The gradient is correct")
