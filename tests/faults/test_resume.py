"""However a run ends, the same command ends where an unbroken run does."""

import contextlib
import functools
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.checkpoints import checkpoint
from support.data import chat, chat_data, write_records
from support.hosts import Process, Processes, is_running, wait_until
from support.launchers import LAUNCHERS
from support.programs import preloading, train
from support.runs import Job, assert_close, assert_identical, edit_weights, shared_data, tiny_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Four steps make an epoch.
PLAIN = {
    "max_steps": 10,
    "save_steps": 3,
    "warmup_steps": 2,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
}
AT_ONCE = 1e-9  # minutes: a run then stops after each step


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("unbroken"), **PLAIN).run()


def cut_back(finished, folder, step):
    """A copy of the run as it was when it had saved `step`."""
    for saved in finished.checkpoints():
        if saved <= step:
            shutil.copytree(finished.folder / f"checkpoint-{saved}", folder / f"checkpoint-{saved}")
    return Job(folder, **{**finished.flags, "output_dir": folder})


def assert_same_end(job, expected):
    assert_identical(job.weights(), expected.weights())
    assert job.history() == expected.history()
    assert job.logged() == job.state()["log_history"]
    assert not list(job.folder.rglob("*.partial"))


@pytest.mark.parametrize(
    "flags",
    [
        {"logging_steps": 2},
        {"state_precision": "bf16", "pack_tokens": 150, "offload_optimizer": True},
        {"lora_enable": True, "lora_dropout": 0.3, "group_by_length": True},
    ],
    ids=["plain", "bf16", "dropout"],
)
def test_stopping_across_an_epochs_end_changes_nothing(tmp_path, flags):
    expected = Job(tmp_path / "unbroken", **{**PLAIN, "max_steps": 6, **flags}).run()
    job = cut_back(expected, tmp_path / "broken", 3)
    for step in (4, 5):
        assert f"step {step} is saved" in job.run(75, max_run_minutes=AT_ONCE).log
    assert_same_end(job.run(), expected)


def test_float32_masters_and_a_heads_dropout_survive(tmp_path):
    """The saved model has 16 bits, in which steps this small would be lost."""
    flags = {
        "task": "classify",
        "data_path": shared_data("classify"),
        "mlp_head_dim": 11,
        "mlp_head_dropout": 0.3,
    }
    flags |= {"model_name_or_path": checkpoint("qwen2.5-vl", dtype="float16"), "learning_rate": 1e-5}
    expected = Job(tmp_path / "unbroken", **{**PLAIN, "max_steps": 6, **flags}).run()
    assert {tensor.dtype.name for tensor in expected.weights("checkpoint-3").values()} == {"float16"}
    assert_same_end(cut_back(expected, tmp_path / "broken", 3).run(), expected)


def test_kill_in_a_save_while_the_host_stays(tmp_path, unbroken):
    decoded = tmp_path / "decoded"
    with Processes() as processes:
        host = processes.host(model_name_or_path=tiny_model(), data_path=shared_data(), decode_log=decoded)
        job = Job(tmp_path / "out", **PLAIN, data_path=None, prep=host.address)
        slow = preloading("mock_node", tmp_path) | {
            "MOCK_SLOW_PATH": "/checkpoint-6.",
            "MOCK_WRITE_MS": "60000",
        }
        (trainer,) = job.start(processes, env=lambda rank: slow)
        while not list(job.folder.glob("checkpoint-6.*.partial")):
            assert trainer.poll() is None, trainer.log
        trainer.kill()
        trainer.wait()
        saved = job.checkpoints()[-1]
        time.sleep(0.2)  # for the host to finish what the dead trainer had asked for
        before = len(decoded.read_text().splitlines())
        assert f"checkpoint-{saved}: step {saved}" in job.run().log
    places = [tuple(map(int, line.split()[1:3])) for line in decoded.read_text().splitlines()[before:]]
    assert min(places) == (saved // 4, saved % 4 * 4)
    assert_same_end(job, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_signal_to_the_whole_group_saves(tmp_path, number):
    job = Job(tmp_path, max_steps=10**6, save_strategy="no", per_device_train_batch_size=2)
    with Processes() as processes:
        ranks = job.start(processes, 2, zero_stage=2)
        wait_until(job.logged)
        os.killpg(ranks[0 if number == signal.SIGTERM else 1].pid, number)
        log = "".join(rank.finish(75) for rank in ranks)
    assert job.checkpoints() == [job.logged()[-1]["step"]]
    assert log.count("Stopped by a signal") == 1


def test_seeded_kills_of_any_process(tmp_path):
    """VLTUNE_KILLS=50 runs the long form."""
    flags = {
        **PLAIN,
        "per_device_train_batch_size": 2,
        "save_steps": 1,
        "save_total_limit": 2,
    }
    unbroken = functools.cache(
        lambda stage: timed_run(Job(tmp_path / f"at-{stage}", **flags, zero_stage=stage))
    )
    rng, kills, runs = random.Random(6), int(os.environ.get("VLTUNE_KILLS", 4)), 0
    while kills > 0:
        stage, runs = 3 - runs % 4, runs + 1
        expected, duration = unbroken(stage)
        job, finished = Job(tmp_path / str(runs), **flags, zero_stage=stage), False
        while kills > 0 and not finished:
            killed, finished = kill_one(job, rng, duration)
            kills -= killed
        assert_same_end(job.run_ranks(2), expected)
        assert job.checkpoints()[-2:] == [9, 10]


def timed_run(job):
    started = time.monotonic()
    return job.run_ranks(2), time.monotonic() - started


def kill_one(job, rng, duration):
    """Returns whether a process was left to kill, and whether the run reached its end all the same."""
    with Processes() as processes:
        ranks = job.start(processes, 2, ddp_timeout=2)
        moment, choice = rng.uniform(0, duration), rng.randrange(6)
        time.sleep(moment)
        pids = [rank.pid for rank in ranks if rank.poll() is None] + ranks[0].children()
        if pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[choice % len(pids)], signal.SIGKILL)
        statuses = [rank.wait(timeout=60) for rank in ranks]
        assert set(statuses) <= {0, 1, -signal.SIGKILL}, [rank.log for rank in ranks]
        wait_until(lambda: not any(rank.session() for rank in ranks))
    return bool(pids), 0 in statuses


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_end_with_a_killed_launcher(tmp_path, launcher):
    job = Job(tmp_path, max_steps=10**6, save_steps=2, save_total_limit=2, per_device_train_batch_size=2)
    with Processes() as processes:
        parent = processes.add(Process([*launcher(), *job.line()]))
        wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and len(job.logged()) > 6, seconds=60)
        family = parent.descendants()
        assert len(family) >= 3  # the ranks, and their prep child
        parent.kill()
        try:
            wait_until(lambda: not any(map(is_running, family)), seconds=10)
        finally:
            for pid in filter(is_running, family):
                os.kill(pid, signal.SIGKILL)
    assert "Resuming from" in job.run_ranks(2, 75, max_run_minutes=1e-9).log


def test_changed_settings_are_refused_with_both_values(tmp_path, unbroken):
    job = cut_back(unbroken, tmp_path / "out", 6)
    log = job.run(1, learning_rate=0.002, per_device_train_batch_size=5, max_pixels=9000).log
    for difference in (
        "learning_rate is 0.001 there but 0.002 now",
        "batch is 4 there but 5 now",
        "max_pixels",
    ):
        assert difference in log
    assert "data_path" in job.run(1, data_path=chat_data(tmp_path, 13, seed=1)).log
    other = shutil.copytree(tiny_model(), tmp_path / "model")
    job.run(75, model_name_or_path=other, max_run_minutes=AT_ONCE, logging_steps=5, save_steps=100)
    edit_weights(other, lambda tensors: tensors[min(tensors)].fill(0.5))
    assert "base model's weights" in job.run(1, model_name_or_path=other).log
    assert "this run trains 0" in job.run(1, freeze_llm=True, allow_changes=True).log
    job.run(learning_rate=0.002, allow_changes=True)
    assert job.column("learning_rate")[-1] == pytest.approx(2 * unbroken.column("learning_rate")[-1])


def test_finished_run_says_so_and_can_be_extended(tmp_path, unbroken):
    job = Job(shutil.copytree(unbroken.folder, tmp_path / "out"), **PLAIN)
    assert "already finished" in job.run().log
    assert "max_steps is 10 there but 12 now" in job.run(1, max_steps=12).log
    assert job.run(max_steps=12, allow_changes=True).column("step") == list(range(1, 13))


def test_damaged_checkpoints_are_passed_over_and_kept(tmp_path, unbroken):
    job = cut_back(unbroken, tmp_path, 9)
    os.truncate(tmp_path / "checkpoint-9/state/shard-00000.safetensors", 100_000)
    (tmp_path / "checkpoint-6/trainer_state.json").write_text('{"glob')
    log = job.run().log
    assert "checkpoint-9 is not whole" in log and "checkpoint-6 is not whole" in log
    assert (tmp_path / "checkpoint-9.old1").exists()
    assert_same_end(job, unbroken)


def test_foreign_and_later_checkpoints_are_refused(tmp_path, unbroken):
    job = cut_back(unbroken, tmp_path, 3)
    file, state = tmp_path / "checkpoint-3/trainer_state.json", job.state("checkpoint-3")
    file.write_text(json.dumps({**state, "vltune": {**state["vltune"], "version": 3}}))
    assert "format version 3" in job.run(1).log
    file.write_text(json.dumps({"global_step": 3}))
    assert "another trainer wrote this" in job.run(1).log


def test_named_checkpoint_starts_a_new_folder(tmp_path, unbroken):
    job = Job(tmp_path, **PLAIN, resume_from_checkpoint=unbroken.folder / "checkpoint-6")
    assert "checkpoint-7: step 7" in job.run(75, max_run_minutes=AT_ONCE).run().log
    assert_same_end(job, unbroken)


def test_folder_in_use_is_refused(tmp_path):
    job = Job(tmp_path, max_steps=10**6, save_strategy="no")
    with Processes() as processes:
        (first,) = job.start(processes)
        wait_until(job.logged)
        first.send_signal(signal.SIGSTOP)
        assert "in use by another run" in job.run(1).log


def test_failed_write_leaves_the_last_checkpoint_whole(tmp_path, unbroken):
    job = cut_back(unbroken, tmp_path, 3)
    with Processes() as processes:
        limited = processes.add(Process(["prlimit", "--fsize=500000", *job.line(save_total_limit=1)]))
        assert "the earlier checkpoints are whole" in limited.finish(1)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-3"]
    assert_same_end(job.run(), unbroken)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_still_resumes(tmp_path, version):
    """The fixture holds step 2 of this run. Two ranks wrote it."""
    model = tmp_path / "model"
    train("init", device=None, preset="qwen2-vl-tiny", decoder_layers=1, tower_layers=1, output_dir=model)
    data = write_records(tmp_path / "one.jsonl", [chat("One?", "Two.")])
    flags = {"lora_enable": True, "lora_rank": 1, "lora_target_modules": "k_proj", "max_steps": 4}
    flags.update(model_name_or_path=model, data_path=data, learning_rate=0.01, save_steps=2)
    expected = Job(tmp_path / "unbroken", **flags).run()
    job = Job(
        tmp_path / "resumed",
        **flags,
        resume_from_checkpoint=FIXTURES / f"checkpoint-{version}",
        allow_changes=True,
    ).run()
    assert "step 2" in job.log
    assert job.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    assert_close(job.weights(), expected.weights(), 1e-5)
