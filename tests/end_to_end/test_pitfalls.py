"""Media that trips other training scripts, followed from the file to what the model sees."""

import io
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw, ImageOps
from support.data import chat, clip, picture, write_records
from support.inspecting import dumped, index_of, refusal, seen, tiny_model
from support.media import needs_ffmpeg, saved, scene, write_video


def chats_about(folder, names, kind="image"):
    return write_records(folder / "a.jsonl", [chat(f"<{kind}>", "Yes.", **{kind: name}) for name in names])


def test_a_cut_off_photo_late_in_the_data_stops_the_start(tmp_path):
    whole = picture(tmp_path / "a.jpg", (200, 200)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    path = chats_about(tmp_path, ["cut.jpg" if line == 900 else "a.jpg" for line in range(1, 1001)])
    assert f"a.jsonl:900: {tmp_path}/cut.jpg: the image is cut off" in refusal(path)
    assert index_of(path, on_bad_record="skip")["train"] == [*range(899), *range(900, 1000)]


def test_four_channels_give_no_negative(tmp_path):
    file = io.BytesIO()
    Image.fromarray(scene(60, 90)).convert("CMYK").save(file, "JPEG")
    for transform in [0, 2]:  # CMYK and YCCK
        content = bytearray(file.getvalue())
        content[content.index(b"Adobe") + 11] = transform
        (tmp_path / "a.jpg").write_bytes(content)
        expected = Image.open(io.BytesIO(content)).convert("RGB").resize((84, 56))
        assert_array_equal(seen(chats_about(tmp_path, ["a.jpg"])), [expected])


def test_a_photo_is_turned_upright_before_it_is_sized(tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        with Image.open(saved(tmp_path / "a.jpg", scene(110, 60), exif=exif)) as stored:
            expected = ImageOps.exif_transpose(stored).resize((56, 112) if orientation < 5 else (112, 56))
        assert_array_equal(seen(chats_about(tmp_path, ["a.jpg"])), [expected])


def test_black_text_on_transparent_black_stays_readable(tmp_path):
    ink = Image.new("1", (84, 56))
    ImageDraw.Draw(ink).text((4, 20), "Read me", 1)
    rgba = Image.new("RGBA", ink.size)
    rgba.putalpha(ink)
    rgba.save(tmp_path / "rgba.png")
    palette = Image.frombytes("P", ink.size, np.asarray(ink).astype(bool).astype(np.uint8).tobytes())
    palette.putpalette([0, 0, 0] * 2)
    palette.save(tmp_path / "palette.png", transparency=0)
    for name in ["rgba.png", "palette.png"]:
        assert_array_equal(seen(chats_about(tmp_path, [name])), [ImageOps.invert(ink.convert("RGB"))])


def test_tiny_pictures_grow_and_senseless_ones_are_refused(tmp_path):
    for name, size in {"dot.png": (1, 1), "thin.png": (27, 500), "line.png": (4096, 18)}.items():
        Image.new("RGB", size).save(tmp_path / name)
    content = bytearray(picture(tmp_path / "flat.jpg").read_bytes())
    struct.pack_into(">H", content, content.index(b"\xff\xc0") + 5, 0)
    (tmp_path / "flat.jpg").write_bytes(content)
    samples = dumped(chats_about(tmp_path, ["dot.png", "thin.png"]), min_pixels=3136, max_pixels=200000)
    assert [samples[record]["image_grid_thw"].tolist() for record in (0, 1)] == [[[1, 4, 4]], [[1, 36, 2]]]
    assert "flat.jpg: the header gives a size of 56x0" in refusal(chats_about(tmp_path, ["flat.jpg"]))
    assert "4096x18 has an aspect ratio over 200" in refusal(chats_about(tmp_path, ["line.png"]))


@needs_ffmpeg
def test_a_phones_video_is_turned_before_it_is_sized(tmp_path):
    content = bytearray(write_video(tmp_path / "a.mp4", 4, size=(60, 110)).read_bytes())
    path = chats_about(tmp_path, ["a.mp4"], "video")
    lying = np.stack(seen(path, video_min_pixels=3136))
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    (tmp_path / "a.mp4").write_bytes(content)
    upright = np.stack(seen(path, video_min_pixels=3136, index_dir=tmp_path))
    assert upright.shape == (4, 112, 56, 3)
    assert np.abs(upright.astype(int) - np.rot90(lying, -1, (1, 2))).max() <= 1


@needs_ffmpeg
@pytest.mark.parametrize(
    "family, frames",
    [
        ("qwen2-vl", {1: [0, 0], 3: [0, 2], 5: [0, 1, 3, 4]}),  # qwen-vl-utils chooses an even count
        ("qwen3-vl", {1: [0, 0], 3: [0, 1, 2, 2], 5: [0, 1, 2, 3, 4, 4]}),
    ],
)
def test_files_with_an_odd_count_of_frames_give_whole_pairs(tmp_path, family, frames):
    names = [clip(tmp_path / f"{count}.mp4", frames=count, rate=2).name for count in frames]
    path, model = chats_about(tmp_path, names, "video"), tiny_model(family)
    pad = json.loads((model / "config.json").read_text())["video_token_id"]
    samples, sizes = (read(path, model_name_or_path=model) for read in (dumped, index_of))
    for record, numbers in enumerate(frames.values()):
        assert [round(frame.mean() / 10) for frame in seen(path, record, model_name_or_path=model)] == numbers
        [[pairs, rows, columns]] = samples[record]["video_grid_thw"]
        assert (
            pairs == len(numbers) // 2
            and len(samples[record]["pixel_values_videos"]) == pairs * rows * columns
        )
        assert (samples[record]["input_ids"] == pad).sum() == pairs * rows * columns // 4
        assert sizes["sizes"][record]["tokens"] == len(samples[record]["input_ids"])


def test_a_frame_limit_above_the_default_is_honoured(tmp_path):
    Image.new("RGB", (1920, 1080)).save(tmp_path / "a.png")
    own = [{"type": "video", "video": ["a.png"], "max_pixels": 1_100_000}]
    path = write_records(tmp_path / "a.jsonl", [chat("<video>", "Yes.", video=["a.png"]), chat(own, "Yes.")])

    def tokens(**flags):
        index = index_of(path, **flags)
        return [size["patches"] // 4 for size in index["sizes"]], index["summary"]["warnings"]

    assert tokens() == ([20 * 36, 28 * 49], [])
    assert tokens(video_max_pixels=2_200_000) == ([39 * 69, 28 * 49], [])
    counts, [warning] = tokens(video_max_pixels=2_200_000, pixel_rule="qwen-vl-utils")
    assert counts == [20 * 36] * 2 and "frames stay within 602112 pixels" in warning
