"""`Weights` owns its arrays: an edit takes effect or is refused."""

import numpy as np
import pytest

from mfc_np import MfcError
from mfc_np.nn.weights import Weights, freeze_array


def test_editing_the_callers_array_does_not_change_the_weights(xp):
    array = xp.zeros(3, np.float32)
    weights = Weights({"w": array}, xp)
    array[:] = 1
    assert weights["w"].tolist() == [0, 0, 0]


def test_a_read_only_view_of_a_writable_array_is_copied():
    array = np.zeros(3)
    weights = Weights({"w": freeze_array(array[:])})
    array[:] = 1
    assert weights["w"].tolist() == [0, 0, 0]


def test_a_frozen_array_is_not_copied():
    array = freeze_array(np.zeros(3))
    assert Weights({"w": array})["w"] is array


def test_an_edit_in_place_is_refused(xp):
    with pytest.raises(ValueError, match="read-only"):
        Weights({"w": np.zeros(3)}, xp)["w"][0] = 1


def test_replacing_an_array_discards_derived_values(xp):
    weights = Weights({"w": np.zeros(3)}, xp)
    weights.get_derived("sum", lambda: weights["w"].sum())
    weights["w"] = np.ones(3)
    assert weights.get_derived("sum", lambda: weights["w"].sum()) == 3


@pytest.mark.parametrize(("name", "size", "message"), [("v", 3, "no weights named 'v'"), ("w", 2, r"shape \(3,\)")])
def test_a_wrong_name_or_shape_is_refused(name, size, message):
    with pytest.raises(MfcError, match=message):
        Weights({"w": np.zeros(3)})[name] = np.zeros(size)
