"""The record of a model's training images."""

import hashlib

import pytest

from mfc_np.metrics.training_digests import MAX_IMAGES, count_known_digests, encode_digests, is_truncated


@pytest.fixture(scope="module")
def digests():
    return [hashlib.sha256(str(index).encode()).hexdigest() for index in range(MAX_IMAGES + 2000)]


def test_count_known_digests_counts_only_the_recorded_images(digests):
    assert count_known_digests(encode_digests(digests[:500]), digests[400:2000]) == 100


def test_encode_digests_records_at_most_max_images(digests):
    record = encode_digests(digests)
    assert count_known_digests(record, digests) == MAX_IMAGES
    assert len(record) < 350_000


@pytest.mark.parametrize(("count", "expected"), [(500, False), (MAX_IMAGES + 1, True)])
def test_is_truncated_detects_a_full_record(digests, count, expected):
    assert is_truncated(encode_digests(digests[:count])) == expected
