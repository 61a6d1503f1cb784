"""Where the pretrained weights are published, and how they are downloaded."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime import storage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedWeights:
    """A file in a Hugging Face repository."""

    repository: str
    file: str
    megabytes: int
    sha256: str
    revision: str
    """A commit, so that the download still works after the repository changes. The checksum is checked anyway."""

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{self.file}"


@contextmanager
def download_weights(name: str, source: PretrainedWeights, directory: Path) -> Iterator[Path]:
    """The path of the published file, with a verified checksum.

    A copy in the user's Hugging Face cache is used if there is one. A download is deleted when the block ends.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(source.repository, source.file, revision=source.revision)
    if isinstance(cached_path, str) and _compute_sha256(Path(cached_path)) == source.sha256:
        yield Path(cached_path)
        return

    advice = f"Get {source.url} and run: python -m mfc_np.convert {name} {PurePosixPath(source.file).name}"
    download_directory = directory / f".download-{uuid.uuid4().hex}"
    try:
        storage.check_writable(download_directory)
    except MfcError as error:
        raise MfcError(f"{error}; set MFC_HOME to another directory") from error
    logger.info(f"Downloading the {name} backbone ({source.megabytes} MB), once, into {directory}")
    # The files are public, so huggingface.co gets no token. A mirror can need the user's token.
    token = None if os.environ.get("HF_ENDPOINT") else False
    try:
        try:
            path = hf_hub_download(
                source.repository, source.file, revision=source.revision, local_dir=download_directory, token=token
            )
        except Exception as error:  # the hub client raises the exceptions of several HTTP libraries
            raise MfcError(f"could not download {name}: {_describe_download_error(error)}\n{advice}") from error
        if _compute_sha256(Path(path)) != source.sha256:
            raise MfcError(f"the download of {name} has the wrong checksum and was discarded.\n{advice}")
        yield Path(path)
    finally:
        shutil.rmtree(download_directory, ignore_errors=True)


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _describe_download_error(error: BaseException) -> str:
    """The HTTP status if the server answered, and else the cause. The hub client's message can end in "None"."""
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    if response is None:
        return describe_error(cause)
    return f"{response.url.host} answered with HTTP {response.status_code} {response.reason_phrase}"
