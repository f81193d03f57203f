"""A resume, a cache and a second host notice other pictures under the same names, and say whose they are."""

import os
import shutil

import pytest
from support.data import chat, clip, picture, write_records
from support.hosts import corrupt_picture
from support.inspecting import index_of, on, tiny_model
from support.programs import prep
from support.runs import Job

pytest_plugins = ["support.host_fixtures"]

# Another PNG has another size in bytes, and another BMP the same.
both_kinds = pytest.mark.parametrize("kind", ["png", "bmp"])


def pictures(folder, kind="png", count=8):
    names = [picture(folder / f"{i}.{kind}", seed=i).name for i in range(count)]
    return write_records(folder / "a.jsonl", [chat("<image>?", "Yes.", images=[name]) for name in names])


def replace(file):
    """Keeps the sides and the time of modification."""
    before = file.stat()
    picture(file, colour="blue", seed=99)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (file.stat().st_size == before.st_size) == (file.suffix == ".bmp")


def stopped_job(tmp_path, path, **flags):
    job = Job(tmp_path / "out", model_name_or_path=tiny_model(), data_path=path, **flags)
    job.run(max_steps=3, save_steps=1)
    for made in [*job.folder.glob("checkpoint-[23]"), job.folder / "trainer_state.json"]:
        shutil.rmtree(made) if made.is_dir() else made.unlink()
    return job


@both_kinds
def test_a_resume_names_them_and_goes_on(tmp_path, kind):
    job = stopped_job(tmp_path, pictures(tmp_path, kind), shuffle=False)
    replace(tmp_path / f"5.{kind}")
    log = job.run(max_steps=3).log
    assert "Resuming from" in log and f"5.{kind} has changed" in log
    assert kind == "bmp" or "the pictures or clips of record 5 differ" in log


def test_a_copy_elsewhere_is_the_same_data(tmp_path):
    job = stopped_job(tmp_path, pictures(tmp_path / "here"))
    copy = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    log = job.run(max_steps=3, data_path=copy / "a.jsonl", index_dir=tmp_path / "other").log
    assert "Resuming from" in log and "pictures or clips" not in log and "has changed" not in log


def test_a_repair_of_the_same_size_blocks_nothing(tmp_path):
    path = pictures(tmp_path)
    whole = corrupt_picture(tmp_path / "5.png")
    job = Job(tmp_path / "out", model_name_or_path=tiny_model(), data_path=path, shuffle=False, max_steps=4)
    job.run(status=1)
    (tmp_path / "5.png").write_bytes(whole)
    assert "Resuming from" in job.run().log and job.state()["global_step"] == 4


@both_kinds
def test_a_host_with_others_is_refused(processes, tmp_path, kind):
    def host(name):
        flags = dict(data_path=tmp_path / name / "a.jsonl", index_dir=tmp_path / name)
        return processes.host(model_name_or_path=tiny_model(), **flags).address

    for name in "abc":
        pictures(tmp_path / name, kind)
    for number in (2, 3, 6):
        replace(tmp_path / "c" / f"{number}.{kind}")
    a, b, c = map(host, "abc")
    assert processes.feed(prep=[a, b]).all(steps=2)
    assert "the pictures or clips of records 2 to 3, 6 differ on" in processes.feed(prep=[a, c]).finish(1)


def test_other_clips_and_frames_give_another_digest(tmp_path):
    records = [chat("<video>?", "Grey.", video="a.mp4"), chat("<video>?", "Red.", video=["0.bmp", "1.bmp"])]
    pictures(tmp_path, "bmp", 2)
    path = write_records(tmp_path / "a.jsonl", records)

    def digest(frames, name):
        clip(tmp_path / "a.mp4", frames)
        text = index_of(path, index_dir=tmp_path / name)["summary"]["media_digest"]
        return text[:8], text[8:]

    first = digest(20, "first")
    assert digest(20, "again") == first
    replace(tmp_path / "1.bmp")
    other = digest(21, "other")
    assert other[0] != first[0] and other[1] != first[1]


@both_kinds
def test_a_cache_builds_their_shards_again(processes, tmp_path, kind):
    flags = dict(model_name_or_path=tiny_model(), data_path=pictures(tmp_path, kind))
    cache = dict(lmdb=tmp_path / "cache", cache_file_mib=0.025)
    prep("cache", **flags, **cache)
    before = processes.feed(lmdb=cache["lmdb"]).all(steps=2)
    replace(tmp_path / f"5.{kind}")
    if kind == "png":
        assert "1 media file has changed" in processes.host(**flags, lmdb=cache["lmdb"]).stop()
    log = prep("cache", **flags, **cache).stderr
    assert "a.jsonl:6: a picture or clip has changed" in log and "building 1 of 4 shards" in log
    assert processes.feed(lmdb=cache["lmdb"]).all(steps=2) == processes.feed(**flags).all(steps=2) != before
    assert "building" not in prep("cache", **flags, **cache).stderr
    hosts = [processes.host(**flags, lmdb=cache["lmdb"]), processes.host(**flags)]
    assert processes.feed(prep=[host.address for host in hosts]).all(steps=2)
    assert "changed" not in hosts[0].stop()


def test_an_index_folder_that_cannot_be_made_is_reported_by_its_cause(tmp_path):
    log = on("check", pictures(tmp_path, count=1), index_dir="/sys/vltune/index").stderr
    assert "the index is not kept" in log and "No such file" not in log
    assert any(cause in log for cause in ("Read-only file system", "not permitted", "Permission denied"))
