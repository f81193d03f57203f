"""Bad flags, bad files and bad numbers: one clear error, and no work lost."""

import json
import os
import shutil

import numpy as np
import pytest
from support.data import chat, chat_data, write_records
from support.hosts import Processes, wait_until
from support.runs import Job, assert_close, assert_identical, edit_weights, shared_data, tiny_model


def refusal(folder, status, **flags):
    log = Job(folder / "out", **flags).run(status).log
    assert log.count("error:") == 1, log
    assert not (folder / "out").exists()
    return log.partition("error:")[2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"fp16": True}, "--fp16"),
        ({"optim": "adafactor"}, "--optim"),
        ({"neftune_noise_alpha": 5}, "NEFTune"),
        ({"load_best_model_at_end": True}, "needs evaluation data"),
        ({"val_size": 0.3, "metric_for_best_model": "f1"}, "this task has no eval_f1; it has eval_loss"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "either min_lr or min_lr_rate"),
        ({"lr_scheduler_kwargs": '{"power": 2}'}, "takes no power"),
        ({"pack_tokens": 8}, "the largest sample has"),
        ({"world_size": 2}, "is for --dry_run"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 14}, "leaves nothing of the 13"),
        ({"recomputation": 1, "gradient_checkpointing": False}, "contradicts"),
    ],
)
def test_flags_that_cannot_be_honoured(tmp_path, flags, expected):
    assert expected in refusal(tmp_path, 2, **flags)


def widen(tensors):
    name = next(name for name in tensors if name.endswith("layers.1.mlp.up_proj.weight"))
    tensors[name] = np.zeros((108, 72), np.float32)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda model: (model / "model.safetensors").unlink(), ["safetensors"]),
        (lambda model: os.truncate(model / "model.safetensors", 200_000), ["model.safetensors"]),
        (lambda model: (model / "config.json").write_text('{"model_type": '), ["config.json", "JSON"]),
        (
            lambda model: (model / "config.json").write_text('{"model_type": "llava"}'),
            ["config.json", "llava"],
        ),
        (lambda model: edit_weights(model, widen), ["layers.1.mlp.up_proj.weight", "[108, 72]", "[107, 72]"]),
    ],
    ids=["missing", "cut off", "malformed", "unknown type", "wrong shape"],
)
def test_damaged_model(tmp_path, damage, expected):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    damage(model)
    message = refusal(tmp_path, 1, model_name_or_path=model)
    assert [part for part in expected if part not in message] == []


def test_damaged_data(tmp_path):
    assert "absent.jsonl" in refusal(tmp_path, 1, data_path=tmp_path / "absent.jsonl")
    data = write_records(tmp_path / "a.jsonl", [chat("Hi", "Ho"), '{"messages": ['])
    assert "a.jsonl:2" in refusal(tmp_path, 1, data_path=data)
    data = write_records(tmp_path / "b.jsonl", [chat("<image>", "Ho", images=["gone.png"])])
    assert "gone.png" in refusal(tmp_path, 1, data_path=data)


def test_all_ranks_fail_with_one_message(tmp_path):
    assert Job(tmp_path, memory_limit_gib=0.001).run_ranks(3, 1).log.count("error:") == 1


def test_output_may_not_replace_the_model():
    assert "the model's own folder" in Job(tiny_model()).run(2).log


def with_broken_picture(folder):
    """Record 9, which step 3 holds, has a sound header, so that only decoding finds the damage."""
    data = chat_data(folder, 13)
    path = folder / json.loads(data.read_text().splitlines()[9])["images"][0]
    whole = path.read_bytes()
    path.write_bytes(whole[:200] + bytes(len(whole) - 212) + whole[-12:])
    return data, lambda: path.write_bytes(whole)


def test_bad_record_in_mid_run_saves_and_a_repair_resumes(tmp_path):
    data, repair = with_broken_picture(tmp_path)
    flags = {"data_path": data, "shuffle": False, "max_steps": 4}
    job = Job(tmp_path / "out", **flags).run(1)
    assert "train.jsonl:10" in job.log and "step 2 is saved" in job.log
    repair()
    assert "Resuming" in job.run().log
    assert_identical(job.weights(), Job(tmp_path / "unbroken", **flags).run().weights())


def test_skipped_record_leaves_the_denominator(tmp_path):
    data, _ = with_broken_picture(tmp_path)
    flags = {"shuffle": False, "max_steps": 2, "adam_epsilon": 1e-4}
    job = Job(tmp_path / "out", **flags, data_path=data, per_device_train_batch_size=7).run_ranks(2, 1)
    job.run_ranks(2, on_bad_record="skip")
    (skipped,) = map(json.loads, (job.folder / "skipped.jsonl").read_text().splitlines())
    assert skipped["record"] == 9 and skipped["place"].endswith("train.jsonl:10")
    lines = data.read_text().splitlines()
    others = write_records(tmp_path / "others.jsonl", lines[:9] + lines[10:])
    expected = Job(tmp_path / "others", **flags, data_path=others, per_device_train_batch_size=14).run()
    assert job.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    assert_close(job.weights(), expected.weights(), 1e-6)


def test_lost_host_saves_and_exits(tmp_path):
    with Processes() as processes:
        host = processes.host(model_name_or_path=tiny_model(), data_path=shared_data())
        job = Job(
            tmp_path, data_path=None, prep=host.address, prep_timeout=0.5, max_steps=10**6, save_strategy="no"
        )
        (trainer,) = job.start(processes)
        wait_until(job.logged)
        host.kill()
        assert "is saved" in trainer.finish(1)
    assert job.checkpoints() == [job.logged()[-1]["step"]]


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model for which "~" has an infinite embedding."""
    model = shutil.copytree(tiny_model(tied=False), tmp_path_factory.mktemp("poisoned") / "model")
    row = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["~"]
    edit_weights(
        model, lambda tensors: next(t for n, t in tensors.items() if "embed_tokens" in n)[row].fill(np.inf)
    )
    return model


def poisoned_job(folder, model, bad):
    records = [chat("~" if number in bad else "Hi", f"It is {number}.") for number in range(10)]
    flags = {"shuffle": False, "num_train_epochs": 1, "per_device_train_batch_size": 1, "save_steps": 1}
    data = write_records(folder / "a.jsonl", records)
    return Job(folder / "out", model_name_or_path=model, data_path=data, zero_stage=2, **flags)


def test_one_ranks_infinite_gradient_is_withheld_by_all(tmp_path, poisoned):
    job = poisoned_job(tmp_path, poisoned, {3}).run_ranks(2, save_steps=1, max_steps=3)
    assert "step 2 changes no weight" in job.log and "a.jsonl:4" in job.log and "a.jsonl:3" not in job.log
    assert [loss is None for loss in job.column("loss")] == [False, True, False]
    assert job.checkpoints() == [1, 3]
    assert not any(np.isnan(tensor).any() for tensor in job.weights().values())
    short = Job(tmp_path / "short", **{**job.flags, "output_dir": tmp_path / "short"}).run_ranks(
        2, max_steps=2
    )
    assert_identical(short.weights(), short.weights("checkpoint-1"))


def test_repeated_infinite_gradients_stop_the_run(tmp_path, poisoned):
    job = poisoned_job(tmp_path, poisoned, {2, 5, 6}).run_ranks(2, 1)
    assert "not finite in 3 steps in a row, up to step 4" in job.log
    assert job.checkpoints() == [1]
    assert not (job.folder / "model.safetensors").exists()
