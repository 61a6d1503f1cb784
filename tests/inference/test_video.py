"""Reading and writing videos, and `localize` on them."""

import json
import sys
import weakref
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import mfc_np
from mfc_np import localize, video
from mfc_np.runtime import parallel
from tests.support.helpers import PHOTOS, import_or_skip

COLOR = (200, 40, 60)
CODEC_OPTIONS = {
    "libx264": {"crf": "12", "sc_threshold": "0"},
    **{name: {"crf": "12", "keyint_min": "10", "cpu-used": "8"} for name in ("libvpx", "libvpx-vp9")},
    **{name: {"qmax": "2", "sc_threshold": "1000000000"} for name in ("mpeg2video", "mpeg4")},
}


def create_frame_image(number):
    """A 96 x 64 image with noise, a white top left corner, and a bottom band whose grey level encodes `number`."""
    pixels = np.random.default_rng(number).integers(0, 90, (64, 96, 3), np.uint8)
    pixels[:16, :32] = 255
    pixels[48:] = 4 * number
    return Image.fromarray(pixels)


def decode_frame_numbers(frames):
    return [round(np.asarray(frame.image)[54:].mean() / 4) for frame in frames]


def write_video(path, numbers=range(12), codec="libx264", configure=None, audio_seconds=0, first_pts=0, **options):
    """Write the images of `numbers` at 10 frames a second, with a keyframe every 10. `options` are the muxer's."""
    av = import_or_skip("av")
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10, options={"g": "10"} | CODEC_OPTIONS[codec])
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 96, 64, "yuv420p"
        if configure:
            configure(stream)
        if audio_seconds:
            audio_stream = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio_stream.encode(silence), *audio_stream.encode()])
        for pts, number in enumerate(numbers, first_pts):
            frame = av.VideoFrame.from_image(create_frame_image(number))
            frame.pts, frame.time_base = pts, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def write_single_frame(path, frame, **color_tags):
    """Write one YUV `frame` losslessly. `color_tags` are attributes of the encoder."""
    with import_or_skip("av").open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 10)
        attributes = {"width": frame.width, "height": frame.height, "pix_fmt": frame.format.name} | color_tags
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])
    return str(path)


def read_first_pixel(path):
    (frame,) = video.Reader(str(path))
    return frame.image.getpixel((8, 8))


@pytest.fixture
def run_localize(model_file, capsys):
    """A function that runs the command with the seeded model, and returns its exit status, stdout and stderr."""
    model_args = "--model", str(model_file), "--levels", "1"
    return lambda *args: (localize.main([*map(str, args), *model_args]), *capsys.readouterr())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_reader_yields_every_nth_frame_with_its_time(tmp_path, suffix):
    reader = video.Reader(write_video(tmp_path / f"a: b{suffix}"), every=5)
    frames = list(reader)
    assert [frame.number for frame in frames] == decode_frame_numbers(frames) == [0, 5, 10]
    assert ([frame.time for frame in frames], reader.problem) == (pytest.approx([0, 0.5, 1]), None)


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
def test_frame_times_are_in_display_order(tmp_path, suffix):
    actual = [frame.time for frame in video.Reader(write_video(tmp_path / f"a{suffix}"))]
    assert actual == pytest.approx([number / 10 for number in range(12)])


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_reader_applies_the_display_matrix(tmp_path, degrees, is_mirrored):
    path = write_video(
        tmp_path / "a.mov", range(2), configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    expected = np.rot90(np.asarray(create_frame_image(1)), degrees // 90)[:, :: -1 if is_mirrored else 1]
    actual = np.asarray(list(video.Reader(path))[1].image)
    assert np.array_equal(actual.min(axis=2) > 200, expected.min(axis=2) > 200)


def test_reader_applies_the_pixel_aspect_ratio(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = write_video(tmp_path / "a.mp4", [0], configure=set_aspect_ratio)
    assert [frame.image.size for frame in video.Reader(path)] == [(128, 64)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_audio_that_outlasts_the_video_is_not_damage(tmp_path, suffix):
    reader = video.Reader(write_video(tmp_path / f"a{suffix}", audio_seconds=4))
    assert (len(list(reader)), reader.problem) == (12, None)


@pytest.mark.parametrize("second_pts", [17, 5, 5000], ids=["continuing", "restarting", "jumping"])
@pytest.mark.parametrize(("suffix", "codec"), [(".ts", "libx264"), (".ts", "mpeg2video"), (".mpg", "mpeg2video")])
def test_concatenated_segments_are_one_video(tmp_path, suffix, codec, second_pts):
    paths = [tmp_path / f"{name}{suffix}" for name in ("first", "second", "joined")]
    write_video(paths[0], range(12), codec, first_pts=5)
    write_video(paths[1], range(12, 24), codec, first_pts=second_pts)
    paths[2].write_bytes(paths[0].read_bytes() + paths[1].read_bytes())
    reader = video.Reader(str(paths[2]))
    frames = list(reader)
    assert (decode_frame_numbers(frames), reader.problem) == (list(range(24)), None)
    assert [frame.time for frame in frames] == pytest.approx([number / 10 for number in range(24)])


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".webm", "libvpx"), (".webm", "libvpx-vp9"), (".mkv", "mpeg4"), (".ts", "libx264")]
)
def test_reader_starts_at_the_first_keyframe(tmp_path, suffix, codec):
    av = import_or_skip("av")
    source_path = write_video(tmp_path / f"source{suffix}", range(30), codec)
    with av.open(source_path) as source, av.open(str(tmp_path / f"cut{suffix}"), "w") as destination:
        stream = destination.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][4:]:
            packet.stream = stream
            destination.mux(packet)
    reader = video.Reader(str(tmp_path / f"cut{suffix}"))
    assert (decode_frame_numbers(reader), reader.problem) == (list(range(10, 30)), None)


@pytest.mark.parametrize(("transfer_function", "signal"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_reference_white_is_read_as_white(tmp_path, transfer_function, signal):
    pixels = np.full((16, 16, 3), signal * 65535).astype(np.uint16)
    frame = import_or_skip("av").VideoFrame.from_ndarray(pixels, "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
    path = write_single_frame(tmp_path / "a.mkv", frame, color_trc=transfer_function, color_primaries=9, colorspace=9)
    assert read_first_pixel(path) == pytest.approx((255, 255, 255), abs=5)


@pytest.mark.parametrize(("size", "matrix"), [((640, 480), "itu601"), ((1280, 720), "itu709")])
def test_untagged_video_gets_the_matrix_of_its_resolution(tmp_path, size, matrix):
    frame = import_or_skip("av").VideoFrame.from_image(Image.new("RGB", size, COLOR))
    frame = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG")
    frame.colorspace = video.UNSPECIFIED_COLORSPACE
    assert read_first_pixel(write_single_frame(tmp_path / "a.mkv", frame)) == pytest.approx(COLOR, abs=3)


def test_writer_stores_tagged_bt709(tmp_path):
    with video.Writer(tmp_path / "a.mp4", Fraction(10)) as writer:
        writer.write_frame(Image.new("RGB", (33, 33), COLOR), 0)
    with import_or_skip("av").open(str(tmp_path / "a.mp4")) as container:
        (frame,) = container.decode(video=0)
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
    expected_luma = 16 + 219 / 255 * np.dot([0.2126, 0.7152, 0.0722], COLOR)
    assert bytes(frame.planes[0])[0] == pytest.approx(expected_luma, abs=2)
    assert read_first_pixel(tmp_path / "a.mp4") == pytest.approx(COLOR, abs=4)


@pytest.mark.parametrize(
    ("suffix", "damage"), [(".mp4", "truncated"), (".mkv", "truncated"), (".mp4", "zeros"), (".ts", "zeros")]
)
def test_damaged_video_keeps_the_frames_before_the_damage(run_localize, tmp_path, suffix, damage):
    path = tmp_path / f"a{suffix}"
    write_video(path, range(40), **{"movflags": "faststart"} if suffix == ".mp4" else {})
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + (b"" if damage == "truncated" else bytes(9000) + content[middle + 9000 :]))
    exit_status, stdout, stderr = run_localize(path, PHOTOS / "cat.jpg", "--json", "--save", tmp_path / "drawn")
    *records, image_record = map(json.loads, stdout.splitlines())
    assert exit_status == 1 and f"{path}: damaged after frame {len(records) - 1}" in stderr
    assert 12 < len(records) < 25 and [record["frame"] for record in records] == list(range(len(records)))
    assert len(list(video.Reader(str(tmp_path / "drawn/a.mp4")))) == len(records)
    assert image_record["image"].endswith("cat.jpg")


def test_reading_again_clears_the_earlier_problem(tmp_path):
    reader = video.Reader(str(tmp_path / "a.mp4"))
    assert (list(reader), type(reader.problem)) == ([], mfc_np.MfcError)
    write_video(tmp_path / "a.mp4", [0])
    assert (len(list(reader)), reader.problem) == (1, None)


@pytest.mark.parametrize("content", [b"", b"not a video" * 99])
def test_file_without_video_gives_only_a_one_line_error(run_localize, tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    exit_status, stdout, stderr = run_localize(tmp_path / "a.mp4", "--save", tmp_path / "drawn")
    assert (exit_status, stdout, list((tmp_path / "drawn").iterdir())) == (1, "", [])
    assert "a.mp4: cannot be read as a video" in stderr and len(stderr.splitlines()) == 1


@pytest.mark.parametrize("with_save", [False, True])
def test_video_over_the_tile_limit_does_not_end_the_run(run_localize, tmp_path, with_save):
    with video.Writer(tmp_path / "large.mp4", Fraction(10)) as writer:
        for time in (0, 0.1, 0.2):
            writer.write_frame(Image.new("RGB", (1600, 1200)), time)
    Image.new("RGB", (32, 32)).save(tmp_path / "small.png")
    save_args = ["--save", tmp_path / "drawn"] * with_save
    exit_status, stdout, stderr = run_localize(
        tmp_path / "large.mp4", tmp_path / "small.png", "--tile-size", 32, *save_args
    )
    (line,) = stderr.splitlines()
    assert exit_status == 1 and "large.mp4: frame 0: 1600 x 1200 pixels" in line and "small.png" in stdout


def test_json_has_the_result_of_each_selected_frame(run_localize, tmp_path, model_file, device):
    path = write_video(tmp_path / "a.mp4")
    stdout = run_localize(path, "--json", "--every", 4, "--conf", 0, *["--gpu"] * (device == "gpu"))[1]
    records = [json.loads(line) for line in stdout.splitlines()]
    assert [(record["frame"], record["time"]) for record in records] == [(0, 0), (4, 0.4), (8, 0.8)]
    for record, frame in zip(records, video.Reader(path, 4), strict=True):
        expected = mfc_np.load(model_file)(frame.image, levels=1).class_scores
        assert [entry["score"] for entry in record["classes"].values()] == pytest.approx(expected, rel=1e-4)


def test_text_has_a_line_for_each_selected_frame(run_localize, tmp_path):
    path = write_video(tmp_path / "a.mp4")
    actual = [line.split(" s: ")[0] for line in run_localize(path, "--every", 6, "--conf", 0)[1].splitlines()]
    assert actual == [f"{path}, frame 0, 0.000", f"{path}, frame 6, 0.600"]


def test_counts_has_a_row_for_each_selected_frame(run_localize, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4")
    create_frame_image(0).save("b.png")
    assert run_localize("a.mp4", "b.png", "--counts", "--every", 6, "--conf", 1)[1].splitlines() == [
        "image,frame,time,class 0,class 1,class 2",
        '"a.mp4",0,0.0,0,0,0',
        '"a.mp4",6,0.6,0,0,0',
        '"b.png","","",0,0,0',
    ]


@pytest.mark.parametrize(("every", "expected"), [(3, [0, 0.3, 0.6, 0.9]), (1_000_000, [0])])
def test_saved_video_keeps_the_frame_times(run_localize, tmp_path, every, expected):
    assert run_localize(write_video(tmp_path / "a.mp4"), "--every", every, "--save", tmp_path / "drawn")[0] == 0
    reader = video.Reader(str(tmp_path / "drawn/a.mp4"))
    assert ([frame.time for frame in reader], reader.problem) == (pytest.approx(expected), None)


def test_saved_video_shows_the_boxes(run_localize, tmp_path):
    run_localize(write_video(tmp_path / "a.mp4", [0]), "--conf", 0, "--save", tmp_path / "drawn")
    (frame,) = video.Reader(str(tmp_path / "drawn/a.mp4"))
    assert np.ptp(np.asarray(frame.image), axis=2).max() > 100  # the input has no saturated colours


def test_saved_video_does_not_replace_the_input(run_localize, tmp_path):
    path = write_video(tmp_path / "a.mp4", [0])
    expected = (tmp_path / "a.mp4").read_bytes()
    run_localize(path, "--save", tmp_path)
    assert (tmp_path / "a.mp4").read_bytes() == expected != (tmp_path / "a-2.mp4").read_bytes()


def test_memory_holds_only_a_few_frames(run_localize, tmp_path, monkeypatch):
    live_images, live_counts, iter_frames = weakref.WeakValueDictionary(), [], video.Reader.__iter__

    def record_frames(reader):
        for frame in iter_frames(reader):
            live_images[frame.number] = frame.image
            live_counts.append(len(live_images))
            yield frame

    monkeypatch.setattr(video.Reader, "__iter__", record_frames)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
    run_localize(write_video(tmp_path / "a.mp4", range(40)), "--save", tmp_path / "drawn")
    assert len(live_counts) == 40 and max(live_counts) < 12


def test_exported_frames_are_named_by_their_numbers(run_localize, tmp_path):
    run_localize(write_video(tmp_path / "a.mp4"), "--every", 6, "--conf", 0, "--export", "voc", tmp_path / "set")
    assert [sample.path.stem for sample in mfc_np.read_dataset(tmp_path / "set").samples] == ["a_000000", "a_000006"]


def test_missing_pyav_names_the_extra_to_install(run_localize, tmp_path, monkeypatch):
    (tmp_path / "a.mp4").touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(mfc_np.MfcError, match=r"pip install '\.\[video\]'"):
        run_localize(tmp_path / "a.mp4")
