"""The cache: it gives what the files give, survives kills, and is never trained on when it is not sound."""

import json
import random
import shutil
import struct
import subprocess

import lmdb
import pytest
from PIL import Image
from support.data import chat, chat_data, clip, picture, write_records
from support.hosts import corrupt_picture, samples_of, wait_until
from support.inspecting import tiny_model
from support.programs import PREP, ROOT, command, prep, run, train

pytest_plugins = ["support.host_fixtures"]

SMALL_FILES = {"cache_file_mib": 0.1}


@pytest.fixture(scope="module")
def built(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "cache"
    assert "is complete" in prep("cache", lmdb=folder, **data, **SMALL_FILES).stderr
    return folder


@pytest.fixture
def cache(built, tmp_path):
    return shutil.copytree(built, tmp_path / "cache")


def shards(folder):
    return sorted(folder.glob("shard-*.lmdb"))


def test_it_gives_both_splits_as_the_files_do(processes, data, expected, built):
    assert len(shards(built)) > 3
    assert processes.feed(lmdb=built).all(steps=200) == expected
    host = processes.host(lmdb=built)
    assert processes.feed(prep=host.address).all(2, split=1) == processes.feed(**data).all(2, split=1)


def test_it_needs_no_source_and_holds_video_and_flat_pictures(processes, data, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    clip(source / "a.mp4")
    Image.new("RGB", (1120, 1120), "white").save(source / "flat.png")
    picture(source / "noise.png", (840, 840))  # larger than LMDB's first map
    records = [chat("<video>?", "Grey.", videos=["a.mp4"])]
    records += [chat("<image>?", "Yes.", images=[name]) for name in ("flat.png", "noise.png")]
    flags = {"model_name_or_path": data["model_name_or_path"], "max_pixels": 1120 * 1120}
    flags["data_path"] = write_records(source / "a.jsonl", records)
    from_files = processes.feed(**flags).all(steps=1)
    prep("cache", lmdb=tmp_path / "cache", cache_scratch=source, **flags)
    assert not list(source.glob("shard*"))
    shutil.rmtree(source)
    assert processes.feed(lmdb=tmp_path / "cache").all(steps=1) == from_files
    assert sum(path.stat().st_size for path in shards(tmp_path / "cache")) < 840 * 840 * 3 + 200_000


def test_shards_are_plain_lmdb(built):
    keys = []
    for path in shards(built):
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as env, env.begin() as txn:
            keys += [struct.unpack(">Q", key)[0] for key, _ in txn.cursor()]
    assert keys == [*range(30)]


def test_jpeg_is_smaller_close_and_other_data(processes, data, built, expected, tmp_path):
    prep("cache", lmdb=tmp_path, cache_pixels="jpeg", **data, **SMALL_FILES)
    assert sum(p.stat().st_size for p in shards(tmp_path)) < sum(p.stat().st_size for p in shards(built))
    for lossy, exact in zip(
        samples_of(processes.feed(lmdb=tmp_path).all(5)), samples_of(expected[:14]), strict=True
    ):
        assert lossy["ids"] == exact["ids"]
        assert lossy["pixels"] == pytest.approx(exact["pixels"], rel=0.005)
    hosts = [processes.host(lmdb=folder).address for folder in (built, tmp_path)]
    assert "cache_pixels" in processes.feed(prep=hosts).finish(status=1)
    assert "cache_pixels is jpeg in the cache" in prep("cache", lmdb=tmp_path, **data, status=1).stderr


def test_parts_built_at_the_same_time(processes, data, expected, tmp_path):
    def build(part):
        return processes.start(command(PREP, "cache", lmdb=tmp_path, shard=part, **data, **SMALL_FILES))

    for builder in [build("0/3"), build("1/3"), build("1/3")]:
        builder.finish()
    assert "the cache is incomplete" in processes.feed(lmdb=tmp_path).finish(status=1)
    assert "is complete" in build("2/3").finish()
    assert processes.feed(lmdb=tmp_path).all(steps=5) == expected[:14]
    assert "must be I/N" in build("3/3").finish(status=2)


def test_a_killed_build_resumes(processes, data, tmp_path):
    flags = {**data, "data_path": chat_data(tmp_path, 100), "min_pixels": 100_000, "max_pixels": 200_000}
    folder = tmp_path / "cache"
    builder = processes.start(command(PREP, "cache", lmdb=folder, cache_file_mib=1, threads=1, **flags))
    wait_until(lambda: len(shards(folder)) >= 2)
    builder.kill()
    builder.wait()
    (folder / "shard-00009.lmdb.0123456789abcdef.partial").write_text("left by another kill")
    kept = {path: path.stat().st_ino for path in shards(folder)}
    prep("cache", lmdb=folder, **flags)
    assert len(shards(folder)) > len(kept)
    assert all(path.stat().st_ino == inode for path, inode in kept.items())
    assert not list(folder.glob("*.partial"))
    assert processes.feed(lmdb=folder).all(steps=20) == processes.feed(**flags).all(steps=20)


def overwrite(path, offset, content=b"damage"):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda files: files[1].write_bytes(files[1].read_bytes()[:20_000]), "cut off"),
        (lambda files: files[1].write_bytes(b""), "cut off"),
        (lambda files: overwrite(files[1], 100), "its checksum is wrong"),
        (lambda files: shutil.copy(files[0], files[1]), "stale"),
        (lambda files: files[1].unlink(), "is missing"),
    ],
)
def test_a_harmed_shard_is_refused_at_the_start_and_repaired(processes, data, expected, cache, harm, message):
    harm(shards(cache))
    log = prep("serve", lmdb=cache, bind="tcp://127.0.0.1:*", status=1).stderr
    assert "shard-00001.lmdb" in log and message in log
    assert "building 1 of" in prep("cache", lmdb=cache, **data).stderr
    assert processes.feed(lmdb=cache).all(steps=5) == expected[:14]


def test_no_damaged_byte_is_ever_served(processes, expected, cache):
    path, rng, refusals = shards(cache)[0], random.Random(0), 0
    whole = path.read_bytes()
    for page in range(0, len(whole), 4096):
        offset = min(page + rng.randrange(4096), len(whole) - 1)
        overwrite(path, offset, bytes([whole[offset] ^ 0x10]))
        feed = processes.feed(lmdb=cache)
        output = feed.communicate("start 0 0 0 5 5 2\nsteps 5\n")[0]
        packs = [json.loads(line) for line in output.splitlines() if line != "ok"]
        assert packs == expected[: len(packs) if feed.returncode else 14]
        assert feed.returncode == 0 or (feed.returncode == 1 and path.name in feed.log), feed.log
        refusals += feed.returncode
        path.write_bytes(whole)
    assert refusals > len(whole) / 4096 / 2  # the rest of the bytes are padding


def test_a_sound_host_takes_over_from_a_damaged_one(processes, expected, built, cache):
    damaged = processes.host(lmdb=cache)
    for path in shards(cache):
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as env, env.begin() as txn:
            values = [value for _, value in txn.cursor()]
        for value in values:
            overwrite(path, path.read_bytes().index(value) + len(value) - 6)
    feed = processes.feed(prep=[damaged.address, processes.host(lmdb=built).address])
    assert feed.all(steps=200) == expected
    assert "is damaged" in feed.log


def test_other_settings_versions_and_a_damaged_index_are_refused(processes, data, cache, tmp_path):
    assert "max_pixels is" in processes.feed(lmdb=cache, max_pixels=4000).finish(status=1)
    assert "model family" in processes.feed(lmdb=cache, model_name_or_path=tiny_model("qwen3-vl")).finish(
        status=1
    )
    assert "stale" in processes.feed(lmdb=cache, data_path=chat_data(tmp_path, 2)).finish(status=1)
    assert "holds another cache" in prep("cache", lmdb=cache, **data, max_pixels=4000, status=1).stderr
    overwrite(cache / "index", 200)
    assert "index is cut off or damaged" in processes.feed(lmdb=cache).finish(status=1)
    (cache / "cache.json").write_text('{"version": 2}')
    assert "has version 2" in processes.feed(lmdb=cache).finish(status=1)


def test_a_bad_record_is_cached_as_bad_until_it_is_repaired(processes, data, tmp_path):
    whole = corrupt_picture(tmp_path / "a.png")
    path = write_records(tmp_path / "a.jsonl", [chat("<image>?", "Yes.", images=["a.png"])])
    flags = {**data, "data_path": path, "lmdb": tmp_path / "cache"}
    assert "a.jsonl:1" in prep("cache", **flags, status=1).stderr
    assert samples_of(processes.feed(lmdb=flags["lmdb"]).all(steps=1))[0]["fault"]
    (tmp_path / "a.png").write_bytes(whole)
    assert "has been repaired" in prep("cache", **flags).stderr
    assert not samples_of(processes.feed(lmdb=flags["lmdb"]).all(steps=1))[0]["fault"]


def test_a_trainer_changes_only_that_part_of_a_caches_policy_which_it_names(tmp_path):
    corrupt_picture(tmp_path / "bad.png")
    records = [chat("Hi", "Ho"), *[chat("<image>", "No.", images=["bad.png"])] * 2]
    flags = {"model_name_or_path": tiny_model(), "lmdb": tmp_path / "cache"}
    prep("cache", **flags, data_path=write_records(tmp_path / "a.jsonl", records), on_bad_record="skip")
    assert "eval_loss" in train("eval", **flags, device="cpu", max_bad_records=2).stdout
    assert "more than 1 bad" in train("eval", **flags, device="cpu", max_bad_records=1, status=1).stderr


def test_an_augmentation_is_not_frozen(data, tmp_path):
    assert "would freeze one draw" in prep("cache", lmdb=tmp_path, random_flip=True, **data, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_small_disk_is_refused_before_the_work(data, tmp_path):
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=200k none "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    assert "is free; make room" in run(*mount, PREP, "cache", lmdb=tmp_path, **data, status=1).stderr


def test_version_1_is_still_read(processes):
    """Two records: a 56 x 56 picture whose pixels are all (10, 20, 30), and a chat without one."""
    samples = samples_of(processes.feed(lmdb=ROOT / "tests/fixtures/cache-1").all(steps=1))
    assert sorted((s["record"], s["pixels"], s["fault"]) for s in samples) == [
        (0, 56 * 56 * 60, 0),
        (1, 0, 0),
    ]
