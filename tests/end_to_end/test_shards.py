"""Training from Parquet and tar: on hosts, from the cache, resumed, and from the hub and S3."""

import json
import shutil

import pytest
from support.data import write_records
from support.hosts import Processes
from support.hub import Hub
from support.inspecting import assert_all_equal, dumped, index_of, on, refusal, tiny_model
from support.programs import run, train
from support.shards import members_of, questions, write_parquet, write_tar

pytest_plugins = ["support.s3"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, *questions(folder, 24)


def weights(folder, *, status=0, **flags):
    flags = dict(per_device_train_batch_size=4, max_steps=7, save_steps=3, learning_rate=1e-3, **flags)
    train(model_name_or_path=tiny_model(), output_dir=folder, status=status, **flags)
    return status or (folder / "model.safetensors").read_bytes()


def test_every_way_to_serve_blocks_gives_the_same_weights(plain, tmp_path):
    folder, records, _ = plain
    write_parquet(tmp_path / "set/a.parquet", records[:18], folder, row_group_size=2)
    write_tar(tmp_path / "set/b.tar", members_of(records[18:], folder))
    data = dict(data_path=tmp_path / "set", shuffle_window_mib=0.06, val_size=2)
    note, held_out = (summary := index_of(tmp_path / "set", **data)["summary"])["warnings"] + summary.get(
        "notes", []
    )
    assert "of the 9 row groups at a time" in note
    assert held_out.startswith("--val_size makes each evaluation decode ")

    log = tmp_path / "decoded"
    alone = weights(tmp_path / "alone", **data, decode_log=log)
    epoch = sorted(
        tuple(map(int, line.split()[2:]))
        for line in log.read_text().splitlines()
        if line.startswith("train 0 ")
    )
    groups = [record // 2 for _, record in epoch if record < 18]
    assert len({record for _, record in epoch}) == 22 and groups != sorted(groups)
    assert max(len(groups) - groups[::-1].index(group) - groups.index(group) for group in groups) <= 8

    (tmp_path / "resumed").mkdir()
    shutil.copytree(tmp_path / "alone/checkpoint-3", tmp_path / "resumed/checkpoint-3")
    assert weights(tmp_path / "resumed", **data) == alone
    elsewhere = shutil.copytree(tmp_path / "set", tmp_path / "far/set")
    with Processes() as processes:
        hosts = [
            processes.host(
                **{**data, "data_path": path},
                model_name_or_path=tiny_model(),
                index_dir=path.parent / "index",
            )
            for path in (tmp_path / "set", elsewhere)
        ]
        addresses = ",".join(host.address for host in hosts)
        assert weights(tmp_path / "hosts", prep=addresses, data_path="only/there/set/") == alone
        weights(tmp_path / "other", prep=addresses, data_path="only/there/other", status=1)
    on("cache", tmp_path / "set", **data, lmdb=tmp_path / "cache")
    assert weights(tmp_path / "cached", lmdb=tmp_path / "cache", data_path=tmp_path / "set") == alone


def test_data_that_fits_in_memory_is_shuffled_and_split_as_json_is(plain, tmp_path):
    folder, records, _ = plain
    records = records[:8] + [{**record, "question": "Again?"} for record in records[:8]]
    paths = [
        write_records(folder / "twice.jsonl", records),
        write_parquet(tmp_path / "a.parquet", records, folder, row_group_size=3),
        write_tar(tmp_path / "a.tar", members_of(records, folder)),
    ]
    indexes = [index_of(path, val_size=4) for path in paths]
    assert len({json.dumps([index["train"], index["summary"]["plan_hash_low"]]) for index in indexes}) == 1
    assert len({record % 8 for record in indexes[0]["eval"]}) == 2


@pytest.fixture
def hub(plain, tmp_path):
    folder, records, _ = plain
    files = {"README.md": b"# A set", ".gitattributes": b"", "dataset_infos.json": b"{}"}
    for name, part in [
        ("a/train-0", records[:2]),
        ("a/train-1", records[2:3]),
        ("a/test-0", records[3:4]),
        ("b/train-0", records[4:6]),
    ]:
        files[f"{name}.parquet"] = write_parquet(tmp_path / "made", part, folder).read_bytes()
    mock = Hub(files, tmp_path / "home")
    yield mock
    mock.close()


def test_hub_data_sets(plain, hub):
    folder, records, reference = plain
    expected, env = dumped(reference, max_samples=6), hub.environment()

    def assert_gives(address, numbers):
        samples = dumped(f"hf://datasets/some/thing{address}", env=env)
        assert len(samples) == len(numbers)
        for place, number in enumerate(numbers):
            assert_all_equal([samples[place], expected[number]])

    assert_gives("/a", [0, 1, 2])
    assert {asked.path for asked in hub.requests if asked.path.startswith("/large/")} == {
        f"/large/a/train-{n}.parquet" for n in (0, 1)
    }
    assert sum("cursor=" in asked.path for asked in hub.requests) >= 2, "the listing has several pages"
    assert_gives("", [0, 1, 2, 4, 5])
    assert_gives("@main/**/test-*", [3])
    assert_gives("/a/train-{0..1}.parquet", [0, 1, 2])
    hub.requests.clear()
    assert_gives("/b/train-0.parquet", [4, 5])
    assert not hub.requests, "what the cache holds needs no network"
    assert "some/thing/c: no data file matches" in refusal("hf://datasets/some/thing/c", env=env)
    assert "hf://datasets/some/thing@v9: " in refusal("hf://datasets/some/thing@v9", env=env)
    assert "expected hf://datasets/OWNER/NAME" in refusal("hf://some/thing", 2, env=env)
    assert "a data set on the hub is hf://datasets/some/thing" in refusal("some/thing", env=env)

    hub.files.clear()
    hub.files["train/metadata.jsonl"] = json.dumps(
        {"file_name": "p/0.jpg", **records[0], "image": None}
    ).encode()
    hub.files["train/p/0.jpg"] = (folder / "0.jpg").read_bytes()
    shutil.rmtree(hub.home)
    assert_gives("", [0])


@pytest.mark.reference
def test_shards_in_s3(plain, s3, tmp_path):
    folder, records, reference = plain
    write_parquet(tmp_path / "set/train-0.parquet", records[:2], folder)
    write_tar(tmp_path / "set/train-1.tar", members_of(records[2:4], folder))
    write_tar(tmp_path / "set/test.tar", members_of(records[4:5], folder))
    bucket = f":s3,env_auth,no_check_bucket,provider=Other,endpoint='{s3['AWS_ENDPOINT_URL_S3']}':runs"
    run("rclone", "copy", tmp_path / "set", f"{bucket}/set", env=s3)
    expected = dumped(reference, max_samples=4)
    for address in ("s3://runs/set", "s3://runs/set/train-*"):
        samples = dumped(address, env=s3)
        assert len(samples) == 4
        for number, sample in samples.items():
            assert_all_equal([sample, expected[number]])
