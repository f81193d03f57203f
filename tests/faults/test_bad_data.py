"""Bad data gets one clear error, with the file, the record and the cause, before step 1 wherever it can."""

import json
import lzma
import os

import pytest
from PIL import Image
from support.data import chat, clip, picture, write_records
from support.inspecting import index_of, on, refusal, tiny_model
from support.media import needs_ffmpeg
from support.programs import ROOT, run, train

GOOD = chat("Hi", "Ho")


def of_image(name):
    return chat("<image>", "Yes.", images=[name])


BAD_RECORDS = [
    (of_image("absent.jpg"), "absent.jpg: cannot open: No such file"),
    (of_image("cut.jpg"), "cut.jpg: "),
    (of_image("empty.png"), "empty.png: "),
    (of_image("thin.png"), "thin.png: "),
    (of_image("."), "not a regular file"),
    (of_image("a\0.png"), "must be given as a path"),
    (of_image(7), "must be given as a path"),
    (of_image("http://127.0.0.1/a.png"), "--allow_http"),
    (chat("<video>", "Yes.", video="empty.png"), "empty.png: "),
    (chat("<video>", "Yes.", video=["a.png", "absent.png"]), "absent.png: cannot open"),
    (chat("<video>", "Yes.", video="a.mp4", video_start=2, video_end=1), "not after the start"),
    (chat("<image><image>", "Yes.", images="a.png"), "2 <image> marks but 1 image"),
    (chat("<image>", "<image>", images=["a.png", "a.png"]), "1 <image> mark but 2 images"),
    (chat("<video>", "Yes."), "1 <video> mark but 0 videos"),
    (chat("Hi"), "no answer"),
    (chat("Hi", None), "message 2: "),
    (chat("Hi", [{"type": "image", "image": "a.png"}]), "an answer holds an image"),
    (chat([{"type": "audio"}], "Yes."), 'the type "audio"'),
    (
        chat([{"type": "image", "image": "a.png", "max_pixels": "many"}], "Yes."),
        '"max_pixels" must be a number',
    ),
    (chat("Hi", "Ho", tools="[{"), '"tools": malformed JSON'),
    ({"messages": [{"role": "robot", "content": "Hi"}]}, 'the role "robot"'),
    ({"messages": []}, "must be a list with a message"),
    ({"text": "Hi"}, 'no "messages"'),
    ("12", "must be a JSON object"),
    ('{"messages": [', "malformed JSON"),
    (json.dumps(chat("Hi", "cut \ud83d")), "half of a surrogate pair"),
    ('{"a": ' + "[" * 100000, "nested deeper than the limit of 100"),
]


@pytest.fixture
def folder(tmp_path):
    picture(tmp_path / "a.png")
    whole = picture(tmp_path / "whole.jpg", (200, 200)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.png").touch()
    Image.new("RGB", (4096, 18)).save(tmp_path / "thin.png")
    return tmp_path


def test_check_lists_every_bad_record(folder):
    path = write_records(
        folder / "a.jsonl", [GOOD, *(record for record, _ in BAD_RECORDS), of_image("a.png")]
    )
    lines = on("check", path, status=1).stdout.splitlines()
    for line_number, (line, (_, cause)) in enumerate(zip(lines, BAD_RECORDS, strict=False), 2):
        assert line.startswith(f"{path}:{line_number}: ") and cause in line
    assert lines[len(BAD_RECORDS)] == f"{len(BAD_RECORDS) + 2} records: 2 good, {len(BAD_RECORDS)} bad"
    assert "Tokens in a record" in lines

    index = index_of(path, on_bad_record="skip")
    assert index["train"] == [0, len(BAD_RECORDS) + 1], "the index finds them all without decoding"
    assert f"first of {len(BAD_RECORDS)} bad records" in refusal(path)
    assert "over --max_bad_records 5" in refusal(path, on_bad_record="skip", max_bad_records=5)


def test_the_error_names_file_record_cause_and_remedy(folder):
    bad = chat("<image><image>", "Yes.", images=["a.png"])
    path = write_records(folder / "a.jsonl", [GOOD, "", bad])
    cause = "2 <image> marks but 1 image"
    assert refusal(path) == f"error: {path}:3: {cause}; fix the record or pass --on_bad_record skip\n"
    assert on("show", path, record=1, status=1).stderr == f"error: {path}:3: {cause}\n"
    assert "Ho" in on("show", path, record=0).stdout
    assert "numbered from 0 to 1" in on("show", path, record=2, status=2).stderr
    array = folder / "a.json"
    array.write_text(json.dumps([GOOD, GOOD, bad]))
    assert f"{array}:1 (record 2): {cause}" in refusal(array)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "a.json: no records"),
        (b" [ ]\n", "a.json: no records"),
        (b'[{"a": 1},\n{"a": "b', "a.json:2: malformed JSON: the file is cut off"),
        (b'[{"a": 1},\n{"a": 1}', "a.json:2: malformed JSON: the file is cut off"),
        (b'[{"a": 1}\n{"a": 1}]', "a.json:2: malformed JSON at byte 10: a comma"),
        (b'[{"a": 1},]', "a.json:1: malformed JSON at byte 10: a record is missing"),
        (b'[{"a": "b\n}]', "a.json:1: malformed JSON at byte 9: a string is not closed"),
        (b"[{}]\n[{}]", "a.json:2: malformed JSON at byte 5: text follows the end"),
        (b'[\n{\n"a": 1,\n"b" 2}]', "a.json:2 (record 0): malformed JSON on line 4"),
        (b'{\n  "data": []\n}', "a.json:1: an object spreads over several lines"),
        (b'{"messages": "\xe9"}', "a.json:1: malformed JSON"),
        ('{"a": 1}'.encode("utf-16")[:-1], "a.json: a broken character at byte 16"),
        (lzma.compress(b"[]"), "a.json is an xz file"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    assert message in refusal(tmp_path / "a.json")


def test_absent_files(tmp_path):
    assert "a.jsonl: cannot open: No such file" in refusal(tmp_path / "a.jsonl")
    assert "no file matches" in refusal(tmp_path / "*.jsonl")
    assert "is a folder" in refusal(tmp_path)
    assert "pass --data_path" in refusal(None, 2)


def test_a_record_over_the_size_limit(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [GOOD])
    with path.open("r+b") as file:
        file.truncate(257 << 20)
    assert "a.jsonl:2: the record is over the limit of 256 MiB" in refusal(path)


def test_a_fault_that_only_decoding_finds(folder):
    content = bytearray((folder / "a.png").read_bytes())
    content[100:200] = bytes(100)
    (folder / "damaged.png").write_bytes(content)
    path = write_records(folder / "a.jsonl", [GOOD, of_image("damaged.png"), of_image("absent.png")])
    flags = dict(output_dir=folder / "dump", on_bad_record="skip")
    assert index_of(path, on_bad_record="skip")["train"] == [0, 1]
    assert "1 good, 2 bad" in on("check", path, status=1).stdout
    assert "--max_bad_records 1" in on("dump", path, max_bad_records=1, status=1, **flags).stderr
    on("dump", path, **flags)
    assert sorted(file.name for file in (folder / "dump").iterdir()) == ["0.safetensors", "skipped.jsonl"]
    skipped = [json.loads(line) for line in (folder / "dump/skipped.jsonl").read_text().splitlines()]
    assert {entry["record"]: entry["place"] for entry in skipped} == {1: f"{path}:2", 2: f"{path}:3"}


@pytest.fixture(scope="module")
def failing_reads(tmp_path_factory):
    library = tmp_path_factory.mktemp("disk") / "failing_reads.so"
    run("cc", "-shared", "-fPIC", ROOT / "tests/support/failing_reads.c", "-o", library)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": sanitizer}


@pytest.mark.parametrize("name", ["a.png", "a.jsonl", pytest.param("a.mp4", marks=needs_ffmpeg)])
def test_a_failed_read_is_never_a_bad_record(folder, failing_reads, name):
    record = chat("<video>", "Yes.", video=clip(folder / name).name) if name == "a.mp4" else of_image("a.png")
    path, marker = write_records(folder / "a.jsonl", [GOOD, record]), folder / f"{name}.fails"
    flags = dict(on_bad_record="skip", index_dir=folder / "index", env=failing_reads)
    for _ in ["while indexing", "with the index"]:
        marker.touch()
        done = on("check", path, status=1, **flags)
        assert f"{name}: cannot read: Input/output error" in done.stderr and " bad" not in done.stdout
        marker.unlink()
        assert "2 good, 0 bad" in on("check", path, **flags).stdout


def test_a_file_that_is_gone_never_blocks_a_resume(folder):
    content = bytearray((folder / "a.png").read_bytes())
    content[100:200] = bytes(100)
    (folder / "a.png").write_bytes(content)
    path = write_records(folder / "a.jsonl", [GOOD, GOOD, of_image("a.png"), GOOD])
    flags = dict(model_name_or_path=tiny_model(), data_path=path, output_dir=folder / "out", shuffle=False)
    flags.update(per_device_train_batch_size=1, num_train_epochs=1)
    assert "a.jsonl:3" in train(status=1, **flags).stderr
    (folder / "a.png").unlink()
    done = train(on_bad_record="skip", **flags)
    assert "Resuming from" in done.stderr and "an epoch had 4 samples and now has 3" in done.stderr
    assert "a.png: cannot open" in (folder / "out/skipped.jsonl").read_text()


def test_check_leaves_out_more_records_than_the_index_lists(tmp_path):
    long = json.dumps({"question": "?", "answer": "1" * 9})
    path = write_records(tmp_path / "a.jsonl", [{"question": "?", "answer": "1"}] + [long] * 100_001)
    limit = index_of(path, max_samples=1)["sizes"][0]["tokens"]
    report = on("check", path, model_max_length=limit, on_overlength="skip").stdout
    assert "1 good, 0 bad, 100001 left out" in report


def test_a_clip_over_the_pixel_limit(tmp_path):
    Image.new("1", (4096, 4096)).save(tmp_path / "a.png")
    path = write_records(tmp_path / "a.jsonl", [chat("<video>", "Yes.", video=["a.png"] * 258)])
    error = refusal(path, model_name_or_path=tiny_model("qwen3-vl"), video_total_pixels=10**10)
    assert "258 frames of 4096x4096 are over the limit of 4294967296 pixels" in error


def test_records_that_are_too_long(tmp_path):
    picture(tmp_path / "a.png", (280, 280))
    path = write_records(tmp_path / "a.jsonl", [GOOD, of_image("a.png")])
    flags = dict(max_pixels=78400, model_max_length=100)
    tokens = index_of(path, max_pixels=78400)["sizes"][1]["tokens"]
    message = f"a.jsonl:2: {tokens} tokens is over --model_max_length 100"
    assert message in refusal(path, **flags) and message in refusal(path, on_bad_record="skip", **flags)
    assert message in on("check", path, status=1, **flags).stdout
    assert index_of(path, on_overlength="skip", **flags)["train"] == [0]
    assert "1 good, 0 bad, 1 left out" in on("check", path, on_overlength="skip", **flags).stdout
    assert "a.jsonl:2: cutting" in refusal(path, on_overlength="truncate", **flags)
    nothing_left = dict(model_max_length=5, on_overlength="truncate", on_bad_record="skip")
    assert "no usable record is left for training" in refusal(path, **nothing_left)


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"val_size": 1, "eval_path": "e.jsonl"}, "pass one"),
        ({"val_size": 2}, "leaves none"),
        ({"val_size": 1.5}, "neither a share"),
        ({"fps": 1, "nframes": 4}, "pass one"),
        ({"labels": "a,b"}, "need --task classify"),
        ({"task": "classify", "labels": "a,b", "num_labels": 3}, "--num_labels is 3"),
        ({"task": "classify", "labels": "a,a"}, "names a twice"),
        ({"data_weights": [1, 2]}, "2 --data_weights for 1 --data_path"),
        ({"data_weights": "nan"}, "not a number"),
        ({"data_format": "csv"}, "choose from chat"),
        ({"template": "llama"}, "choose from qwen2-vl"),
    ],
)
def test_contradictory_flags(tmp_path, flags, message):
    assert message in refusal(write_records(tmp_path / "a.jsonl", [GOOD, chat("A", "B")]), 2, **flags)
