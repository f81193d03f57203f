"""Video against a start-to-end decode by PyAV, and against qwen-vl-utils' choice of frames and sizes."""

import base64
import os
import select
import socket
import struct
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from support.media import FAILED, Media, frames_of, needs_ffmpeg, noise, saved, scene, write_video
from support.programs import ROOT

pytestmark = needs_ffmpeg

H264 = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": H264["x264-params"] + ":keyint=10:open-gop=1"}
HEVC = {"x265-params": "keyint=10:bframes=3:b-adapt=0:pools=none:log-level=none", "preset": "ultrafast"}
VPX = {"g": "12", "cpu-used": "8"}
AV1 = {"g": "16", "preset": "12", "svtav1-params": "lp=1"}


@pytest.fixture(scope="module")
def media():
    with Media() as running:
        yield running


def decode_all(path):
    frames = []
    with av.open(path) as container, suppress(av.InvalidDataError):  # the last packet of a cut-off file
        frames.extend(container.decode(video=0))
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), [frame.time for frame in frames]


def check_frames(media, path):
    """Every frame alone, all together, and some sparse choices."""
    expected, _ = decode_all(path)
    count = len(expected)
    assert len(media.get("scan", path)["seconds"]) == count + 1
    sparse = [list(range(start, count, step)) for start, step in [(0, 1), (1, 5), (9, 27)]]
    for frames in [*([number] for number in range(count)), *sparse, [3, 3, count - 1, count - 1]]:
        assert_array_equal(frames_of(media.get("video", path, frames=frames)), expected[frames], str(frames))


def remux(source, path, shift=0):
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in reader.demux(video=0):
            if packet.size:
                offset = round(shift / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                writer.mux(packet)
    return path


@pytest.mark.parametrize(
    "name, codec, options",
    [
        *[(f"a.{kind}", "libx264", H264) for kind in ["mp4", "mkv", "avi", "ts", "flv"]],
        *[(f"open.{kind}", "libx264", OPEN_GOP) for kind in ["mp4", "mkv", "avi"]],
        ("refresh.mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}),
        ("plain.avi", "libx264", {"g": "12", "bf": "0"}),
        ("a.mp4", "libx265", HEVC),
        ("a.mkv", "libx265", HEVC),
        ("layers.mp4", "libx265", {**HEVC, "x265-params": HEVC["x265-params"] + ":temporal-layers=3"}),
        ("a.webm", "libvpx", VPX),
        ("a.webm", "libvpx-vp9", VPX),
        ("a.mp4", "libvpx-vp9", VPX),
        ("a.mkv", "libvpx-vp9", VPX),
        ("a.avi", "libvpx-vp9", VPX),
        ("a.mkv", "libsvtav1", AV1),
        ("a.avi", "libsvtav1", AV1),
        ("a.mp4", "libsvtav1", AV1),
        ("a.webm", "libsvtav1", AV1),
        ("a.avi", "mpeg4", {"g": "12", "bf": "2"}),
        ("a.mp4", "mpeg4", {"g": "12"}),
        ("a.mpg", "mpeg2video", {"g": "12", "bf": "2"}),
        ("a.wmv", "wmv2", {"g": "12"}),
        ("a.ogv", "libvpx", VPX),
        ("a.mxf", "mpeg2video", {"g": "12", "bf": "2"}),
        ("a.nut", "libx264", H264),
        ("a.y4m", "rawvideo", {}),
    ],
)
def test_any_frame_equals_a_full_decode(media, tmp_path, name, codec, options):
    path = write_video(tmp_path / name, 50, codec, size=(64, 64), options=options)
    check_frames(media, path)
    assert media.get("scan", path)["rate"] == pytest.approx(25)


def hevc_in_avi(source, path, tag):
    """PyAV does not put HEVC in AVI, so the packets go into a stream of MPEG-4 that is then renamed."""
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream("mpeg4", rate=25, width=64, height=64)
        stream.codec_context.open()
        if source.suffix == ".mp4":
            stream.codec_context.extradata = reader.streams.video[0].codec_context.extradata
        for number, packet in enumerate(packet for packet in reader.demux(video=0) if packet.size):
            packet.pts, packet.dts, packet.duration = number, number, 1
            packet.time_base, packet.stream = Fraction(1, 25), stream
            writer.mux(packet)
    path.write_bytes(path.read_bytes().replace(b"FMP4", tag.encode(), 2))
    return path


@pytest.mark.parametrize(
    "source, tag, parameters",
    [
        ("a.hevc", "HEVC", "open-gop=1"),
        ("a.hevc", "H265", "bframes=0"),
        ("a.hevc", "HEVC", "temporal-layers=3"),
        ("a.hevc", "HEVC", "open-gop=0:radl=2:scenecut=0:min-keyint=10"),
        ("a.mp4", "hvc1", "open-gop=1"),
        ("a.mp4", "hev1", "temporal-layers=3"),
    ],
)
def test_hevc_in_avi(media, tmp_path, source, tag, parameters):
    """AVI has no times of showing. Packets have start codes, or lengths if they were copied from an MP4."""
    options = {**HEVC, "x265-params": f"{HEVC['x265-params']}:{parameters}"}
    source = write_video(tmp_path / source, 50, "libx265", size=(64, 64), options=options)
    path = hevc_in_avi(source, tmp_path / "a.avi", tag)
    assert_array_equal(decode_all(path)[0], decode_all(source)[0])
    check_frames(media, path)
    assert media.get("scan", path)["seconds"] == pytest.approx(np.arange(51) / 25)


@pytest.mark.parametrize(
    "name, codec, pix_fmt, size",
    [
        ("a.avi", "mjpeg", "yuvj420p", (48, 64)),
        ("a.gif", "gif", "rgb8", (48, 64)),
        ("a.apng", "apng", "rgb24", (48, 64)),
        ("a.mp4", "libx264", "yuv420p", (38, 50)),
        ("a.mp4", "libx264", "yuv420p", (38, 62)),
        ("a.mp4", "libx264", "yuv444p", (37, 51)),
    ],
)
def test_other_pixel_formats(media, tmp_path, name, codec, pix_fmt, size):
    check_frames(media, write_video(tmp_path / name, 12, codec, size, pix_fmt=pix_fmt))


def test_10_bits(media, tmp_path):
    """FFmpeg's releases spread 10-bit colour over pixels differently, so the source is the reference."""
    errors = []
    for pix_fmt in ["yuv420p", "yuv420p10le"]:
        path = write_video(tmp_path / "a.mp4", 2, pix_fmt=pix_fmt, options={"qp": "0"})
        frame = frames_of(media.get("video", path, frames=[0]))[0]
        errors.append(np.abs(frame.astype(int) - scene(48, 64))[6:].mean())
    assert errors[1] < 1.1 * errors[0]


def test_an_edit_list_hides_frames(media, tmp_path):
    path = remux(write_video(tmp_path / "a.mp4", 40, options=H264), tmp_path / "trimmed.mp4", shift=-0.2)
    assert len(decode_all(path)[0]) == 35
    check_frames(media, path)


@pytest.mark.parametrize("full_range", [False, True])
def test_bt709(media, tmp_path, full_range):
    planes = np.concatenate([np.full(64 * 48, 120), np.full(32 * 24, 90), np.full(32 * 24, 180)]).astype(
        np.uint8
    )
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=64, height=48)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 1 + full_range
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes.reshape(72, 64), format="yuv420p")))
        container.mux(stream.encode())
    luma, scale = (120, 1) if full_range else ((120 - 16) * 255 / 219, 255 / 224)
    blue, red = (90 - 128) * scale, (180 - 128) * scale
    expected = [luma + 1.5748 * red, luma - 0.1873 * blue - 0.4681 * red, luma + 1.8556 * blue]
    result = frames_of(media.get("video", tmp_path / "a.mkv", frames=[0]))
    assert np.abs(result - expected).max() < 3  # BT.601 would be 9 off


@pytest.mark.parametrize(
    "matrix, upright",
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_display_matrix(media, tmp_path, matrix, upright):
    path = write_video(tmp_path / "a.mp4", 4)
    expected = upright(decode_all(path)[0][2])
    content = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    assert_array_equal(frames_of(media.get("video", path, frames=[2]))[0], expected)


@pytest.mark.parametrize("name, codec, options", [("a.mp4", "libx264", H264), ("a.webm", "libvpx", VPX)])
def test_variable_rate_goes_by_time(media, tmp_path, name, codec, options):
    stamps = [*range(0, 1000, 25), *range(1000, 5001, 500)]
    path = write_video(tmp_path / name, len(stamps), codec, stamps=stamps, options=options)
    check_frames(media, path)
    assert media.get("scan", path)["seconds"][:-1] == pytest.approx([stamp / 1000 for stamp in stamps])
    clip = media.get("video", path, nframes=6)
    assert [stamps[number] for number in clip["frames"]] == [0, 1000, 2000, 3000, 4000, 5000]
    clip = media.get("video", path, video_start=0.5, video_end=2.5)
    assert [stamps[number] for number in clip["frames"]] == [500, 1000, 1500, 2500]
    assert clip["fps"] == pytest.approx(2)


def test_a_frame_count_that_lies(media, tmp_path):
    path = write_video(tmp_path / "a.avi", 30, "mpeg4")
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"avih") + 24, 431)
    struct.pack_into("<I", content, content.index(b"strh") + 40, 431)
    path.write_bytes(content)
    assert media.get("video", path)["frames"] == [0, 10, 19, 29]

    path = write_video(
        tmp_path / "a.mp4", 90, options={"bf": "0"}, container_options={"movflags": "faststart"}
    )
    path.write_bytes(path.read_bytes()[:-900])
    assert len(decode_all(path)[0]) < 90
    check_frames(media, path)


def test_a_late_clip_needs_nothing_before_it(media, tmp_path):
    """With the early packets wiped, only a seek can give the late frames."""
    path = write_video(tmp_path / "a.mp4", 600, options={**H264, "preset": "ultrafast"})
    expected = decode_all(path)[0]
    (tmp_path / "timeline").write_bytes(media.get("scan", path)["bytes"])
    content = bytearray(path.read_bytes())
    with av.open(path) as container:
        for packet in list(container.demux(video=0))[60:500]:
            content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    stored = {"timeline": tmp_path / "timeline"}
    assert_array_equal(frames_of(media.get("video", path, frames=[550, 590], **stored)), expected[[550, 590]])
    assert "damaged near" in media.refusal("video", path, frames=[300], **stored)
    assert "changed" in media.refusal("video", write_video(path, 5), frames=[550], **stored)


def test_odd_counts(media, tmp_path):
    for count, frames in [(1, [0, 0]), (3, [0, 2]), (5, [0, 1, 3, 4])]:
        assert media.get("video", write_video(tmp_path / "a.mp4", count))["frames"] == frames
    pictures = [noise(50 + number, 90, seed=number) for number in range(5)]
    paths = [str(saved(tmp_path / f"{number}.png", pixels)) for number, pixels in enumerate(pictures)]
    for count in [1, 3, 4, 5]:
        clip = media.get("frame_list", locations="\n".join(paths[:count]), min_pixels=3136, fps=3)
        shown = pictures[:count] + pictures[count - 1 : count] * (count % 2)
        assert_array_equal(frames_of(clip), [Image.fromarray(pixels).resize((84, 56)) for pixels in shown])
        assert clip["fps"] == 3


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "a.mp4"
    return write_video(path, 1001, rate=Fraction(30000, 1001), options={"preset": "ultrafast", "g": "50"})


@pytest.mark.reference
def test_rules_of_qwen_vl_utils(media, long_video, monkeypatch):
    import torch
    from qwen_vl_utils import vision_process as qwen

    frames, rate = torch.from_numpy(decode_all(long_video)[0]).permute(0, 3, 1, 2), 30000 / 1001

    def choose(element):
        first, last, total = qwen.calculate_video_frame_range(element, len(frames), rate)
        count = qwen.smart_nframes(element, total, rate)
        return torch.linspace(first, last, count).round().long().tolist(), count / total * rate

    def read(element):
        numbers, fps = choose(element)
        return frames[numbers], None, fps

    random = np.random.default_rng(0)
    for _ in range(300):
        start = random.uniform(0, 20)
        rule = {"video_start": start, "video_end": start + random.uniform(1, 20), "max_frames": 700}
        rule["fps"] = random.choice([0.5, 1, 2, 4, 7.3, 60])
        clip = media.get("video", long_video, choose_only=True, **rule)
        assert (clip["frames"], clip["fps"]) == choose(rule)

    monkeypatch.setattr(qwen, "get_video_reader_backend", lambda: "decoded")
    monkeypatch.setitem(qwen.VIDEO_READER_BACKENDS, "decoded", read)
    for rule in [
        {"video_end": 1},
        {"nframes": 7, "min_pixels": 3136},
        {"fps": 0.1, "min_frames": 5, "min_pixels": 784, "max_pixels": 2000},
        {"max_frames": 9, "min_pixels": 784, "total_pixels": 8000},
        {"video_start": 30, "video_end": 99, "resized_height": 100, "resized_width": 40},
    ]:
        expected = qwen.fetch_video({"video": "", **rule}).permute(0, 2, 3, 1).numpy()
        result = frames_of(media.get("video", long_video, **rule))
        assert result.shape == expected.shape
        assert np.abs(result - expected).max() <= 1 and np.mean(result != expected) < 1e-3


def test_the_default_keeps_to_16384_tokens(media, long_video):
    def tokens(**rule):
        clip = media.get("video", long_video, choose_only=True, **rule)
        return len(clip["frames"]) // 2 * clip["size"][0] * clip["size"][1] // 28**2

    assert 16_000 < tokens(fps=30) <= 16_384 < tokens(fps=30, max_frames=768)


def test_paced_choice(media, long_video, tmp_path):
    """At 30 frames a second, every target ties with the end of a frame."""
    whole = write_video(tmp_path / "whole.mp4", 1001, rate=30)
    ranges = [(10, 12, 480), (0, 0.1, 480), (3.3, 30, 7), (31, 99, 480), (0.13, 24.14, 480), (7.7, 32.7, 480)]
    for video, seconds in [(long_video, 1001 / 30000), (whole, 1 / 30)]:
        ends = (np.arange(1, 1002) * seconds).astype(np.float32)
        for start, end, most in ranges:
            kept = np.flatnonzero((ends >= start) & (ends <= end))
            targets = np.arange(ends[kept[0]], ends[kept[-1]] + 1e-6, 0.5)[:most]
            expected = np.minimum(np.searchsorted(ends, targets), kept[-1]).tolist()
            rule = {"video_start": start, "video_end": end, "max_frames": most}
            clip = media.get("video", video, paced=True, choose_only=True, **rule)
            assert clip["frames"] == expected + expected[-1:] * (len(expected) % 2)


def test_refusals(media, long_video, tmp_path):
    for paced in [False, True]:
        assert "the video lasts 33.4" in media.refusal("video", long_video, video_start=40, paced=paced)
        assert "no frame" in media.refusal("video", long_video, video_start=4, video_end=3, paced=paced)
    assert "2000 frames" in media.refusal("video", long_video, nframes=2000)
    path = tmp_path / "a.mp4"
    assert "No such file" in media.refusal("scan", path)
    for content, cause in [
        (b"", "empty"),
        (b"text", "not an MP4"),
        (long_video.read_bytes()[:9000], "cut off"),
    ]:
        path.write_bytes(content)
        message = media.refusal("scan", path)
        assert message.startswith(f"{path}: ") and cause in message


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_damage_gives_frames_or_bad_data(media, tmp_path, name):
    path = write_video(tmp_path / name, 20, options=H264)
    content, random = path.read_bytes(), np.random.default_rng(1)
    for _ in range(100):
        damaged = bytearray(content)
        for place in random.integers(len(content), size=4):
            damaged[place] ^= 1 << random.integers(8)
        path.write_bytes(damaged)
        answer = media.ask("video", path, nframes=2, resized_height=56, resized_width=56)
        assert answer.get("status") == 3 or len(answer["bytes"]) == 2 * 56 * 56 * 3, answer.get("error")


def test_a_file_cannot_name_another(tmp_path):
    write_video(tmp_path / "other.ts", 10)
    with socket.create_server(("127.0.0.1", 0)) as listener, Media(cwd=tmp_path) as media:
        for target in ["other.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"]:
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for name, content in [("a.m3u8", playlist), ("a.mp4", f"ffconcat version 1.0\nfile {target}\n")]:
                (tmp_path / name).write_text(content)
                media.refusal("scan", name)
        assert "No such file" in media.refusal("scan", "concat:other.ts")
        assert not select.select([listener], [], [], 0)[0]


def test_a_data_uri(media, tmp_path):
    path = write_video(tmp_path / "a.mp4", 30, options=H264)
    uri = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    assert_array_equal(frames_of(media.get("video", uri, frames=[2, 28])), decode_all(path)[0][[2, 28]])


def test_stored_timeline_of_version_1(media, tmp_path):
    fixture = ROOT / "tests/fixtures/timeline-1.bin"
    timeline = media.get("scan", timeline=fixture)
    assert (timeline["size"], timeline["rate"]) == ([48, 64], 25)
    assert timeline["seconds"] == pytest.approx([number / 25 for number in range(31)])
    (tmp_path / "cut").write_bytes(fixture.read_bytes()[:-1])
    assert "damaged" in media.refusal("scan", timeline=tmp_path / "cut", status=FAILED)


@pytest.mark.skipif("VLTUNE_SAMPLE_DATA" not in os.environ, reason="VLTUNE_SAMPLE_DATA is not set")
def test_real_videos(media):
    folder = Path(os.environ["VLTUNE_SAMPLE_DATA"])
    paths = [*folder.rglob("*.mp4"), *folder.rglob("*.avi")]
    assert paths
    for path in paths:
        expected = decode_all(path)[0]
        frames = media.get("video", path, choose_only=True)["frames"]
        assert frames[-1] == len(expected) - 1
        assert_array_equal(frames_of(media.get("video", path, frames=frames)), expected[frames])
