"""What the other tests show on Qwen2.5-VL holds for the families that differ most from it."""

import json

import numpy as np
import pytest
from support.hosts import Processes
from support.inspecting import tiny_model
from support.programs import prep, train
from support.runs import Job, assert_close, assert_identical, read_weights, shared_data

pytestmark = pytest.mark.parametrize("family", ["qwen3-vl", "mplug-owl", "smolvlm", "qwen3.5-moe"])

# As in test_sharding.py, a raised epsilon keeps AdamW from turning rounding noise into whole steps.
COMMON = {"max_steps": 3, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant", "save_strategy": "no"}
ADAPTERS = {"lora_enable": True, "vision_lora": True, "lora_rank": 3, "lora_dropout": 0.2}


def job_of(folder, family, **flags):
    data = shared_data("sft", 7)
    if family.endswith("moe"):  # whose adapters take no dropout
        flags |= {"router_aux_loss_coef": 0.1, "lora_dropout": None}
    return Job(folder, **{"model_name_or_path": tiny_model(family), "data_path": data, **COMMON, **flags})


@pytest.mark.parametrize("flags", [{}, {**ADAPTERS, "bits": 4}], ids=["full", "qlora"])
def test_sharded_ranks_with_small_packs_agree_with_one_process(family, flags, tmp_path):
    alone = job_of(tmp_path / "alone", family, **flags).run()
    ranks = job_of(tmp_path / "ranks", family, per_device_train_batch_size=2, pack_tokens=256, **flags)
    ranks.run_ranks(2, zero_stage=3)
    for key in ("loss", "grad_norm"):
        assert ranks.column(key) == pytest.approx(alone.column(key), rel=2e-5), key
    assert_close(ranks.weights(), alone.weights(), 1e-6)


def test_a_host_with_a_cache_trains_as_the_files_do_and_only_frozen_tensors_stay(family, tmp_path):
    files = job_of(tmp_path / "files", family, freeze_vision_tower=True, max_steps=2).run()
    prep(
        "cache",
        lmdb=tmp_path / "cache",
        **{key: files.flags[key] for key in ("model_name_or_path", "data_path")},
    )
    with Processes() as processes:
        host = processes.host(model_name_or_path=tiny_model(family), lmdb=tmp_path / "cache")
        flags = {**files.flags, "output_dir": tmp_path / "cached", "data_path": None, "prep": host.address}
        after = Job(tmp_path / "cached", **flags).run().weights()
    assert_identical(after, files.weights())

    before = read_weights(tiny_model(family))
    tower = {name for name in before if ("visual." in name or "vision_" in name) and "merger" not in name}
    assert tower and {name for name in before if np.array_equal(before[name], after[name])} == tower


def test_resume_is_exact_with_dropout_adapters_augmentation_and_patience(family, tmp_path):
    flags = {**ADAPTERS, "bits": 8, "save_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    flags |= {"eval_path": shared_data("sft", 2, "eval"), "load_best_model_at_end": True}
    flags |= {"max_steps": 9, "early_stopping_patience": 3, "early_stopping_threshold": 100}
    flags |= {"random_crop": 0.5, "random_flip": True, "rand_augment": True}
    unbroken = job_of(tmp_path / "unbroken", family, **flags).run()
    assert unbroken.state()["global_step"] == 4
    broken = job_of(tmp_path / "broken", family, **flags)
    for _ in range(3):
        broken.run(max_run_minutes=1e-9, status=75)
    assert broken.run().history() == unbroken.history()
    assert_identical(broken.weights(), unbroken.weights())


def test_a_merged_adapter_has_its_loss_and_its_answers(family, tmp_path):
    job = job_of(
        tmp_path / "adapter", family, **ADAPTERS, lora_target_modules="all", learning_rate=0.01
    ).run()
    base = {"model_name_or_path": tiny_model(family)}
    adapted, merged = {**base, "adapter": job.folder}, {"model_name_or_path": tmp_path / "merged"}
    train("merge", **adapted, output_dir=tmp_path / "merged", device=None)

    def ask(command, model, **flags):
        return train(command, **model, data_path=shared_data("sft", 2, "eval"), threads=1, **flags).stdout

    before, apart, joined = (json.loads(ask("eval", model))["eval_loss"] for model in (base, adapted, merged))
    assert joined == pytest.approx(apart, abs=1e-5) and apart < before - 0.1
    assert ask("predict", merged, max_new_tokens=5) == ask("predict", adapted, max_new_tokens=5)


def test_fp8_follows_float32(family, tmp_path):
    exact, coarse = (job_of(tmp_path / str(fp8), family, fp8=fp8, max_steps=2).run() for fp8 in (False, True))
    assert coarse.column("loss") == pytest.approx(exact.column("loss"), rel=0.01)
    assert coarse.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.05)
    assert coarse.column("loss") != exact.column("loss")


def test_fp8_measures_weights_again_after_each_update(family, tmp_path):
    """A resumed process has no scale from the step before, so one that was stale would show."""
    flags = {"fp8": True, "pack_tokens": 256, "per_device_train_batch_size": 7, "learning_rate": 0.01}
    unbroken = job_of(tmp_path / "unbroken", family, **flags).run()
    broken = job_of(tmp_path / "broken", family, **flags).run(max_run_minutes=1e-9, status=75).run()
    assert broken.history() == unbroken.history()
    assert_identical(broken.weights(), unbroken.weights())
