"""--upload_to, against a real S3 server on loopback and against a folder, and --report_to wandb, offline."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.data import chat_data
from support.launchers import mpirun
from support.programs import TRAIN, run, train
from support.s3 import SECRET

pytest_plugins = ["support.s3"]

STATE = "state/shard-00000.safetensors"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    train("init", preset="qwen2-vl-tiny", output_dir=folder / "model")
    flags = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    return {"model_name_or_path": folder / "model", "data_path": chat_data(folder), **flags}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.reference
def test_another_machine_resumes_from_s3(job, s3, tmp_path):
    train(**job, output_dir=tmp_path / "unbroken")
    remote = {"upload_to": "s3://runs/a run", "env": s3}
    first = train(**job, **remote, output_dir=tmp_path / "first", max_run_minutes=1e-9, status=75)
    (saved,) = checkpoints(tmp_path / "first")
    second = train(**job, **remote, output_dir=tmp_path / "second")
    assert f"Downloading s3://runs/a run/{saved}" in second.stderr
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ["unbroken", "second"]]
    assert weights[0] == weights[1]
    assert SECRET not in first.stderr + second.stderr + (tmp_path / "second/trainer_state.json").read_text()


@pytest.mark.reference
def test_a_wrong_key_shows_before_step_1(job, s3, tmp_path):
    env = {**s3, "AWS_SECRET_ACCESS_KEY": "wrong"}
    log = train(**job, upload_to="s3://runs/b", output_dir=tmp_path / "out", env=env, status=1).stderr
    assert "--upload_to: cannot list s3://runs/b" in log and "step 1" not in log


def link_down(tmp_path):
    """An environment in which rclone lists, but copies nothing."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/rclone").write_text(
        f'#!/bin/sh\ncase "$*" in *" lsf "*) exec {shutil.which("rclone")} "$@";; esac\n'
        "echo link is down >&2; exit 1\n"
    )
    (tmp_path / "bin/rclone").chmod(0o755)
    return {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}


def test_a_failed_upload_loses_nothing_and_is_made_up_for(job, tmp_path):
    remote = tmp_path / "$(touch x); far"
    job = {**job, "output_dir": tmp_path / "out", "upload_to": remote, "save_total_limit": 1}
    log = train(**job, env=link_down(tmp_path), status=1).stderr
    assert "link is down" in log and "the same command uploads what is missing" in log
    everything = ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    assert checkpoints(tmp_path / "out") == everything

    train(**job)
    assert checkpoints(remote) == everything
    for name in ["model.safetensors", "trainer_state.json", "checkpoint-6/trainer_state.json"]:
        assert (remote / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_an_upload_that_fails_once_is_tried_again(job, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/rclone").write_text(
        f'#!/bin/sh\ncase "$*" in *" lsf "*) ;; *) mkdir "$0.failed" 2>/dev/null && exit 1;; esac\n'
        f'exec {shutil.which("rclone")} "$@"\n'
    )
    (tmp_path / "bin/rclone").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    train(**{**job, "max_steps": 2}, output_dir=tmp_path / "out", upload_to=tmp_path / "far", env=env)
    assert (tmp_path / "bin/rclone.failed").exists()
    for name in ["model.safetensors", "checkpoint-2/model.safetensors"]:
        assert (tmp_path / "far" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()


def test_only_uploaded_checkpoints_are_deleted_and_half_uploaded_ones_do_not_count(job, tmp_path):
    train(**job, output_dir=tmp_path / "first", upload_to=tmp_path / "far", save_total_limit=1)
    assert checkpoints(tmp_path / "first") == ["checkpoint-6"]
    assert len(checkpoints(tmp_path / "far")) == 3
    (tmp_path / "far/checkpoint-6/trainer_state.json").unlink()
    assert (
        "far/checkpoint-4" in train(**job, output_dir=tmp_path / "second", upload_to=tmp_path / "far").stderr
    )
    assert (tmp_path / "far/checkpoint-6/trainer_state.json").exists()


def damage(state):
    whole = state.read_bytes()
    state.write_bytes(whole[:-100] + b"?" * 100)
    return whole


def test_a_damaged_copy_is_passed_over_and_replaced(job, tmp_path):
    train(**job, output_dir=tmp_path / "first", upload_to=tmp_path / "far")
    state = tmp_path / "far/checkpoint-6" / STATE
    whole = damage(state)
    log = train(**job, output_dir=tmp_path / "second", upload_to=tmp_path / "far").stderr
    assert "far/checkpoint-6 is not whole" in log and "checkpoint-4: step 4" in log
    assert state.read_bytes() == whole


def test_a_damaged_copy_of_the_best_is_passed_over_too(job, tmp_path):
    job = {**job, "max_steps": 2, "save_steps": 1, "upload_to": tmp_path / "far"}
    job |= {"eval_path": job["data_path"], "eval_steps": 1, "greater_is_better": True}
    train(**job, output_dir=tmp_path / "first")
    assert json.loads((tmp_path / "first/trainer_state.json").read_text())["best_global_step"] == 1
    damage(tmp_path / "far/checkpoint-1" / STATE)
    log = train(**job, output_dir=tmp_path / "second").stderr
    assert "far/checkpoint-1 is not whole" in log and "checkpoint-2: step 2" in log


@pytest.mark.parametrize("by", ["the same run", "the next run"])
def test_a_step_that_is_saved_again_is_uploaded_again(by, job, tmp_path):
    job = {**job, "max_steps": 4, "output_dir": tmp_path / "out", "upload_to": tmp_path / "far"}
    train(**job)
    earlier = damage(tmp_path / "out/checkpoint-4" / STATE)
    job |= {"learning_rate": 0.01, "allow_changes": True}
    if by == "the next run":
        train(**job, env=link_down(tmp_path), status=1)
    train(**job)
    assert (tmp_path / "out/checkpoint-4" / STATE).read_bytes() != earlier
    for name in [f"checkpoint-4/{STATE}", "checkpoint-4/trainer_state.json"]:
        assert (tmp_path / "far" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert "Uploaded" not in train(**job).stderr


def offline_wandb(home):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(home), "PATH": path}


def wandb_losses(path):
    """The file is a LevelDB log after a header: a checksum, a length and a kind before each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, sent = path.read_bytes(), 7, []
    while at < len(content):
        size = int.from_bytes(content[at + 4 : at + 6], "little")
        history = Record.FromString(content[at + 7 : at + 7 + size]).history
        sent += [
            float(item.value_json) for item in history.item if "train/loss" in (item.key, *item.nested_key)
        ]
        at += 7 + size
    return sent


def logged_losses(folder):
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [entry["loss"] for entry in logged if "loss" in entry]


@pytest.mark.reference
def test_wandb_gets_every_logged_loss(job, tmp_path):
    out = tmp_path / "out"
    train(**job, output_dir=out, report_to="wandb", run_name="a name", env=offline_wandb(tmp_path))
    (path,) = out.glob("wandb/offline-run-*/*.wandb")
    assert wandb_losses(path) == logged_losses(out) and len(logged_losses(out)) == 6


@pytest.mark.reference
def test_wandb_has_the_last_loss_of_a_stop_before_any_rank_exits(job, tmp_path):
    out = tmp_path / "out"
    copy = f'"$@"; cat {out}/wandb/offline-run-*/*.wandb > {tmp_path}/seen-$OMPI_COMM_WORLD_RANK; true'
    flags = dict(output_dir=out, report_to="wandb", max_run_minutes=1e-9, device="cpu")
    run(*mpirun(), "sh", "-c", copy, "sh", TRAIN, **job, **flags, env=offline_wandb(tmp_path))
    assert [wandb_losses(tmp_path / f"seen-{rank}") for rank in (0, 1)] == [logged_losses(out)] * 2
    assert len(logged_losses(out)) == 1
