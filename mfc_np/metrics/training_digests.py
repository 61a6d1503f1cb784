"""A compact record of a model's training images. It is stored in `model.training["seen"]`."""

import base64
from collections.abc import Iterable

PREFIX_BYTES = 5
"""An image is identified by this prefix of its file's SHA-256. The false-positive rate is at most 1 in 20 million."""

MAX_IMAGES = 50_000
"""A larger set is truncated to the lowest digests, which are a random sample. The record then has 333 kB."""


def encode_digests(digests: Iterable[str]) -> str:
    """Return the Base64 record of the images with these hexadecimal `digests`."""
    prefixes = sorted({_get_prefix(digest) for digest in digests})[:MAX_IMAGES]
    return base64.b64encode(b"".join(prefixes)).decode()


def count_known_digests(record: str, digests: Iterable[str]) -> int:
    """Return how many of `digests` are in `record`, a result of `encode_digests`."""
    data = base64.b64decode(record)
    prefixes = {data[start : start + PREFIX_BYTES] for start in range(0, len(data), PREFIX_BYTES)}
    return sum(_get_prefix(digest) in prefixes for digest in digests)


def is_truncated(record: str) -> bool:
    """Return whether `record` has `MAX_IMAGES` entries, and so may omit some training images."""
    return len(base64.b64decode(record)) >= MAX_IMAGES * PREFIX_BYTES


def _get_prefix(digest: str) -> bytes:
    return bytes.fromhex(digest[: 2 * PREFIX_BYTES])
