"""The stand-in for CuPy refuses and counts what CuPy 14.3 does."""

import numpy as np
import pytest


@pytest.fixture
def memory(strict, monkeypatch):
    monkeypatch.setattr(strict, "device_memory", strict.DeviceMemory(3000))
    return strict.device_memory


@pytest.mark.parametrize(
    ("operation", "launches", "copies"),
    [
        (lambda xp, x: xp.add(x, 1, out=x), 1, 0),
        (lambda xp, x: xp.add(x[:2], 1, out=x[:2]), 2, 1),
        (lambda xp, x: x.T @ x, 1, 0),
        (lambda xp, x: x[:, :2] @ x[:2], 2, 1),
        (lambda xp, x: xp.matmul(x[:2], x[2:].T, out=x[:2, :2]), 2, 1),
        (lambda xp, x: x.reshape(2, 2, 4).transpose(0, 2, 1) @ x.reshape(2, 2, 4), 1, 0),
        (lambda xp, x: x.reshape(2, 2, 4)[:, :, :2] @ x[:2], 1, 0),
        (lambda xp, x: x.reshape(2, 2, 4)[:, :, ::2] @ x[:2], 2, 1),
        (lambda xp, x: x.reshape(2, 1, 2, 4) @ x.reshape(2, 4, 2), 4, 0),
        (lambda xp, x: xp.add.at(xp.arange(3), xp.arange(3), 1), 3, 0),
        (lambda xp, x: (x.reshape(16), x.ravel()), 0, 0),
        (lambda xp, x: x.T.reshape(16), 1, 1),
        (lambda xp, x: xp.concatenate([x] * 8), 8, 0),
        (lambda xp, x: xp.concatenate([x] * 9), 1, 0),
    ],
)
def test_the_stand_in_counts_the_kernels_of_cupy(strict, operation, launches, copies):
    x = strict.ones((4, 4), np.float32)
    strict.counts.clear()
    operation(strict, x)
    assert (strict.counts["launches"], strict.counts["copies"]) == (launches, copies)


def test_memory_is_used_until_the_last_view_is_deleted(strict, memory):
    view = strict.zeros(2048, np.uint8)[:1]
    assert memory.used == 2048
    del view
    assert (memory.used, memory.peak) == (0, 2048)


def test_an_allocation_beyond_the_capacity_raises_a_memory_error(strict, memory):
    with pytest.raises(MemoryError):
        strict.zeros(4096, np.uint8)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: np.asarray(x),
        lambda xp, x: np.concatenate([x, x]),
        lambda xp, x: np.exp(x),
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3) * x,
        lambda xp, x: xp.maximum(x, [1, 2, 3]),
        lambda xp, x: xp.maximum.accumulate(x),
        lambda xp, x: xp.insert(x, 0, 1),
        lambda xp, x: x.flags.writeable,
        lambda xp, x: x[xp.arange(4)],
    ],
)
def test_the_stand_in_refuses_operations_that_are_invalid_in_cupy(strict, misuse):
    with pytest.raises((TypeError, AttributeError, IndexError)):
        misuse(strict, strict.ones(3))


def test_the_stand_in_counts_implicit_synchronizations(strict):
    x = strict.ones(3)
    strict.counts.clear()
    assert x.max() > 0 and len(x[x > 0]) == 3
    assert strict.counts["waits"] == 2
