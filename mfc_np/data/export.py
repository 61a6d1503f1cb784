"""Writing a detector's boxes as a data set, which labelling tools open and `read_dataset` reads back."""

import hashlib
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from mfc_np import boxes as box_ops
from mfc_np.arrays import Array
from mfc_np.data import decoding
from mfc_np.data.annotations import normalize_class_name
from mfc_np.data.files import compute_file_digest
from mfc_np.data.formats.parsing import read_bytes
from mfc_np.data.formats.writers import CocoWriter, ExportRecord, LabelWriter, VocWriter, YoloWriter
from mfc_np.data.images import Size, get_exif_orientation, read_photo
from mfc_np.data.layout import get_name_key
from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime import storage
from mfc_np.runtime.text import format_count

EXPORT_WRITERS: dict[str, Callable[[Path, Sequence[str]], LabelWriter]] = {
    "voc": VocWriter,
    "coco": CocoWriter,
    "yolo": YoloWriter,
}
RESERVED_STEMS = ("classes", "_classes", "labels")
"""A YOLO label file with such a stem would be taken for the list of classes."""
MAX_STEM_BYTES = 200


class Exporter:
    """Writes images and their boxes into a directory that is new, empty, or an earlier export in the same format.

    Use it in a `with` block. It writes each image once, so it never undoes what the user has corrected, moved or
    deleted since. For that, a hidden journal directory has a `.name` file for each image, with its checksum and its
    file name. A `.pending` file beside it marks an image whose labels are not yet on disk.
    """

    def __init__(self, format: str, directory: "str | os.PathLike[str]", classes: Sequence[str]) -> None:
        self.format = format
        self.directory = Path(directory)
        self.classes = [normalize_class_name(name) for name in classes]
        self.written_count = 0
        self.skipped_count = 0
        self._journal_directory = self.directory / f".mfc_np-{format}"
        self._names_by_checksum: dict[str, list[str]] = defaultdict(list)
        self._used_stems: set[str] = set(RESERVED_STEMS)
        self._attempt_counts: Counter[str] = Counter()
        self._pending_paths: list[Path] = []

    def __enter__(self) -> Self:
        with self._convert_os_errors():
            names = [path.name for path in self.directory.iterdir()] if self.directory.exists() else []
            is_in_use = any(not name.startswith(".") or name.startswith(".mfc_np-") for name in names)
            if is_in_use and not self._journal_directory.is_dir():
                raise MfcError(
                    f"{self.directory}: it is not empty, and not an earlier {self.format} export; use a new directory"
                )
            storage.check_writable(self._journal_directory / "probe")
            self._writer = EXPORT_WRITERS[self.format](self.directory, self.classes)
            self._writer.image_directory.mkdir(parents=True, exist_ok=True)
            self._used_stems.update(get_name_key(path.stem) for path in self._writer.image_directory.iterdir())
            for path in sorted(self._journal_directory.glob("*.name")):
                checksum, _, name = path.read_text("utf-8").partition(" ")
                self._names_by_checksum[checksum].append(name)
        return self

    def __exit__(self, *error: object) -> None:
        with self._convert_os_errors():
            self._writer.flush()
            self._commit_pending()

    def add(
        self,
        source: "str | os.PathLike[str] | Image.Image",
        size: Size,
        names: Sequence[str],
        boxes: Array,
        scores: Array,
        name: str | None = None,
    ) -> Path | None:
        """Add an image file or a video frame, with its (N, 4) `boxes` in pixels of the upright image of `size`.

        Return the image's path in the export, or None if it was exported before. `name` is the stem of the new files;
        by default it is that of `source`.
        """
        records = _create_records(size, names, boxes, scores)
        if isinstance(source, Image.Image):
            stem, file_name = name or "frame", None
            checksum = hashlib.sha256(os.fsencode(stem) + source.tobytes()).hexdigest()
        else:
            source = Path(source)
            stem, checksum = name or source.stem, compute_file_digest(source)
            file_name = self._find_exported_name(source, checksum)
        if not file_name and self._names_by_checksum[checksum]:
            file_name = self._names_by_checksum[checksum].pop(0)
        if file_name and not self._get_journal_path(file_name).with_suffix(".pending").exists():
            self.skipped_count += 1
            return None
        suffix, content = _encode_image(source, size)
        with self._convert_os_errors():
            image_path = self._writer.image_directory / (file_name or self._reserve_name(stem, suffix, checksum))
            is_written = self._write_files(image_path, content, size, records)
            self._pending_paths.append(self._get_journal_path(image_path.name).with_suffix(".pending"))
            self._commit_pending()
        return image_path if is_written else None

    def format_summary(self) -> str:
        """Return a message that says what was exported."""
        message = f"exported {format_count(self.written_count, 'image')} with {self.format} labels to {self.directory}"
        return message + (f"; skipped {self.skipped_count} that it has, or had before" if self.skipped_count else "")

    @contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MfcError(f"{error.filename or self.directory}: cannot export: {describe_error(error)}") from error

    def _get_journal_path(self, file_name: str) -> Path:
        stem = get_name_key(Path(file_name).stem)
        return self._journal_directory / f"{hashlib.sha256(os.fsencode(stem)).hexdigest()[:32]}.name"

    def _find_exported_name(self, path: Path, checksum: str) -> str | None:
        """Return the name of an image that lies in the export already, or else None."""
        if not path.parent.resolve().is_relative_to(self.directory.resolve()):
            return None
        with self._convert_os_errors():
            if path.parent.samefile(self._writer.image_directory):
                self._create_journal_entry(path.name, checksum)  # the user may have put it there
        # The user may also have moved it, for example to `images/val`.
        return path.name if self._get_journal_path(path.name).exists() else None

    def _reserve_name(self, stem: str, suffix: str, checksum: str) -> str:
        """Return an unused file name: `cat.jpg`, `cat-2.jpg` and so on."""
        # CVAT takes a name that starts with `#` in a VOC list for a comment.
        stem = re.sub(r'[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\\/:*?"<>|]|^[\s.]*#', "_", stem)
        stem = stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore").strip().strip(". ") or "image"
        while True:
            self._attempt_counts[get_name_key(stem)] += 1
            attempt = self._attempt_counts[get_name_key(stem)]
            candidate = stem if attempt == 1 else f"{stem}-{attempt}"
            is_used = get_name_key(candidate) in self._used_stems or self._writer.has_labels(Path(candidate + suffix))
            if not is_used and self._create_journal_entry(candidate + suffix, checksum):
                return candidate + suffix

    def _create_journal_entry(self, file_name: str, checksum: str) -> bool:
        """Record an image as pending. Return False if this run or another one has reserved its stem."""
        path = self._get_journal_path(file_name)
        try:
            with path.open("x", encoding="utf-8", errors="replace") as file:
                path.with_suffix(".pending").touch()
                file.write(f"{checksum} {file_name}")
        except FileExistsError:
            return False
        return True

    def _commit_pending(self) -> None:
        """Mark the images as exported, once their labels are on disk."""
        while self._pending_paths and not self._writer.buffered_count:
            self._pending_paths.pop().unlink(missing_ok=True)

    def _write_files(self, image_path: Path, content: bytes, size: Size, records: Sequence[ExportRecord]) -> bool:
        """Write whichever of the image and its labels is missing. Return whether the labels were written."""
        if is_new := not image_path.exists():
            with storage.atomic_write(image_path) as temporary_path:
                temporary_path.write_bytes(content)
        if self._writer.has_labels(image_path):
            self.skipped_count += 1
            return False
        try:
            self._writer.write_labels(image_path, size, records)
        finally:
            if is_new and not self._writer.has_labels(image_path):
                image_path.unlink()  # in YOLO, an image without labels would count as background
        self.written_count += 1
        return True


def _create_records(size: Size, names: Sequence[str], boxes: Array, scores: Array) -> list[ExportRecord]:
    """Return a record for each object that has an area inside the image."""
    clipped_boxes = box_ops.clip(np.asarray(boxes, np.float64).reshape(-1, 4), size).tolist()
    return [
        ExportRecord(normalize_class_name(name), (x0, y0, x1, y1), round(float(score), 4))
        for name, (x0, y0, x1, y1), score in zip(names, clipped_boxes, scores, strict=True)
        if min(x1 - x0, y1 - y0) >= 0.01
    ]


def _encode_image(source: Path | Image.Image, size: Size) -> tuple[str, bytes]:
    """Return the suffix and the content of a file that every tool displays as we decode it.

    A plain JPEG or PNG is copied. Any other image is saved upright in 8-bit RGB without metadata, because tools differ
    in how they treat EXIF rotation, and few open HEIC.
    """
    is_lossy = True
    if isinstance(source, Path):
        content, is_lossy = read_bytes(source), False
        # After an error, `read_photo` either reads the file in another way or reports it.
        with suppress(OSError, Image.DecompressionBombError), decoding.open_image(io.BytesIO(content)) as image:
            is_lossy = image.format in (*decoding.JPEG_FORMATS, "HEIF", "AVIF")
            is_complete_jpeg = image.format in decoding.JPEG_FORMATS and content.endswith(decoding.JPEG_END_MARKER)
            is_opaque = image.mode in ("RGB", "L") and not image.has_transparency_data
            is_plain = is_opaque and not decoding.has_16_bit_color(image) and get_exif_orientation(image) == 1
            if is_plain and image.size == size and (is_complete_jpeg or image.format == "PNG"):
                return ".jpg" if is_lossy else ".png", content
    pixels = read_photo(source).pixels.copy()
    if pixels.size != size:
        name = source if isinstance(source, Path) else "a frame"
        raise MfcError(
            f"{name}: it has {pixels.width} x {pixels.height} pixels, but its boxes are for {size[0]} x {size[1]}"
        )
    pixels.info = {}
    buffer = io.BytesIO()
    pixels.save(buffer, "JPEG" if is_lossy else "PNG", quality=95, compress_level=3)
    return ".jpg" if is_lossy else ".png", buffer.getvalue()
