"""Media that a host loses after indexing them. All runs here may skip bad records."""

import shutil

import pytest
from support.data import chat, clip, picture, write_records
from support.hosts import corrupt_picture, samples_of, wait_until
from support.media import needs_ffmpeg
from support.runs import Job, assert_identical, random_model

pytest_plugins = ["support.host_fixtures"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), decoder_layers=1, tower_layers=1)


def copy_of_data(folder, model, inside=""):
    """Twenty records with a picture each, between twenty without."""
    names = [picture(folder / inside / f"{i}.png", seed=i).relative_to(folder) for i in range(20)]
    pairs = [(chat("<image>?", "Yes.", images=[str(name)]), chat(f"{name}?", "No.")) for name in names]
    path = write_records(folder / "a.jsonl", [record for pair in pairs for record in pair])
    return dict(model_name_or_path=model, data_path=path, index_dir=folder / "index", on_bad_record="skip")


def faults(packs):
    return {sample["record"] for sample in samples_of(packs) if sample["fault"]}


def test_each_record_comes_from_a_host_that_can_read_it(processes, model, tmp_path):
    """A step is one pack of all records, so no host can give a sound pack."""
    copies = [copy_of_data(tmp_path / name, model) for name in "abc"]
    hosts = [processes.host(**flags) for flags in copies]
    route = dict(steps=4, batch=40, pack=40)
    expected = processes.feed(**copies[0]).all(**route)
    for name, lost in {"a": (1, 9), "b": (9, 17), "c": (1, 17)}.items():
        for number in lost:
            (tmp_path / name / f"{number}.png").unlink()
    corrupt_picture(tmp_path / "a/5.png")
    feed = processes.feed(prep=[host.address for host in hosts])
    assert feed.all(**route) == expected
    assert "No such file or directory; this record comes from tcp://" in feed.log

    (tmp_path / "b/1.png").unlink()
    assert faults(processes.feed(prep=[host.address for host in hosts]).all(**route)) == {2}
    feed = processes.feed(prep=[host.address for host in hosts], prep_silence=0.5)
    feed.answers()
    hosts[2].kill()
    assert faults(feed.all(**route)) == {2, 18}


def empty(folder):
    for file in folder.glob("*.png"):
        file.unlink()


@pytest.mark.parametrize(
    ("inside", "lose", "cause"),
    [
        ("pictures", shutil.rmtree, "this folder is gone or empty: "),
        ("pictures", empty, "this folder is gone or empty: "),
        ("", empty, "the records around it are lost too"),
    ],
)
def test_a_lost_folder_skips_nothing(processes, model, tmp_path, inside, lose, cause):
    sound, losing = (processes.host(**copy_of_data(tmp_path / name, model, inside)) for name in "ab")
    expected = processes.feed(prep=sound.address).all(steps=16)
    lose(tmp_path / "b" / inside)
    assert processes.feed(prep=[losing.address, sound.address]).all(steps=16) == expected
    log = processes.feed(prep=losing.address).start(8).tell("steps 8").finish(status=1)
    assert cause in log and ".png: cannot open: No such file" in log


@needs_ffmpeg
def test_a_lost_folder_of_clips(processes, model, tmp_path):
    (tmp_path / "clips").mkdir()
    clip(tmp_path / "clips/a.mp4")
    path = write_records(tmp_path / "a.jsonl", [chat("<video>?", "Grey.", video="clips/a.mp4")])
    host = processes.host(model_name_or_path=model, data_path=path, on_bad_record="skip")
    shutil.rmtree(tmp_path / "clips")
    assert "gone or empty" in processes.feed(prep=host.address).start(1).tell("steps 1").finish(status=1)


def test_a_run_saves_and_goes_on_only_when_the_folder_is_back(processes, model, tmp_path):
    flags = copy_of_data(tmp_path / "data", model, "pictures") | dict(
        max_steps=100, per_device_train_batch_size=1
    )
    job = Job(tmp_path / "out", **flags, prefetch_mib=1)
    (trainer,) = job.start(processes)
    wait_until(job.logged)
    (tmp_path / "data/pictures").rename(tmp_path / "away")
    assert "gone or empty" in trainer.finish(1) and job.checkpoints() == [job.logged()[-1]["step"]]
    assert "bring it back, or pass --allow_changes" in job.run(1).log
    without = dict(output_dir=shutil.copytree(job.folder, tmp_path / "without"), max_run_minutes=1e-9)
    assert "and now has 20" in job.run(75, allow_changes=True, **without).log
    (tmp_path / "away").rename(tmp_path / "data/pictures")
    assert_identical(job.run().weights(), Job(tmp_path / "undisturbed", **flags).run().weights())
    assert not (job.folder / "skipped.jsonl").exists()
