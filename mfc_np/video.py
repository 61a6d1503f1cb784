"""Reading and writing video files with PyAV, one frame at a time."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from mfc_np.errors import MfcError, describe_error
from mfc_np.runtime.validation import validate_integer

SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm"}
    | {".wmv"}
)
DEFAULT_FRAME_RATE = Fraction(25)
"""For a file that declares none."""
MIN_OUTPUT_FRAME_RATE = Fraction(1, 60)
"""It limits only how long the last frame is shown. MP4 cannot store a frame that lasts for hours."""
TIME_BASE = Fraction(1, 90_000)
"""The unit of the timestamps that `Writer` stores, in seconds."""
TRUNCATION_TOLERANCE_SECONDS = 0.25
"""A file that ends more than this, plus two frames, before its declared duration is truncated."""
MAX_TIMESTAMP_GAP_SECONDS = 10
"""In a format whose files can be concatenated, a longer gap between timestamps is the start of another segment."""
MAX_PACKETS_BEFORE_JOIN = 2
"""FFmpeg's parser buffers a packet, so the flag of a join comes up to this many packets before the next segment."""

UNSPECIFIED_COLORSPACE = 2
"""FFmpeg's AVCOL_SPC_UNSPECIFIED."""
BT709 = 1
"""FFmpeg's code for BT.709 as a colour matrix, as primaries and as a transfer function."""
LIMITED_RANGE = 1
"""FFmpeg's AVCOL_RANGE_MPEG."""
HDR_TRANSFER_FUNCTIONS = (16, 18)
"""FFmpeg's codes for PQ and HLG."""

TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""For the (a, b, c, d) of a display matrix, which shows the stored pixel (x, y) at (a x + c y, b x + d y)."""


def has_video_suffix(path: str) -> bool:
    """Whether the suffix of `path` is one of `SUFFIXES`."""
    return Path(path).suffix.lower() in SUFFIXES


def import_pyav() -> ModuleType:
    """The module `av`, or an `MfcError` that says how to install it."""
    try:
        return importlib.import_module("av")
    except ImportError as error:
        raise MfcError("video needs PyAV; run pip install '.[video]' in the mfc_np directory") from error


@dataclass(frozen=True)
class Frame:
    """One upright RGB frame. `number` counts from 0, and `time` is in seconds after the first frame."""

    number: int
    time: float
    image: Image.Image


class Reader:
    """Iterate over it to get every `every`-th frame of a video file, as a player shows it.

    If the file is damaged, the frames before the damage are yielded, and then `problem` holds the error.
    """

    def __init__(self, path: str, every: int = 1) -> None:
        validate_integer("every", every, 1, 10**9)
        self.path = path
        self.every = every
        self.frame_rate = DEFAULT_FRAME_RATE
        self.problem: MfcError | None = None
        self._frame_count = 0

    def __iter__(self) -> Iterator[Frame]:
        av = import_pyav()
        self._frame_count, self.problem = 0, None
        try:
            # The name is never parsed as a URL, and a playlist with a video's suffix cannot reach the network.
            options = {"protocol_whitelist": "file"}
            with av.open(f"file:{self.path}", container_options=options) as container:
                yield from self._read_frames(container)
            if self._frame_count == 0:
                raise ValueError("it has no frames")
        except (av.FFmpegError, OSError, ValueError) as error:
            last_number = self._frame_count - 1
            summary = f"damaged after frame {last_number}" if self._frame_count else "cannot be read as a video"
            self.problem = MfcError(f"{self.path}: {summary}: {describe_error(error)}")

    def _read_frames(self, container: Any) -> Iterator[Frame]:
        av = import_pyav()
        stream = container.streams.best("video")
        if stream is None:
            return
        self.frame_rate = stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE
        frame_seconds = float(1 / self.frame_rate)
        max_gap_seconds = frame_seconds + MAX_TIMESTAMP_GAP_SECONDS
        pixel_aspect_ratio = stream.sample_aspect_ratio or 1  # some cameras store pixels that are not square
        reformatter = av.video.reformatter.VideoReformatter()  # shared, because its HDR table takes seconds to build
        has_segments = bool(container.format.flags & av.format.Flags.ts_discont.value)  # MPEG-TS, MPEG-PS and Ogg
        time, time_offset, transposition = -frame_seconds, 0.0, None
        for number, frame in enumerate(self._decode_stream(container, stream, has_segments)):
            if frame.is_corrupt:
                raise ValueError("the next frame has errors")
            if number == 0:
                transposition = _get_transposition(frame)
            # AVI stores only decoding times, so FFmpeg's presentation times are out of order if it has B-frames.
            ticks = frame.dts if container.format.name == "avi" else frame.pts
            if ticks is None:
                time += frame_seconds
            else:
                timestamp = float(ticks * stream.time_base)
                is_continuous = TIME_BASE / 2 < timestamp + time_offset - time <= max_gap_seconds
                if number == 0 or (has_segments and not is_continuous):
                    time_offset = time + frame_seconds - timestamp
                time = timestamp + time_offset
            self._frame_count += 1
            if number % self.every == 0:
                image = _convert_to_image(frame, max(1, round(frame.width * pixel_aspect_ratio)), reformatter)
                yield Frame(number, time, image if transposition is None else image.transpose(transposition))

    def _decode_stream(self, container: Any, stream: Any, has_segments: bool) -> Iterator[Any]:
        """The frames of `stream` from its first keyframe. Damage raises an error after the frames before it."""
        av = import_pyav()
        end_time = 0.0
        has_keyframe = False
        packets_since_flag = None
        for packet in container.demux():  # all the streams, because the audio may last longer than the video
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            has_keyframe = has_keyframe or packet.is_keyframe
            if not has_keyframe:  # a recording that was cut: these packets refer to frames that are not in the file
                continue
            # MPEG-TS also flags an intact packet as corrupt just before a join. The next segment starts at a keyframe.
            packets_since_flag = None if packet.is_keyframe or packets_since_flag is None else packets_since_flag + 1
            if packet.is_corrupt and packets_since_flag is None:
                packets_since_flag = 0
            try:
                if packets_since_flag == (MAX_PACKETS_BEFORE_JOIN if has_segments else 0):
                    raise ValueError("part of its data is missing")
                frames = packet.decode()
            except (av.FFmpegError, ValueError):
                with suppress(av.FFmpegError, TypeError):  # a decoder buffers a few frames to reorder them
                    yield from (frame for frame in stream.decode(None) if frame.pts < packet.pts)
                raise
            yield from frames
        if packets_since_flag is not None:
            raise ValueError("part of its data is missing")
        # MP4 and Matroska declare their duration. For other formats it may be an estimate.
        if container.duration and container.format.name.startswith(("mov", "matroska")):
            duration = container.duration / av.time_base
            if duration - end_time > TRUNCATION_TOLERANCE_SECONDS + 2 / self.frame_rate:
                raise ValueError(f"it ends at {end_time:.1f} s of {duration:.1f} s")


def _convert_to_image(frame: Any, width: int, reformatter: Any) -> Image.Image:
    """`frame` as an RGB image of standard dynamic range, resized to `width`."""
    options = {}
    if frame.color_trc in HDR_TRANSFER_FUNCTIONS:
        options = {"dst_color_trc": BT709, "dst_color_primaries": BT709}
    is_hd = frame.width >= 1280 or frame.height > 576
    if frame.colorspace == UNSPECIFIED_COLORSPACE and is_hd and not frame.format.is_rgb:
        frame.colorspace = BT709  # as players assume; FFmpeg's default is BT.601
    return reformatter.reformat(frame, width, frame.height, "rgb24", **options).to_image()


def _get_transposition(frame: Any) -> Image.Transpose | None:
    """How a player rotates or mirrors `frame`. A phone stores its frames in the sensor's orientation."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return None
    matrix = np.frombuffer(data, np.int32).reshape(3, 3)[:2, :2]
    a, b, c, d = np.rint(matrix / max(1, int(abs(matrix).max()))).astype(int).ravel().tolist()
    return TRANSPOSITIONS.get((a, b, c, d))


@contextmanager
def _convert_ffmpeg_errors() -> Iterator[None]:
    """Raise FFmpeg's errors as `OSError`, like any other failure to write a file."""
    try:
        yield
    except import_pyav().FFmpegError as error:
        raise OSError(describe_error(error)) from error


class Writer:
    """A context manager that writes an H.264 MP4 file in BT.709, without audio. The first frame sets the size."""

    def __init__(self, path: Path, frame_rate: Fraction) -> None:
        av = import_pyav()
        frame_rate = max(frame_rate, MIN_OUTPUT_FRAME_RATE).limit_denominator(100_000)
        self._container = av.open(f"file:{path}", "w", format="mp4")
        self._stream = self._container.add_stream("libx264", frame_rate, options={"preset": "veryfast"})
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._frame_ticks = round(1 / (frame_rate * TIME_BASE))
        self._last_tick = -1
        encoder = self._stream.codec_context
        encoder.time_base = TIME_BASE
        encoder.pix_fmt = "yuv420p"
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
        encoder.color_range = LIMITED_RANGE

    @_convert_ffmpeg_errors()
    def write_frame(self, image: Image.Image, time: float) -> None:
        """Append a frame that is shown at `time` seconds."""
        encoder = self._stream.codec_context
        if self._last_tick < 0:  # players need 4:2:0 chroma subsampling, which needs even sizes
            encoder.width, encoder.height = (length + length % 2 for length in image.size)
        frame = self._reformatter.reformat(
            import_pyav().VideoFrame.from_image(image),
            encoder.width,
            encoder.height,
            encoder.pix_fmt,
            dst_colorspace=BT709,
            dst_color_range=LIMITED_RANGE,
        )
        self._last_tick = max(self._last_tick + 1, round(time / TIME_BASE))
        frame.pts = self._last_tick
        frame.time_base = TIME_BASE
        self._encode_frame(frame)

    def _encode_frame(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks
            self._container.mux(packet)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with _convert_ffmpeg_errors(), self._container:
            if error_type is None:
                self._encode_frame(None)  # flushes the encoder
