"""The feed and its child: what arrives, in which order, and what happens when either process ends."""

import os
import signal
import time

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support.data import chat, clip, picture, write_records
from support.hosts import corrupt_picture, is_running, rank_environment, samples_of, wait_until
from support.programs import prep

pytest_plugins = ["support.host_fixtures"]


def test_packs_hold_the_records(processes, data, tmp_path):
    packs = processes.feed(**data).all(steps=10)
    places = [(pack["epoch"], pack["first"], pack["pass"]) for pack in packs]
    passes = {0: 3, 5: 3, 10: 3, 15: 3, 20: 2}  # 23 records, 5 a step, 2 a pack
    assert places == [(epoch, first, i) for epoch in (0, 1) for first in passes for i in range(passes[first])]
    for epoch in (0, 1):
        assert sorted(s["record"] for s in samples_of(p for p in packs if p["epoch"] == epoch)) == [
            *range(23)
        ]

    prep("dump", output_dir=tmp_path, **data)
    for sample in samples_of(packs):
        dump = load_file(tmp_path / f"{sample['record']}.safetensors")
        assert sample["ids"] == dump["input_ids"].sum()
        assert sample["share"] == (dump["labels"] != -100).sum()


def test_pixels_arrive_unchanged(processes, data, tmp_path):
    image = picture(tmp_path / "a.png", (84, 56))
    path = write_records(tmp_path / "a.jsonl", [chat("<image><image>?", "Yes.", images=["a.png", "a.png"])])
    (sample,) = samples_of(processes.feed(**{**data, "data_path": path, "min_pixels": 3136}).all(steps=1))
    assert sample["pixels"] == 2 * np.asarray(Image.open(image)).sum()


def test_evaluation_in_the_middle_and_a_small_budget_change_nothing(processes, data):
    expected = processes.feed(**data).all(steps=6)
    feed = processes.feed(**data, prefetch_mib=1, threads=1)
    before = feed.start(6).steps(2)
    evaluated = feed.start(2, split=1).steps(2)
    assert len(samples_of(evaluated)) == 7
    assert before + feed.tell("close").steps(4) == expected
    feed.finish()


def test_a_restarted_trainer_decodes_no_earlier_record(processes, data, tmp_path):
    log = tmp_path / "decoded"
    host = processes.host(**data, decode_log=log)
    first = processes.feed(prep=host.address)
    whole = first.start(5).steps(5)
    first.kill()
    log.write_text("")
    assert processes.feed(prep=host.address).all(steps=2, first=15) == whole[9:]
    assert sorted(int(line.split()[2]) for line in log.read_text().splitlines()) == [*range(15, 23)]
    assert "slowest stage" in host.stop()


def test_the_budget_bounds_what_is_pulled_ahead(processes, data, tmp_path):
    picture(tmp_path / "a.jpg", (336, 336))  # a third of a MiB
    path = write_records(tmp_path / "a.jsonl", [chat("<image>?", "Yes.", images=["a.jpg"])] * 40)
    log = tmp_path / "decoded"
    feed = processes.feed(**{**data, "data_path": path}, max_pixels=336 * 336, prefetch_mib=1, decode_log=log)
    feed.start(40, batch=1).steps(1)
    wait_until(lambda: len(log.read_text().splitlines()) >= 4)
    time.sleep(0.3)
    assert len(log.read_text().splitlines()) == 4


def test_a_record_that_fails_when_decoded_keeps_its_place(processes, data, tmp_path):
    picture(tmp_path / "a.jpg", (112, 112))
    corrupt_picture(tmp_path / "bad.png")
    path = write_records(
        tmp_path / "a.jsonl", [chat("<image>?", "Yes.", images=[f]) for f in ("a.jpg", "bad.png")]
    )
    samples = samples_of(processes.feed(**{**data, "data_path": path}).all(steps=1))
    assert sorted((s["record"], s["fault"], s["share"] > 0) for s in samples) == [(0, 0, True), (1, 1, False)]


def test_the_child_outlives_signals_to_the_group_but_not_the_trainer(processes, data):
    feed = processes.feed(**data)
    feed.answers()
    (child,) = feed.children()
    os.killpg(feed.pid, signal.SIGTERM)
    for how in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        os.kill(child, how)
    assert len(samples_of(feed.start(5).steps(5))) == 23
    assert feed.children() == [child]
    feed.kill()
    wait_until(lambda: not is_running(child), seconds=3)


def test_a_killed_child_is_replaced(processes, data):
    expected = processes.feed(**data).all(steps=40)
    feed = processes.feed(**data)
    before = feed.start(40).steps(1)
    os.kill(*feed.children(), signal.SIGKILL)
    assert before + feed.steps(39) == expected
    assert "starting it again" in feed.finish()


def test_a_child_that_is_killed_before_it_serves_is_replaced(processes, data, tmp_path):
    os.mkfifo(tmp_path / "log")  # opening it holds the child up
    feed = processes.feed(**data, decode_log=tmp_path / "log")
    wait_until(feed.children)
    os.kill(*feed.children(), signal.SIGKILL)
    with open(os.open(tmp_path / "log", os.O_RDWR)):
        assert len(samples_of(feed.all(steps=5))) == 23
    assert "starting it again" in feed.log


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_childs_error_is_printed_once(processes, data, tmp_path, ranks):
    path = write_records(tmp_path / "bad.jsonl", [chat("<image>?", "Yes.", images=["absent.jpg"])])
    feeds = [
        processes.feed(env=rank_environment(r, ranks), **{**data, "data_path": path}, index_dir=tmp_path)
        for r in range(ranks)
    ]
    for feed in feeds:
        log = feed.finish(status=1)
        assert log.count("absent.jpg") == 1
        assert "bad.jsonl:1" in log


def test_ranks_on_a_node_share_one_child(processes, data):
    feeds = [processes.feed(env=rank_environment(rank, 3), **data) for rank in range(3)]
    packs = [feed.start(4, batch=2).steps(4) for feed in feeds]
    assert [len(feed.children()) for feed in feeds] == [1, 0, 0]
    assert sorted(sample["record"] for mine in packs for sample in samples_of(mine)) == [*range(23)]
    for feed in feeds:
        feed.stdin.close()
    for feed in feeds:
        feed.finish()


def test_a_senseless_address_is_refused(processes, data):
    feed = processes.feed(**data).start(1, batch=100_000).tell("steps 1")
    assert "over the limit" in feed.finish(status=2)


@pytest.mark.reference
def test_memory_levels_off(processes, data, tmp_path):
    """100,000 samples from ten records, one of them corrupt."""
    picture(tmp_path / "a.jpg")
    corrupt_picture(tmp_path / "bad.png")
    records = [chat("<image>?", "Yes.", images=[name]) for name in ["bad.png"] + ["a.jpg"] * 9]
    host = processes.host(
        **{**data, "data_path": write_records(tmp_path / "a.jsonl", records), "min_pixels": 3136}
    )
    feed = processes.feed(prep=host.address).start(10_000, batch=10, pack=10)
    feed.tell("time 1000 0").answers()
    early = [host.resident_bytes(), feed.resident_bytes()]
    feed.tell("time 9000 0").answers()
    growth = np.subtract([host.resident_bytes(), feed.resident_bytes()], early)
    assert growth.max() < 12 << 20  # what the feed may hold ahead is 6 MiB


@pytest.mark.reference
def test_memory_levels_off_with_clips(processes, data, tmp_path):
    """3,000 samples from ten clips, one of which fails when it is decoded."""
    whole = clip(tmp_path / "a.mp4", frames=4).read_bytes()
    end = whole.index(b"moov") - 4  # of the last frame
    (tmp_path / "bad.mp4").write_bytes(whole[: end - 12] + b"\xff" * 12 + whole[end:])
    records = [chat("<video>?", "Yes.", video=name) for name in ["bad.mp4"] + ["a.mp4"] * 9]
    path = write_records(tmp_path / "a.jsonl", records)
    host = processes.host(**{**data, "data_path": path, "video_min_pixels": 3136})
    feed = processes.feed(prep=host.address).start(300, batch=10, pack=10)
    assert sum(bool(sample.get("fault")) for sample in samples_of(feed.steps(1))) == 1
    feed.tell("time 49 0").answers()
    early = host.resident_bytes()
    feed.tell("time 250 0").answers()
    assert host.resident_bytes() - early < 12 << 20
