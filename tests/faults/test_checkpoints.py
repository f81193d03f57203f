"""Accidents to a run's files, the base model's among them, cost no step and change no weight."""

import json
import os
import shutil
import signal

import pytest
from support.hosts import Process, Processes, wait_until
from support.runs import Job, assert_identical, edit_weights, random_model, read_weights

STATE = "state/shard-00000.safetensors"
SMALL = {"decoder_layers": 1, "tower_layers": 1}
FLAGS = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "freeze_vision_tower": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("base"), **SMALL)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, base):
    return Job(tmp_path_factory.mktemp("unbroken"), model_name_or_path=base, **FLAGS).run()


def copy_of(job, folder, *steps):
    """The whole run, or only those checkpoints."""
    for name in [f"checkpoint-{step}" for step in steps] or ["."]:
        shutil.copytree(job.folder / name, folder / name, dirs_exist_ok=True)
    return Job(folder, **{**job.flags, "output_dir": folder})


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        file.write(data)


def flip_bit(path, offset=-5):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def model_files(folder):
    others = {"trainer_state.json", "metrics.jsonl", ".lock"}
    return {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if path.is_file() and path.name not in others
    }


def differing(folder, expected):
    ours, theirs = model_files(folder), model_files(expected)
    assert "tokenizer.json" in theirs
    return sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))


def edit_place(folder):
    state = json.loads((folder / "trainer_state.json").read_text())
    state["vltune"]["samples"] += 1
    (folder / "trainer_state.json").write_text(json.dumps(state))


DAMAGES = {
    "one bit": lambda folder: flip_bit(folder / STATE),
    "zeros": lambda folder: overwrite(folder / STATE, -200_000, bytes(100_000)),
    "an earlier state": lambda folder: shutil.copy(folder / "../checkpoint-2" / STATE, folder / STATE),
    "an earlier checkpoint": lambda folder: shutil.copytree(
        folder / "../checkpoint-2", folder, dirs_exist_ok=True
    ),
    "the place": edit_place,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_checkpoint_with_other_contents_is_passed_over(tmp_path, unbroken, damage):
    job = copy_of(unbroken, tmp_path, 2, 4)
    DAMAGES[damage](tmp_path / "checkpoint-4")
    log = job.run().log
    assert "checkpoint-4 is not whole" in log and "checkpoint-2: step 2" in log
    assert differing(tmp_path, unbroken.folder) == []


def test_a_named_checkpoint_that_is_damaged_is_refused(tmp_path, unbroken):
    copy_of(unbroken, tmp_path / "old", 4)
    flip_bit(tmp_path / "old/checkpoint-4" / STATE)
    job = Job(tmp_path / "new", **{**unbroken.flags, "output_dir": tmp_path / "new"})
    assert "checksum is wrong" in job.run(1, resume_from_checkpoint=tmp_path / "old/checkpoint-4").log


def test_a_damaged_model_beside_a_whole_state_costs_no_step(tmp_path, unbroken):
    job = copy_of(unbroken, tmp_path, 4)
    flip_bit(tmp_path / "checkpoint-4/model.safetensors")
    log = job.run().log
    assert "but the state that a resume needs is" in log and "checkpoint-4: step 4" in log
    assert differing(tmp_path, unbroken.folder) == []


def test_ranks_agree_on_damage_that_one_finds(tmp_path, base):
    expected = Job(tmp_path / "unbroken", model_name_or_path=base, **FLAGS, zero_stage=3).run_ranks(2)
    job = copy_of(expected, tmp_path / "out", 2, 4)
    flip_bit(job.folder / "checkpoint-4/state/shard-00001.safetensors")
    assert job.run_ranks(2).log.count("checkpoint-4 is not whole") == 1
    assert_identical(job.weights(), expected.weights())


@pytest.mark.parametrize(
    "accident",
    [
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: flip_bit(folder / "model.safetensors"),
        lambda folder: os.truncate(folder / "tokenizer.json", 100),
    ],
    ids=["removed", "one bit", "tokenizer cut off"],
)
def test_a_finished_run_writes_its_model_again(tmp_path, unbroken, accident):
    job = copy_of(unbroken, tmp_path)
    accident(tmp_path)
    log = job.run().log
    assert "will be written again" in log and "step 6/" not in log
    assert differing(tmp_path, unbroken.folder) == []
    assert "already finished" in job.run().log


def rewrite(model, keep_times=False):
    """In place, as cp does."""
    weights = model / "model.safetensors"
    before = weights.stat()
    overwrite(weights, -before.st_size // 2, bytes(before.st_size // 2))
    overwrite(weights, 20_000, bytes(before.st_size // 2))
    if keep_times:
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    for path in model.glob("*.json"):
        path.write_text("{}")


ACCIDENTS = {
    "removed": shutil.rmtree,
    "rewritten": rewrite,
    "rewritten with its old times": lambda model: rewrite(model, keep_times=True),
    "cut off": lambda model: os.truncate(model / "model.safetensors", 100),
}


def run_through(accident, job, model, ranks=1):
    """The accident falls soon after the weights are loaded."""
    with Processes() as processes:
        trainers = job.start(processes, ranks)
        wait_until(lambda: (job.folder / "metrics.jsonl").exists())
        trainers[0].send_signal(signal.SIGSTOP)
        assert not (job.folder / "config.json").exists()
        accident(model)
        trainers[0].send_signal(signal.SIGCONT)
        return "".join(trainer.finish() for trainer in trainers)


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_what_becomes_of_the_base_does_not_reach_the_output(tmp_path, base, unbroken, accident):
    model = shutil.copytree(base, tmp_path / "model")
    job = Job(tmp_path / "out", model_name_or_path=model, **FLAGS)
    log = run_through(ACCIDENTS[accident], job, model)
    assert ("changed during the run" in log) == (accident != "removed")
    assert differing(job.folder, unbroken.folder) == []
    assert differing(job.folder / "checkpoint-6", unbroken.folder / "checkpoint-6") == []
    assert not list(job.folder.glob("*.partial"))


def test_sharded_ranks_put_the_frozen_weights_together(tmp_path, base):
    model = shutil.copytree(base, tmp_path / "model")
    job = Job(tmp_path / "out", model_name_or_path=model, **FLAGS, zero_stage=3, freeze_merger=True)
    run_through(rewrite, job, model, ranks=2)
    tower = {name: tensor for name, tensor in read_weights(base).items() if name.startswith("visual.")}
    assert tower
    assert_identical({name: job.weights()[name] for name in tower}, tower)


def test_a_resume_names_the_part_whose_base_weights_changed(tmp_path, base, unbroken):
    def change_last_value(tensors):
        tensors["visual.blocks.0.attn.qkv.weight"][-1, -1] += 1

    model = shutil.copytree(base, tmp_path / "model")
    edit_weights(model, change_last_value)
    log = copy_of(unbroken, tmp_path / "out", 4).run(1, model_name_or_path=model).log
    assert "base model's weights in the tower" in log and "weights in the decoder" not in log


def test_a_run_under_nohup_outlasts_the_hangup(tmp_path, base):
    job = Job(tmp_path, model_name_or_path=base, **{**FLAGS, "max_steps": 12})
    with Processes() as processes:
        trainer = processes.add(Process(["nohup", *job.line()]))
        wait_until(job.logged)
        trainer.send_signal(signal.SIGHUP)
        trainer.finish(0)


def test_a_checkpoint_carries_the_wandb_run(tmp_path, unbroken):
    first = copy_of(unbroken, tmp_path / "first", 2)
    (first.folder / "wandb_run_id").write_text("abc123")
    second = copy_of(first.run(), tmp_path / "second", 4).run()
    assert (second.folder / "wandb_run_id").read_text() == "abc123"
