"""The index: its splits and mixes, and the file that keeps it between runs."""

import ctypes
import json
import os
import shutil
import struct
import subprocess
from collections import Counter

from PIL import Image
from support.data import chat, chat_data, clip, picture, write_records
from support.inspecting import dumped, index_of, on, refusal, tiny_model
from support.programs import ROOT, command, run, tool


def texts(path, count):
    return write_records(path, [chat(f"{path.stem} {i}", "Yes.") for i in range(count)])


def stored_identity(folder):
    [file] = folder.glob("*.index")
    return file.stat().st_ino, file.stat().st_mtime_ns


def test_sizes_are_those_of_the_samples(tmp_path):
    path = chat_data(tmp_path, 9)
    index, samples = index_of(path), dumped(path)
    for record, size in enumerate(index["sizes"]):
        sample = samples[record]
        assert size["tokens"] == len(sample["input_ids"])
        assert size["labels"] == (sample["labels"] != -100).sum()
        assert size["patches"] == len(sample.get("pixel_values", []))
    tokens = sorted(size["tokens"] for size in index["sizes"])
    split = index["summary"]["train"]
    assert (split["median"]["tokens"], split["largest"]["tokens"]) == (tokens[4], tokens[8])


def test_threads_change_nothing(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [chat(str(i), "Yes.") if i % 97 else "{" for i in range(5000)])
    flags = dict(on_bad_record="skip", val_size=0.1)
    one, four = (index_of(path, threads=n, index_dir=tmp_path / str(n), **flags) for n in (1, 4))
    assert one == four and len(one["eval"]) == 495


def test_weighted_mixes(tmp_path):
    paths = [texts(tmp_path / "a.jsonl", 10), tmp_path / "b*.json", texts(tmp_path / "c.jsonl", 3)]
    texts(tmp_path / "b1.json", 8), texts(tmp_path / "b2.json", 8)
    counts = Counter(index_of(paths, data_weights=[2.3, 0.25, 0])["train"])
    assert sorted(counts[record] for record in range(10)) == [2] * 7 + [3] * 3
    assert [sum(counts[record] for record in range(first, first + 8)) for first in (10, 18, 26)] == [2, 2, 0]
    assert counts != Counter(index_of(paths, data_weights=[2.3, 0.25, 0], split_seed=1)["train"])


def test_val_size_keeps_a_media_file_on_one_side(tmp_path):
    """Records 4k to 4k + 3 are linked: by one file under three names, and through a record with two files."""
    records = []
    for k in range(10):
        first, second = picture(tmp_path / f"{k}a.png"), picture(tmp_path / f"{k}b.png")
        for names in ([first.name], [second.name], [f"./{first.name}"], [str(first), second.name]):
            records.append(chat("<image>" * len(names), "Yes.", images=names))
    path = write_records(tmp_path / "a.jsonl", records)
    held_out = set()
    for seed in range(4):
        index = index_of(path, val_size=0.2, split_seed=seed, data_weights=2)
        assert sorted(Counter(record // 4 for record in index["eval"]).values()) == [4, 4]
        assert sorted(index["train"] + 2 * index["eval"]) == sorted(2 * list(range(40)))
        held_out.add(tuple(index["eval"]))
    assert len(held_out) > 1
    [warning] = index_of(path, val_size=1)["summary"]["warnings"]
    assert "holds out 4 records in place of 1" in warning
    assert "all records are linked" in refusal(write_records(path, records[:4]), 2, val_size=1)


def test_hosts_share_one_index_and_fingerprint(tmp_path):
    path = chat_data(tmp_path / "here")
    flags = dict(model_name_or_path=tiny_model(), data_path=path, index_dir=tmp_path / "index")
    builders = [
        subprocess.Popen(command(tool("prep/index"), **flags), stdout=subprocess.PIPE) for _ in range(4)
    ]
    [output] = {builder.communicate()[0] for builder in builders}
    identity = stored_identity(tmp_path / "index")
    assert sorted(file.suffix for file in (tmp_path / "index").iterdir()) == [".index", ".lock"]

    copy = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    policy = dict(on_bad_record="skip", max_bad_records=3, threads=1)
    index = index_of(copy / path.name, index_dir=tmp_path / "index", **policy)
    assert stored_identity(tmp_path / "index") == identity
    assert index["sizes"] == json.loads(output)["sizes"]
    assert index["summary"]["fingerprint"] == json.loads(output)["summary"]["fingerprint"]


def test_the_fingerprint_names_what_changed(tmp_path):
    path = texts(tmp_path / "a.jsonl", 4)

    def fields(**flags):
        return set(index_of(path, **flags)["summary"]["fingerprint"].items())

    usual = fields()
    for name, value in dict(max_pixels=9999, fps=1, val_size=1, model_max_length=99).items():
        assert dict(fields(**{name: value}) - usual).keys() == {name}
    assert "tokenizer" in dict(fields(additional_special_tokens="<x>") - usual)
    path.write_text(path.read_text().replace("Yes", "Yep"))
    assert dict(fields() - usual).keys() == {"data_path"}


def test_changed_and_repaired_media_are_noticed(tmp_path):
    file = tmp_path / "a.png"
    path = write_records(tmp_path / "a.jsonl", [chat("<image>", "Yes.", images=["a.png"]), chat("A", "B")])
    before = index_of(path, on_bad_record="skip")
    assert before["sizes"][0]["patches"] == 0

    def patches():
        index = index_of(path, on_bad_record="skip")
        assert index["summary"]["fingerprint"] == before["summary"]["fingerprint"]
        return index["sizes"][0]["patches"]

    picture(file, (56, 56))
    assert patches() == 16
    content = picture(file, (112, 56)).read_bytes()
    file.write_bytes(bytes(len(content)))
    assert patches() == 0
    file.write_bytes(content)
    assert patches() == 32

    Image.new("RGB", (56, 56)).save(file)
    os.truncate(file, len(content))
    assert "changed since they were indexed" in on("check", path, status=1).stderr
    assert patches() == 16


def test_a_damaged_index_is_built_again(tmp_path):
    path, folder = chat_data(tmp_path), tmp_path / "index"
    index = index_of(path, index_dir=folder)
    [file] = folder.glob("*.index")
    content = file.read_bytes()
    for damaged in (b"", content[:-9], content[:40] + b"??" + content[42:], content[:-30] + bytes(30)):
        file.write_bytes(damaged)
        (folder / f"{file.name}.{0:016x}.partial").touch()
        assert index_of(path, index_dir=folder) == index
        assert file.read_bytes() == content and not list(folder.glob("*.partial"))
    assert "the index is not kept" in on("check", path, index_dir=file / "below").stderr


def times_opened(file, action):
    libc = ctypes.CDLL(None)
    opened, closed = 0x20, 0x10  # closings too, or the kernel would merge the openings into one event
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb") as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(file), opened | closed) >= 0
        action()
        return sum(mask == opened for _, mask, _, _ in struct.iter_unpack("iIII", events.read() or b""))


def test_a_video_is_scanned_once_for_all_clips_and_runs(tmp_path):
    video = clip(tmp_path / "a.mp4", frames=50)
    records = [chat("<video>", "Grey.", video="a.mp4", video_start=k / 250) for k in range(1000)]
    path = write_records(tmp_path / "a.jsonl", records)
    assert times_opened(video, lambda: index_of(path, threads=4)) == 1
    assert times_opened(video, lambda: index_of(path)) == 0
    assert times_opened(video, lambda: on("show", path, record=999)) == 1


def test_an_index_of_version_1():
    index = json.loads(run(tool("prep/index"), ROOT / "tests/fixtures/index-1.bin").stdout)
    assert (index["train"], index["eval"]) == ([0, 2, 0, 2], [3])
    assert [size["class"] for size in index["sizes"]] == [1, 0, 0, 1]
    assert [size["patches"] for size in index["sizes"]] == [16, 0, 0, 0]
    summary = index["summary"]
    assert summary["classes"] == ["cat", "dog"] and summary["fingerprint"]["task"] == "classify"
    assert [(entry["record"], entry["place"]) for entry in summary["skipped"]] == [(1, "train.jsonl:2")]
